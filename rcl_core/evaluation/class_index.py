"""The mapping from class names to indices and to shot groups (many, medium and few training images)."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rcl_core.data.long_tail import SHOT_GROUPS, build_class_table
from rcl_core.errors import RclError, format_truncated_list


@dataclass(frozen=True)
class ClassIndex:
    """The classes of a training set.

    Attributes:
        names: The name of each class, by class index.
        groups: The shot group of each class, by class index.
    """

    names: list[str]
    groups: np.ndarray

    @classmethod
    def from_labels(cls, train_labels: np.ndarray) -> Self:
        """Build the index from the class name of each training image. Raise an RclError for fewer than 2 classes."""
        table = build_class_table(train_labels)
        if len(table) < 2:
            raise RclError(f"A classifier requires labelled images of at least 2 classes, got {len(table)}.")
        return cls(table["label"].tolist(), table["group"].to_numpy())

    def get_indices(self, labels: np.ndarray, dataset_name: str) -> Tensor:
        """Convert class names to indices. An unknown class raises an RclError that names `dataset_name`."""
        indices = pd.Index(self.names).get_indexer(labels)
        is_unknown = indices < 0
        if is_unknown.any():
            unknown_names = format_truncated_list(map(repr, sorted(set(labels[is_unknown]))))
            raise RclError(f"The {dataset_name} images have classes that the training images lack: {unknown_names}.")
        return torch.from_numpy(indices)

    def average_by_group(self, class_values: Tensor) -> dict[str, float]:
        """Average `class_values` (class_count,) over each shot group and over "all" classes.

        NaN values are ignored, and a group that has no other value is omitted.
        """
        values = pd.Series(class_values.numpy()).dropna()
        values_by_group = {group: values[self.groups[values.index] == group] for group in SHOT_GROUPS}
        values_by_group["all"] = values
        return {group: float(members.mean()) for group, members in values_by_group.items() if len(members)}
