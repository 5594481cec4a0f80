"""Lists without a header, with one `path` or `path label` per line."""

import os
import re
from pathlib import Path

import pandas as pd

from rcl_core.console import logger
from rcl_core.data.manifest import SPLIT_ALIASES
from rcl_core.data.readers.directory import IMAGE_SUFFIXES
from rcl_core.errors import RclError

_IMAGE_SUFFIX = rf"\.(?:{'|'.join(sorted(IMAGE_SUFFIXES))})"
_LIST_LINE = re.compile(rf"\"?(?P<path>.+{_IMAGE_SUFFIX})\"?(?:(?P<separator>\s+)(?P<label>\S.*))?", re.IGNORECASE)
_PATH_PAIR = re.compile(rf".+?{_IMAGE_SUFFIX}\"?\s+\"?(?P<second_path>.+)", re.IGNORECASE)
_ANNOTATION_PATH = rf"(?i).+(?:{_IMAGE_SUFFIX}|\.(?:npy|npz|mat|xml|json|txt|nii|gz|exr|pfm|flo))\"?"
_NUMBER = r"[+-]?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?"
_LEADING_NUMBER = rf"^({_NUMBER})\s+(.+)"
_TRAILING_NUMBERS = rf"^(.+?)((?:\s+{_NUMBER})+)$"


def parse_path_list(file: Path, lines: list[str]) -> pd.DataFrame:
    """Return the `path` and `label` in each of the `lines` of `file`, indexed by line number."""
    records = {}
    for line_number, line in enumerate(map(str.strip, lines), start=1):
        if match := _LIST_LINE.fullmatch(line):
            pair = _PATH_PAIR.fullmatch(match["path"])
            if pair and not os.path.isfile(file.parent / match["path"]):  # noqa: PTH113 (pathlib 3.12 can raise)
                raise _create_path_label_error(file, line_number, pair["second_path"])
            records[line_number] = match.groups("")
        elif not _is_ignored_line(line):
            raise RclError(
                f"{file}, line {line_number}: expected an image path and an optional label, got {line[:100]!r}."
            )
    rows = pd.DataFrame(list(records.values()), index=list(records), columns=["path", "separator", "label"], dtype=str)
    _check_extra_column(file, rows[rows["label"] != ""])
    return rows[["path", "label"]]


def check_labels_are_not_paths(file: Path, labels: pd.Series) -> None:
    """Reject a file that pairs each image with a mask or an annotation file. `labels` is indexed by line number."""
    labels = labels[labels != ""]
    if not labels.empty and labels.str.fullmatch(_ANNOTATION_PATH).all():
        raise _create_path_label_error(file, labels.index[0], labels.iloc[0])


def _is_ignored_line(line: str) -> bool:
    return not line or line.startswith("#") or line.lower().split() == ["path", "label"]


def _create_path_label_error(file: Path, line_number: int, path: str) -> RclError:
    return RclError(
        f"{file}, line {line_number}: {path!r} is a file path, such as a mask's, and not a label. "
        "Replace that column with class names, or remove it."
    )


def _check_extra_column(file: Path, rows: pd.DataFrame) -> None:
    """Distinguish a third column from a label with spaces. After a tab separator, only a tab starts a column."""
    spaced_rows = rows[rows["label"].str.contains(r"\s")]
    _reject_extra_values(file, rows, spaced_rows["label"].str.extract(r"\t\s*(.+)")[0])

    labels = spaced_rows["label"][~spaced_rows["separator"].str.contains("\t")]
    _reject_extra_values(file, rows, labels.str.extract(rf"^{_NUMBER}\s+({_NUMBER}(?:\s+{_NUMBER})*)$")[0])

    # The remaining patterns indicate a column only if every label has them.
    if labels.empty or len(labels) < (rows["label"] != "-1").sum():
        return
    splits = labels.str.extract(rf"(?i)\s({'|'.join(SPLIT_ALIASES)})$")[0]
    if splits.notna().all():
        _reject_extra_values(file, rows, splits)
    for pattern in (_LEADING_NUMBER, _TRAILING_NUMBERS):
        columns = labels.str.extract(pattern)
        if columns.notna().all(axis=None):
            # "fox 17", "fox 18" and "deer 19" are two columns; "grade 1" and "grade 2" may be one.
            if 1 < columns[0].nunique() < labels.nunique():
                _reject_extra_values(file, rows, columns[1].str.strip())
            logger.info(
                f"Every label in {file} contains a number, as in {labels.iloc[0]!r}. It is read as part of the label."
            )
            return


def _reject_extra_values(file: Path, rows: pd.DataFrame, extra_values: pd.Series) -> None:
    """Raise an RclError for the first line whose entry in `extra_values` is not NaN."""
    line_number = extra_values.first_valid_index()
    if line_number is not None:
        raise RclError(
            f"{file}, line {line_number}: {rows['label'][line_number]!r} has an extra column, "
            f"{extra_values[line_number]!r}. A list has two columns, `path label`. Remove the extra column, or use a "
            "CSV file with a header. If the value is part of the label, separate the path and the label with a tab."
        )
