"""Saves a report's tables and figures. `render.py` writes its pages, and no other module here writes files."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from IPython.display import display

from rcl_core.file_io import atomic_write
from rcl_core.reporting.blocks import Block, ReportFigure, ReportSection, Table
from rcl_core.results import write_csv


def _write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(f"{text.rstrip()}\n".encode())


@dataclass(frozen=True)
class ReportWriter:
    """Writes `results.csv`, `tables/` and `figures/` in `output_directory`."""

    output_directory: Path

    def add(self, block: Block | None) -> None:
        """Display `block` in the notebook, and save it if it is a table or a figure. None is skipped."""
        if isinstance(block, Table):
            self.save_table(block)
        elif isinstance(block, ReportFigure):
            self.save_figure(block)
        if block is not None:
            display(block)

    def save_results(self, rows: pd.DataFrame) -> None:
        """Write `rows` to `results.csv`."""
        write_csv(rows, self.output_directory / "results.csv")

    def save_table(self, table: Table) -> None:
        """Write `tables/NAME` as CSV, HTML, Markdown and LaTeX."""
        directory = self.output_directory / "tables"
        write_csv(table.cells, directory / f"{table.name}.csv")
        _write_text(directory / f"{table.name}.html", table.to_html())
        _write_text(directory / f"{table.name}.md", table.to_markdown())
        _write_text(directory / f"{table.name}.tex", table.to_latex())

    def save_excerpt(self, name: str, blocks: list[Block]) -> None:
        """Write `blocks` to `tables/NAME.md`, for the documentation to embed."""
        _write_text(self.output_directory / "tables" / f"{name}.md", ReportSection(blocks)._repr_markdown_())

    def save_figure(self, figure: ReportFigure) -> None:
        """Write `figures/NAME` as PNG and PDF."""
        directory = self.output_directory / "figures"
        with atomic_write(directory / f"{figure.name}.png") as file:
            file.write(figure.png)
        with atomic_write(directory / f"{figure.name}.pdf") as file:
            figure.figure.savefig(file, format="pdf", dpi=300, metadata={"CreationDate": None})

    def delete_figure(self, name: str) -> None:
        """Delete the files of the figure `name`, if an earlier report saved it."""
        for path in self.output_directory.glob(f"figures/{name}.*"):
            path.unlink()
