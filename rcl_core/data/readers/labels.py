"""Normalization of label and group values, shared by all readers of files."""

import re
from decimal import Decimal
from pathlib import Path

import pandas as pd

from rcl_core.console import logger
from rcl_core.errors import format_truncated_list

# What R, pandas, SQL and spreadsheets write for a missing value, case-folded.
MISSING_VALUE_MARKERS = frozenset({"na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"})


def normalize_names(names: pd.Series) -> pd.Series:
    """Normalize Unicode and whitespace, and write an integer from a float column (1.0, 1e+00) as 1."""
    names = names.str.normalize("NFC").str.replace(r"\s+", " ", regex=True).str.strip()
    names = names.str.replace("^\N{MINUS SIGN}(?=[0-9])", "-", regex=True)
    names = names.str.replace(r"^-?\d(?:\.\d+)?[eE]\+\d\d$", _expand_exponent, regex=True)
    return names.str.replace(r"^(-?\d+)(?:\.0+|,00?)$", r"\1", regex=True)


def _expand_exponent(match: re.Match[str]) -> str:
    return f"{Decimal(match[0]):f}"


def normalize_labels(file: Path, labels: pd.Series) -> pd.Series:
    """Normalize `labels`, and replace -1 with "". A missing-value marker stays a class: NA may be North America."""
    labels = normalize_names(labels)
    is_unlabelled = labels == "-1"
    if is_unlabelled.any():
        logger.info(f"{is_unlabelled.sum():,} images in {file} have label -1 and are read as unlabelled.")
    if marker_counts := _format_marker_counts(labels, MISSING_VALUE_MARKERS):
        logger.info(
            f"{file} has labels that may mean a missing value, and each is read as a class: {marker_counts}. "
            "For an unlabelled image, use an empty label or -1."
        )
    names = pd.Series(labels.unique(), dtype=str)
    case_variants = names[names.str.casefold().duplicated(keep=False)]
    if not case_variants.empty:
        logger.info(
            f"{file} has labels that differ only in case, and each is a separate class: "
            f"{format_truncated_list(sorted(case_variants))}."
        )
    return labels.mask(is_unlabelled, "")


def normalize_groups(file: Path, groups: pd.Series) -> pd.Series:
    """Normalize `groups`. -1 and missing-value markers are kept: dropping a real group would let it cross a split."""
    groups = normalize_names(groups)
    if marker_counts := _format_marker_counts(groups, MISSING_VALUE_MARKERS | {"-1"}):
        logger.info(
            f"{file} has groups that may mean a missing value, and each is read as one group: {marker_counts}. "
            "For an image without a group, leave the cell empty."
        )
    return groups


def _format_marker_counts(values: pd.Series, markers: frozenset[str]) -> str:
    counts = values.value_counts().items()
    return format_truncated_list(
        f"{value!r} ({count:,} images)" for value, count in counts if value.casefold() in markers
    )
