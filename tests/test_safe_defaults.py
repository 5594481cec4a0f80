"""With default settings, no command overwrites a user's file, discards image content or hides a data overlap."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import rcl_core
from rcl_core import RclError
from rcl_core.file_io import read_json
from tests.evaluation_helpers import get_directory_labels, get_overall_accuracy, write_edge_defects
from tests.helpers import TINY_SETTINGS, format_overrides, invoke_cli, make_image, save_image, write_photos

# Files of a user that resemble those of an output directory.
USER_FILES = {
    "work directory": {"work/notes.txt": "notes"},
    "params.yaml": {"params.yaml": "root: .\nwork: work\nlearning_rate: 0.1\n", "work/notes.txt": "notes"},
    "invalid syntax": {"params.yaml": "[", "evaluation.json": "{", "run.json": "[]"},
    "evaluation.json": {"evaluation.json": json.dumps({"model": "custom", "accuracy": 0.9})},
    "run.json": {"run.json": json.dumps({"format": 1, "name": "custom"})},
}


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_16_bit_images(directory, images_per_class, first_index=0):
    """Write two classes that differ only in intensity: "bright" images use 12 bits, and "dim" ones 10."""
    for label, gain, index_offset in (("dim", 3, 0), ("bright", 16, 500)):
        for index in range(first_index, first_index + images_per_class):
            pixels = np.asarray(make_image("cell", index + index_offset).convert("L"), np.uint16)
            save_image(Image.fromarray(pixels * gain), directory / label / f"{index}.tif")
    return directory


@pytest.mark.parametrize("files", USER_FILES.values(), ids=USER_FILES)
@pytest.mark.parametrize("command", ["compare", "evaluate", "pretrain"])
def test_directory_with_user_files_is_not_modified(photos, finished_run, tmp_path, command, files):
    for name, content in (files | {"README.md": "user text", "results.csv": "user text"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    expected_files = read_tree(tmp_path)
    if command == "evaluate":
        arguments = [finished_run, "--train", photos, "--test", photos]
    else:
        arguments = [photos, *format_overrides(TINY_SETTINGS)]
    result = invoke_cli(command, *arguments, "--out", tmp_path)
    assert result.exit_code == 1
    assert "README.md" in result.output  # the error names a conflicting file
    assert read_tree(tmp_path) == expected_files


@pytest.fixture(scope="module")
def edge_defect_inputs(photos, tmp_path_factory):
    """A run that was pre-trained with center crops, and training and test sets that a center crop cannot classify."""
    directory = tmp_path_factory.mktemp("edge_defects")
    run_directory = rcl_core.pretrain(photos, directory / "run", TINY_SETTINGS | {"model.crop_mode": "center"})
    return run_directory, write_edge_defects(directory / "train", 1), write_edge_defects(directory / "test", 2)


def test_classifier_uses_the_whole_image_by_default(edge_defect_inputs, tmp_path):
    run_directory, train_directory, test_directory = edge_defect_inputs
    assert get_overall_accuracy(rcl_core.evaluate(run_directory, train_directory, test_directory, tmp_path)) > 95
    predictions = rcl_core.predict(tmp_path, test_directory)
    assert (predictions["class"] == get_directory_labels(predictions)).mean() > 0.95


def test_evaluate_applies_a_requested_center_crop(edge_defect_inputs, tmp_path):
    results = rcl_core.evaluate(*edge_defect_inputs, tmp_path, settings={"model.crop_mode": "center"})
    assert get_overall_accuracy(results) < 75


def test_preprocessing_overrides_are_stored_with_the_classifier(finished_run, photos, tmp_path):
    test_directory = write_photos(tmp_path / "test", {"ant": 3, "bee": 3}, first=100)
    settings = {"model.image_size": 24, "model.crop_mode": "border"}
    options = ["--train", photos, "--test", test_directory, "--out", tmp_path / "out"]
    result = invoke_cli("evaluate", finished_run, *options, *format_overrides(settings))
    assert result.exit_code == 0, result.output
    expected = rcl_core.embed(finished_run, test_directory, settings=settings)["features"]
    np.testing.assert_array_equal(rcl_core.embed(tmp_path / "out/backbone", test_directory)["features"], expected)
    assert not np.allclose(rcl_core.embed(finished_run, test_directory)["features"], expected, atol=1e-2)


def test_predict_reuses_the_training_intensity_range(finished_run, tmp_path):
    train_directory = write_16_bit_images(tmp_path / "train", 15)
    test_directory = write_16_bit_images(tmp_path / "test", 5, first_index=100)
    rcl_core.evaluate(finished_run, train_directory, test_directory, tmp_path / "out")
    # Scaled to their own 10-bit range, these images would resemble the bright class.
    assert set(rcl_core.predict(tmp_path / "out", test_directory / "dim")["class"]) == {"dim"}


def test_run_stores_the_measured_intensity_range(tmp_path):
    source = write_16_bit_images(tmp_path / "source", 10)
    run_directory = rcl_core.pretrain(source, tmp_path / "run", TINY_SETTINGS)
    expected = rcl_core.embed(run_directory, source)["features"][10:]
    np.testing.assert_allclose(rcl_core.embed(run_directory, source / "dim")["features"], expected, atol=1e-5)


@pytest.fixture
def overlapping_sources(photos, tmp_path):
    """Training and test sets. Of 10 test images, one is a copy and one a near-duplicate of a pre-training image."""
    train_directory = write_photos(tmp_path / "train", {"ant": 20, "bee": 12}, first=100)
    test_directory = write_photos(tmp_path / "test", {"ant": 4, "bee": 4}, first=200)
    shutil.copy(photos / "ant/000.png", test_directory / "ant")
    save_image(Image.open(photos / "bee/000.png"), test_directory / "bee/resaved.jpg", quality=95)
    return train_directory, test_directory


def test_evaluate_counts_test_images_seen_in_pretraining(finished_run, overlapping_sources, tmp_path, capsys):
    rcl_core.evaluate(finished_run, *overlapping_sources, tmp_path / "out")
    assert "2 of 10 test images" in capsys.readouterr().out
    assert read_json(tmp_path / "out/evaluation.json")["overlap"]["test_images_in_pretraining"] == 2


def test_evaluate_counts_exact_copies_without_the_signature_cache(
    finished_run, overlapping_sources, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("RCL_CACHE", str(tmp_path / "empty_cache"))
    rcl_core.evaluate(finished_run, *overlapping_sources, tmp_path / "out")
    assert "1 of 10 test images" in capsys.readouterr().out


@pytest.mark.parametrize("function_name", ["pretrain", "compare"])
def test_bare_weights_require_an_explicit_head_count(finished_run, photos, tmp_path, function_name):
    settings = {key: value for key, value in TINY_SETTINGS.items() if key != "model.heads"}
    settings["model.weights"] = str(shutil.copy(finished_run / "model.safetensors", tmp_path / "bare.safetensors"))
    with pytest.raises(RclError, match=r"Set model\.heads"):
        getattr(rcl_core, function_name)(photos, tmp_path / "out", settings)
