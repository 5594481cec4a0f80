"""Result tables: their columns, and CSV files whose text a spreadsheet does not run as a formula."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from rcl_core.file_io import atomic_write
from rcl_core.run_directory import RunDirectory

# The columns of results.csv, which has one value per row. docs/formats.md describes them.
RESULT_COLUMNS = [
    "method",
    "variant",
    "backbone",
    "pretrain_data",
    "seed",
    "step",
    "dataset",
    "metric",
    "score",
    "group",
    "value",
    "commit",
]

# A spreadsheet evaluates a cell that starts like a formula, unless it has a leading apostrophe. The pattern also
# matches such a cell after any number of apostrophes, which makes the escaping reversible.
_FORMULA_PATTERN = re.compile(r"'*(?:[=@\t\r]|[+-](?![\d.]+$))")
_MAX_LOG_ROW_COUNT = 50


def get_partition_group(partition_index: int) -> str:
    """Return the value of the `group` column for a stream's partition: "part-1" for index 0."""
    return f"part-{partition_index + 1}"


def format_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV without its index, with an apostrophe before each text cell that resembles a formula."""
    text_columns = table.select_dtypes(exclude="number").columns
    escaped_columns = {column: table[column].map(_escape_formula) for column in text_columns}
    escaped_table = table.assign(**escaped_columns).rename(columns=_escape_formula)
    return escaped_table.to_csv(index=False, lineterminator="\n")


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell


def unescape_formulas(cells: pd.Series) -> pd.Series:
    """Remove the apostrophes that `format_csv` added to a column of strings."""
    return cells.map(lambda cell: cell.removeprefix("'") if _FORMULA_PATTERN.match(cell) else cell)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `format_csv(table)` to `path` atomically."""
    with atomic_write(path) as file:
        file.write(format_csv(table).encode())


def read_results(path: Path) -> pd.DataFrame:
    """Read a results.csv. `value` is a float column, and all others are strings."""
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    return table.apply(unescape_formulas).astype({"value": float})


def downsample_log(run: RunDirectory) -> pd.DataFrame:
    """Return the numeric columns of the run's log in at most 50 rows, each the mean of an interval up to its `step`."""
    log = pd.DataFrame(run.read_log()).select_dtypes("number")
    intervals = log.groupby(np.arange(len(log)) * _MAX_LOG_ROW_COUNT // len(log))
    # The harmonic mean: an arithmetic mean would underweight slow steps, such as those that save a checkpoint.
    throughput = intervals["images_per_s"].agg(lambda rates: 1 / (1 / rates).mean())
    return intervals.mean().assign(step=intervals["step"].max(), images_per_s=throughput)
