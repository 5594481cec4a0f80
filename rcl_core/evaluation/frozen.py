"""Linear-probe and k-NN evaluation of frozen features. Hyperparameters are selected on the validation set only."""

from torch import Tensor

from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.evaluation.class_index import ClassIndex
from rcl_core.evaluation.linear_probe import Probe, fit_probe_grid, select_probe
from rcl_core.evaluation.result_files import EvaluationResults
from rcl_core.metrics.knn import compute_mean_class_accuracy, find_nearest_neighbors, predict_knn_labels

NEIGHBOR_COUNTS = (1, 5, 20)
_METRIC_PREFIXES = {"long_tailed": "", "balanced": "balanced_"}  # by training set


def select_labelled_datasets(datasets: StudyDatasets) -> StudyDatasets:
    """Return the labelled images of the training, validation and test sets, without the shifted and OOD sets."""
    names = [name for name in (*_METRIC_PREFIXES, "validation", "test") if name in datasets]
    return StudyDatasets.from_mapping({name: datasets[name].select_labelled() for name in names})


def evaluate_frozen_features(
    features: dict[str, Tensor], datasets: StudyDatasets, classes: ClassIndex
) -> tuple[EvaluationResults, list[Probe]]:
    """Fit a linear probe and k-NN on each training set, and measure their test accuracy.

    Args:
        features: A tensor of shape (image_count, feature_dim) for each key of `datasets`.
        datasets: The result of `select_labelled_datasets`.
        classes: The classes of `datasets.long_tailed`.

    Returns:
        The results, with "probe_top1" and "knn_top1" and, if there is a balanced training set, the same metrics with
        the prefix "balanced_"; and all candidate probes of the long-tailed set, for `Classifier.fit`.
    """
    labels = {name: classes.get_indices(images.labels, name) for name, images in datasets.items()}
    results = EvaluationResults()
    probes = {}
    for name, prefix in _METRIC_PREFIXES.items():
        if name not in datasets:
            continue
        probes[name] = list(fit_probe_grid(features[name], labels[name]))
        probe = select_probe(probes[name], features["validation"], labels["validation"])
        results.add_top1(f"{prefix}probe_top1", probe.predict(features["test"]), labels["test"], classes)
        results.selections[f"{prefix}probe_top1"] = {
            "scaling": probe.scaling,
            "penalty": probe.penalty,
            "validation": compute_mean_class_accuracy(probe.predict(features["validation"]), labels["validation"]),
        }

        neighbor_count, validation_accuracy = _select_neighbor_count(
            features[name], labels[name], features["validation"], labels["validation"]
        )
        similarities, indices = find_nearest_neighbors(features["test"], features[name], neighbor_count)
        predictions = predict_knn_labels(similarities, labels[name][indices])
        results.add_top1(f"{prefix}knn_top1", predictions, labels["test"], classes)
        results.selections[f"{prefix}knn_top1"] = {"neighbours": neighbor_count, "validation": validation_accuracy}
    return results, probes["long_tailed"]


def _select_neighbor_count(
    train_features: Tensor, train_labels: Tensor, validation_features: Tensor, validation_labels: Tensor
) -> tuple[int, float]:
    """Return the entry of NEIGHBOR_COUNTS with the highest mean class accuracy on validation, and that accuracy."""
    similarities, indices = find_nearest_neighbors(validation_features, train_features, max(NEIGHBOR_COUNTS))
    accuracies = {}
    for k in NEIGHBOR_COUNTS:
        predictions = predict_knn_labels(similarities[:, :k], train_labels[indices[:, :k]])
        accuracies[k] = compute_mean_class_accuracy(predictions, validation_labels)
    best_count = max(accuracies, key=lambda k: accuracies[k])
    return best_count, accuracies[best_count]
