"""Evaluation of a run's snapshots: accuracy over time, forgetting, recovery and the student-teacher gap."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from rcl_core.console import create_progress_bar
from rcl_core.data.corrupted_dataset import ORIGINAL
from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.devices import get_default_device
from rcl_core.evaluation.class_index import ClassIndex
from rcl_core.evaluation.encoder import create_encoder
from rcl_core.evaluation.frozen import select_labelled_datasets
from rcl_core.evaluation.linear_probe import fit_lda
from rcl_core.evaluation.result_files import EvaluationResults
from rcl_core.file_io import read_json
from rcl_core.metrics.drift import compute_forgetting, compute_recovery
from rcl_core.metrics.knn import compute_class_accuracies
from rcl_core.models.inputs import set_preprocessing
from rcl_core.models.weights import load_model
from rcl_core.results import get_partition_group
from rcl_core.run_directory import RunDirectory
from rcl_core.training.distributed import DistributedContext
from rcl_core.training.inference import extract_features
from rcl_core.training.snapshots import REPLAY_BUFFER_FILE, TEACHER_DIRECTORY

MAX_SAMPLE_SIZE = 4000
_MIN_IMAGES_PER_CLASS = 20  # takes precedence over MAX_SAMPLE_SIZE


class SnapshotEvaluator:
    """Evaluates each snapshot of `run` with an LDA probe, on fixed samples of the training and test sets.

    The partitions of a "domain" stream are corruptions, and a separate probe is fitted for each of them.
    docs/drift.md defines the metrics.
    """

    def __init__(self, run: RunDirectory, datasets: StudyDatasets) -> None:
        self.run = run
        self.classes = ClassIndex.from_labels(datasets.long_tailed.labels)
        self.stream = run.read_stream()
        self.corruptions = self.stream["parts"] if self.stream["kind"] == "domain" else [ORIGINAL]
        labelled = select_labelled_datasets(datasets)
        train_images = labelled.long_tailed if labelled.balanced is None else labelled.balanced
        self.train_images = _sample_images(train_images, len(self.classes.names))
        self.test_images = _sample_images(labelled["test"], len(self.classes.names))
        self.train_labels = self.classes.get_indices(self.train_images.labels, "training")
        self.test_labels = self.classes.get_indices(self.test_images.labels, "test")

    def compute_rows(self) -> list[dict[str, Any]]:
        """Return rows of results.csv: the metrics of each snapshot with its "step", then forgetting and recovery."""
        results = EvaluationResults()
        snapshots = self.run.list_snapshots()
        with create_progress_bar("Evaluation", len(snapshots), "snapshots") as progress_bar:
            for step, snapshot_directory in snapshots.items():
                for metric, values_by_group in self._evaluate_snapshot(snapshot_directory).items():
                    results.add_rows(metric, values_by_group, step=step)
                progress_bar.update()

        accuracy_rows = pd.DataFrame(results.rows).query("metric == 'lda_top1'")
        accuracies = accuracy_rows.pivot(index="step", columns="group", values="value")
        results.add_rows("forgetting", compute_forgetting(accuracies, self.stream["turns"]))
        for metric, values_by_group in compute_recovery(accuracies["all"], self.stream["changes"]).items():
            results.add_rows(metric, values_by_group)
        return results.rows

    def _evaluate_snapshot(self, snapshot_directory: Path) -> dict[str, dict[str, float]]:
        """Return {metric: {group: value}} for the student, and for the teacher and replay buffer if they were saved."""
        student_features, student_accuracies = self._evaluate_model(snapshot_directory)
        metrics = {"lda_top1": student_accuracies}
        if (snapshot_directory / TEACHER_DIRECTORY).exists():
            teacher_features, teacher_accuracies = self._evaluate_model(snapshot_directory / TEACHER_DIRECTORY)
            teacher_gaps = list(map(self._compute_teacher_gap, student_features, teacher_features))
            metrics["teacher_lda_top1"] = teacher_accuracies
            metrics["teacher_gap_deg"] = self._average_by_group(teacher_gaps)
        if (snapshot_directory / REPLAY_BUFFER_FILE).exists():
            buffer_counts = read_json(snapshot_directory / REPLAY_BUFFER_FILE)
            if any(buffer_counts["parts"]):
                metrics["memory_share"] = self._compute_buffer_percentages(buffer_counts)
        return metrics

    def _evaluate_model(self, model_directory: Path) -> tuple[list[Tensor], dict[str, float]]:
        """Return the test features under each corruption, and the probe's accuracy by group."""
        model = load_model(model_directory)
        set_preprocessing(model, self.train_images.preprocessing)
        encoder = create_encoder(model)
        context = DistributedContext(get_default_device())
        module = encoder.module.to(context.device).eval()

        def encode_images(images: ImageDataset, corruption: str) -> Tensor:
            corrupted_images = replace(images, corruption="" if corruption == ORIGINAL else corruption)
            return extract_features(module, corrupted_images, encoder.image_size, context)

        features_by_corruption = []
        class_accuracies = []
        for corruption in self.corruptions:
            probe = fit_lda(encode_images(self.train_images, corruption), self.train_labels)
            test_features = encode_images(self.test_images, corruption)
            features_by_corruption.append(test_features)
            class_accuracies.append(compute_class_accuracies(probe.predict(test_features), self.test_labels))
        return features_by_corruption, self._average_by_group(class_accuracies)

    def _compute_teacher_gap(self, student_features: Tensor, teacher_features: Tensor) -> Tensor:
        """Return each class's mean angle, in degrees, between the student's and the teacher's features of an image."""
        origin = student_features.mean(dim=0)  # an offset that all features share would shrink every angle
        student_directions = F.normalize((student_features - origin).double(), dim=1)
        teacher_directions = F.normalize((teacher_features - origin).double(), dim=1)
        chord_lengths = (student_directions - teacher_directions).norm(dim=1)  # (image_count,)
        angles = 2 * (chord_lengths / 2).clamp(max=1).asin().rad2deg()  # unlike acos, accurate near 0
        return torch.bincount(self.test_labels, angles) / torch.bincount(self.test_labels)

    def _compute_buffer_percentages(self, buffer_counts: dict[str, Any]) -> dict[str, float]:
        """Return the percentage of the replay buffer in each shot group and partition, from the MEMORY_FILE."""
        class_counts = pd.Series(buffer_counts["labels"]).reindex(self.classes.names, fill_value=0)
        group_counts = class_counts.groupby(self.classes.groups).sum().to_dict()
        for partition_index, image_count in enumerate(buffer_counts["parts"]):
            group_counts[get_partition_group(partition_index)] = image_count
        buffer_size = sum(buffer_counts["parts"])
        return {group: 100 * image_count / buffer_size for group, image_count in group_counts.items()}

    def _average_by_group(self, values_by_corruption: list[Tensor]) -> dict[str, float]:
        """Average one tensor of shape (class_count,) per corruption over each shot group and each partition."""
        class_values = torch.stack(values_by_corruption).mean(dim=0)
        if len(values_by_corruption) > 1:
            partition_means = pd.Series([float(values.nanmean()) for values in values_by_corruption])
        else:
            class_partitions = pd.Series(self.classes.names).map(self.stream["class_parts"])
            partition_means = pd.Series(class_values.numpy()).groupby(class_partitions).mean().dropna()
        means = self.classes.average_by_group(class_values)
        for partition_index, mean in partition_means.items():
            means[get_partition_group(int(partition_index))] = mean
        return means


def _sample_images(images: ImageDataset, class_count: int) -> ImageDataset:
    """Return a deterministic subset that is small enough to encode at every snapshot: each class's lowest hashes."""
    max_images_per_class = max(_MIN_IMAGES_PER_CLASS, MAX_SAMPLE_SIZE // class_count)
    labels = pd.Series(images.labels).iloc[np.argsort(images.digests)]
    is_selected = labels.groupby(labels).cumcount() < max_images_per_class
    return images.select_subset(labels.index[is_selected].sort_values())
