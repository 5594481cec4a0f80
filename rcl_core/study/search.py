"""Hyperparameter trials for a study. Every trial is recorded, and none uses the test set."""

import time
from typing import Any

import pandas as pd
import torch
from filelock import FileLock
from torch import nn

from rcl_core.config import Settings, resolve_settings
from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.devices import get_default_device
from rcl_core.errors import RclError
from rcl_core.evaluation.class_index import ClassIndex
from rcl_core.evaluation.encoder import create_encoder
from rcl_core.evaluation.linear_probe import fit_probe_grid
from rcl_core.evaluation.result_files import get_git_revision
from rcl_core.metrics.knn import compute_class_accuracies
from rcl_core.results import write_csv
from rcl_core.schema import format_settings
from rcl_core.study.runner import StudyRunner
from rcl_core.study.spec import StudyConfig
from rcl_core.training.distributed import DistributedContext
from rcl_core.training.trainer import Trainer

FOLD_COUNT = 4
PROBE_PENALTY = 1e-3
_JOB_ARGUMENTS = ("method", "pretrain_data", "seed", "preset", "recipe")


def run_trial(profile: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Train one job in memory, evaluate it, and append a row to the study's `results/search.csv`.

    Args:
        profile: The study, as for `StudyConfig.load`.
        arguments: Arguments of `StudyConfig.create_job`, and settings that override the study's.

    Returns:
        The new row, which has the accuracy of each shot group.
    """
    overrides = {"method": Settings.model_fields["method"].default} | arguments
    job_arguments = {key: overrides.pop(key) for key in _JOB_ARGUMENTS if key in overrides}
    study = StudyConfig.load(profile, **overrides)
    job = study.create_job(**job_arguments)
    runner = StudyRunner(study)
    datasets = runner.datasets
    dataset_name = job.get_dataset_name(datasets)
    if not job.has_runs or dataset_name not in datasets or "validation" not in datasets:
        raise RclError(f"A trial needs a method to train, a {dataset_name} set and a validation set.")
    images = datasets.long_tailed.select_labelled() if job.recipe else datasets[dataset_name]
    settings = study.resolve_settings(job)
    settings.check_window(len(images))

    runner.train_missing_backbone(job)
    training_settings = study.resolve_settings(job, initial_weights=runner.get_initial_weights(job))
    trainer = Trainer(images, training_settings, DistributedContext(get_default_device()))
    start_time = time.perf_counter()
    while trainer.steps_done < trainer.total_steps:
        trainer.step()
    row: dict[str, Any] = {
        "method": job.objective,
        "recipe": job.recipe,
        "set": dataset_name,
        "settings": _format_overrides(settings),
        "seconds": round(time.perf_counter() - start_time),
        "device": trainer.get_runtime_info()["device"],
        "commit": get_git_revision(),
    }
    evaluate_model = _evaluate_classifier if job.recipe else _cross_validate_probe
    accuracies = evaluate_model(trainer.method.get_export_model(), datasets)
    row |= {group: round(accuracy, 2) for group, accuracy in accuracies.items()}
    _append_trial(study, row)
    return row


def _append_trial(study: StudyConfig, row: dict[str, Any]) -> None:
    file = study.get_result_path("search.csv")
    study.work_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(study.work_directory / "search.lock"):
        stored_tables = [pd.read_csv(file, dtype=str)] if file.exists() else []
        write_csv(pd.concat([*stored_tables, pd.DataFrame([row])]), file)


def _format_overrides(settings: Settings) -> str:
    """Format the preset, the seed and the settings that differ from the method's defaults."""
    defaults = resolve_settings({"method": settings.method, "preset": settings.preset}).get_training_fields()
    values = settings.get_training_fields()
    return format_settings(
        {key: value for key, value in values.items() if value != defaults[key] or key in ("preset", "seed")}
    )


def _evaluate_classifier(model: nn.Module, datasets: StudyDatasets) -> dict[str, float]:
    """Return the validation accuracy of `model`'s classifier, by shot group."""
    classes = ClassIndex.from_labels(datasets.long_tailed.labels)
    images = datasets["validation"]
    features = create_encoder(model).extract_features({"validation": images})["validation"]
    logits = model.get_submodule("head").cpu()(features)  # (image_count, class_count)
    targets = classes.get_indices(images.labels, "validation")
    return classes.average_by_group(compute_class_accuracies(logits.argmax(dim=1), targets))


def _cross_validate_probe(backbone: nn.Module, datasets: StudyDatasets) -> dict[str, float]:
    """Return a probe's accuracy by shot group. It includes the training set, since validation alone is too small."""
    labelled_datasets = {
        "train": datasets.get("balanced", datasets.long_tailed).select_labelled(),
        "validation": datasets["validation"],
    }
    classes = ClassIndex.from_labels(datasets.long_tailed.labels)
    features_by_name = create_encoder(backbone).extract_features(labelled_datasets)
    features = torch.cat(list(features_by_name.values()))  # (image_count, feature_dim)
    targets = torch.cat([classes.get_indices(images.labels, name) for name, images in labelled_datasets.items()])
    predictions = torch.empty_like(targets)  # (image_count,)
    for fold in range(FOLD_COUNT):
        holdout_mask = torch.arange(len(targets)) % FOLD_COUNT == fold
        probes = fit_probe_grid(features[~holdout_mask], targets[~holdout_mask])
        probe = next(probe for probe in probes if probe.penalty == PROBE_PENALTY)
        predictions[holdout_mask] = probe.predict(features[holdout_mask])
    return classes.average_by_group(compute_class_accuracies(predictions, targets))
