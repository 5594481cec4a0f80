"""The files for evaluating a run over time: periodic copies of the backbone, and a summary of the stream."""

import math
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from rcl_core.config import Settings
from rcl_core.data.streams import Stream
from rcl_core.file_io import write_json
from rcl_core.methods.base import Method, MomentumMethod
from rcl_core.models.weights import export_timm_model
from rcl_core.run_directory import FORMAT_VERSION, RunDirectory
from rcl_core.training.callbacks import Callback
from rcl_core.training.trainer import StepOutput, Trainer

TEACHER_DIRECTORY = "teacher"
REPLAY_BUFFER_FILE = "memory.json"
_DEFAULT_SNAPSHOT_COUNT = 20
_MAX_TIME_BINS = 60
_MAX_SAMPLED_STEPS_PER_BIN = 16


class SnapshotCallback(Callback):
    """Saves a snapshot at each of `get_snapshot_steps`, and stream.json with the first."""

    def __init__(self, run: RunDirectory) -> None:
        self.run = run

    def on_train_start(self, trainer: Trainer) -> None:
        self.method = trainer.method
        self.stream = trainer.gradient.stream
        self.snapshot_steps = get_snapshot_steps(trainer.settings, trainer.total_steps)
        if self.snapshot_steps and trainer.steps_done == 0:
            write_stream_summary(self.run.stream_file, self.stream, trainer.settings)
            save_snapshot(self.run.get_snapshot_directory(0), self.method, self.stream)

    def on_step_end(self, output: StepOutput) -> None:
        if output.step in self.snapshot_steps:
            save_snapshot(self.run.get_snapshot_directory(output.step), self.method, self.stream)


def get_snapshot_steps(settings: Settings, total_steps: int) -> set[int]:
    """Return step 0 and the ends of `stream.snapshots` equal intervals, rounded up like a stream's change points."""
    interval_count = settings.stream.snapshots
    if interval_count is None:
        interval_count = _DEFAULT_SNAPSHOT_COUNT if settings.stream.has_drift else 0
    interval_count = min(interval_count, total_steps)
    if interval_count == 0:
        return set()
    return {math.ceil(total_steps * index / interval_count) for index in range(interval_count + 1)}


def save_snapshot(directory: Path, method: Method, stream: Stream) -> None:
    """Export the teacher, the replay buffer's composition, and last the student, whose file marks completion."""
    if isinstance(method, MomentumMethod):
        export_timm_model(method.teacher_backbone.get_timm_model(), directory / TEACHER_DIRECTORY)
    if method.memory:
        buffer_indices = method.memory.buffer_indices
        labels = stream.images.labels[buffer_indices % len(stream.images)]
        composition = {
            "labels": pd.Series(labels).value_counts().to_dict(),
            "parts": _count_by_partition(stream, buffer_indices).tolist(),
        }
        write_json(directory / REPLAY_BUFFER_FILE, composition, indent=None)
    export_timm_model(method.backbone.get_timm_model(), directory)


def write_stream_summary(path: Path, stream: Stream, settings: Settings) -> None:
    """Write stream.json. "parts" are the partitions' names, and "turns" are [start step, end step, partition index]."""
    class_partitions = stream.get_class_partitions()
    classes = pd.Index(sorted(class_partitions, key=class_partitions.__getitem__))
    phase_starts = np.flatnonzero(np.diff(stream.partition_schedule, prepend=-1)).tolist()
    phases = pairwise([*phase_starts, stream.step_count])
    summary = {
        "format": FORMAT_VERSION,
        "kind": settings.stream.kind,
        "steps": stream.step_count,
        "parts": stream.get_partition_names(),
        "turns": [[start, end, int(stream.partition_schedule[start])] for start, end in phases],
        "changes": stream.get_change_points().tolist(),
        "class_parts": {name: class_partitions[name] for name in classes},
        "arrivals": _compute_arrival_rates(stream, classes, settings.new_image_count),
    }
    write_json(path, summary, indent=None)


def _compute_arrival_rates(stream: Stream, classes: pd.Index, images_per_step: int) -> list[list[float]]:
    """Return each time bin's images per thousand from each of `classes`, or from each partition if that is empty."""
    class_indices = classes.get_indexer(stream.images.labels)  # -1 for an image in none of the classes
    rates = []
    for bin_steps in np.array_split(np.arange(stream.step_count), min(_MAX_TIME_BINS, stream.step_count)):
        stride = math.ceil(len(bin_steps) / _MAX_SAMPLED_STEPS_PER_BIN)
        sampled_steps = bin_steps[::stride].tolist()
        indices = np.concatenate([stream.sample_indices(step, images_per_step) for step in sampled_steps])
        if classes.empty:
            counts = _count_by_partition(stream, indices)
        else:
            sampled_classes = class_indices[indices]
            counts = np.bincount(sampled_classes[sampled_classes >= 0], minlength=len(classes))
        rates.append((1000 * counts / len(indices)).round(1).tolist())
    return rates


def _count_by_partition(stream: Stream, indices: np.ndarray) -> np.ndarray:
    return np.bincount(stream.get_partition_indices(indices), minlength=len(stream.get_partition_names()))
