"""Label and group values in tables, lists and arrays."""

import numpy as np
import pytest

from rcl_core import RclError, index
from tests.helpers import make_image, save_image


def read_values(directory, values, file_type="csv", column="label"):
    """Write `values` as `column` of a source, and return what `index` reads."""
    file = directory / f"source.{file_type}"
    if file_type == "npz":
        np.savez(file, images=np.zeros((len(values), 8, 8), np.uint8), labels=values)
    else:
        lines = [f"path,{column}\n"] if file_type == "csv" else []
        separator = "," if file_type == "csv" else " "
        for image_index, value in enumerate(values):
            save_image(make_image("a", image_index), directory / f"{image_index}.png")
            lines.append(f"{image_index}.png{separator}{value}\n")
        file.write_text("".join(lines))
    return index(file).rows[column].tolist()


@pytest.mark.parametrize("file_type", ["csv", "txt", "npz"])
def test_numeric_labels_are_normalized(tmp_path, capsys, file_type):
    values = ["-1", "-1.0", "1", "1.0", "1.00", "10", "1.5", "007", "v1.0", "1.000e+01", "1E02"]
    assert read_values(tmp_path, values, file_type) == ["", "", "1", "1", "1", "10", "1.5", "007", "v1.0", "10", "1E02"]
    assert "have label -1 and are read as unlabelled" in capsys.readouterr().out


@pytest.mark.parametrize("file_type", ["csv", "txt", "npz"])
@pytest.mark.parametrize("marker", ["NA", "N/A", "NaN", "null", "None"])
def test_missing_value_marker_is_a_reported_class(tmp_path, capsys, file_type, marker):
    assert read_values(tmp_path, ["fox", marker, marker], file_type) == ["fox", marker, marker]
    assert f"read as a class: '{marker}' (2 images)" in capsys.readouterr().out


def test_groups_are_normalized_and_never_dropped(tmp_path, capsys):
    assert read_values(tmp_path, ["1", "1.0", "NA", "NA", "-1.0"], column="group") == ["1", "1", "NA", "NA", "-1"]
    assert "read as one group: 'NA' (2 images), '-1' (1 images)" in capsys.readouterr().out


def test_integral_float_labels_are_read_as_integers(tmp_path):
    assert read_values(tmp_path, [1.0, -1.0, np.nan, 0.0], "npz") == ["1", "", "", "0"]


def test_fractional_float_label_is_rejected(tmp_path):
    with pytest.raises(RclError, match=r"contains 0\.5"):
        read_values(tmp_path, [1.0, 0.5], "npz")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["0 17", "0 18"], "line 1: .*extra column, '17'"),
        (["0", "1 0.5 0.25"], "line 2: .*extra column, '0.5 0.25'"),
        (["red fox\tnorth", "deer\tsouth"], "extra column, 'north'"),
        (["red fox 17", "red fox 18", "deer 19"], "extra column, '17'"),
        (["0 north", "0 south", "1 north"], "extra column, 'north'"),
        (["fox train", "deer test"], "extra column, 'train'"),
        (["1.png", "0.png"], "'1.png' is a file path"),
        (["masks/0.png 3"], "'masks/0.png' is a file path"),
        (["masks/0.npy", "masks/1.npy"], "'masks/0.npy' is a file path"),
    ],
)
def test_extra_column_in_a_list_is_named(tmp_path, values, expected):
    with pytest.raises(RclError, match=expected):
        read_values(tmp_path, values, "txt")


@pytest.mark.parametrize(
    "values",
    [
        ["red fox", "roe deer", "arctic fox"],
        ["grade 1", "grade 2"],
        ["Boeing 737", "Boeing 747", "Concorde"],
        ["freight train", "sports car"],
        ["\tBoeing 737", "\tBoeing 747", "\tCessna 172"],
    ],
)
def test_labels_with_spaces_are_kept(tmp_path, values):
    assert read_values(tmp_path, values, "txt") == [value.strip() for value in values]


def test_file_name_with_two_suffixes_is_not_a_path_pair(tmp_path):
    save_image(make_image("a", 0), tmp_path / "a.jpg copy.png")
    (tmp_path / "list.txt").write_text("a.jpg copy.png fox\n")
    assert index(tmp_path / "list.txt").rows["label"].tolist() == ["fox"]
