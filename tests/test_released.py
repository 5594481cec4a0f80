"""What a release stored still opens. `released/format-1` is from commit b6effd2, and the archive from bbe606a."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import rcl_core
from rcl_core import RclError, embed, pretrain
from rcl_core.file_io import read_json
from rcl_core.results import read_results
from rcl_core.run_directory import RunDirectory
from rcl_core.schema import flatten_mapping
from tests.helpers import ROOT
from tests.released.write_bbe606a import ROOT_DIRECTORY, RUNS


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Extract the archive into the working directory, and return the settings that wrote each of its directories."""
    with tarfile.open(ROOT / "tests/released/bbe606a.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in (tmp_path / "compare/params.yaml", tmp_path / "evaluate/evaluation.json"):
        path.write_text(path.read_text().replace(str(ROOT_DIRECTORY), str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return read_json(tmp_path / "commands.json")


def read_losses(directory):
    return [line["loss"] for line in RunDirectory(Path(directory)).read_log()]


def assert_released_predictions(directory, name):
    expected = pd.read_csv(f"{name}_predictions.csv").drop(columns="path")
    predictions = rcl_core.predict(directory, "test").drop(columns="path")
    pd.testing.assert_frame_equal(predictions, expected, check_dtype=False, atol=2e-3)


def test_a_stopped_run_continues_as_it_would_have_and_a_finished_one_is_kept(tmp_path):
    stored = shutil.copytree(ROOT / "tests/released/format-1", tmp_path / "stored")
    stopped, finished = RunDirectory(stored / "stopped"), RunDirectory(stored / "finished")
    settings, weights = (
        flatten_mapping(stopped.read_metadata()["settings"]),
        (finished.directory / "model.safetensors").read_bytes(),
    )
    for run in (stopped, finished):
        pretrain(stored / "images.npz", run.directory, settings)
    assert [start["step"] for start in stopped.read_metadata()["starts"]] == [0, 3]
    assert read_losses(stopped.directory) == pytest.approx(read_losses(finished.directory), rel=1e-3)
    assert (finished.directory / "model.safetensors").read_bytes() == weights
    assert embed(finished.directory, stored / "images.npz")["features"].shape == (16, 8)


@pytest.mark.parametrize("method", RUNS)
def test_stopped_run_resumes_with_its_original_command(commands, method):
    run = RunDirectory(pretrain("photos", f"stopped/{method}", commands[method]))
    assert [start["step"] for start in run.read_metadata()["starts"]] == [0, 3]
    assert read_losses(run.directory) == pytest.approx(read_losses(f"finished/{method}"), rel=1e-3)


@pytest.mark.parametrize("name", ["compare", "evaluate"])
def test_stored_classifier_gives_the_same_predictions(commands, name):
    assert_released_predictions(name, name)


def test_stored_run_gives_the_same_features(commands):
    np.testing.assert_allclose(embed("finished/rcl", "test")["features"], np.load("features.npy"), atol=1e-5)


def test_repeated_evaluation_keeps_its_settings(commands):
    rcl_core.evaluate("finished/rcl", "photos", "test", "evaluate")
    assert read_json(Path("evaluate/evaluation.json"))["settings"]["model.crop_mode"] == "center"
    features = embed("evaluate/backbone", "test")["features"]
    np.testing.assert_allclose(features, np.load("features.npy"), atol=1e-5)
    with pytest.raises(RclError, match=r"model\.crop_mode: was center, now squash"):
        rcl_core.evaluate("finished/rcl", "photos", "test", "evaluate", settings={"model.crop_mode": "squash"})


def test_stored_comparison_accepts_another_method_on_its_own_split(commands, skip_umap):
    before = read_results(Path("compare/results.csv"))
    splits = Path("compare/splits.csv").read_text()
    rcl_core.compare("photos", "compare", commands["compare"])
    assert_released_predictions("compare", "compare")
    rcl_core.compare("photos", "compare", methods="simclr")
    after = read_results(Path("compare/results.csv"))
    assert set(after["method"]) == {"random", "pixels", "rcl", "simclr"}
    pd.testing.assert_frame_equal(after[after["method"] != "simclr"], before)
    assert Path("compare/splits.csv").read_text() == splits
