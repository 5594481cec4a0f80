"""A registered method works in a study, and its report needs no plugin."""

from unittest import mock

import pytest

import rcl_core
from rcl_core import RclError
from rcl_core.file_io import read_json
from rcl_core.registry import get_method_spec
from rcl_core.run_directory import RunDirectory
from rcl_core.study.fingerprints import write_fingerprints
from rcl_core.study.runner import StudyRunner
from rcl_core.study.spec import StudyConfig
from tests.helpers import TINY_SETTINGS
from tests.studies import clear_external_methods, create_study, register_external_method


@pytest.fixture
def spec(monkeypatch):
    return register_external_method(monkeypatch, extra_ood_scores=["MOODv1", "MOODv2"])


def write_data_summary(study):
    runner = StudyRunner(study, "pipeline")
    write_fingerprints(study, runner.datasets)
    runner.write_data_summary()


def test_params_file_sets_declared_setting(spec, tmp_path, photos):
    study = create_study(tmp_path, photos, {"methods": ["simclr", spec.name], "objective.loss_scale": 3})
    assert study.resolve_settings(study.create_job(spec.name)).objective.loss_scale == 3


def test_misspelled_declared_setting_is_rejected(spec, tmp_path, photos):
    with pytest.raises(RclError, match=r"Did you mean 'objective\.loss_scale'"):
        create_study(tmp_path, photos, {"objective.los_scale": 3})


@pytest.mark.parametrize(
    "changes", [{"methods": ["scaled"]}, {"objective.loss_scale": 3}, {"per_method.scaled.train.lr": 0.1}]
)
def test_study_loads_without_plugin(changes, spec, tmp_path, photos, monkeypatch):
    study = create_study(tmp_path, photos, changes)
    write_data_summary(study)
    clear_external_methods(monkeypatch)
    assert StudyConfig.load(study.file) == study
    assert get_method_spec(spec.name).to_metadata() == spec.to_metadata()


def test_unused_external_method_is_not_recorded(spec, tmp_path, photos):
    study = create_study(tmp_path, photos)
    write_data_summary(study)
    assert not study.get_result_path("methods.json").exists()


@pytest.mark.parametrize(("method", "expected"), [("scaled", True), ("simclr", False)])
def test_extra_ood_scores_follow_spec(method, expected, spec, tmp_path, photos):
    runner = StudyRunner(create_study(tmp_path, photos))
    job = runner.config.create_job(method, recipe="linear")
    runner.train_missing_jobs([job])
    with mock.patch("rcl_core.study.runner.evaluate_classifiers") as evaluate_classifiers:
        runner.evaluate_classifiers(job)
    assert evaluate_classifiers.call_args.args[2] is expected


def test_compare_reports_method_unknown_to_report_kernel(spec, tmp_path, photos, skip_umap):
    report_file = rcl_core.compare(photos, tmp_path, TINY_SETTINGS, methods=spec.name, objective={"loss_scale": 3})
    assert spec.label in report_file.read_text()
    assert read_json(tmp_path / "results/methods.json") == [spec.to_metadata()]
    (run_directory,) = (tmp_path / "work/models").iterdir()
    assert RunDirectory(run_directory).read_settings().objective.loss_scale == 3
    with pytest.raises(RclError, match=r"objective\.loss_scale: was 3\.0, now 4\.0"):
        rcl_core.compare(photos, tmp_path, objective={"loss_scale": 4})
