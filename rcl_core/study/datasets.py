"""Loads the data sets of a study."""

from pathlib import Path

from rcl_core.data.datasets.loading import load_datasets
from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.study.pinned_data import require_pinned_data
from rcl_core.study.spec import StudyConfig
from rcl_core.training.pretrain import check_timm_settings, resolve_preprocessing


def load_study_datasets(study: StudyConfig, verify_pinned_data: bool = True) -> StudyDatasets:
    """Load the study's data sets. With `verify_pinned_data`, embedded data is first pulled and checked with DVC."""
    _check_backbones(study)
    data_config = study.params.data
    if data_config.kind == "embedded" and verify_pinned_data:
        require_pinned_data(study.root / data_config.path)
    return load_datasets(data_config, study.root, resolve_preprocessing(study.resolve_settings().model))


def _check_backbones(study: StudyConfig) -> None:
    """Reject a job that cannot train its backbone, before any image is decoded."""
    if study.overrides:  # they apply to one job, and need not be valid for the others
        return
    for job in study.list_evaluated_jobs():
        if job.has_runs and job.seed == study.params.seeds[0]:
            check_timm_settings(study.resolve_settings(job))


def resolve_example_paths(source: str | None, output_directory: str | None) -> tuple[Path, Path]:
    """Return both as paths. The defaults are the embedded long-tailed set, which is pulled, and runs/compare."""
    if source and output_directory:
        return Path(source), Path(output_directory)
    root = StudyConfig.load("quick").root
    if not source:
        require_pinned_data(root / "data")
    return Path(source or root / "data/long_tailed.npz"), Path(output_directory or root / "runs/compare")
