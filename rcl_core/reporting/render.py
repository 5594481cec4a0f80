"""Renders an executed notebook as a self-contained HTML page and as Markdown for GitHub."""

from pathlib import Path

import nbformat
from nbconvert import HTMLExporter, MarkdownExporter
from nbformat import NotebookNode

_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


def _split_into_sections(cells: list[NotebookNode]) -> list[list[NotebookNode]]:
    sections: list[list[NotebookNode]] = [[]]
    for cell in cells:
        if cell.cell_type == "markdown" and cell.source.startswith("## "):
            sections.append([])
        sections[-1].append(cell)
    return sections


def _is_empty_section(cells: list[NotebookNode]) -> bool:
    code_cells = [cell for cell in cells if cell.cell_type == "code"]
    has_displayed_output = any("data" in output for cell in code_cells for output in cell.outputs)
    return bool(code_cells) and not has_displayed_output


def render_report(executed: Path, directory: Path) -> Path:
    """Write `report.html` and `README.md` in `directory`, and return the path of the former.

    The pages show the Markdown cells and the displayed outputs of the notebook `executed`, without code. A section
    starts at each Markdown cell that begins with "## ". If it has code cells and none of them displayed anything,
    the section is omitted together with its Markdown.
    """
    notebook = nbformat.read(executed, as_version=4)
    sections = _split_into_sections(notebook.cells)
    notebook.cells = [cell for section in sections if not _is_empty_section(section) for cell in section]
    html_template = str(_TEMPLATE_DIRECTORY / "report.html.j2")
    markdown_template = str(_TEMPLATE_DIRECTORY / "report.md.j2")
    exporters = {
        "report.html": HTMLExporter(template_file=html_template, exclude_anchor_links=True),
        "README.md": MarkdownExporter(template_file=markdown_template),
    }
    for file_name, exporter in exporters.items():
        page, _ = exporter.from_notebook_node(notebook)
        (directory / file_name).write_text(page.strip() + "\n", encoding="utf-8")
    return directory / "report.html"
