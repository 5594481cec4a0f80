"""Where StudyRunner trains, what it publishes, and which stored models it reuses."""

import os
import shutil
import signal

import pytest

from rcl_core import RclError
from rcl_core.errors import TrainingInterrupted
from rcl_core.file_io import read_json, write_json
from rcl_core.run_directory import RunDirectory
from rcl_core.study.fingerprints import write_fingerprints
from rcl_core.study.model_store import KEY_FILE
from rcl_core.study.runner import StudyRunner
from rcl_core.study.search import run_trial
from rcl_core.study.spec import StudyConfig
from tests.helpers import ROOT, TINY_SETTINGS, call_before_step, write_photos
from tests.studies import create_study


def create_pipeline_runner(study):
    runner = StudyRunner(study, "pipeline")
    write_fingerprints(study, runner.datasets)
    return runner


@pytest.fixture
def study(tmp_path, photos):
    return create_study(tmp_path, photos, {"recipes": ["finetune"]})


@pytest.fixture
def job(study):
    return study.create_job("simclr")


@pytest.fixture
def published_directory(study, job):
    runner = create_pipeline_runner(study)
    runner.train_job(job)
    runner.publish_job(job)
    return study.get_model_directory(job)


@pytest.fixture
def format_1_directory(published_directory):
    write_json(published_directory / KEY_FILE, "0123456789abcdef")
    return published_directory


def test_settings_are_resolved_once(study, job):
    assert study.resolve_settings(job) is study.resolve_settings(job)


@pytest.mark.parametrize("create_runner", [StudyRunner, create_pipeline_runner])
def test_evaluation_does_not_train(create_runner, study, job):
    with pytest.raises(RclError, match="is not on this machine"):
        create_runner(study).evaluate_job(job)
    assert not study.scratch_directory.exists()


def test_scratch_runner_writes_only_under_scratch(study):
    runner = StudyRunner(study)
    job = study.create_job("simclr", recipe="finetune")
    runner.train_missing_jobs([job])
    runner.publish_job(job)
    runner.evaluate_job(job)
    assert list(study.work_directory.iterdir()) == [study.scratch_directory]
    assert not study.report_directory.exists()


def test_supervised_overrides_do_not_apply_to_backbone(study, published_directory):
    runner = StudyRunner(StudyConfig.load(study.file, train={"lr": 0.5}))
    assert runner.get_initial_weights(study.create_job("simclr", recipe="finetune")) == published_directory


def test_pipeline_rejects_stale_fingerprint(study, job, photos):
    create_pipeline_runner(study)
    changed_study = create_study(study.root, photos, {"train.lr": 0.5})
    with pytest.raises(RclError, match="changed after the pipeline began"):
        StudyRunner(changed_study, "pipeline").train_job(job)


def test_working_copy_is_deleted_only_on_request(study, job, published_directory):
    runner = create_pipeline_runner(study)
    runner.evaluate_job(job)
    StudyRunner(study).delete_working_copies(job)
    assert list(study.scratch_directory.iterdir())
    runner.delete_working_copies(job)
    assert not list(study.scratch_directory.iterdir())
    assert runner.get_trained_directory(job) == published_directory


def test_run_resumes_after_unread_setting_changes(study, job, photos):
    with call_before_step(3, lambda _: os.kill(os.getpid(), signal.SIGTERM)), pytest.raises(TrainingInterrupted):
        StudyRunner(study).train_job(job)
    changed_study = create_study(study.root, photos, {"objective.koleo": 5})
    assert RunDirectory(StudyRunner(changed_study).train_job(job)).is_finished


@pytest.mark.parametrize("stored_directory", ["published_directory", "format_1_directory"])
def test_published_model_is_reused_only_with_same_inputs(stored_directory, request, study, job, photos, tmp_path):
    directory = request.getfixturevalue(stored_directory)
    assert StudyRunner(study).get_trained_directory(job) == directory
    other_photos = write_photos(shutil.copytree(photos, tmp_path / "photos"), {"ant": 4}, 500)
    for source, changes in ((photos, {"train.lr": 0.5}), (other_photos, {})):
        runner = StudyRunner(create_study(study.root, source, changes))
        assert runner.get_training_directory(job).parent == study.scratch_directory


def test_pipeline_evaluates_format_1_model(study, job, format_1_directory):
    assert "probe_top1" in set(create_pipeline_runner(study).evaluate_job(job)["metric"])


@pytest.mark.parametrize(("accuracy", "expected_method"), [(0.6, "simclr"), (0.5, "random")])
def test_selected_backbone_is_best_on_validation(accuracy, expected_method, study):
    accuracies = {"random": 0.5, "pixels": 0.9, "simclr": accuracy}
    for job in study.list_frozen_evaluation_jobs():
        selection = {"probe_top1": {"validation": accuracies[job.method]}}
        write_json(study.get_result_path("frozen", job.name, "chosen.json"), selection)
    expected_job = study.create_job(expected_method)
    assert StudyRunner(study, "pipeline").select_backbone() == expected_job
    assert read_json(study.get_result_path("selected_backbone.json")) == {"job": expected_job.name}


def test_trial_pulls_and_verifies_pinned_data(tmp_path, monkeypatch):
    shutil.copytree(ROOT / ".dvc/remote", tmp_path / ".dvc/remote")
    for name in ("params.yaml", "data.dvc", ".dvc/config"):
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / ".dvc/config.local").write_text("[core]\nno_scm = true\n")
    monkeypatch.chdir(tmp_path)
    arguments = TINY_SETTINGS | {"method": "random", "recipe": "vit"}
    assert 0 <= run_trial("quick", arguments)["all"] <= 100
    assert (tmp_path / "reports/quick/results/search.csv").exists()

    (tmp_path / "data/test.npz").unlink()
    with pytest.raises(RclError, match=r"does not match data\.dvc"):
        run_trial("quick", arguments)
