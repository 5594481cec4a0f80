"""The classifier that `predict` uses, on synthetic long-tailed features."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from rcl_core import RclError
from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.evaluation import thresholds
from rcl_core.evaluation.class_index import ClassIndex
from rcl_core.evaluation.classifier import CLASSIFIER_FILE, CLASSIFIER_FORMAT, Classifier
from rcl_core.evaluation.frozen import evaluate_frozen_features
from rcl_core.evaluation.linear_probe import select_probe
from rcl_core.models.linear_classifier import LinearClassifier

TRAINING_COUNTS = np.array([600, 300, 150, 80, 50, 30, 20, 12, 8, 4])
FEATURE_DIM = 16
TEST_IMAGES_PER_CLASS = 400


@dataclass
class FakeImageDataset:
    """The attributes of ImageDataset that a classifier reads."""

    rows: pd.DataFrame

    @property
    def labels(self):
        return self.rows["label"].to_numpy(dtype=object)


class ClassificationTask:
    """Features by data set name, with their labels and their fitted probes."""

    def __init__(self, features, datasets):
        self.features = features
        self.datasets = datasets
        self.classes = ClassIndex.from_labels(datasets.long_tailed.labels)
        self.results, self.probes = evaluate_frozen_features(features, datasets, self.classes)

    def fit_classifier(self, prior="balanced"):
        return Classifier.fit(self.probes, self.features, self.datasets, self.classes, prior)

    def get_labels(self, name):
        return self.classes.get_indices(self.datasets[name].labels, name)


def create_task(train_counts=TRAINING_COUNTS, separation=1.0, copy_count=1, declare_groups=True, seed=0):
    """Gaussian classes, with a higher variance for rarer ones. Each training image has `copy_count` near-duplicates."""
    generator = torch.Generator().manual_seed(seed)
    class_count = len(train_counts)
    centers = separation * torch.randn(class_count, FEATURE_DIM, generator=generator)
    stds = torch.linspace(0.8, 1.3, class_count)
    counts_by_dataset = {
        "long_tailed": train_counts,
        "validation": train_counts // 5,
        "test": np.full(class_count, TEST_IMAGES_PER_CLASS),
    }
    features = {}
    datasets = {}
    for name, class_counts in counts_by_dataset.items():
        labels = np.repeat(range(class_count), class_counts)
        originals = centers[labels] + stds[labels, None] * torch.randn(len(labels), FEATURE_DIM, generator=generator)
        indices = np.repeat(range(len(labels)), copy_count if name == "long_tailed" else 1)
        features[name] = originals[indices] + 0.01 * torch.randn(len(indices), FEATURE_DIM, generator=generator)
        groups = indices if declare_groups else range(len(indices))
        datasets[name] = FakeImageDataset(pd.DataFrame({"label": labels[indices].astype(str), "group": groups}))
    return ClassificationTask(features, StudyDatasets(**datasets))


@pytest.fixture(scope="module")
def task():
    """Overlapping classes."""
    return create_task()


@pytest.fixture(scope="module")
def classifier(task):
    return task.fit_classifier()


@pytest.fixture(scope="module")
def class_means():
    """Test statistics by prior and class, averaged over 8 tasks: one sample of a 4-image class is too noisy."""
    tables = []
    for seed in range(8):
        task = create_task(seed=seed)
        for prior in ("balanced", "training"):
            table = task.fit_classifier(prior).predict_table(task.features["test"])
            table["accuracy"] = table["class"] == task.datasets.test.labels
            tables.append(table.assign(prior=prior, label=task.get_labels("test").numpy()))
    return pd.concat(tables).groupby(["prior", "label"])[["accuracy", "confidence", "ood"]].mean()


def test_balanced_prior_improves_rare_class_accuracy(class_means):
    gains = class_means["accuracy"]["balanced"] - class_means["accuracy"]["training"]
    assert gains[TRAINING_COUNTS < 20].mean() > 0.1
    assert gains.mean() > 0.03


def test_probe_is_selected_after_logit_adjustment(task):
    features = task.features["validation"]
    accurate_probe = select_probe(task.probes, features, task.get_labels("validation"))
    # Both have logits so small that the log prior dominates: one is accurate before adjustment, the other after it.
    best_before = replace(accurate_probe, weight=accurate_probe.weight / 100, bias=accurate_probe.bias / 100)
    best_after = replace(best_before, bias=best_before.bias + torch.tensor(TRAINING_COUNTS).log())
    classifier = Classifier.fit([best_before, best_after], task.features, task.datasets, task.classes)
    assert torch.equal(classifier.predict_indices(features), accurate_probe.predict(features))


def test_confidence_matches_accuracy_on_a_balanced_set(class_means):
    means = class_means.loc["balanced"].mean()
    assert means["confidence"] == pytest.approx(means["accuracy"], abs=0.04)


def test_predict_indices_matches_predict_table(task, classifier):
    class_names = [classifier.class_names[index] for index in classifier.predict_indices(task.features["test"])]
    assert class_names == classifier.predict_table(task.features["test"])["class"].tolist()


def test_false_positive_rate_is_about_5_percent(class_means):
    assert 0.02 < class_means["ood"]["balanced"].mean() < 0.08


def test_false_positive_rate_is_bounded_for_each_class_of_20_images_or_more(class_means):
    assert class_means["ood"]["balanced"][TRAINING_COUNTS >= 20].max() < 0.15


@pytest.mark.parametrize("declare_groups", [True, False])
def test_near_duplicates_do_not_inflate_the_false_positive_rate(declare_groups):
    task = create_task(separation=3.0, copy_count=3, declare_groups=declare_groups)
    assert task.fit_classifier().predict_table(task.features["test"])["ood"].mean() < 0.1


def test_unseen_classes_are_flagged_as_ood():
    ood_features = 3 * torch.randn(500, FEATURE_DIM, generator=torch.Generator().manual_seed(1))
    assert create_task(separation=3.0).fit_classifier().predict_table(ood_features)["ood"].mean() > 0.9


def test_training_prior_predicts_like_the_evaluated_probe(task):
    predictions = task.fit_classifier("training").predict_indices(task.features["test"])
    assert (predictions == task.get_labels("test")).tolist() == task.results.is_correct["probe_top1"].tolist()


def test_training_prior_uses_one_conformal_threshold(task):
    table = task.fit_classifier("training").predict_table(task.features["validation"])
    assert table["ood"].sum() == int(0.05 * (len(table) + 1)) - 1
    assert table["similarity"][table["ood"]].max() <= table["similarity"][~table["ood"]].min()


def test_unknown_prior_is_rejected(task):
    with pytest.raises(RclError, match=r"classifier\.prior .* got 'uniform'"):
        task.fit_classifier("uniform")


def test_fit_does_not_read_the_test_set(task, classifier):
    features = {name: task.features[name] for name in ("long_tailed", "validation")}
    actual = Classifier.fit(task.probes, features, replace(task.datasets, test=None), task.classes)
    assert torch.equal(actual.thresholds, classifier.thresholds)


@pytest.mark.parametrize("has_one_group", [False, True])
def test_thresholds_are_finite_for_a_single_image_class(has_one_group):
    task = create_task(np.array([10, 5, 1]))
    if has_one_group:
        task.datasets.long_tailed.rows["group"] = 0
    assert task.fit_classifier().thresholds.isfinite().all()


def test_classifier_is_independent_of_tile_sizes(task, classifier, monkeypatch):
    monkeypatch.setattr(
        LinearClassifier, "iterate_logits", lambda head, features: map(head.compute_logits, features.split(70))
    )
    monkeypatch.setattr(thresholds, "_QUERY_TILE_ROW_COUNT", 90)
    monkeypatch.setattr(thresholds, "_REFERENCE_TILE_ROW_COUNT", 110)
    actual = task.fit_classifier()
    torch.testing.assert_close(actual.head.weight, classifier.head.weight)
    torch.testing.assert_close(actual.thresholds, classifier.thresholds)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=12))
def test_training_similarities_exclude_the_same_group(group_id_list):
    group_ids = torch.tensor(group_id_list)
    image_indices = torch.arange(len(group_ids))  # as labels, to identify the sampled images
    features = F.normalize(torch.randn(len(group_ids), 4, generator=torch.Generator().manual_seed(0)))
    samples = thresholds.sample_training_images(features, image_indices, group_ids, features, max_similarity=1.0)
    assert len(samples.labels) == (len(group_ids) if len(set(group_id_list)) > 1 else 0)
    for index, similarity in zip(samples.labels, samples.similarities, strict=True):
        expected = (features[group_ids != group_ids[index]] @ features[index]).max()
        torch.testing.assert_close(similarity, expected)


def test_loaded_classifier_gives_the_same_predictions(task, classifier, tmp_path):
    classifier.save(tmp_path)
    actual = Classifier.load(tmp_path).predict_table(task.features["test"])
    pd.testing.assert_frame_equal(actual, classifier.predict_table(task.features["test"]), check_exact=True)


def write_classifier_file(directory, **metadata):
    tensors = {"weight": torch.eye(3), "bias": torch.tensor([0.0, 0.0, 0.5]), "known": torch.eye(3)[:2]}
    metadata = {"classes": ["a", "b", "c"], **metadata}
    safetensors.torch.save_file(tensors, directory / CLASSIFIER_FILE, {"rcl": json.dumps(metadata)})


def test_format_1_applies_its_threshold_to_every_class(tmp_path):
    write_classifier_file(tmp_path, format=1, threshold=float(np.float32(0.8)))
    features = torch.tensor([[4.0, 3.0, 0.0], [0.0, 4.0, 3.0], [0.0, 4.0, 3.001], [0.0, 3.0, 4.0]])
    table = Classifier.load(tmp_path).predict_table(features)
    assert table["class"].tolist() == ["a", "b", "b", "c"]
    assert table["similarity"].tolist() == [0.8, 0.8, 0.7999, 0.6]
    assert table["ood"].tolist() == [False, False, True, True]


def test_newer_format_is_rejected(tmp_path):
    write_classifier_file(tmp_path, format=CLASSIFIER_FORMAT + 1)
    with pytest.raises(RclError, match=f"has format {CLASSIFIER_FORMAT + 1}.*Upgrade"):
        Classifier.load(tmp_path)
