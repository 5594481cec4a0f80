"""Selects a model and a step count for `rcl compare` that suit the images, the hardware and the time budget."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rcl_core.config import PAPER_PREPROCESSING, Settings, resolve_settings
from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.data.decoding import read_shorter_side
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.manifest import Manifest
from rcl_core.data.streams import DOMAIN_CORRUPTIONS, PartitionedStream, create_stream
from rcl_core.devices import get_default_device
from rcl_core.evaluation.snapshots import MAX_SAMPLE_SIZE
from rcl_core.models.weights import infer_model_settings
from rcl_core.schema import flatten_mapping
from rcl_core.training.distributed import DistributedContext
from rcl_core.training.launcher import launch_processes
from rcl_core.training.snapshots import get_snapshot_steps
from rcl_core.training.trainer import Trainer

MAX_THUMBNAIL_SIZE = 48  # pixels
MAX_MEASURED_IMAGES = 32
MIN_IMAGES_FOR_VIT_S = 20_000
MIN_STEPS = 10
MAX_EPOCHS = 300
MAX_EPOCHS_FROM_WEIGHTS = 30
TIMED_STEP_COUNT = 2
PLACEHOLDER_STEP_COUNT = 10_000  # for the settings that are resolved before the step count is known
REPORT_SECONDS = 90  # UMAP's compilation, the probes and the rendering
TRAINING_OVERHEAD = 1.1  # the ratio of a run's duration to that of its steps
# A step passes two views forward and backward through the student, and forward through the teacher.
FORWARD_PASSES_PER_IMAGE = 6


@dataclass(frozen=True)
class StepBudget:
    """`settings` has train.window and, unless the user set a length, train.steps. `total_seconds` is an estimate."""

    settings: dict[str, Any]
    total_seconds: float


def select_model_settings(manifest: Manifest, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the architecture, the preprocessing and the maximum train.window for the images of `manifest`."""
    defaults = resolve_settings().get_training_fields()
    preprocessing = {key: defaults[key] for key in PAPER_PREPROCESSING}  # a study's default is the paper's
    architecture = _select_architecture(manifest, overrides)
    if overrides.get("model.architecture"):
        architecture.pop("model.patch", None)
    return architecture | preprocessing


def _select_architecture(manifest: Manifest, overrides: Mapping[str, Any]) -> dict[str, Any]:
    has_gpu = get_default_device().type == "cuda"
    if weights := overrides.get("model.weights"):
        names_architecture = bool(resolve_settings(overrides).model.architecture)
        architecture = flatten_mapping(infer_model_settings(str(weights), 224 if has_gpu else 128, names_architecture))
        return architecture | {"train.window": 256 if has_gpu else 64}
    if "preset" in overrides or _measure_median_shorter_side(manifest) <= MAX_THUMBNAIL_SIZE:
        return {"preset": "vit_mini", "train.window": 256}
    if not has_gpu:
        return {"preset": "vit_mini", "model.image_size": 48, "model.patch": 8, "train.window": 256}
    if len(manifest) < MIN_IMAGES_FOR_VIT_S:
        return {"preset": "vit_mini", "model.image_size": 128, "model.patch": 16, "train.window": 256}
    return {"preset": "vit_s", "train.window": 1024}


def _measure_median_shorter_side(manifest: Manifest) -> float:
    if manifest.read_arrays:
        return min(manifest.read_arrays().shape[1:3])
    stride = len(manifest) // MAX_MEASURED_IMAGES + 1
    files = manifest.iterate_paths(slice(None, None, stride))
    return float(np.median([read_shorter_side(file) for file in files]))


def estimate_step_budget(
    datasets: StudyDatasets,
    model_settings: Mapping[str, Any],
    overrides: Mapping[str, Any],
    run_count: int,
    minutes: float,
) -> StepBudget:
    """Time a few training steps, and select the window and the step count of each run.

    Args:
        datasets: The comparison's data sets.
        model_settings: The result of `select_model_settings`.
        overrides: The user's training settings, which take precedence.
        run_count: The number of pre-training runs.
        minutes: The time budget of the whole comparison.
    """
    images = datasets.long_tailed
    partition_size = _get_median_partition_size(images, model_settings, overrides)
    # A window larger than a partition would contain copies of an image, and contrast them with each other.
    window = max(2, min(model_settings["train.window"], len(images) // 4, partition_size))
    budget_settings = {"train.window": window}
    settings = resolve_settings(model_settings, budget_settings, overrides)
    settings.check_window(len(images))

    step_seconds = launch_processes(_measure_step_seconds, settings.train.processes, images, settings)
    image_seconds = step_seconds / settings.train.window / FORWARD_PASSES_PER_IMAGE
    evaluation_seconds = REPORT_SECONDS + image_seconds * _count_encoded_images(datasets, settings, run_count)
    all_runs_step_seconds = TRAINING_OVERHEAD * run_count * step_seconds
    if "train.steps" not in overrides and "train.epochs" not in overrides:
        max_epochs = MAX_EPOCHS_FROM_WEIGHTS if settings.model.weights else MAX_EPOCHS
        max_steps = max_epochs * len(images) // settings.train.window
        affordable_steps = (60 * minutes - evaluation_seconds) / all_runs_step_seconds
        budget_settings["train.steps"] = int(min(max(affordable_steps, MIN_STEPS), max_steps))

    # This raises an RclError if the stream needs more steps, before `params.yaml` is written.
    stream = create_stream(images, resolve_settings(model_settings, budget_settings, overrides))
    return StepBudget(budget_settings, evaluation_seconds + all_runs_step_seconds * stream.step_count)


def _get_median_partition_size(
    images: ImageDataset, model_settings: Mapping[str, Any], overrides: Mapping[str, Any]
) -> int:
    """Return the median number of images that the stream samples from at one time."""
    settings = resolve_settings(model_settings, overrides, {"train.steps": PLACEHOLDER_STEP_COUNT})
    stream = create_stream(images, settings)
    if not isinstance(stream, PartitionedStream):
        return len(images)
    return int(np.median([len(indices) for indices in stream.partition_image_indices]))


def _count_encoded_images(datasets: StudyDatasets, settings: Settings, run_count: int) -> int:
    """Return the number of images that the evaluation of all runs, snapshots and references encodes."""
    labelled_count = sum(len(images.select_labelled()) for images in datasets.values())
    snapshot_count = len(get_snapshot_steps(settings, PLACEHOLDER_STEP_COUNT))
    domain_count = len(DOMAIN_CORRUPTIONS) if settings.stream.kind == "domain" else 1
    sample_size = min(labelled_count, 2 * MAX_SAMPLE_SIZE)
    images_per_snapshot = 2 * domain_count * sample_size  # for the student and the teacher
    return labelled_count * (run_count + 2) + images_per_snapshot * snapshot_count * run_count


def _measure_step_seconds(context: DistributedContext, images: ImageDataset, settings: Settings) -> float:
    train_config = settings.train.model_copy(update={"steps": PLACEHOLDER_STEP_COUNT})
    trainer = Trainer(images, settings.model_copy(update={"train": train_config}), context)
    trainer.step()  # warm-up
    start_time = time.perf_counter()
    for _ in range(TIMED_STEP_COUNT):
        trainer.step()
    return (time.perf_counter() - start_time) / TIMED_STEP_COUNT


def format_plan(settings: Settings, image_count: int, run_count: int, total_seconds: float) -> str:
    """Describe `run_count` runs with `settings` on `image_count` training images, for the terminal."""
    step_count = settings.get_step_count(image_count)
    epoch_count = step_count * settings.train.window / image_count
    runs = "1 run" if run_count == 1 else f"{run_count} runs"
    return (
        f"Plan: {runs} of {settings.model.backbone_name or settings.preset} at {settings.model.image_size} px, "
        f"each {step_count:,} steps of {settings.train.window:,} ({epoch_count:.3g} epochs of {image_count:,} images). "
        f"This should take about {total_seconds / 60:.0f} minutes; `minutes=` sets the time budget."
    )
