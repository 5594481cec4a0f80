"""Long-tailed subsets of a balanced data set, and the many-, medium- and few-shot groups of classes."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

SHOT_GROUPS = ("many", "medium", "few")
_MIN_MANY_SHOT_COUNT = 101
_MIN_MEDIUM_SHOT_COUNT = 20


class LongTailedSplit(NamedTuple):
    """Indices into one data set. The two training sets overlap each other, but not the validation set."""

    long_tailed: np.ndarray
    balanced: np.ndarray
    validation: np.ndarray


def get_shot_group(train_count: int) -> str:
    """Return "many" for a class with over 100 training images, "few" for under 20, and otherwise "medium"."""
    if train_count >= _MIN_MANY_SHOT_COUNT:
        return "many"
    if train_count >= _MIN_MEDIUM_SHOT_COUNT:
        return "medium"
    return "few"


def build_class_table(train_labels: np.ndarray) -> pd.DataFrame:
    """Return each class's `label`, count of `images` and shot `group`, by descending count and then by label."""
    counts = pd.Series(train_labels[train_labels != ""]).value_counts().sort_index()
    counts = counts.sort_values(ascending=False, kind="stable")
    table = counts.rename_axis("label").reset_index(name="images")
    return table.assign(group=table["images"].map(get_shot_group))


def compute_long_tail_counts(class_count: int, max_count: int, min_count: float) -> list[int]:
    """Return class sizes that decay exponentially from `max_count` to `min_count`, truncated as in CIFAR-LT."""
    return [int(max_count * (min_count / max_count) ** (rank / (class_count - 1))) for rank in range(class_count)]


def sort_indices_by_hash(images: np.ndarray | list[np.ndarray], labels: np.ndarray) -> dict[int, np.ndarray]:
    """Return each class's image indices, sorted by the SHA-256 of the pixels, so that the file order has no effect."""
    digests = [hashlib.sha256(image.tobytes()).digest() for image in images]
    order = np.array(sorted(range(len(images)), key=digests.__getitem__))
    return {int(label): order[labels[order] == label] for label in np.unique(labels)}


def split_long_tailed_indices(
    indices_by_class: Mapping[int, np.ndarray],
    long_tailed_counts: list[int],
    balanced_counts: list[int],
    validation_count: int,
) -> LongTailedSplit:
    """Give both training sets the first images of each class, and the validation set those that follow.

    Args:
        indices_by_class: The result of `sort_indices_by_hash`.
        long_tailed_counts: The size of each class in the long-tailed training set.
        balanced_counts: The size of each class in the balanced training set.
        validation_count: The maximum number of validation images per class.
    """
    long_tailed = []
    balanced = []
    validation = []
    classes = zip(indices_by_class.values(), long_tailed_counts, balanced_counts, strict=True)
    for indices, long_tailed_count, balanced_count in classes:
        long_tailed.append(indices[:long_tailed_count])
        balanced.append(indices[:balanced_count])
        validation_start = max(long_tailed_count, balanced_count)
        validation.append(indices[validation_start : validation_start + validation_count])
    return LongTailedSplit(np.concatenate(long_tailed), np.concatenate(balanced), np.concatenate(validation))
