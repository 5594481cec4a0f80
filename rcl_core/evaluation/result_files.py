"""The results of one evaluation, and the files from which reports read them."""

import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from rcl_core.data.image_dataset import ImageDataset
from rcl_core.evaluation.class_index import ClassIndex
from rcl_core.file_io import atomic_write, write_json
from rcl_core.metrics.knn import compute_class_accuracies
from rcl_core.results import RESULT_COLUMNS, write_csv

_REPOSITORY_ROOT = Path(__file__).parents[2]


@dataclass
class EvaluationResults:
    """The measurements of one evaluation.

    Attributes:
        rows: Rows of results.csv, each with at least "metric", "group" and "value".
        selections: The selected hyperparameters and the validation accuracy, by metric or by method.
        is_correct: A Boolean array of shape (test_image_count,) for each top-1 metric and variant.
        is_few_shot: Whether each test image belongs to a few-shot class.
    """

    rows: list[dict[str, Any]] = field(default_factory=list)
    selections: dict[str, dict[str, Any]] = field(default_factory=dict)
    is_correct: dict[str, np.ndarray] = field(default_factory=dict)
    is_few_shot: np.ndarray = field(default_factory=lambda: np.array([], bool))

    def add_rows(self, metric: str, values_by_group: dict[str, float], **columns: str | int) -> None:
        """Append a row for each group. `columns` are further columns of these rows."""
        for group, value in values_by_group.items():
            self.rows.append({"metric": metric, "group": group, "value": value, **columns})

    def add_top1(
        self, metric: str, predictions: Tensor, targets: Tensor, classes: ClassIndex, variant: str = ""
    ) -> None:
        """Append the mean class accuracy of each shot group, and record which test images are correct."""
        class_accuracies = compute_class_accuracies(predictions, targets)
        self.add_rows(metric, classes.average_by_group(class_accuracies), variant=variant)
        key = f"{metric} {variant}" if variant else metric
        self.is_correct[key] = (predictions == targets).numpy()
        self.is_few_shot = classes.groups[targets] == "few"


def get_git_revision() -> str:
    """Return the commit of this package, with "-dirty" if it has uncommitted changes; "" outside a git checkout."""
    if not (_REPOSITORY_ROOT / ".git").exists():
        return ""
    revision = _run_git("rev-parse", "--short=10", "HEAD").strip()
    return f"{revision}-dirty" if _run_git("status", "-s", "rcl_core") else revision


def _run_git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=_REPOSITORY_ROOT, capture_output=True, text=True, check=False).stdout


def write_evaluation_results(
    directory: Path, results: EvaluationResults, test_images: ImageDataset, **columns: Any
) -> pd.DataFrame:
    """Write chosen.json, correct.npz and results.csv, and return the table of results.csv.

    Args:
        directory: The output directory.
        results: The measurements.
        test_images: The labelled test set that `results.is_correct` refers to.
        **columns: Default values for the columns that a row does not set.
    """
    default_columns = columns | {"commit": get_git_revision()}
    table = pd.DataFrame([default_columns | row for row in results.rows])
    table = table.reindex(columns=RESULT_COLUMNS, fill_value="").fillna("").round({"value": 3})
    arrays: dict[str, Any] = {
        "classes": pd.factorize(test_images.labels)[0],
        "clusters": _assign_cluster_ids(test_images),
        "few": results.is_few_shot,
        **results.is_correct,
    }
    write_json(directory / "chosen.json", results.selections)
    with atomic_write(directory / "correct.npz") as file:
        np.savez_compressed(file, **arrays)
    write_csv(table, directory / "results.csv")  # last, because its existence marks the evaluation as finished
    return table


def _assign_cluster_ids(images: ImageDataset) -> np.ndarray:
    """Return an integer per image, equal within a group: confidence intervals treat those images as dependent."""
    groups = images.rows["group"].to_numpy(dtype=object)
    singleton_ids = np.arange(len(groups))
    group_ids = len(groups) + pd.factorize(groups)[0]
    return np.where(groups == "", singleton_ids, group_ids)
