"""The blocks of a report. Each renders as HTML and as Markdown, and escapes all the text that it is given."""

import base64
import html
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self
from urllib.parse import quote

import pandas as pd
from matplotlib.figure import Figure
from pandas.io.formats.style import Styler

CellIndex = tuple[int, int]  # (row, column)

_MARKDOWN_PREFIXES = {"p": "", "h1": "# ", "h3": "### ", "blockquote": "> "}
_SPAN_SEPARATOR = ": "
_MAX_REGULAR_COLUMN_COUNT = 9  # a wider table gets a smaller font
_QUOTED_NOTICE = "Quoted from the paper"

# Styler's escape="latex" skips the caption and the characters from "<" on.
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "]": "{]}",
        "±": r"$\pm$",
        "†": r"\dag{}",
        "β": r"$\beta$",
        "\n": " ",
    }
)


def _escape_markdown(text: str) -> str:
    text = html.escape(text, quote=False)
    text = re.sub(r"([\\`*_\[\]|$~#])", r"\\\1", text)
    return text.replace("\n", " ")


def _escape_latex(text: str) -> str:
    return text.translate(_LATEX_ESCAPES)


@dataclass(frozen=True)
class Text:
    """A paragraph, a heading or a block quote, according to the HTML element `tag`."""

    text: str
    tag: Literal["p", "h1", "h3", "blockquote"] = "p"

    def _repr_html_(self) -> str:
        return f"<{self.tag}>{html.escape(self.text)}</{self.tag}>"

    def _repr_markdown_(self) -> str:
        return _MARKDOWN_PREFIXES[self.tag] + _escape_markdown(self.text)


@dataclass(frozen=True)
class ReportLink:
    """A link to the report in `relative_directory`, in the same format as the linking report."""

    text: str
    relative_directory: str

    def _repr_html_(self) -> str:
        return f'<p><a href="{quote(self.relative_directory)}/report.html">{html.escape(self.text)}</a></p>'

    def _repr_markdown_(self) -> str:
        return f"[{_escape_markdown(self.text)}]({quote(self.relative_directory)}/README.md)"


@dataclass(frozen=True, repr=False)
class ReportFigure:
    """A captioned figure. Its HTML embeds `png`, and its Markdown links to `figures/NAME.png`."""

    name: str
    caption: str
    figure: Figure
    png: bytes

    @classmethod
    def from_figure(cls, figure: Figure, name: str, caption: str) -> Self:
        """Rasterize `figure`, without metadata that depends on the matplotlib version."""
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=170, metadata={"Software": None})
        return cls(name, caption, figure, buffer.getvalue())

    def _repr_html_(self) -> str:
        encoded_png = base64.b64encode(self.png).decode()
        caption = html.escape(self.caption)
        image = f'<img src="data:image/png;base64,{encoded_png}" alt="{caption}" style="max-width:100%">'
        return f"<figure>{image}<figcaption>{caption}</figcaption></figure>"

    def _repr_markdown_(self) -> str:
        alt_text = self.name.replace("_", " ")
        return f"![{alt_text}](figures/{self.name}.png)\n\n*{_escape_markdown(self.caption)}*"


@dataclass(frozen=True, repr=False)
class Table:
    """A captioned table of strings.

    Attributes:
        name: The stem of its file names.
        caption: Plain text.
        cells: Plain text. Adjacent columns named "SPAN: NAME" with the same SPAN share a spanning header.
        bold_cells: The positions in `cells` to set in bold.
        label_column_count: The number of leading columns that are left-aligned. With 2, the first names row groups.
        is_quoted: Whether the values are the paper's and not measured here.
        is_prose: Whether every column is left-aligned and wraps.
    """

    name: str
    caption: str
    cells: pd.DataFrame
    bold_cells: frozenset[CellIndex] = frozenset()
    label_column_count: int = 1
    is_quoted: bool = False
    is_prose: bool = False

    @classmethod
    def concatenate(cls, name: str, caption: str, key_column: str, tables: dict[str, Self]) -> Self:
        """Stack `tables`, which have the same columns, with their keys in the new first column `key_column`."""
        keys: list[str] = []
        bold_cells: set[CellIndex] = set()
        for key, table in tables.items():
            bold_cells.update((len(keys) + row, column + 1) for row, column in table.bold_cells)
            keys += [key] * len(table.cells)
        cells = pd.concat([table.cells for table in tables.values()], ignore_index=True)
        cells.insert(0, key_column, keys)
        return cls(name, caption, cells, frozenset(bold_cells), label_column_count=2)

    def _format_cells(self, escape: Callable[[str], str], bold_template: str) -> pd.DataFrame:
        cells = self.cells.map(escape)
        for row, column in self.bold_cells:
            cells.iat[row, column] = bold_template.format(cells.iat[row, column])
        if self.label_column_count > 1:
            keys = cells.iloc[:, 0]
            cells.iloc[:, 0] = keys.mask(keys == keys.shift(), "")  # only a row group's first row shows its key
        return cells

    def _create_styler(self, escape: Callable[[str], str], bold_template: str) -> Styler:
        cells = self._format_cells(escape, bold_template)
        spans, _, names = zip(*(column.rpartition(_SPAN_SEPARATOR) for column in cells), strict=True)
        if any(spans):
            cells.columns = pd.MultiIndex.from_arrays([spans, names])
        return cells.style.hide(axis="index").format_index(escape, axis="columns")

    def to_html(self) -> str:
        """Return a `<figure>` element, with the CSS classes of `templates/report.html.j2`."""
        css_classes = {
            "table": True,
            "grouped": self.label_column_count > 1,
            "muted": self.is_quoted,
            "dense": len(self.cells.columns) > _MAX_REGULAR_COLUMN_COUNT,
            "prose": self.is_prose,
        }
        css_class = " ".join(name for name, applies in css_classes.items() if applies)
        notice = f'<p class="quoted">{_QUOTED_NOTICE}</p>' if self.is_quoted else ""
        table = self._create_styler(html.escape, "<b>{}</b>").to_html(exclude_styles=True)
        caption = f"<figcaption>{html.escape(self.caption)}</figcaption>"
        return f'<figure>{notice}<div class="{css_class}">{table}</div>{caption}</figure>'

    def to_latex(self) -> str:
        """Return a `table` environment, which requires the booktabs package."""
        column_count = len(self.cells.columns)
        if self.is_prose:
            column_format = rf"p{{{0.8 / column_count:.2f}\linewidth}}" * column_count
        else:
            column_format = ("l" * self.label_column_count).ljust(column_count, "r")
        return self._create_styler(_escape_latex, r"\textbf{{{}}}").to_latex(
            caption=_escape_latex(self.caption),
            column_format=column_format,
            position_float="centering",
            multicol_align="c",
            hrules=True,
        )

    def to_markdown(self) -> str:
        """Return a pipe table and its caption."""
        # DataFrame.to_markdown pads every cell to its column's width, so one new value would change every line.
        header = [_escape_markdown(column).replace(_SPAN_SEPARATOR, "<br>") for column in self.cells]
        left_aligned_count = len(header) if self.is_prose else self.label_column_count
        alignments = [":--" if index < left_aligned_count else "--:" for index in range(len(header))]
        body = self._format_cells(_escape_markdown, "**{}**").to_numpy().tolist()
        table = "".join(f"| {' | '.join(row)} |\n" for row in [header, alignments, *body])
        notice = f"**{_QUOTED_NOTICE}**\n\n" if self.is_quoted else ""
        return f"{notice}{table}\n*{_escape_markdown(self.caption)}*"

    def _repr_html_(self) -> str:
        return self.to_html()

    def _repr_markdown_(self) -> str:
        return self.to_markdown()


Block = Text | ReportLink | ReportFigure | Table


@dataclass(frozen=True, repr=False)
class ReportSection:
    """Several blocks as one notebook output."""

    blocks: list[Block]

    def _repr_html_(self) -> str:
        return "\n".join(block._repr_html_() for block in self.blocks)

    def _repr_markdown_(self) -> str:
        return "\n\n".join(block._repr_markdown_() for block in self.blocks)
