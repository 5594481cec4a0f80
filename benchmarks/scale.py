"""The time and peak memory of evaluation at the size of iNaturalist 2018, on synthetic features."""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks.evaluation import classify_with_knn
from benchmarks.features import create_features
from benchmarks.harness import Metrics, Row, measure_in_subprocess, measure_seconds, record_table
from rcl_core.evaluation.linear_probe import fit_probe_grid
from rcl_core.metrics.features import compute_class_angles
from rcl_core.metrics.ood import fit_ood_scores
from rcl_core.models.linear_classifier import LinearClassifier
from rcl_core.training.hardware import configure_malloc


class ProblemSize(NamedTuple):
    train_count: int
    test_count: int
    feature_dim: int
    class_count: int


INATURALIST_SIZE = ProblemSize(train_count=437_513, test_count=24_426, feature_dim=768, class_count=8142)
TASK_TITLES = {
    "probe": "Probe, one pass over the features",
    "knn": "k-NN",
    "ood": "Eight OOD scores",
    "angles": "Angles",
}


def _evaluate_closure_once(optimizer: torch.optim.LBFGS, closure: Callable[[], Any]) -> None:
    """Replaces `LBFGS.step`: evaluate `closure` once, with the memory of a full L-BFGS history allocated."""
    group = optimizer.param_groups[0]
    buffer_count = 2 * group["history_size"] + 8
    buffers = [torch.ones_like(group["params"][0]) for _ in range(buffer_count)]
    closure()
    del buffers


def _measure_task(task: str, size: ProblemSize) -> Metrics:
    configure_malloc()  # as feature extraction does before a real evaluation
    train_features, train_labels = create_features(size.train_count, size.feature_dim, size.class_count)
    test_features, test_labels = create_features(size.test_count, size.feature_dim, size.class_count, seed=1)
    head = LinearClassifier(train_features[: size.class_count], torch.zeros(size.class_count))

    def compute_ood_scores() -> None:
        for compute_score in fit_ood_scores(train_features, train_labels, head).values():
            compute_score(test_features)

    functions: dict[str, Callable[[], Any]] = {
        "probe": lambda: next(fit_probe_grid(train_features, train_labels)),
        "knn": lambda: classify_with_knn(test_features, train_features, train_labels),
        "ood": compute_ood_scores,
        "angles": lambda: compute_class_angles(test_features, test_labels, [train_features[: size.test_count]]),
    }
    with mock.patch.object(torch.optim.LBFGS, "step", _evaluate_closure_once):
        return {"seconds": measure_seconds(functions[task])}


def measure_rows(size: ProblemSize) -> list[Row]:
    rows = []
    for task, title in TASK_TITLES.items():
        metrics = measure_in_subprocess(_measure_task, task, size)
        rows.append(
            {
                "task": title,
                "seconds": f"{metrics['seconds']:.0f}",
                "peak memory (GB)": f"{metrics['peak_memory_gb']:.1f}",
            }
        )
    return rows


def main() -> None:
    record_table("scale", measure_rows(INATURALIST_SIZE))
