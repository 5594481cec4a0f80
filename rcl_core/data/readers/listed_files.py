"""Resolves and checks the image paths that a table, a list or a JSON file gives."""

import os
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd

from rcl_core.console import logger
from rcl_core.data.manifest import COLUMNS, Manifest
from rcl_core.errors import RclError, format_truncated_list


def create_manifest(file: Path, rows: pd.DataFrame) -> Manifest:
    """Return a manifest of the `rows` that `file` lists. Repeated rows are dropped, and each image must exist."""
    paths = rows["path"].map(lambda path: _normalize_path(file.parent, path))
    distinct_rows = _drop_repeated_rows(file, rows.assign(path=paths))
    manifest = Manifest.from_rows(file, file.parent, distinct_rows)
    check_files_exist(manifest)
    return manifest


def check_files_exist(manifest: Manifest) -> None:
    """Raise an RclError that names the manifest's missing image files, if there are any."""
    exists = np.fromiter(map(os.path.isfile, manifest.iterate_paths()), bool)
    if missing_paths := manifest.rows["path"][~exists].tolist():
        raise RclError(
            f"{len(missing_paths):,} of the {len(manifest):,} files that {manifest.source} lists are not in "
            f"{manifest.root}: {format_truncated_list(map(repr, missing_paths))}."
        )


def format_position(file: Path, index: pd.Index, row_number: int) -> str:
    """Return "FILE, line N" for an error message. The name of `index`, if it has one, replaces "line"."""
    return f"{file}, {index.name or 'line'} {row_number}"


def _normalize_path(root: Path, path: str) -> str:
    """Return the spelling of `path` that exists. Windows writes backslashes, and macOS decomposes accents (NFD)."""
    if path.isascii() and "\\" not in path:
        return os.path.normpath(path)
    posix_path = path.replace("\\", "/")
    for candidate in (path, unicodedata.normalize("NFC", posix_path), unicodedata.normalize("NFD", posix_path)):
        if (root / candidate).exists():
            return os.path.normpath(candidate)
    return os.path.normpath(path)


def _drop_repeated_rows(file: Path, rows: pd.DataFrame) -> pd.DataFrame:
    distinct_rows = rows.drop_duplicates(subset=rows.columns.intersection(COLUMNS))
    is_conflicting = distinct_rows["path"].duplicated()
    if is_conflicting.any():
        row_number = is_conflicting.idxmax()
        raise RclError(
            f"{format_position(file, rows.index, row_number)}: {rows['path'][row_number]} is already listed with "
            "another label, time, group or split."
        )
    if len(distinct_rows) < len(rows):
        logger.info(f"{len(rows) - len(distinct_rows):,} repeated rows of {file} are read once.")
    return distinct_rows
