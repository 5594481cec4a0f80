"""EXIF time tags, UTC offsets and time zones."""

import time

import pandas as pd
import pytest
from PIL import Image
from PIL.ExifTags import IFD, Base

from rcl_core import RclError, index
from rcl_core.data.readers.timestamps import assign_burst_ids, normalize_times
from tests.helpers import invoke_cli, make_image, save_image

TIME_TAGS = {
    "DateTimeOriginal": "2024:03:01 08:00:00",
    "DateTimeDigitized": "2024:03:02 08:00:00",
    "DateTime": "2024:03:03 08:00:00",
}
OFFSET_TAGS = {"OffsetTimeOriginal": "+01:00", "OffsetTimeDigitized": "-02:00", "OffsetTime": "+05:30"}


def write_photo(path, **tags):
    exif = Image.Exif()
    for name, value in tags.items():
        tag_directory = exif if name in ("DateTime", "Model") else exif.get_ifd(IFD.Exif)
        tag_directory[Base[name]] = value
    save_image(make_image("a", 0), path, exif=exif)


def parse_time(text):
    return normalize_times("table.csv", pd.Series([text], [2], dtype=str)).item()


@pytest.mark.parametrize(
    "invalid_value", [None, "", "0000:00:00 00:00:00", "    :  :     :  :  ", "2024:13:45 08:00:00"]
)
@pytest.mark.parametrize(
    ("invalid_count", "expected"),
    [(0, "2024-03-01T07:00:00+00:00"), (1, "2024-03-02T10:00:00+00:00"), (2, "2024-03-03T02:30:00+00:00"), (3, "")],
)
def test_first_valid_time_tag_is_used_with_its_offset(tmp_path, invalid_value, invalid_count, expected):
    invalid_tags = dict.fromkeys(list(TIME_TAGS)[:invalid_count], invalid_value)
    tags = TIME_TAGS | OFFSET_TAGS | invalid_tags
    write_photo(tmp_path / "a.jpg", **{name: value for name, value in tags.items() if value is not None})
    assert index(tmp_path).rows["time"].tolist() == [expected]


@pytest.mark.parametrize("offset", ["   :  ", "", "+99:00"])
def test_invalid_offset_is_ignored(tmp_path, offset):
    write_photo(tmp_path / "a.jpg", **TIME_TAGS, OffsetTimeOriginal=offset, OffsetTime="+05:00")
    assert index(tmp_path).rows["time"].tolist() == ["2024-03-01T08:00:00"]


@pytest.mark.parametrize("hour", ["08", "02", "00"])  # the last two start at midnight: UTC, then local
def test_burst_with_partial_offsets_is_one_burst(tmp_path, hour):
    for second, tags in enumerate(({}, {"OffsetTimeDigitized": "+02:00"}, {})):
        write_photo(tmp_path / f"{second}.jpg", DateTimeDigitized=f"2024:03:01 {hour}:00:0{second}", **tags)
    assert assign_burst_ids(index(tmp_path).rows).tolist() == [1, 1, 1]
    (tmp_path / "table.csv").write_text(invoke_cli("index", tmp_path).stdout)
    assert assign_burst_ids(index(tmp_path / "table.csv").rows).tolist() == [1, 1, 1]


def test_dates_without_a_time_of_day_are_not_bursts():
    times = ["2024-03-01T00:00:00", "2024-03-01T00:00:00", "2024-03-01T09:00:00", ""]
    assert assign_burst_ids(pd.DataFrame({"time": times})).tolist() == [-1, -1, 1, -1]


@pytest.mark.parametrize(("tag", "expected"), [("DateTime", -1), ("DateTimeOriginal", 1)])
def test_modification_times_of_a_batch_export_are_not_a_burst(tmp_path, capsys, tag, expected):
    for second in range(24):
        write_photo(tmp_path / f"{second}.jpg", **{tag: f"2024:03:01 08:00:{second:02}"})
    assert set(assign_burst_ids(index(tmp_path).rows)) == {expected}
    assert ("Ignoring the EXIF DateTime of 24 of 24" in capsys.readouterr().out) == (tag == "DateTime")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024-03-31 14:30 GMT+2", "12:30"),
        ("2024-03-31 14:30:00 UTC+02:00", "12:30"),
        ("2024-03-31T14:30:00GMT+02", "12:30"),
        ("2024-03-31 14:30 gmt +2", "12:30"),
        ("2024-03-31 14:30 (UTC+02:00)", "12:30"),
        ("2024-03-31 14:30 GMT-5", "19:30"),
        ("2024-03-31 14:30 UTC\N{MINUS SIGN}03:30", "18:00"),
        ("2024-03-31 14:30 GMT+0530", "09:00"),
        ("2024-03-31 14:30 GMT+530", "09:00"),
        ("31/03/2024 2:30 PM GMT+5:30", "09:00"),
        ("3/31/2024 2:30 PM +02:00", "12:30"),
        ("Sun Mar 31 2024 14:30:00 GMT+0200 (Central European Summer Time)", "12:30"),
        ("Sun Mar 31 2024 14:30:00 GMT+0200 (GMT+02:00)", "12:30"),
        ("Sun Mar 31 14:30:00 GMT+02:00 2024", "12:30"),
        ("Sun, 31 Mar 2024 14:30:00 GMT", "14:30"),
        ("2024-03-31 14:30 UTC", "14:30"),
    ],
)
def test_utc_offset_has_the_iso_sign(text, expected):
    assert parse_time(text) == f"2024-03-31T{expected}:00+00:00"


@pytest.fixture(params=["UTC0", "CST6CDT", "CST-8", "GMT0BST"])
def local_zone(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", request.param)
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize("zone", ["CST", "BST", "EST+5", "Etc/GMT+2", "GMT+5.5"])
def test_ambiguous_zone_is_rejected_in_every_local_zone(local_zone, zone):
    with pytest.raises(RclError, match=r"line 2: .* time zone .* is ambiguous"):
        parse_time(f"2024-07-01 14:30 {zone}")
    assert parse_time("2024-07-01 14:30 GMT") == "2024-07-01T14:30:00+00:00"


@pytest.mark.parametrize(
    ("cells", "exif_counts"),
    [(("2024-03-01 08:00Z", "2024-03-01 09:00"), (0, 0)), (("", ""), (1, 1)), (("2024-03-01 08:00Z", ""), (0, 1))],
)
def test_mixed_zones_are_counted(tmp_path, capsys, cells, exif_counts):
    write_photo(tmp_path / "a.jpg", DateTimeOriginal="2024:03:01 08:00:00", OffsetTimeOriginal="+02:00")
    write_photo(tmp_path / "b.jpg", DateTimeOriginal="2024:03:02 08:00:00")
    (tmp_path / "table.csv").write_text("path,time\na.jpg,{}\nb.jpg,{}\n".format(*cells))
    index(tmp_path / "table.csv")
    expected = "1 capture times have a time zone ({} from EXIF) and 1 have none ({} from EXIF)".format(*exif_counts)
    assert expected in capsys.readouterr().out
