"""Building, reusing and reading the store of decoded images."""

import gc
import pickle
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from rcl_core import RclError, index, pretrain
from rcl_core.data import store
from rcl_core.data.store import load_images
from rcl_core.preprocessing import Preprocessing
from rcl_core.run_directory import RunDirectory
from tests.helpers import TINY_SETTINGS, make_image, save_image, write_photos

CORRUPTION_NAMES = ["line-drawing", "blur", "noise", "colour"]


def load_directory(directory):
    return load_images(index(directory), Preprocessing(10))


def read_files(directory):
    return {file: file.read_bytes() for file in directory.iterdir()}


@pytest.fixture(scope="module")
def corrupt_directory(tmp_path_factory):
    """17 valid images, a truncated file and an empty file."""
    directory = write_photos(tmp_path_factory.mktemp("corrupt"), {"a": 17})
    file = save_image(make_image("a", 0, (90, 90)), directory / "a/truncated.jpg")
    file.write_bytes(file.read_bytes()[:-200])
    (directory / "a/empty.jpg").touch()
    return directory


def test_training_skips_and_reports_unreadable_files(tmp_path, corrupt_directory, capsys):
    run = RunDirectory(pretrain(corrupt_directory, tmp_path / "run", TINY_SETTINGS))
    assert run.read_metadata()["data"]["images"] == 17
    output = capsys.readouterr().out
    assert "2 of 19 images" in output
    assert "a/truncated.jpg (image file is truncated" in output
    assert "a/empty.jpg (empty file)" in output


def test_unreadable_file_raises_by_default(corrupt_directory):
    with pytest.raises(RclError, match=r"a/truncated\.jpg"):
        load_directory(corrupt_directory)


@pytest.fixture
def source_directory(tmp_path):
    save_image(make_image("a", 0, (20, 40)), tmp_path / "tall.png")
    save_image(make_image("a", 0, (60, 30)), tmp_path / "wide.png")
    return tmp_path


def test_store_preserves_aspect_ratios(source_directory):
    assert load_directory(source_directory).get_sizes(np.arange(2)).tolist() == [[20, 10], [10, 20]]


def test_store_is_reused(source_directory):
    expected_hash = load_directory(source_directory).compute_content_hash()
    with mock.patch.object(store, "_build_store", side_effect=AssertionError):
        assert load_directory(source_directory).compute_content_hash() == expected_hash


def test_source_directory_is_not_modified(source_directory):
    expected = read_files(source_directory)
    load_directory(source_directory)
    assert read_files(source_directory) == expected


def test_store_is_rebuilt_after_a_file_changes(source_directory):
    original_hash = load_directory(source_directory).compute_content_hash()
    save_image(make_image("a", 1, (20, 40)), source_directory / "tall.png")
    assert load_directory(source_directory).compute_content_hash() != original_hash


def test_store_is_deleted_only_when_unused(source_directory):
    def change_ctime_and_load():
        (source_directory / "tall.png").chmod(0o640)
        return load_directory(source_directory)

    subset = change_ctime_and_load().select_subset([1])
    first_file = subset.pixel_file
    assert change_ctime_and_load().pixel_file != first_file
    assert first_file.exists()
    del subset
    gc.collect()
    change_ctime_and_load()
    assert not list(first_file.parent.glob(f"{first_file.stem}.*"))


def test_insufficient_disk_space_is_rejected(source_directory):
    with (
        mock.patch.object(shutil, "disk_usage", return_value=mock.Mock(free=100)),
        pytest.raises(RclError, match="Set RCL_CACHE"),
    ):
        load_directory(source_directory)


def test_pickled_dataset_maps_the_pixels_instead_of_copying_them(images):
    dataset = images.select_subset(np.arange(200_000) % len(images))
    serialized = pickle.dumps(dataset)
    pixel_bytes = dataset.entries["shape"].prod(axis=1).sum()
    assert len(serialized) < 400 * len(dataset) < pixel_bytes / 2
    last_index = np.array([199_999])
    assert np.array_equal(pickle.loads(serialized).get_images(last_index), dataset.get_images(last_index))


@pytest.mark.parametrize("corruption", CORRUPTION_NAMES)
def test_corruption_changes_pixels_and_content_hash(images, corruption):
    corrupted = replace(images, corruption=corruption)
    indices = np.arange(4)
    assert not np.array_equal(corrupted.get_center_crops(indices, 16), images.get_center_crops(indices, 16))
    assert corrupted.compute_content_hash() != images.compute_content_hash()


@pytest.mark.parametrize("corruption", CORRUPTION_NAMES)
def test_corruption_is_independent_of_the_batch(images, corruption):
    corrupted = replace(images, corruption=corruption)
    batch = corrupted.get_center_crops(np.arange(4), 16)
    assert np.array_equal(corrupted.get_center_crops(np.array([2]), 16), batch[2:3])
