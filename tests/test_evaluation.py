"""The linear probes, k-NN, the class index, and the evaluation of frozen features and fine-tuned classifiers."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from rcl_core import MethodSpec, RclError
from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.evaluation.class_index import ClassIndex
from rcl_core.evaluation.finetuned import compute_shifted_accuracy, evaluate_classifiers
from rcl_core.evaluation.frozen import evaluate_frozen_features
from rcl_core.evaluation.linear_probe import fit_lda, fit_probe_grid
from rcl_core.evaluation.projection import project_features
from rcl_core.metrics.knn import find_nearest_neighbors, predict_knn_labels
from rcl_core.models.linear_classifier import LinearClassifier
from rcl_core.models.weights import export_timm_model


def make_gaussian_classes(class_sizes, seed=0, feature_dim=6):
    """Return features and labels. The dimensions have different scales, and the first is constant."""
    labels = np.repeat(range(len(class_sizes)), class_sizes)
    centers = np.random.default_rng(7).normal(size=(len(class_sizes), feature_dim))
    noise = np.random.default_rng(seed).normal(size=(len(labels), feature_dim))
    features = (centers[labels] + noise) * np.arange(feature_dim) + 3
    return torch.tensor(features, dtype=torch.float32), torch.tensor(labels)


@pytest.fixture
def datasets(images):
    train_images, validation_images, test_images = (images.select_subset(range(start, 48, 3)) for start in range(3))
    return StudyDatasets(train_images, validation_images, test_images)


def test_probe_matches_sklearn_logistic_regression():
    features, labels = make_gaussian_classes([90, 30, 8, 3])
    probes = {(probe.scaling, probe.penalty): probe for probe in fit_probe_grid(features, labels)}
    probabilities = probes["each", 1e-2].compute_logits(features).softmax(dim=1).numpy()
    standardized = ((features - features.mean(0)) / features.std(0, correction=0).clamp(min=1e-6)).numpy()
    reference = LogisticRegression(alpha=1e-2 * len(labels), tol=1e-8, max_iter=1000).fit(standardized, labels)
    assert probabilities == pytest.approx(reference.predict_proba(standardized), abs=2e-3)


def test_lda_matches_sklearn_with_a_uniform_prior():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], [3000, 300, 100])
    features = rng.normal(size=(3, 6))[labels] + rng.normal(size=(3400, 6)) @ rng.normal(size=(6, 6))
    expected = LinearDiscriminantAnalysis(priors=[1 / 3] * 3).fit(features, labels).predict(features)
    inputs = torch.from_numpy(features).float()
    predictions = fit_lda(inputs, torch.from_numpy(labels)).predict(inputs).numpy()
    assert (predictions == expected).mean() > 0.98


def test_lda_fits_one_image_per_class():
    features = torch.eye(3, 50)
    assert fit_lda(features, torch.arange(3)).predict(features).tolist() == [0, 1, 2]


def test_knn_matches_sklearn():
    references, labels = make_gaussian_classes([40, 20, 5])
    queries, _ = make_gaussian_classes([30, 30, 30], seed=1)
    reference_model = KNeighborsClassifier(5, metric="cosine", weights=lambda distances: np.exp(-distances / 0.07))
    expected = reference_model.fit(references, labels).predict(queries)
    similarities, indices = find_nearest_neighbors(queries, references, 5)
    assert predict_knn_labels(similarities, labels[indices]).tolist() == expected.tolist()


@pytest.fixture
def boundary_classes():
    """Classes whose sizes lie on both sides of each shot group's limit."""
    return ClassIndex.from_labels(np.repeat(np.array(list("abcd"), object), [19, 20, 100, 101]))


def test_shot_groups_follow_training_counts(boundary_classes):
    groups_by_name = dict(zip(boundary_classes.names, boundary_classes.groups, strict=True))
    assert groups_by_name == {"a": "few", "b": "medium", "c": "medium", "d": "many"}


def test_group_average_omits_a_group_without_values(boundary_classes):
    averages = boundary_classes.average_by_group(torch.tensor([10, 20, 60, torch.nan]))
    assert averages == {"many": 10, "medium": 40, "all": 30}


def test_classes_are_matched_by_name():
    classes = ClassIndex.from_labels(np.array(["0", "1", "2", "10", "10"], object))
    indices = classes.get_indices(np.array(["10", "2"], object), "test")
    assert [classes.names[index] for index in indices] == ["10", "2"]


def test_unknown_class_is_rejected():
    classes = ClassIndex.from_labels(np.array(["1", "2"], object))
    with pytest.raises(RclError, match="test images have classes that the training images lack: '3'"):
        classes.get_indices(np.array(["2", "3"], object), "test")


def test_hyperparameters_are_independent_of_test_labels(datasets):
    features = {name: make_gaussian_classes([8, 5, 3], seed)[0] for seed, name in enumerate(datasets)}
    classes = ClassIndex.from_labels(datasets.long_tailed.labels)
    relabelled_rows = datasets.test.rows.assign(label=datasets.test.labels[::-1])
    relabelled_datasets = replace(datasets, test=replace(datasets.test, rows=relabelled_rows))
    results, probes = evaluate_frozen_features(features, datasets, classes)
    relabelled_results, relabelled_probes = evaluate_frozen_features(features, relabelled_datasets, classes)
    assert results.rows != relabelled_results.rows
    assert results.selections == relabelled_results.selections
    for probe, relabelled_probe in zip(probes, relabelled_probes, strict=True):
        assert torch.equal(probe.weight, relabelled_probe.weight)


def test_shifted_accuracy_considers_only_the_classes_present():
    classes = ClassIndex(list("abcde"), np.array(["many", "many", "medium", "few", "few"]))
    head = LinearClassifier(torch.eye(5), torch.zeros(5))
    features = torch.tensor([[9.0, 2, 0, 1, 0], [9, 2, 0, 1, 0], [9, 2, 0, 1, 0], [9, 1, 0, 2, 0]])
    top1_by_group, top5 = compute_shifted_accuracy(head, features, torch.tensor([1, 3, 3, 3]), classes)
    assert top1_by_group == pytest.approx({"many": 100, "few": 100 / 3, "all": 50})
    assert top5 == 100


@pytest.mark.parametrize(
    ("spec_fields", "expected_metrics", "expected_variant"),
    [
        ({}, {"finetune_top1", "shift_top1", "shift_top5", "ood_auroc", "ood_fpr95"}, ""),
        ({"corrects_long_tail": True}, {"finetune_top1"}, "custom"),
        ({"accuracy_metric": "custom_top1"}, {"custom_top1"}, ""),
    ],
)
def test_classifier_metrics_follow_the_method_spec(
    datasets, tmp_path, monkeypatch, spec_fields, expected_metrics, expected_variant
):
    spec = MethodSpec("custom", None, kind="finetuning", **spec_fields)
    monkeypatch.setattr("rcl_core.evaluation.finetuned.get_method_spec", {"custom": spec}.get)
    model = timm.create_model("test_resnet", num_classes=3)  # its classifier is `fc`, not `head`
    model.pretrained_cfg |= {"input_size": (3, 16, 16), "test_input_size": None, "crop_pct": 1.0}
    export_timm_model(model, tmp_path)
    datasets = replace(datasets, shifted={"blur": datasets.test}, ood={"digits": datasets.validation})
    results = pd.DataFrame(evaluate_classifiers({"custom": tmp_path}, datasets, False, 1).rows)
    assert set(results["metric"]) == expected_metrics
    assert set(results["variant"].dropna()) == {expected_variant}


@pytest.mark.parametrize("features", [np.eye(3), np.ones((100, 8))])
def test_projection_rejects_too_few_distinct_features(features):
    with pytest.raises(RclError, match="distinct feature vectors"):
        project_features(features)
