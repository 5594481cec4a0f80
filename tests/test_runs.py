"""The run directory: its files, checkpoints, and the checks before a resume."""

import errno
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rcl_core import RclError, pretrain
from rcl_core.file_io import write_json
from rcl_core.run_directory import WEIGHTS_FILE, RunDirectory, lock_output_directory
from rcl_core.training.checkpoints import list_checkpoints
from rcl_core.versions import TRAINING_VERSION
from tests.helpers import (
    ROOT,
    TINY_SETTINGS,
    format_overrides,
    interrupt_at_step,
    invoke_cli,
    make_image,
    save_image,
    write_photos,
)


def read_weights(directory):
    return (directory / WEIGHTS_FILE).read_bytes()


def read_losses(directory):
    return [record["loss"] for record in RunDirectory(directory).read_log()]


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("[!.]*")}


@pytest.fixture(scope="module")
def stopped_run_template(photos, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stopped")
    interrupt_at_step(2, photos, directory)
    return directory


@pytest.fixture
def stopped_run(stopped_run_template, tmp_path):
    """A copy of a run that was interrupted after step 2."""
    return RunDirectory(shutil.copytree(stopped_run_template, tmp_path / "run"))


def test_log_has_one_record_per_step(finished_run):
    assert [record["step"] for record in RunDirectory(finished_run).read_log()] == [1, 2, 3, 4, 5, 6]


def test_log_has_feature_metrics_only_at_checks(finished_run):
    log = RunDirectory(finished_run).read_log()
    keys = {"step", "loss", "lr", "momentum", "grad_norm", "images_per_s", "attention_entropy", "attention_diagonal"}
    assert set(log[1]) == keys
    assert set(log[0]) == set(log[-1]) == keys | {"feature_spread", "effective_rank", "knn_top1"}


def test_tensorboard_matches_log(finished_run):
    events = EventAccumulator(str(finished_run / "tensorboard")).Reload()
    assert set(events.Tags()["scalars"]) == set(RunDirectory(finished_run).read_log()[-1]) - {"step"}
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(read_losses(finished_run))


def test_metadata_records_provenance(finished_run):
    metadata = RunDirectory(finished_run).read_metadata()
    assert metadata["data"]["images"] == 48
    assert metadata["starts"][0]["versions"]["torch"] in torch.__version__
    assert metadata["training_version"] == TRAINING_VERSION
    assert "method" not in metadata


def test_training_imports_no_notebook_or_plotting_package():
    script = "import sys, rcl_core.training.pretrain, rcl_core.training.loop, rcl_core.methods.rcl; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"IPython", "nbformat", "papermill", "dvc", "matplotlib", "seaborn", "umap", "lightly"} & set(modules)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_stop_signal_saves_checkpoint(signal_number, photos, tmp_path):
    interrupt_at_step(2, photos, tmp_path, signal_number=signal_number)
    (checkpoint_file,) = list_checkpoints(RunDirectory(tmp_path))
    state = torch.load(checkpoint_file, weights_only=True)
    assert state["format"] == 1
    assert state["step"] == 2


def test_resumed_run_matches_uninterrupted(photos, finished_run, stopped_run):
    with stopped_run.log_file.open("a") as log_file:  # a crash leaves lines after the checkpoint
        log_file.write('{"step": 3, "loss": 0}\n{"step": 4, "lo')
    pretrain(photos, stopped_run.directory, TINY_SETTINGS)
    assert read_weights(stopped_run.directory) == read_weights(finished_run)
    assert read_losses(stopped_run.directory) == read_losses(finished_run)


def test_only_two_checkpoints_are_kept(photos, stopped_run):
    interrupt_at_step(5, photos, stopped_run.directory, TINY_SETTINGS | {"train.checkpoint_steps": 1})
    assert [path.stem[-1] for path in list_checkpoints(stopped_run)] == ["4", "5"]


def test_damaged_checkpoint_is_named(photos, stopped_run):
    list_checkpoints(stopped_run)[-1].write_bytes(b"corrupt")
    with pytest.raises(RclError, match=r"2\.pt is damaged"):
        pretrain(photos, stopped_run.directory, TINY_SETTINGS)


def test_full_disk_keeps_previous_checkpoint(photos, finished_run, stopped_run):
    (checkpoint_file,) = list_checkpoints(stopped_run)
    (checkpoint_file.parent / "step-000000003.pt.partial").symlink_to("/dev/full")
    with pytest.raises(RclError, match=os.strerror(errno.ENOSPC)):
        pretrain(photos, stopped_run.directory, TINY_SETTINGS | {"train.checkpoint_steps": 1})
    assert list(checkpoint_file.parent.iterdir()) == [checkpoint_file]
    assert read_weights(pretrain(photos, stopped_run.directory, TINY_SETTINGS)) == read_weights(finished_run)


def test_resume_rejects_other_settings(photos, stopped_run):
    with pytest.raises(RclError, match=r"(?s)train.steps: was 6, now 9.*train.lr: was 0.001, now 0.5"):
        pretrain(photos, stopped_run.directory, TINY_SETTINGS | {"train.lr": 0.5, "train.steps": 9})


def test_resume_rejects_other_data(photos, stopped_run, tmp_path):
    edited_photos = shutil.copytree(photos, tmp_path / "edited")
    save_image(make_image("other", 0), edited_photos / "ant/000.png")
    with pytest.raises(RclError, match="data: was 48 images"):
        pretrain(edited_photos, stopped_run.directory, TINY_SETTINGS)


def test_resume_accepts_execution_changes(photos, stopped_run, tmp_path):
    moved_photos = shutil.copytree(photos, tmp_path / "moved")
    pretrain(moved_photos, stopped_run.directory, TINY_SETTINGS | {"train.chunk": 3})
    assert [(start["step"], start["chunk"]) for start in stopped_run.read_metadata()["starts"]] == [(0, 16), (2, 3)]


@pytest.mark.parametrize("key", ["training_version", "method_version"])
def test_resume_rejects_other_version(key, photos, stopped_run):
    write_json(stopped_run.metadata_file, stopped_run.read_metadata() | {key: 99})
    with pytest.raises(RclError, match=f"{key}: was 99, now "):
        pretrain(photos, stopped_run.directory, TINY_SETTINGS)


def test_finished_run_without_version_counts_as_version_1(photos, finished_run, tmp_path, monkeypatch):
    run = RunDirectory(shutil.copytree(finished_run, tmp_path / "run"))
    metadata = run.read_metadata()
    del metadata["training_version"]
    write_json(run.metadata_file, metadata)
    monkeypatch.setattr("rcl_core.run_directory.TRAINING_VERSION", 99)
    with pytest.raises(RclError, match="training_version: was 1, now 99"):
        pretrain(photos, run.directory, TINY_SETTINGS)


def test_new_run_rejects_unused_objective_setting(photos, tmp_path):
    with pytest.raises(RclError, match=r"objective\.koleo=5 has no effect on method rcl"):
        pretrain(photos, tmp_path, TINY_SETTINGS, objective={"koleo": 5})


def test_stored_run_resumes_with_unused_objective_setting(photos, stopped_run):
    metadata = stopped_run.read_metadata()
    metadata["settings"]["objective"]["koleo"] = 5.0
    write_json(stopped_run.metadata_file, metadata)
    pretrain(photos, stopped_run.directory, TINY_SETTINGS, objective={"koleo": 5})
    assert stopped_run.is_finished


@pytest.mark.parametrize(
    ("seed", "expected_exit_code", "expected_message"), [(0, 0, "already finished"), (1, 1, "seed: was 0, now 1")]
)
def test_finished_run_is_not_modified(seed, expected_exit_code, expected_message, photos, finished_run):
    modification_times = get_modification_times(finished_run)
    result = invoke_cli("pretrain", photos, "--out", finished_run, *format_overrides(TINY_SETTINGS), f"seed={seed}")
    assert result.exit_code == expected_exit_code
    assert expected_message in result.output
    assert get_modification_times(finished_run) == modification_times


def test_locked_directory_is_rejected(photos, tmp_path):
    with lock_output_directory(tmp_path, is_owned=False), pytest.raises(RclError, match="Another process"):
        pretrain(photos, tmp_path, TINY_SETTINGS)


def test_directory_with_other_files_is_rejected(photos, tmp_path):
    (tmp_path / WEIGHTS_FILE).write_text("a user's file")
    with pytest.raises(RclError, match="already holds other files"):
        pretrain(photos, tmp_path, TINY_SETTINGS)


def test_newer_format_is_rejected(photos, stopped_run):
    write_json(stopped_run.metadata_file, stopped_run.read_metadata() | {"format": 2})
    with pytest.raises(RclError, match="format 2"):
        pretrain(photos, stopped_run.directory, TINY_SETTINGS)


def test_test_split_is_excluded_from_training(tmp_path):
    write_photos(tmp_path / "data/train", {"a": 10, "b": 10})
    write_photos(tmp_path / "data/test", {"a": 5, "b": 5}, first=10)
    run = RunDirectory(pretrain(tmp_path / "data", tmp_path / "run", TINY_SETTINGS))
    assert run.read_metadata()["data"]["images"] == 20


def test_settings_page_is_current():
    assert invoke_cli("settings").output.strip() in (ROOT / "docs/settings.md").read_text()
