"""Capture time and camera from an image's EXIF tags. Worker processes import this, so it avoids pandas."""

import re
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from PIL.ExifTags import IFD, Base

from rcl_core.data.decoding import open_image

# Each time tag with its UTC offset tag, in order of precedence.
_TIME_TAGS = (
    (Base.DateTimeOriginal, Base.OffsetTimeOriginal),
    (Base.DateTimeDigitized, Base.OffsetTimeDigitized),
    (Base.DateTime, Base.OffsetTime),
)
_TIMESTAMP = re.compile(r"(\d{4})[:/-](\d\d)[:/-](\d\d)[ T](\d\d:\d\d:\d\d)")
_OFFSET = re.compile(r"[+-](?:0\d|1[0-4]):?[0-5]\d")


class CaptureMetadata(NamedTuple):
    """A field is "" if it is unknown."""

    time: str = ""  # the camera's local time, in ISO 8601
    offset: str = ""  # from UTC, such as +02:00
    camera: str = ""
    tag: str = ""  # the name of the tag that `time` was read from


def read_exif_metadata(path: str) -> CaptureMetadata:
    """Read the first valid time tag. Damaged files are reported when they are decoded."""
    with suppress(Exception), open_image(path) as image:
        if image.format != "PNG" or "exif" in image.info:  # Pillow would decode the entire PNG to search for it
            exif = image.getexif()
            tags = {**exif, **exif.get_ifd(IFD.Exif)}
            camera = " ".join(str(tags.get(tag)) for tag in (Base.Make, Base.Model, Base.BodySerialNumber))
            for time_tag, offset_tag in _TIME_TAGS:
                if time := _parse_timestamp(_decode_text(tags.get(time_tag))):
                    offset = _decode_text(tags.get(offset_tag))
                    return CaptureMetadata(time, offset if _OFFSET.fullmatch(offset) else "", camera, time_tag.name)
    return CaptureMetadata()


def _decode_text(value: object) -> str:
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip("\0 ")


def _parse_timestamp(text: str) -> str:
    """Return "" for an invalid value, such as the blanks or zeros that a camera with an unset clock writes."""
    if match := _TIMESTAMP.match(text):
        with suppress(ValueError):
            return datetime.fromisoformat(match.expand(r"\1-\2-\3T\4")).isoformat()
    return ""
