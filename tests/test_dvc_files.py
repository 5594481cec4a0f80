"""The dvc.yaml files, their locks, and which stages a change to a fingerprint invalidates."""

import re
from dataclasses import replace

import pytest
from dvc.repo import Repo
from dvc.repo.index import Index

from rcl_core import RclError, registry, versions
from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.file_io import read_json
from rcl_core.pipeline.dvc_files import generate_profile_pipeline, list_profile_pipelines, write_profile_pipelines
from rcl_core.pipeline.dvc_metrics import compute_study_metrics
from rcl_core.results import read_results
from rcl_core.study.fingerprints import check_fingerprint, compute_job_fingerprint, write_fingerprints
from rcl_core.study.spec import StudyConfig, list_profiles
from tests.dvc_projects import copy_paths, write_params
from tests.helpers import ROOT, TINY_SETTINGS, get_tiny_supervised_params

PROFILES = list_profiles(ROOT)
FINISHED_PROFILES = ("quick", "cifar100-drift", "cifar100-lt", "cifar100-lt/ablations", "cifar100-lt/baselines")
TRAINING_STAGES = ("pretrain", "finetune", "from_scratch")
EVALUATION_STAGES = ("evaluate", "score", "feature_space")


@pytest.fixture(scope="module")
def stages_by_profile(tmp_path_factory):
    """Each profile's stages by name, as DVC resolves them."""
    project = tmp_path_factory.mktemp("pipelines")
    pipeline_paths = {name: path.with_name("dvc.yaml").relative_to(ROOT) for name, path in PROFILES.items()}
    copy_paths(project, [*pipeline_paths.values(), *(path.relative_to(ROOT) for path in PROFILES.values())])
    with Repo.init(str(project), no_scm=True) as repo:
        return {
            name: {stage.name: stage for stage in Index.from_file(repo, str(project / path)).stages}
            for name, path in pipeline_paths.items()
        }


def list_job_names(stages, notebook):
    return sorted(name.partition("@")[2] for name, stage in stages.items() if f" {notebook} " in stage.cmd)


def test_profile_pipelines_are_current_regular_files():
    expected = generate_profile_pipeline(ROOT)
    for path in list_profile_pipelines(ROOT):
        assert not path.is_symlink(), f"{path} is a symbolic link. Run `make profiles`."
        assert path.read_text() == expected, f"{path} is outdated. Run `make profiles`."


def test_generation_replaces_a_symbolic_link_without_modifying_its_target(tmp_path):
    copy_paths(tmp_path, ["dvc.yaml", "profiles/inat2018/params.yaml"])
    path = tmp_path / "profiles/inat2018/dvc.yaml"
    path.symlink_to("../../dvc.yaml")
    write_profile_pipelines(tmp_path)
    assert not path.is_symlink()
    assert path.read_text() == generate_profile_pipeline(ROOT)
    assert (tmp_path / "dvc.yaml").read_bytes() == (ROOT / "dvc.yaml").read_bytes()


@pytest.mark.parametrize("profile", PROFILES)
def test_dvc_jobs_equal_study_jobs(stages_by_profile, profile):
    study = StudyConfig.load(PROFILES[profile])
    frozen_jobs = study.list_frozen_evaluation_jobs()
    expected_jobs = {
        "02_pretrain": [job for job in (*frozen_jobs, *study.list_scaling_jobs()) if job.is_trained],
        "03_evaluate": frozen_jobs,
        "05_finetune": study.list_supervised_jobs(),
        "06_score": study.list_supervised_jobs(),
    }
    for notebook, jobs in expected_jobs.items():
        assert list_job_names(stages_by_profile[profile], notebook) == sorted(job.name for job in jobs), notebook


def test_only_the_report_depends_on_source_files(stages_by_profile):
    for name, stage in stages_by_profile["quick"].items():
        if name != "report":
            assert all(dependency.def_path.startswith("runs/") for dependency in stage.deps), name


@pytest.mark.parametrize("profile", FINISHED_PROFILES)
def test_lock_records_exactly_the_stages_of_its_pipeline(stages_by_profile, profile):
    lock_text = PROFILES[profile].with_name("dvc.lock").read_text()
    locked_names = re.findall(r"^  (\S+):$", lock_text, re.MULTILINE)
    assert sorted(locked_names) == sorted(stages_by_profile[profile])


@pytest.mark.parametrize("profile", FINISHED_PROFILES)
def test_committed_metrics_match_the_result_files(profile):
    study = StudyConfig.load(PROFILES[profile])
    assert read_json(study.report_directory / "metrics.json") == compute_study_metrics(study)


def test_metrics_average_the_seeds_without_follow_up_stages():
    study = StudyConfig.load(PROFILES["cifar100-lt"])
    results = read_results(study.report_directory / "results.csv")
    rows = results.query("method == 'rcl' and metric == 'finetune_top1' and group == 'all' and variant == ''")
    assert len(rows) == 3
    assert compute_study_metrics(study)["finetune"]["rcl"] == pytest.approx(rows["value"].mean(), abs=0.005)


@pytest.fixture
def datasets(images):
    return StudyDatasets.from_mapping(dict.fromkeys(("long_tailed", "balanced", "validation", "test"), images))


def load_tiny_study(project, overrides):
    write_params(project, TINY_SETTINGS | get_tiny_supervised_params() | overrides)
    return StudyConfig.load(project / "params.yaml")


@pytest.fixture
def find_invalidated_stages(stages_by_profile, datasets, tmp_path):
    """Return a function that gives the default study's stages whose fingerprints differ from those at setup."""

    def compute_fingerprints(overrides):
        write_fingerprints(load_tiny_study(tmp_path, overrides), datasets)
        return {path.relative_to(tmp_path).as_posix(): path.read_bytes() for path in tmp_path.glob("runs/*/stamps/*")}

    original = compute_fingerprints({})

    def find(overrides=None):
        current = compute_fingerprints(overrides or {})
        changed_paths = {path for path in current if current[path] != original[path]}
        stages = stages_by_profile["quick"]
        return {name for name in stages if changed_paths & {dependency.def_path for dependency in stages[name].deps}}

    return find


def increment_method_version(monkeypatch, method):
    spec = registry.get_method_spec(method)
    monkeypatch.setitem(registry._BUILTIN_SPECS, method, replace(spec, version=spec.version + 1))


def test_prepare_writes_every_fingerprint_that_a_stage_depends_on(stages_by_profile, datasets, tmp_path):
    write_fingerprints(load_tiny_study(tmp_path, {}), datasets)
    paths = {dependency.def_path for stage in stages_by_profile["quick"].values() for dependency in stage.deps}
    assert [path for path in paths if "/stamps/" in path and not (tmp_path / path).exists()] == []


def test_training_version_invalidates_what_samples_or_initializes(
    find_invalidated_stages, stages_by_profile, monkeypatch
):
    monkeypatch.setattr(versions, "TRAINING_VERSION", versions.TRAINING_VERSION + 1)
    prefixes = (*TRAINING_STAGES, "data", "evaluate_reference")
    assert find_invalidated_stages() == {name for name in stages_by_profile["quick"] if name.startswith(prefixes)}


def test_evaluation_version_invalidates_only_evaluation(find_invalidated_stages, stages_by_profile, monkeypatch):
    monkeypatch.setattr(versions, "EVALUATION_VERSION", versions.EVALUATION_VERSION + 1)
    expected = {name for name in stages_by_profile["quick"] if name.startswith(EVALUATION_STAGES)}
    assert find_invalidated_stages() == expected


def test_method_version_invalidates_its_pretraining_and_finetuning(find_invalidated_stages, monkeypatch):
    increment_method_version(monkeypatch, "rcl")
    assert find_invalidated_stages() == {
        "pretrain@rcl-long_tailed-vit_micro-0",
        "pretrain_sizes@rcl-long_tailed-vit_micro_half-0",
        "finetune@rcl-finetune-vit_micro-0",
        "finetune_sizes@rcl-finetune-vit_micro_half-0",
    }


def test_follow_up_method_version_invalidates_supervised_training(
    find_invalidated_stages, stages_by_profile, monkeypatch
):
    increment_method_version(monkeypatch, "lws")
    expected = {name for name in stages_by_profile["quick"] if name.startswith(("finetune", "from_scratch"))}
    assert find_invalidated_stages() == expected


@pytest.mark.parametrize(
    "overrides",
    [
        {"objective.koleo": 5},
        {"model.decoder_depth": 1},
        {"train.chunk": 3},
        {"per_method.simclr.objective.momentum": 0},
    ],
    ids=str,
)
def test_unread_setting_invalidates_nothing(find_invalidated_stages, overrides):
    assert find_invalidated_stages(overrides) == set()


def test_setting_invalidates_only_the_method_that_it_configures(find_invalidated_stages):
    overrides = {"per_method.simclr.objective.temperature": 0.5}
    assert find_invalidated_stages(overrides) == {"pretrain@simclr-long_tailed-vit_micro-0"}


def test_backbone_setting_invalidates_the_random_reference_but_not_pixels(find_invalidated_stages):
    invalidated = find_invalidated_stages({"model.depth": 1})
    assert "evaluate_reference@random-long_tailed-vit_micro-0" in invalidated
    assert "evaluate_pixels@pixels-long_tailed-vit_micro-0" not in invalidated


def test_check_fingerprint_rejects_settings_changed_after_prepare(datasets, tmp_path):
    study = load_tiny_study(tmp_path, {})
    job = study.create_job("rcl")
    write_fingerprints(study, datasets)
    check_fingerprint(study, job.name, compute_job_fingerprint(study, datasets, job))
    changed_study = load_tiny_study(tmp_path, {"train.lr": 0.1})
    with pytest.raises(RclError, match="changed after the pipeline began"):
        check_fingerprint(changed_study, job.name, compute_job_fingerprint(changed_study, datasets, job))
