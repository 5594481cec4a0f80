"""Reading directories, tables, lists and array files."""

import csv
import io
import json
import os
import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rcl_core import RclError, index
from rcl_core.data.readers.timestamps import assign_burst_ids
from tests.helpers import invoke_cli, make_image, save_image, save_image_with_exif


def write_images(directory, *paths):
    for image_index, path in enumerate(paths):
        save_image(make_image("a", image_index), directory / path, format="PNG")


def read_column(source, name):
    return index(source).rows[name].tolist()


def test_system_files_are_ignored(tmp_path):
    write_images(tmp_path, "ant/a.jpg", "bee/b, é c.JPEG")
    write_images(tmp_path, "ant/._a.jpg", "__MACOSX/ant/a.jpg", ".ipynb_checkpoints/a.jpg")
    for name in (".DS_Store", "ant/README.txt"):
        (tmp_path / name).write_text("no image")
    rows = index(tmp_path).rows
    assert rows["path"].tolist() == ["ant/a.jpg", "bee/b, é c.JPEG"]
    assert rows["label"].tolist() == ["ant", "bee"]


@pytest.mark.parametrize(
    ("paths", "expected_labels", "expected_splits"),
    [
        (["a.png", "b.png"], ["", ""], ["", ""]),
        (["site/day1/a.png", "site/day2/a.png"], ["", ""], ["", ""]),
        (["ant/a.png", "unlabelled/x/b.png"], ["ant", ""], ["", ""]),
        (["test/ant/a.png", "train/ant/a.png", "train/b.png"], ["ant", "ant", ""], ["test", "train", "train"]),
        (["car/a.png", "train/a.png"], ["car", "train"], ["", ""]),
    ],
)
def test_directory_layout_determines_labels_and_splits(tmp_path, paths, expected_labels, expected_splits):
    write_images(tmp_path, *paths)
    rows = index(tmp_path).rows
    assert rows["label"].tolist() == expected_labels
    assert rows["split"].tolist() == expected_splits


TABLE = "path,label,split\na b.png,NA,train\nd/é.png,007,test\nc.png,,\n"
TABLE_VARIANTS = {
    "bom_and_crlf": ("\ufeff" + TABLE.replace("\n", "\r\n")).encode(),
    "semicolons": ("sep=;\n" + TABLE.replace(",", ";")).encode(),
    "utf16_tabs": TABLE.replace(",", "\t").encode("utf-16"),
    "title_and_empty_cells": ("My photos,,\n,,\n" + TABLE.replace("\n", ",,\n,,\n")).encode(),
    "spaces_and_capitals": "Path , label, split\na b.png, NA, train\n.\\d\\é.png, 007, Test\nc.png, , \n".encode(),
    "decomposed_accents": unicodedata.normalize("NFD", TABLE).encode(),
    "repeated_table": (TABLE * 2).encode(),
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variants_give_the_same_rows(tmp_path, variant):
    write_images(tmp_path, "a b.png", "d/é.png", "c.png")
    (tmp_path / "table.csv").write_bytes(TABLE_VARIANTS[variant])
    rows = index(tmp_path / "table.csv").rows[["path", "label", "split"]].to_numpy().tolist()
    assert rows == [["a b.png", "NA", "train"], ["d/é.png", "007", "test"], ["c.png", "", ""]]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"file,label\na.png,x\n", "column named 'path'"),
        (b"path,label\na.png,caf\xe9\n", "not UTF-8"),
        (b"path,label\na.png,x,y\n", "line 2: the row has more cells than the header's 2"),
        (b'path,label\na.png,"x\nb.png,y\n', "line 3: a cell spans more than one line"),
        (b"path,label\na.png,x\na.png,y\n", "line 3: a.png is already listed"),
        (b"path,label\n,x\n", "line 2: the path is empty"),
        (b"path\na.png\nmissing.png\n", "1 of the 2 files .* 'missing.png'"),
        (b"path,split\na.png,tset\n", "line 2: .*Did you mean 'test'"),
        (b"path,time\na.png,01/02/2024\n", "line 2: the order of day and month .* is ambiguous"),
        (b"path,time\na.png,45321.5\n", "line 2: cannot parse '45321.5' as a time"),
        (b"path,time\na.png,14:30\n", "cannot parse '14:30' as a time"),
        (b"path,label\n", "Found 0 images"),
    ],
)
def test_invalid_table_is_rejected_with_the_cause(tmp_path, content, expected_message):
    write_images(tmp_path, "a.png", "b.png")
    (tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(RclError, match=expected_message):
        index(tmp_path / "table.csv")


@pytest.mark.parametrize(
    ("first_time", "second_time"),
    [
        ("2024-02-01 15:04", "2024:03:31 00:00:00"),
        ("01/02/2024 15:04", "31/03/2024"),
        ("2/1/24 3:04 PM", "3/31/24"),
        ("01.02.2024 15:04", "31.03.2024"),
        ("1 Feb 2024, 15:04", "March 31, 2024"),
    ],
)
def test_date_order_is_inferred_from_the_entire_column(tmp_path, first_time, second_time):
    write_images(tmp_path, "a.png", "b.png")
    (tmp_path / "table.tsv").write_text(f"path\ttime\na.png\t{first_time}\nb.png\t{second_time}\n")
    assert read_column(tmp_path / "table.tsv", "time") == ["2024-02-01T15:04:00", "2024-03-31T00:00:00"]


@pytest.fixture(scope="module")
def exif_directory(tmp_path_factory):
    """Four photos with EXIF times from two cameras, and one that has only a file modification time."""
    directory = tmp_path_factory.mktemp("exif")
    captures = [("a", "10:00:09", "X"), ("b", "10:00:09", "X"), ("c", "10:00:00", "Y"), ("d", "11:00:00", "X")]
    for name, time, camera in captures:
        save_image_with_exif(make_image("a", 0), directory / f"{name}.jpg", f"2024:05:01 {time}", camera)
    write_images(directory, "e.png")
    os.utime(directory / "e.png", (1e9, 1e9))
    return directory


def test_time_is_read_from_exif_only(exif_directory):
    assert read_column(exif_directory, "time")[3:] == ["2024-05-01T11:00:00", ""]


def test_missing_and_equal_times_are_counted(exif_directory, capsys):
    index(exif_directory)
    assert "4 images have a capture time and 1 have none; 2 have the same time" in capsys.readouterr().out


def test_bursts_are_separated_by_camera_and_time(exif_directory):
    assert assign_burst_ids(index(exif_directory).rows).tolist() == [1, 1, 3, 2, -1]


def test_whitespace_in_labels_is_normalized(tmp_path):
    write_images(tmp_path, "a.png", "b.png")
    (tmp_path / "table.csv").write_text("path,label\na.png,red fox\nb.png,red\xa0 fox\n")
    assert read_column(tmp_path / "table.csv", "label") == ["red fox", "red fox"]


def test_list_allows_spaces_in_paths_and_labels(tmp_path):
    write_images(tmp_path, "x/a b.JPEG", "x/c.jpg")
    (tmp_path / "list.txt").write_text("x/a b.JPEG 10\r\n\r\nx/c.jpg\tsea lion\r\n")
    assert read_column(tmp_path / "list.txt", "label") == ["10", "sea lion"]


def test_json_annotations_are_matched_by_image_id(tmp_path):
    write_images(tmp_path, "x/a b.JPEG", "x/c.jpg")
    images = [{"id": 9, "file_name": "x/a b.JPEG"}, {"id": 4, "file_name": "x/c.jpg"}]
    annotations = [{"image_id": 4, "category_id": 0}, {"image_id": 9, "category_id": 71}]
    (tmp_path / "annotations.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    assert read_column(tmp_path / "annotations.json", "label") == ["71", "0"]


def test_json_with_another_schema_is_rejected(tmp_path):
    (tmp_path / "annotations.json").write_text("[1]")
    with pytest.raises(RclError, match="not iNaturalist JSON"):
        index(tmp_path / "annotations.json")


def test_npz_labels_index_the_class_names(tmp_path):
    np.savez(tmp_path / "images.npz", images=np.zeros((2, 8, 8), np.uint8), labels=[1, -1], classes=["no", "yes"])
    assert read_column(tmp_path / "images.npz", "label") == ["yes", ""]


def test_npz_with_pickled_objects_is_rejected(tmp_path):
    np.savez(tmp_path / "images.npz", images=np.array([print], object))
    with pytest.raises(RclError, match="numeric or string arrays"):
        index(tmp_path / "images.npz")


LABELS = st.text("aé<,;\"'=+$ 1#", min_size=1).map(lambda text: " ".join(text.split()).lstrip("'"))


@given(st.lists(LABELS, min_size=2, max_size=2))
def test_index_output_round_trips_as_a_source(tmp_path_factory, labels):
    directory = tmp_path_factory.mktemp("source")
    paths = ["a, b.png", "=c.png"]
    write_images(directory, *paths)
    pd.DataFrame({"path": paths, "label": labels}).to_csv(directory / "table.csv", index=False)

    output = invoke_cli("index", directory / "table.csv").stdout
    header, *rows = csv.reader(io.StringIO(output))
    assert header == ["path", "label", "time", "group", "split"]
    assert not any(row[1].startswith("=") for row in rows)

    output_file = tmp_path_factory.mktemp("output") / "table.csv"
    output_file.write_text(output)
    assert read_column(output_file, "label") == [label.strip() for label in labels]
