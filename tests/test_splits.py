"""Duplicates, groups and bursts never cross a split."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rcl_core import RclError, index
from rcl_core.data.datasets.custom import load_custom_datasets
from rcl_core.data.splits import split_images
from rcl_core.data.store import load_images
from rcl_core.preprocessing import Preprocessing
from tests.helpers import make_image, save_image, save_image_with_exif, write_photos


def load_splits(source, **options):
    return load_custom_datasets(source, Preprocessing(16), **options)


def count_labels(images):
    return images.rows["label"].value_counts().to_dict()


def get_set_sizes(datasets):
    return [len(datasets.long_tailed), len(datasets.validation), len(datasets.test)]


def test_each_held_out_set_is_a_fifth_of_each_labelled_class(tmp_path):
    datasets = load_splits(write_photos(tmp_path, {"a": 20, "b": 5, "c": 2, "unlabelled": 9}))
    assert list(datasets) == ["long_tailed", "validation", "test"]
    assert count_labels(datasets.long_tailed) == {"a": 12, "b": 3, "c": 2, "": 9}
    assert count_labels(datasets.validation) == {"a": 4, "b": 1}
    assert count_labels(datasets.test) == {"a": 4, "b": 1}


def add_random_copies_and_groups(images, seed):
    """Append 6 copies, and put about 40% of the images into 12 groups."""
    rng = np.random.default_rng(seed)
    images = images.select_subset(np.r_[np.arange(len(images)), rng.integers(0, len(images), 6)])
    has_group = rng.random(len(images)) < 0.4
    groups = np.where(has_group, rng.integers(0, 12, len(images)).astype(str), "")
    return replace(images, rows=images.rows.assign(group=groups))


@given(st.integers(0, 10**6))
def test_no_copy_or_group_crosses_a_split(images, seed):
    images = add_random_copies_and_groups(images, seed)
    digests = [digest.hex() for digest in images.digests]
    rows = split_images(images).assign(digest=digests, declared_group=images.rows["group"].to_numpy())
    assert set(rows["split"]) == {"train", "val", "test"}
    assert rows.groupby("digest")["split"].nunique().max() == 1
    assert rows.query("declared_group != ''").groupby("declared_group")["split"].nunique().max() == 1


@given(st.integers(0, 10**6))
def test_split_is_independent_of_image_order(images, seed):
    images = add_random_copies_and_groups(images, seed)
    reversed_images = images.select_subset(np.arange(len(images))[::-1])
    assert split_images(reversed_images)["split"].tolist()[::-1] == split_images(images)["split"].tolist()


def test_no_burst_crosses_a_split(tmp_path):
    for image_index in range(60):
        label = "a" if image_index < 30 else "b"
        burst, frame = divmod(image_index, 3)
        timestamp = f"2024:05:01 10:{2 * burst:02}:{frame:02}"
        save_image_with_exif(make_image(label, image_index), tmp_path / label / f"{burst}-{frame}.jpg", timestamp, "X")
    bursts_by_set = []
    for images in load_splits(tmp_path).values():
        bursts_by_set.append({path.partition("-")[0] for path in images.rows["path"]})
    assert [len(bursts) for bursts in bursts_by_set] == [12, 4, 4]
    assert len(set.union(*bursts_by_set)) == 20


def test_copy_of_a_declared_test_image_is_excluded_from_training(tmp_path, capsys):
    write_photos(tmp_path / "train", {"a": 10, "b": 10, "c": 10})
    write_photos(tmp_path / "test", {"a": 3, "c": 3}, first=50)
    shutil.copy(tmp_path / "test/a/050.png", tmp_path / "train/b/copy.png")
    assert get_set_sizes(load_splits(tmp_path)) == [24, 6, 6]
    assert "train/b/copy.png" in capsys.readouterr().out


def test_test_class_without_training_images_is_rejected(tmp_path):
    write_photos(tmp_path / "train", {"a": 5, "b": 5})
    write_photos(tmp_path / "test", {"a": 1, "zebra": 1}, first=50)
    with pytest.raises(RclError, match="training images lack: 'zebra'"):
        load_splits(tmp_path)


def test_unlabelled_source_is_used_entirely_for_training(tmp_path):
    datasets = load_splits(write_photos(tmp_path, {"site/day1": 4, "site/day2": 4}))
    assert not datasets.has_evaluation_labels
    assert len(datasets.long_tailed) == 8


def test_single_group_cannot_be_split(images):
    with pytest.raises(RclError, match="No test set can be held out"):
        split_images(replace(images, rows=images.rows.assign(group="camera 1")))


def darken_image(image):
    return image.point(lambda value: 0.7 * value)


@pytest.fixture(scope="module")
def duplicated_images(tmp_path_factory):
    """40 scenes in two classes, each as an original, a darker JPEG and a smaller JPEG."""
    directory = tmp_path_factory.mktemp("duplicates")
    for scene in range(40):
        label = "ab"[scene % 2]
        original = make_image(label, scene, (96, 96))
        save_image(original, directory / label / f"{scene}-original.png")
        save_image(darken_image(original), directory / label / f"{scene}-darker.jpg")
        save_image(original.resize((48, 48)), directory / label / f"{scene}-smaller.jpg")
    images = load_images(index(directory), Preprocessing(32))
    scenes = images.rows["path"].str.extract(r"(\d+)-")[0].astype(int)
    return replace(images, rows=images.rows.assign(scene=scenes))


def test_no_near_duplicate_crosses_a_split(duplicated_images):
    rows = split_images(duplicated_images)
    assert rows["split"].value_counts().to_dict() == {"train": 72, "val": 24, "test": 24}
    assert (rows.groupby("scene")[["split", "group", "duplicate_group"]].nunique() == 1).all(axis=None)
    assert not rows["overlaps_training"].any()


def test_near_duplicates_are_counted(duplicated_images, capsys):
    split_images(duplicated_images)
    assert "120 of 120 images are copies or near-duplicates, in 40 groups" in capsys.readouterr().out


def test_ignore_policy_reports_near_duplicates_that_cross_a_split(duplicated_images, capsys):
    rows = split_images(duplicated_images, near_duplicates="ignore")
    assert rows["group"].tolist() == [digest.hex() for digest in duplicated_images.digests]
    training_scenes = rows["scene"][rows["split"] == "train"]
    overlap_count = rows["scene"][rows["split"] != "train"].isin(training_scenes).sum()
    assert overlap_count > 0
    assert f"{overlap_count} of 48 held-out images have a near-duplicate in training" in capsys.readouterr().out


def test_the_policy_changes_nothing_without_near_duplicates(images, capsys):
    assert split_images(images).equals(split_images(images, near_duplicates="ignore"))
    assert "duplicate" not in capsys.readouterr().out


@pytest.mark.parametrize(("policy", "expected_count"), [("group", 20), ("ignore", 21)])
def test_a_declared_test_image_with_a_near_duplicate_in_training_is_marked(tmp_path, policy, expected_count):
    write_photos(tmp_path / "train", {"a": 10, "b": 10})
    write_photos(tmp_path / "val", {"a": 2, "b": 2}, first=30)
    write_photos(tmp_path / "test", {"a": 3, "b": 3}, first=50)
    save_image(darken_image(make_image("a", 50)), tmp_path / "train/a/darker.png")
    datasets = load_splits(tmp_path, near_duplicates=policy)
    assert get_set_sizes(datasets) == [expected_count, 4, 6]
    assert datasets.test.rows.query("overlaps_training")["path"].tolist() == ["test/a/050.png"]


def test_near_duplicates_that_connect_all_sites_are_excluded(duplicated_images):
    rows = duplicated_images.rows
    is_at_next_site = rows["path"].str.contains("darker") & (rows["scene"] % 4 == 0)
    sites = (rows["scene"] // 4 + is_at_next_site) % 10
    rows = split_images(replace(duplicated_images, rows=rows.assign(group=sites.astype(str), site=sites)))
    used_rows = rows[rows["split"] != ""]
    assert set(used_rows["split"]) == {"train", "val", "test"}
    assert len(used_rows) >= 104
    assert used_rows.groupby("site")["split"].nunique().max() == 1
    assert used_rows.groupby("scene")["split"].nunique().max() == 1


def test_exact_copies_of_a_blank_image_have_a_duplicate_group(tmp_path):
    for name, level in (("a", 10), ("b", 10), ("c", 11)):
        save_image(Image.new("L", (16, 16), level), tmp_path / f"{name}.png")
    rows = split_images(load_images(index(tmp_path), Preprocessing(16)))
    assert rows["duplicate_group"].tolist() == [0, 0, -1]


def test_the_error_names_the_setting_when_near_duplicates_prevent_a_split(duplicated_images):
    with pytest.raises(RclError, match=r"6 images are copies or near-duplicates; data\.near_duplicates=ignore"):
        split_images(duplicated_images.select_subset(duplicated_images.rows["scene"] < 2))
