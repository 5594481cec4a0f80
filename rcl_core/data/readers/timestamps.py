"""Capture times from a table or from EXIF, and the bursts that they form. File system dates are never used."""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pandas as pd
from dateutil import parser

from rcl_core.console import logger
from rcl_core.data.manifest import Manifest
from rcl_core.data.parallel import map_images
from rcl_core.data.readers.exif import CaptureMetadata, read_exif_metadata
from rcl_core.data.readers.listed_files import format_position
from rcl_core.errors import RclError, format_truncated_list

_MAX_BURST_GAP_SECONDS = 30
_MIN_BATCH_EXPORT_SIZE = 20
_FORMAT_HINT = "Write times as 2024-03-31, 2024-03-31 14:30:00 or 2024-03-31 14:30:00+02:00."
_YEAR_LAST_DATE = r"^(?P<first>\d{1,2})(?P<separator>[/.-])(?P<second>\d{1,2})[/.-](?:\d{4}|(?<!-)\d{2})\b"
# A spreadsheet's day count, a Unix time, or a date such as 24-03-01 whose year could be a day.
_AMBIGUOUS_NUMBER = re.compile(r"[\d.,+-]{1,7}|[\d.,]{9,}|\d\d-\d\d-\d\d\b.*")
_DOTTED_DATE = re.compile(r"\d+\.\d+\.\d")
# GMT+2, UTC+02:00, (UTC-5), and JavaScript's GMT+0200 (Central European Summer Time).
_UTC_OFFSET = re.compile(
    r"(?<![a-z/])\(?(?:GMT|UTC?) ?(?P<sign>[+-]) ?(?P<hours>\d\d?)(?::?(?P<minutes>[0-5]\d))?\)?"
    r"(?: \(.*\))?(?=\s|$)",
    re.IGNORECASE,
)
# Any other zone name before an offset, such as EST+5 or Etc/GMT+2, for which two sign conventions exist.
_NAMED_OFFSET = re.compile(r"(?:\d:\d\d.*?|/)(?<![a-z])(?![ap]m\b)([a-z]+ ?[+-] ?\d[\d:.]*)\)?$", re.IGNORECASE)


class _AmbiguousZoneError(ValueError):
    """The argument is the text of the time zone."""


def normalize_times(file: Path, cells: pd.Series, skip_invalid: bool = False) -> pd.Series:
    """Convert a column of times to ISO 8601. A time with a zone is converted to UTC, and "" stays "".

    Args:
        file: The source of `cells`, for messages.
        cells: Strings, indexed by line number unless the index has a name.
        skip_invalid: Whether a value that cannot be parsed is reported and becomes "", instead of raising RclError.
    """
    distinct_cells = cells[cells != ""].drop_duplicates()
    is_day_first = _infer_day_first(file, distinct_cells)
    times_by_cell = {"": ""}
    invalid_cells = []
    for row_number, cell in distinct_cells.items():
        try:
            times_by_cell[cell] = _format_time(_parse_time(cell, is_day_first))
        except (ValueError, OverflowError) as error:
            if not skip_invalid:
                cause = f": time zone {error} is ambiguous" if isinstance(error, _AmbiguousZoneError) else ""
                position = format_position(file, cells.index, row_number)
                raise RclError(f"{position}: cannot parse {cell!r} as a time{cause}. {_FORMAT_HINT}") from None
            times_by_cell[cell] = ""
            invalid_cells.append(cell)
    if invalid_cells:
        logger.info(
            f"Ignoring {cells.isin(invalid_cells).sum():,} invalid times in {file}: "
            f"{format_truncated_list(map(repr, invalid_cells))}. {_FORMAT_HINT}"
        )
    return cells.map(times_by_cell)


def _format_time(time: datetime) -> str:
    if time.tzinfo:
        time = time.astimezone(UTC)
    return time.isoformat()


def _infer_day_first(file: Path, cells: pd.Series) -> bool:
    """Infer from the entire column whether 01/02/2024 is 1 February, or raise RclError if that is undetermined."""
    fields = cells.str.extract(_YEAR_LAST_DATE).dropna()
    first_numbers = fields["first"].astype(int)
    second_numbers = fields["second"].astype(int)
    is_day_first = (first_numbers > 12).any() or (fields["separator"] == ".").any()
    is_month_first = (second_numbers > 12).any()
    depends_on_order = first_numbers != second_numbers
    if is_day_first == is_month_first and depends_on_order.any():
        row_number = depends_on_order.idxmax()
        raise RclError(
            f"{format_position(file, cells.index, row_number)}: the order of day and month in {cells[row_number]!r} is "
            f"ambiguous. {_FORMAT_HINT}"
        )
    return bool(is_day_first)


def _parse_time(text: str, is_day_first: bool) -> datetime:
    if _AMBIGUOUS_NUMBER.fullmatch(text) and not _DOTTED_DATE.match(text):
        raise ValueError("a count of days or seconds, or a year that could be a day")
    text = re.sub(r"^(\d{4}):(\d\d):", r"\1-\2-", text)  # EXIF's date format
    text = text.replace("\N{MINUS SIGN}", "-")
    if match := _UTC_OFFSET.search(text):
        return _parse_time_with_utc_offset(text, match, is_day_first)
    if match := _NAMED_OFFSET.search(text):
        raise _AmbiguousZoneError(match[1])
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    is_year_last = re.match(_YEAR_LAST_DATE, text) is not None
    time = parser.parse(text, default=datetime.min, dayfirst=is_day_first and is_year_last, tzinfos=_resolve_zone)
    if time.year == datetime.min.year:
        raise ValueError("no year")
    return time


def _parse_time_with_utc_offset(text: str, match: re.Match[str], is_day_first: bool) -> datetime:
    """Apply the `match` of _UTC_OFFSET with its ISO sign. dateutil would invert it, by the POSIX convention."""
    offset = timedelta(hours=int(match["hours"]), minutes=int(match["minutes"] or 0))
    if match["sign"] == "-":
        offset = -offset
    remaining_text = text[: match.start()] + text[match.end() :]
    time = _parse_time(remaining_text.strip(), is_day_first)
    if time.tzinfo and time.utcoffset() != offset:
        raise _AmbiguousZoneError(match[0])
    return time.replace(tzinfo=timezone(offset))


def _resolve_zone(name: str | None, offset: int | None) -> timezone | None:
    """Reject an abbreviation without an offset, such as CST. dateutil would resolve it by the machine's zone."""
    if name and offset is None:
        raise _AmbiguousZoneError(name)
    return None if offset is None else timezone(timedelta(seconds=offset))


def add_exif_times(manifest: Manifest) -> Manifest:
    """Fill empty `time` cells and their `camera` from EXIF, and report how many times are missing or equal."""
    rows = manifest.rows.assign(camera=manifest.rows.get("camera", ""))
    lacks_time = rows["time"] == ""
    if lacks_time.any() and not manifest.read_arrays:
        captures = _read_captures(manifest.select_rows(lacks_time))
        rows.loc[lacks_time, "time"] = captures["time"].to_numpy()
        cameras = rows["camera"][lacks_time]
        rows.loc[lacks_time, "camera"] = np.where(cameras == "", captures["camera"], cameras)
    times = rows["time"][rows["time"] != ""]
    if not times.empty:
        logger.info(
            f"{len(times):,} images have a capture time and {len(rows) - len(times):,} have none; "
            f"{times.duplicated(keep=False).sum():,} have the same time as another image."
        )
        _report_mixed_zones(rows["time"], is_from_exif=lacks_time)
    return replace(manifest, rows=rows)


def _read_captures(manifest: Manifest) -> pd.DataFrame:
    """Return one row of `CaptureMetadata` fields per image. A `time` with a known offset is converted to UTC."""
    records = list(map_images(read_exif_metadata, manifest))
    captures = pd.DataFrame(records, columns=CaptureMetadata._fields, dtype=str)
    burst_ids = pd.Series(assign_burst_ids(captures))  # by local time, which all frames have
    _clear_batch_export_times(captures, burst_ids)
    for tag in ("DateTimeDigitized", "DateTime"):
        if image_count := (captures["tag"] == tag).sum():
            logger.info(f"{image_count:,} images have no valid EXIF DateTimeOriginal, so their {tag} is used.")
    for index, offset in _infer_offsets(captures, burst_ids).dropna().items():
        with suppress(OverflowError):  # year 1 or 9999
            captures.at[index, "time"] = _format_time(datetime.fromisoformat(captures.at[index, "time"] + offset))
    return captures


def _clear_batch_export_times(captures: pd.DataFrame, burst_ids: pd.Series) -> None:
    """DateTime is a modification time, so a batch export would otherwise merge a data set into one burst."""
    is_modification_time = captures["tag"] == "DateTime"
    burst_sizes = is_modification_time.groupby(burst_ids).transform("sum").where(burst_ids >= 0, 0)
    is_exported = is_modification_time & (burst_sizes >= _MIN_BATCH_EXPORT_SIZE) & (2 * burst_sizes > len(captures))
    if is_exported.any():
        logger.info(
            f"Ignoring the EXIF DateTime of {is_exported.sum():,} of {len(captures):,} images: the values are at most "
            f"{_MAX_BURST_GAP_SECONDS} seconds apart, as after a batch export. If the images are related, give them a "
            "`group`."
        )
        captures.loc[is_exported, :] = ""


def _infer_offsets(captures: pd.DataFrame, burst_ids: pd.Series) -> pd.Series:
    """Return each image's UTC offset or NaN. A frame without one gets its burst's, so that the burst stays intact."""
    offsets = captures["offset"].where(captures["offset"] != "")
    burst_offsets = offsets.groupby(burst_ids).transform("first")
    is_inferred = offsets.isna() & burst_offsets.notna() & (burst_ids >= 0) & (captures["time"] != "")
    if is_inferred.any():
        logger.info(
            f"{is_inferred.sum():,} images have no EXIF time offset and use that of another frame of their burst."
        )
    return offsets.mask(is_inferred, burst_offsets)


def _report_mixed_zones(times: pd.Series, is_from_exif: pd.Series) -> None:
    has_zone = times.str.endswith("+00:00")
    lacks_zone = (times != "") & ~has_zone
    if has_zone.any() and lacks_zone.any():
        logger.info(
            f"{has_zone.sum():,} capture times have a time zone ({(has_zone & is_from_exif).sum():,} from EXIF) and "
            f"{lacks_zone.sum():,} have none ({(lacks_zone & is_from_exif).sum():,} from EXIF). Those without one are "
            "read as UTC, so their order and bursts may be wrong. Give all times an offset in a `time` column."
        )


def parse_timestamps(rows: pd.DataFrame) -> np.ndarray:
    """Return the `time` column as datetime64[us] in UTC, with NaT for "". A time without a zone is read as UTC."""
    return pd.to_datetime(rows["time"], format="ISO8601", utc=True).to_numpy("datetime64[us]")


def assign_burst_ids(rows: pd.DataFrame) -> np.ndarray:
    """Return each row's burst id, from 1, or -1 if it has no time of day.

    A burst is a series of frames from one `camera`, each at most 30 seconds after the previous one.
    """
    frames = pd.DataFrame({"camera": np.asarray(rows.get("camera", "")), "time": parse_timestamps(rows)})
    frames = frames.dropna().sort_values(["camera", "time"], kind="stable")
    follows_gap = frames["time"].diff().dt.total_seconds() > _MAX_BURST_GAP_SECONDS
    is_new_camera = frames["camera"] != frames["camera"].shift()
    starts_burst = follows_gap | is_new_camera
    # Midnight means a date without a time of day, unless it falls within a burst.
    is_not_midnight = frames["time"] != frames["time"].dt.normalize()
    has_time_of_day = is_not_midnight.groupby(starts_burst.cumsum()).transform("any")
    burst_ids = starts_burst[has_time_of_day].cumsum()
    return burst_ids.reindex(range(len(rows)), fill_value=-1).to_numpy()
