"""Data streams: the image indices of each step, a function of the seed and the step, for each value of stream.kind.

A drifting stream divides its data into *partitions* (class groups, periods or corruptions) and schedules one for each
step. Labels and timestamps only define the partitions: the training method never receives them.
"""

import math
from functools import cached_property

import numpy as np
import pandas as pd

from rcl_core.config import Settings
from rcl_core.data.corrupted_dataset import JUNK, ORIGINAL, create_corrupted_dataset
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.long_tail import build_class_table
from rcl_core.data.readers.timestamps import parse_timestamps
from rcl_core.data.rng import StepRng
from rcl_core.data.samplers import sample_shuffled_indices
from rcl_core.errors import RclError

DOMAIN_CORRUPTIONS = (ORIGINAL, "colour", "blur", "noise", "line-drawing")


class Stream:
    """Shuffled epochs without drift (stream.kind=shuffled), and the base class of the drifting streams."""

    def __init__(self, images: ImageDataset, settings: Settings) -> None:
        self.images = images
        self.seed = settings.seed
        self.config = settings.stream
        self.step_count = settings.get_step_count(len(images))

    def sample_indices(self, step: int, image_count: int) -> np.ndarray:
        """Return the indices into `self.images` of `step`, in a run that takes `image_count` images at every step."""
        return sample_shuffled_indices(self.seed, step, image_count, len(self.images))

    @cached_property
    def partition_schedule(self) -> np.ndarray:
        """The index of the scheduled partition at each step, of shape (steps,)."""
        return np.zeros(self.step_count, int)

    def get_change_points(self) -> np.ndarray:
        """Return the steps at which the distribution changes abruptly."""
        return np.flatnonzero(np.diff(self.partition_schedule)) + 1

    def get_partition_names(self) -> list[str]:
        return ["all"]

    def get_partition_indices(self, image_indices: np.ndarray) -> np.ndarray:
        """Return the partition index of each of `image_indices`, which come from `sample_indices`."""
        return image_indices // len(self.images)

    def get_class_partitions(self) -> dict[str, int]:
        """Return the main partition index of each class name; empty if every partition has the same classes."""
        return {}

    def compute_content_hash(self, with_labels: bool) -> str:
        """Return a hash of the pixels, and of the labels or the time order where they determine the stream."""
        return self.images.compute_content_hash(with_labels)

    def _assign_steps_to_intervals(self, interval_count: int) -> np.ndarray:
        """Divide the run into `interval_count` equal intervals, and return the interval index of each step."""
        if self.step_count < interval_count:
            raise RclError(
                f"stream.kind={self.config.kind} with stream.phases={self.config.phases} requires at least "
                f"{interval_count:,} steps, got {self.step_count:,}. Increase train.steps or decrease stream.phases."
            )
        return np.arange(self.step_count) * interval_count // self.step_count


class PartitionedStream(Stream):
    """Samples each step from the scheduled partition only. Each partition has its own shuffled epochs."""

    partition_image_indices: list[np.ndarray]  # the image indices of each partition
    cycle_count = 1  # the number of passes through the partitions

    @cached_property
    def partition_schedule(self) -> np.ndarray:
        partition_count = len(self.partition_image_indices)
        return self._assign_steps_to_intervals(partition_count * self.cycle_count) % partition_count

    def sample_indices(self, step: int, image_count: int) -> np.ndarray:
        partition = self.partition_schedule[step]
        candidates = self.partition_image_indices[partition]
        step_in_partition = int((self.partition_schedule[:step] == partition).sum())
        candidate_indices = sample_shuffled_indices(self.seed, step_in_partition, image_count, len(candidates))
        return candidates[candidate_indices]


class ClassPartitionedStream(Stream):
    """The base class of streams whose stream.phases partitions are groups of classes."""

    def __init__(self, images: ImageDataset, settings: Settings) -> None:
        super().__init__(images, settings)
        unlabelled_count = (images.labels == "").sum()
        if unlabelled_count:
            raise RclError(
                f"stream.kind={self.config.kind} requires labels, but {unlabelled_count:,} of {len(images):,} images "
                "have no label. The kinds time, domain, noise and junk do not require labels."
            )
        self.class_names = build_class_table(images.labels)["label"].tolist()  # in decreasing order of frequency
        if len(self.class_names) < self.config.phases:
            raise RclError(
                f"stream.phases={self.config.phases} exceeds the number of classes, {len(self.class_names)}. "
                f"stream.kind={self.config.kind} requires at least one class per phase."
            )
        self.class_indices = pd.Index(self.class_names).get_indexer(images.labels)  # (images,)
        self.class_partitions = self._assign_classes_to_partitions()  # (classes,)

    def _assign_classes_to_partitions(self) -> np.ndarray:
        """Permute the partitions within each block of stream.phases classes, so each gets head and tail classes."""
        class_count = len(self.class_names)
        block_count = math.ceil(class_count / self.config.phases)
        rng = StepRng(self.seed, 0, range(block_count))
        sort_keys = rng.sample_uniform("deal", self.config.phases)  # (blocks, phases)
        return sort_keys.argsort().ravel()[:class_count]

    def get_partition_names(self) -> list[str]:
        return [f"classes {partition + 1}" for partition in range(self.config.phases)]

    def get_partition_indices(self, image_indices: np.ndarray) -> np.ndarray:
        return self.class_partitions[self.class_indices[image_indices]]

    def get_class_partitions(self) -> dict[str, int]:
        return dict(zip(self.class_names, self.class_partitions.tolist(), strict=True))

    def compute_content_hash(self, with_labels: bool) -> str:
        return self.images.compute_content_hash(with_labels=True)


class SuddenDriftStream(PartitionedStream, ClassPartitionedStream):
    """stream.kind=sudden: each phase has the images of one group of classes."""

    def __init__(self, images: ImageDataset, settings: Settings) -> None:
        super().__init__(images, settings)
        image_partitions = self.class_partitions[self.class_indices]
        self.partition_image_indices = [
            np.flatnonzero(image_partitions == partition) for partition in range(self.config.phases)
        ]


class RecurringDriftStream(SuddenDriftStream):
    """stream.kind=recurring: the sequence of class groups repeats stream.cycles times."""

    def __init__(self, images: ImageDataset, settings: Settings) -> None:
        super().__init__(images, settings)
        self.cycle_count = self.config.cycles


class GradualDriftStream(ClassPartitionedStream):
    """stream.kind=gradual: an exponential class distribution whose mode moves from the first class to the last."""

    def __init__(self, images: ImageDataset, settings: Settings) -> None:
        super().__init__(images, settings)
        self.indices_sorted_by_class = np.argsort(self.class_indices, kind="stable")
        self.class_counts = np.bincount(self.class_indices)

    def _assign_classes_to_partitions(self) -> np.ndarray:
        class_count = len(self.class_names)
        return np.arange(class_count) * self.config.phases // class_count

    @cached_property
    def partition_schedule(self) -> np.ndarray:
        return self._assign_steps_to_intervals(self.config.phases)

    def get_change_points(self) -> np.ndarray:
        return np.array([], int)

    def get_class_probabilities(self, step: int) -> np.ndarray:
        """Return each class's probability at `step`. From the first rank to the last, it falls by stream.ratio."""
        last_class = len(self.class_names) - 1
        mode = last_class * step / max(1, self.step_count - 1)  # a fractional class index
        distances = np.abs(np.arange(last_class + 1) - mode)
        # A class's rank is the number of classes nearer to the mode, as a continuous function of the mode.
        ranks = np.minimum(mode + distances, last_class) - np.maximum(mode - distances, 0)
        weights = self.config.ratio ** (-ranks / last_class)
        return weights / weights.sum()

    def sample_indices(self, step: int, image_count: int) -> np.ndarray:
        rng = StepRng(self.seed, step, range(image_count))
        class_samples, offset_samples = rng.sample_uniform("gradual", 2).T
        cumulative_probabilities = self.get_class_probabilities(step).cumsum()
        class_indices = np.searchsorted(cumulative_probabilities[:-1], class_samples)
        class_starts = self.class_counts.cumsum() - self.class_counts
        offsets_in_class = (offset_samples * self.class_counts[class_indices]).astype(int)
        return self.indices_sorted_by_class[class_starts[class_indices] + offsets_in_class]


class ChronologicalStream(PartitionedStream):
    """stream.kind=time: consecutive periods with equally many images. Images without a timestamp are excluded."""

    def __init__(self, images: ImageDataset, settings: Settings) -> None:
        super().__init__(images, settings)
        timestamps = parse_timestamps(images.rows)
        timestamp_count = np.count_nonzero(~np.isnat(timestamps))
        phase_count = self.config.phases
        if timestamp_count < 2 * phase_count:
            raise RclError(
                f"stream.kind=time with stream.phases={phase_count} requires at least {2 * phase_count} images with a "
                f"timestamp, got {timestamp_count:,} of {len(images):,}. Timestamps come from a `time` column or EXIF."
            )
        self.indices_sorted_by_time = np.argsort(timestamps, kind="stable")[:timestamp_count]  # NaT sorts last
        self.partition_image_indices = np.array_split(self.indices_sorted_by_time, phase_count)
        self.image_partitions = np.zeros(len(images), int)
        for partition, image_indices in enumerate(self.partition_image_indices):
            self.image_partitions[image_indices] = partition

    def get_partition_names(self) -> list[str]:
        return [f"period {partition + 1}" for partition in range(len(self.partition_image_indices))]

    def get_partition_indices(self, image_indices: np.ndarray) -> np.ndarray:
        return self.image_partitions[image_indices]

    def get_class_partitions(self) -> dict[str, int]:
        labels = self.images.labels
        rows = [pd.Series(labels[image_indices]).value_counts() for image_indices in self.partition_image_indices]
        class_counts = pd.DataFrame(rows).reset_index(drop=True)  # (periods, classes)
        labelled_counts = class_counts.drop(columns="", errors="ignore")
        return labelled_counts.idxmax().to_dict()

    def compute_content_hash(self, with_labels: bool) -> str:
        return self.images.select_subset(self.indices_sorted_by_time).compute_content_hash(with_labels)


class DomainShiftStream(Stream):
    """stream.kind=domain: shuffled epochs, with the next of DOMAIN_CORRUPTIONS applied in each phase."""

    def __init__(self, images: ImageDataset, settings: Settings) -> None:
        super().__init__(create_corrupted_dataset(images, *DOMAIN_CORRUPTIONS), settings)

    @cached_property
    def partition_schedule(self) -> np.ndarray:
        return self._assign_steps_to_intervals(self.config.phases) % len(DOMAIN_CORRUPTIONS)

    def get_partition_names(self) -> list[str]:
        return list(DOMAIN_CORRUPTIONS[: self.config.phases])

    def sample_indices(self, step: int, image_count: int) -> np.ndarray:
        corruption_offset = len(self.images) * self.partition_schedule[step]
        return super().sample_indices(step, image_count) + corruption_offset


class BurstCorruptionStream(Stream):
    """stream.kind=noise or junk: in the second quarter of each phase, the fraction stream.spoilt is corrupted."""

    def __init__(self, images: ImageDataset, settings: Settings) -> None:
        super().__init__(create_corrupted_dataset(images, ORIGINAL, settings.stream.kind), settings)

    @cached_property
    def partition_schedule(self) -> np.ndarray:
        quarters = self._assign_steps_to_intervals(4 * self.config.phases) % 4
        return (quarters == 1).astype(int)

    def get_change_points(self) -> np.ndarray:
        return super().get_change_points()[::2]  # the first step of each burst

    def get_partition_names(self) -> list[str]:
        return [ORIGINAL, self.config.kind]

    def sample_indices(self, step: int, image_count: int) -> np.ndarray:
        uniform_samples = StepRng(self.seed, step, range(image_count)).sample_uniform("spoilt", 1)[:, 0]
        partitions = np.where(uniform_samples < self.config.spoilt, self.partition_schedule[step], 0)
        return super().sample_indices(step, image_count) + len(self.images) * partitions


_STREAM_CLASSES: dict[str, type[Stream]] = {
    "shuffled": Stream,
    "sudden": SuddenDriftStream,
    "recurring": RecurringDriftStream,
    "gradual": GradualDriftStream,
    "time": ChronologicalStream,
    "domain": DomainShiftStream,
    "noise": BurstCorruptionStream,
    JUNK: BurstCorruptionStream,
}


def create_stream(images: ImageDataset, settings: Settings) -> Stream:
    """Return the stream of stream.kind. Raise an RclError if it lacks labels, timestamps, classes or steps."""
    stream = _STREAM_CLASSES[settings.stream.kind](images, settings)
    _ = stream.partition_schedule  # validates the step count before training starts
    return stream
