"""Text files that list images: CSV and TSV tables with a header, and `.txt` files with or without one."""

import csv
import io
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import webencodings

from rcl_core.console import logger
from rcl_core.data.manifest import COLUMNS, SPLIT_ALIASES, Manifest
from rcl_core.data.readers.labels import normalize_groups, normalize_labels
from rcl_core.data.readers.listed_files import create_manifest
from rcl_core.data.readers.path_list import check_labels_are_not_paths, parse_path_list
from rcl_core.data.readers.timestamps import normalize_times
from rcl_core.errors import RclError, format_truncated_list, format_unknown_name_error
from rcl_core.results import unescape_formulas

_MAX_HEADER_LINE = 50  # a title or notes may precede the header
_DELIMITERS = ",;\t|"


class _Header(NamedTuple):
    line_number: int  # from 1
    delimiter: str
    column_names: list[str]  # in lowercase


def read_table(file: Path) -> Manifest:
    """Read a table or a list whose paths are absolute or relative to its directory."""
    return create_manifest(file, parse_text_file(file))


def parse_text_file(file: Path) -> pd.DataFrame:
    """Return the normalized COLUMNS of a table or a list, indexed by line number. No image file is required."""
    lines = _read_lines(file)
    if header := _find_header(lines):
        rows = _parse_table(file, lines, header)
    elif file.suffix.lower() in (".csv", ".tsv"):
        first_line = next((line.strip() for line in lines if line.strip()), "")
        raise RclError(f"{file} needs a header with a column named 'path'. It starts with: {first_line[:100]!r}.")
    else:
        rows = parse_path_list(file, lines)
    rows = rows.reindex(columns=COLUMNS, fill_value="")

    has_empty_path = rows["path"] == ""
    if has_empty_path.any():
        raise RclError(f"{file}, line {has_empty_path.idxmax()}: the path is empty.")
    check_labels_are_not_paths(file, rows["label"])
    return rows.assign(
        label=normalize_labels(file, rows["label"]),
        group=normalize_groups(file, rows["group"]),
        time=normalize_times(file, rows["time"]),
        split=_normalize_splits(file, rows["split"]),
    )


def _read_lines(file: Path) -> list[str]:
    try:
        text, _ = webencodings.decode(file.read_bytes(), "utf-8", errors="strict")  # a byte order mark takes precedence
    except UnicodeDecodeError as error:
        raise RclError(f"{file} is not UTF-8 text (byte {error.start:,}). Save it as CSV UTF-8.") from None
    return io.StringIO(text, newline=None).readlines()


def _find_header(lines: list[str]) -> _Header | None:
    """Find the first line that has a cell named `path`, trying its most frequent delimiter first."""
    for line_number, line in enumerate(lines[:_MAX_HEADER_LINE], start=1):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            column_names = [cell.strip().lower() for cell in cells]
            if "path" in column_names:
                return _Header(line_number, delimiter, column_names)
    return None


def _parse_table(file: Path, lines: list[str], header: _Header) -> pd.DataFrame:
    """Return those of COLUMNS that `header` has, indexed by line number."""
    column_names = header.column_names
    if repeated_names := [name for name in COLUMNS if column_names.count(name) > 1]:
        raise RclError(f"{file} has more than one column named {repeated_names[0]!r}.")
    if ignored_names := [repr(name) for name in column_names if name and name not in COLUMNS]:
        logger.info(
            f"Ignoring columns of {file}: {format_truncated_list(ignored_names)}. "
            f"The supported columns are {', '.join(COLUMNS)}."
        )

    reader = csv.reader(lines[header.line_number :], delimiter=header.delimiter, skipinitialspace=True)
    records = {}
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if not _is_ignored_row(cells, header):
                records[header.line_number + reader.line_num] = _align_cells(cells, header)
    except csv.Error as error:
        raise RclError(f"{file}, line {header.line_number + reader.line_num}: {error}.") from None
    table = pd.DataFrame(list(records.values()), index=list(records), columns=column_names, dtype=str)
    return pd.DataFrame({name: unescape_formulas(table[name]) for name in COLUMNS if name in column_names}, dtype=str)


def _is_ignored_row(cells: list[str], header: _Header) -> bool:
    """Return whether `cells` are blank, a comment or a repeated header."""
    return not any(cells) or cells[0].startswith("# ") or [cell.lower() for cell in cells] == header.column_names


def _align_cells(cells: list[str], header: _Header) -> list[str]:
    """Return exactly one cell per column, or raise csv.Error if that would discard or misread a value."""
    column_count = len(header.column_names)
    if any("\n" in cell for cell, name in zip(cells, header.column_names, strict=False) if name in COLUMNS):
        raise csv.Error("a cell spans more than one line. Check for an unclosed quote")
    if any(cells[column_count:]):
        raise csv.Error(
            f"the row has more cells than the header's {column_count}. Quote cells that contain {header.delimiter!r}"
        )
    padding = [""] * (column_count - len(cells))
    return cells[:column_count] + padding


def _normalize_splits(file: Path, values: pd.Series) -> pd.Series:
    splits = values.str.lower().map(SPLIT_ALIASES | {"": ""})
    if splits.isna().any():
        line_number = splits.isna().idxmax()
        message = format_unknown_name_error("split", values[line_number], ("train", "val", "test"))
        raise RclError(f"{file}, line {line_number}: {message}")
    return splits
