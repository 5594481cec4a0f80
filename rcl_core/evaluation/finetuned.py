"""Evaluation of supervised runs: test accuracy, accuracy under distribution shift, and OOD detection."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rcl_core.data.datasets.study_datasets import StudyDatasets, filter_by_prefix
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.long_tail import SHOT_GROUPS
from rcl_core.evaluation.class_index import ClassIndex
from rcl_core.evaluation.encoder import create_encoder
from rcl_core.evaluation.frozen import select_labelled_datasets
from rcl_core.evaluation.result_files import EvaluationResults
from rcl_core.metrics.knn import compute_mean_class_accuracy
from rcl_core.metrics.ood import ScoreFunction, compute_auroc, compute_fpr95, fit_ood_scores
from rcl_core.models.linear_classifier import LinearClassifier
from rcl_core.models.weights import load_classifier, load_model
from rcl_core.registry import MethodSpec, get_method_spec
from rcl_core.tiles import TILE_ROW_COUNT


def evaluate_classifiers(
    runs: dict[str, Path], datasets: StudyDatasets, masked_image: bool, processes: int
) -> EvaluationResults:
    """Evaluate the classifiers of supervised runs that share one backbone.

    Args:
        runs: Run directories by method name. The first trained the backbone, and the others are its second stages.
            If the first is plain fine-tuning, it is also evaluated on `datasets.shifted` and `datasets.ood`.
        datasets: The study's data sets, with a validation and a test set.
        masked_image: Whether the backbone was pre-trained by masked image modeling, which adds the MOOD scores.
        processes: The number of processes for feature extraction.
    """
    first_method = next(iter(runs))
    measures_robustness = _is_plain_finetuning(get_method_spec(first_method))
    classes = ClassIndex.from_labels(datasets.long_tailed.labels)
    labelled = select_labelled_datasets(datasets)
    required_datasets: Mapping[str, ImageDataset]
    if measures_robustness:
        required_datasets = replace(labelled, balanced=None, shifted=datasets.shifted, ood=datasets.ood)
    else:
        required_datasets = {"validation": labelled["validation"], "test": labelled["test"]}
    features = create_encoder(load_model(runs[first_method])).extract_features(required_datasets, processes)
    validation_targets = classes.get_indices(labelled["validation"].labels, "validation")
    test_targets = classes.get_indices(labelled["test"].labels, "test")
    heads = {method: _load_head(run_directory) for method, run_directory in runs.items()}

    results = EvaluationResults()
    for method, head in heads.items():
        spec = get_method_spec(method)
        variant = method if spec.corrects_long_tail else ""
        results.add_top1(spec.accuracy_metric, head.predict(features["test"]), test_targets, classes, variant)
        validation_accuracy = compute_mean_class_accuracy(head.predict(features["validation"]), validation_targets)
        results.selections[method] = {"validation": validation_accuracy}

    for name, shifted_features in filter_by_prefix("shift", features).items():
        targets = classes.get_indices(datasets.shifted[name].labels, name)
        top1_by_group, top5 = compute_shifted_accuracy(heads[first_method], shifted_features, targets, classes)
        results.add_rows("shift_top1", top1_by_group, dataset=name)
        results.add_rows("shift_top5", {"all": top5}, dataset=name)

    if ood_features := filter_by_prefix("ood", features):
        train_labels = classes.get_indices(labelled.long_tailed.labels, "training")
        score_functions = fit_ood_scores(features["long_tailed"], train_labels, heads[first_method], masked_image)
        _add_ood_metrics(results, score_functions, features["test"], ood_features)
    return results


def _is_plain_finetuning(spec: MethodSpec) -> bool:
    """Shift and OOD rows do not name a recipe, so only the recipe of the uncorrected "finetune_top1" has them."""
    return spec.accuracy_metric == "finetune_top1" and not spec.corrects_long_tail


def _load_head(run_directory: Path) -> LinearClassifier:
    model: Any = load_classifier(run_directory)
    layer = model.get_classifier()
    return LinearClassifier(layer.weight.detach(), layer.bias.detach())


def _add_ood_metrics(
    results: EvaluationResults,
    score_functions: dict[str, ScoreFunction],
    test_features: Tensor,
    ood_features: dict[str, Tensor],
) -> None:
    for score_name, score_function in score_functions.items():
        test_scores = score_function(test_features)
        for dataset_name, features in ood_features.items():
            ood_scores = score_function(features)
            columns = {"dataset": dataset_name, "score": score_name}
            results.add_rows("ood_auroc", {"all": compute_auroc(test_scores, ood_scores)}, **columns)
            results.add_rows("ood_fpr95", {"all": compute_fpr95(test_scores, ood_scores)}, **columns)


def compute_shifted_accuracy(
    head: LinearClassifier, features: Tensor, targets: Tensor, classes: ClassIndex
) -> tuple[dict[str, float], float]:
    """Compute accuracy as ImageNet-R defines it: averaged over images, and among the classes in `targets` only.

    Args:
        head: The classifier of all training classes.
        features: Shape (image_count, feature_dim).
        targets: Class indices, shape (image_count,).
        classes: The training classes.

    Returns:
        The top-1 accuracy by shot group and for "all", and the overall top-5 accuracy, in percent.
    """
    present_classes = targets.unique()
    restricted_head = LinearClassifier(head.weight[present_classes], head.bias[present_classes])
    k = min(5, len(present_classes))
    top_indices = torch.cat(
        [restricted_head.compute_logits(tile).topk(k).indices for tile in features.split(TILE_ROW_COUNT)]
    )
    is_match = (present_classes[top_indices] == targets[:, None]).numpy()  # (image_count, k)

    image_groups = classes.groups[targets.numpy()]
    is_correct_by_group = {group: is_match[image_groups == group, 0] for group in SHOT_GROUPS}
    is_correct_by_group["all"] = is_match[:, 0]
    top1 = {group: 100 * is_correct.mean() for group, is_correct in is_correct_by_group.items() if len(is_correct)}
    top5 = 100 * is_match.any(axis=1).mean()
    return top1, top5
