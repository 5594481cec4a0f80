"""COCO Camera Traps and iNaturalist annotation files."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rcl_core import RclError, index
from rcl_core.data.datasets.custom import load_custom_datasets
from rcl_core.data.readers.timestamps import assign_burst_ids
from rcl_core.preprocessing import Preprocessing
from tests.helpers import invoke_cli, make_image, save_image

CATEGORIES = [{"id": 0, "name": "empty"}, {"id": 1, "name": "red fox"}]


def write_annotations(directory, images, categories=CATEGORIES, first_index=0):
    """Each item of `images` has an image's fields and its `category_ids`. Image i is named `first_index` + i."""
    content = {"images": [], "annotations": [], "categories": categories}
    for image_id, fields in enumerate(map(dict, images), start=first_index):
        save_image(make_image("a", image_id), directory / f"{image_id}.png")
        for category_id in fields.pop("category_ids", [0]):
            content["annotations"].append({"image_id": image_id, "category_id": category_id})
        content["images"].append({"id": image_id, "file_name": f"{image_id}.png", **fields})
    file = directory / "annotations.json"
    file.write_text(json.dumps(content))
    return file


def make_sequences(sequence_ids, location_count):
    """Return two frames per sequence. Consecutive sequences alternate classes, and pairs of them share a location."""
    images = []
    for sequence_id in sequence_ids:
        fields = {"seq_id": sequence_id, "category_ids": [sequence_id % 2]}
        images.append(fields | {"location": None})  # inferred from the other frame
        images.append(fields | {"location": sequence_id // 2 % location_count})
    return images


def get_image_ids(*datasets):
    return {int(path.removesuffix(".png")) for images in datasets for path in images.rows["path"]}


@pytest.mark.parametrize(("location_count", "expected_group_count"), [(1, 20), (2, 20), (5, 5)])
def test_no_sequence_crosses_a_split(tmp_path, location_count, expected_group_count):
    file = write_annotations(tmp_path, make_sequences(range(20), location_count))
    assert index(file).rows["group"].nunique() == expected_group_count
    datasets = load_custom_datasets(file, Preprocessing(32))
    sequences_by_set = [{image_id // 2 for image_id in get_image_ids(images)} for images in datasets.values()]
    assert len(sequences_by_set) == 3
    assert sum(map(len, sequences_by_set)) == 20


def write_index_table(file):
    table_file = file.with_suffix(".csv")
    table_file.write_text(invoke_cli("index", file).stdout)
    return table_file


@pytest.mark.parametrize("location_count", [1, 2, 5])
def test_index_output_preserves_labels_and_groups(tmp_path, location_count):
    file = write_annotations(tmp_path, make_sequences(range(20), location_count))
    expected = index(file).rows[["label", "group"]]
    assert index(write_index_table(file)).rows[["label", "group"]].equals(expected)


def write_train_and_test(directory, train_images, test_images):
    """Training images are named from 0 and test images from 100."""
    train_file = write_annotations(directory / "train", train_images)
    test_file = write_annotations(directory / "test", test_images, first_index=100)
    return train_file, test_file


@pytest.mark.parametrize("test_location_count", [2, 5, 6])
def test_locations_shared_with_a_declared_test_set_exclude_no_image(tmp_path, capsys, test_location_count):
    train_file, test_file = write_train_and_test(
        tmp_path, make_sequences(range(20), 5), make_sequences(range(60, 84), test_location_count)
    )
    datasets = load_custom_datasets(train_file, Preprocessing(32), test_file)
    assert get_image_ids(datasets.long_tailed, datasets.validation) == set(range(40))
    assert len(datasets.test) == 48
    assert set(datasets.long_tailed.rows["camera"]).isdisjoint(datasets.validation.rows["camera"])
    expected = f"{min(5, test_location_count)} of {test_location_count} test locations are also training locations"
    assert expected in capsys.readouterr().out


def test_declared_test_set_excludes_only_its_sequences_bursts_and_duplicates(tmp_path):
    train_images = make_sequences(range(40), 5)
    test_images = make_sequences([0, *range(61, 80)], 5)  # sequence 0 is training images 0 and 1
    train_images[2]["datetime"] = "2024-03-01 08:00:00"
    test_images[2]["datetime"] = "2024-03-01 08:00:05"  # at the same location
    train_file, test_file = write_train_and_test(tmp_path, train_images, test_images)
    shutil.copy(tmp_path / "test/110.png", tmp_path / "train/4.png")
    datasets = load_custom_datasets(train_file, Preprocessing(32), test_file)
    assert get_image_ids(datasets.long_tailed, datasets.validation) == set(range(6, 80))
    assert len(datasets.test) == 40


def test_table_group_shared_with_a_declared_test_set_excludes_its_images(tmp_path):
    files = write_train_and_test(tmp_path, make_sequences(range(20), 5), make_sequences(range(60, 80), 5))
    train_table, test_table = map(write_index_table, files)
    with pytest.raises(RclError, match="No training image remains"):
        load_custom_datasets(train_table, Preprocessing(32), test_table)


@given(st.lists(st.tuples(st.integers(0, 12), st.none() | st.integers(0, 12)), min_size=1, max_size=25), st.booleans())
def test_frames_of_a_sequence_have_one_group(tmp_path_factory, fields, is_labelled):
    category_ids = [0] if is_labelled else []
    images = [{"seq_id": sequence, "location": location, "category_ids": category_ids} for sequence, location in fields]
    groups = index(write_annotations(tmp_path_factory.mktemp("coco"), images)).rows["group"]
    assert (groups != "").all()
    assert groups.groupby([sequence for sequence, _ in fields]).transform("first").equals(groups)


def test_sequences_link_locations(tmp_path):
    fields = [("a", 0), ("a", "1"), ("b", 1.0), ("b", None), ("c", None), ("unknown", 2), ("unknown", 3), (None, None)]
    images = [{"seq_id": sequence, "location": location, "category_ids": []} for sequence, location in fields]
    file = write_annotations(tmp_path, images)
    assert index(file).rows["group"].tolist() == [*["location 0"] * 4, "sequence c", "location 2", "location 3", ""]


def test_locations_that_each_contain_an_entire_class_are_split_by_sequence(tmp_path, capsys):
    images = [{"seq_id": sequence, "location": sequence % 5, "category_ids": [sequence % 5]} for sequence in range(15)]
    assert index(write_annotations(tmp_path, images, [])).rows["group"].nunique() == 15
    assert "grouped by `seq_id`" in capsys.readouterr().out


@pytest.mark.parametrize("key", ["datetime", "date_captured"])
def test_invalid_time_is_reported_and_ignored(tmp_path, capsys, key):
    file = write_annotations(tmp_path, [{key: value} for value in ("2024:03:01 08:00:00", "11 11", None)])
    assert index(file).rows["time"].tolist() == ["2024-03-01T08:00:00", "", ""]
    assert "Ignoring 1 invalid times" in capsys.readouterr().out


def test_simultaneous_triggers_at_two_locations_are_two_bursts(tmp_path):
    file = write_annotations(tmp_path, [{"location": name, "datetime": "2024-03-01 08:00:00"} for name in "aab"])
    assert assign_burst_ids(index(file).rows).tolist() == [1, 1, 2]


def test_image_with_two_categories_is_unlabelled_and_counted(tmp_path, capsys):
    file = write_annotations(tmp_path, [{"seq_id": "a", "category_ids": ids} for ids in ([1, 1], [0, 1], [0], [])])
    assert index(file).rows["label"].tolist() == ["red fox", "", "empty", ""]
    assert f"1 images in {file} have more than one category" in capsys.readouterr().out


def test_undefined_category_is_named(tmp_path):
    with pytest.raises(RclError, match="`category_id`, 7, is not in `categories`"):
        index(write_annotations(tmp_path, [{"seq_id": "a", "category_ids": [7]}]))


@pytest.mark.parametrize(
    ("fields", "category"),
    [
        ({"rights_holder": "x"}, {"name": "5721"}),
        ({"date": "2020-05-01 08:00:00+00:00", "location_uncertainty": 5}, {"name": "Vulpes vulpes"}),
        ({"date_captured": "2020-05-01 08:00:00"}, {"name": "fox", "supercategory": "animal"}),
    ],
    ids=["inaturalist_2018", "inaturalist_2021", "generic_coco"],
)
def test_other_coco_files_use_only_category_ids(tmp_path, fields, category):
    rows = index(write_annotations(tmp_path, [fields], [{"id": 0, **category}])).rows
    assert rows[["label", "time", "group"]].to_numpy().tolist() == [["0", "", ""]]
