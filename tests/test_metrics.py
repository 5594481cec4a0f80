"""OOD scores, class angles, forgetting and recovery, each against another implementation or a known result."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_ood import detector
from scipy.spatial.distance import cdist
from sklearn.covariance import EmpiricalCovariance
from torch.nn import functional as F

from rcl_core.metrics.drift import compute_forgetting, compute_recovery
from rcl_core.metrics.features import compute_class_angles
from rcl_core.metrics.ood import compute_auroc, compute_fpr95, fit_ood_scores
from rcl_core.models.linear_classifier import LinearClassifier

CLASS_COUNT = 4
FEATURE_DIM = 12
PRINCIPAL_DIM = FEATURE_DIM // 2


def make_features(image_count, seed):
    noise = torch.randn(image_count, FEATURE_DIM, generator=torch.Generator().manual_seed(seed))
    return noise * torch.linspace(0.3, 1, FEATURE_DIM)


@pytest.fixture(scope="module")
def head():
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(CLASS_COUNT, FEATURE_DIM, generator=generator)
    return LinearClassifier(weight, torch.randn(CLASS_COUNT, generator=generator))


@pytest.fixture(scope="module")
def train_features():
    return make_features(400, seed=1)


@pytest.fixture(scope="module")
def labels(head, train_features):
    """The head's predictions, since KL-matching groups its templates by predicted class."""
    return head.predict(train_features)


@pytest.fixture(scope="module")
def queries():
    return make_features(50, seed=2)


@pytest.fixture(scope="module")
def scores(train_features, labels, head, queries):
    score_functions = fit_ood_scores(train_features, labels, head, include_mood=True)
    return {name: score_function(queries).numpy() for name, score_function in score_functions.items()}


def test_ood_scores_match_pytorch_ood(scores, train_features, labels, head, queries):
    logits = head.compute_logits(queries)
    clipped_queries = queries.clip(max=float(np.quantile(train_features, 0.99)))
    vim = detector.ViM(None, PRINCIPAL_DIM, head.weight, head.bias).fit_features(train_features, labels)
    reference_scores = {  # higher means out-of-distribution
        "MSP": detector.MaxSoftmax.score(logits),
        "MaxLogit": detector.MaxLogit.score(logits),
        "Energy": detector.EnergyBased.score(logits),
        "ReAct": detector.EnergyBased.score(head.compute_logits(clipped_queries)),
        "ViM": vim.predict_features(queries),
    }
    for name, reference in reference_scores.items():
        np.testing.assert_allclose(scores[name], -reference.numpy(), atol=1e-3, rtol=1e-3, err_msg=name)


def test_mahalanobis_matches_sklearn(scores, train_features, labels, queries):
    class_means = torch.stack([train_features[labels == label].mean(dim=0) for label in range(CLASS_COUNT)])
    covariance = EmpiricalCovariance(assume_centered=True).fit(train_features - class_means[labels])
    distances = np.stack([covariance.mahalanobis(queries - mean) for mean in class_means])
    assert scores["Mahalanobis"] == pytest.approx(-distances.min(axis=0), rel=1e-4)


def test_mood_v1_is_the_mahalanobis_distance_of_normalized_features(scores, train_features, queries):
    distances = EmpiricalCovariance().fit(F.normalize(train_features)).mahalanobis(F.normalize(queries))
    assert scores["MOODv1"] == pytest.approx(-distances, rel=1e-3)


def test_kl_matching_matches_its_definition(scores, train_features, labels, head, queries):
    probabilities = head.compute_logits(train_features).softmax(dim=1)
    templates = [probabilities[labels == label].mean(dim=0).numpy() for label in range(CLASS_COUNT)]
    divergences = cdist(head.compute_logits(queries).softmax(dim=1), templates, lambda p, q: (p * np.log(p / q)).sum())
    assert scores["KL-matching"] == pytest.approx(-divergences.min(axis=1), abs=1e-4)


def test_residual_matches_its_definition(scores, train_features, head, queries):
    origin = -np.linalg.pinv(head.weight.numpy()) @ head.bias.numpy()
    residual_basis = np.linalg.svd(train_features.numpy() - origin).Vh[PRINCIPAL_DIM:]
    residual_norms = np.linalg.norm((queries.numpy() - origin) @ residual_basis.T, axis=1)
    assert scores["Residual"] == pytest.approx(-residual_norms, rel=1e-3)


@pytest.mark.parametrize("image_count", [3, 400])
@pytest.mark.parametrize("scale", [0, 1])
def test_ood_scores_are_finite_for_degenerate_inputs(train_features, labels, head, queries, image_count, scale):
    rank_one_features = scale * train_features[:image_count, [0] * FEATURE_DIM]
    biased_head = LinearClassifier(head.weight, head.bias - 1e4 * torch.eye(CLASS_COUNT)[0])  # never predicts class 0
    score_functions = fit_ood_scores(rank_one_features, labels[:image_count], biased_head, include_mood=True)
    for name, score_function in score_functions.items():
        assert score_function(queries).isfinite().all(), name


SCORE_LISTS = st.lists(st.integers(0, 5), min_size=1)


@given(SCORE_LISTS, SCORE_LISTS)
def test_auroc_is_the_percentage_of_correctly_ordered_pairs(in_distribution_scores, ood_scores):
    differences = np.subtract.outer(in_distribution_scores, ood_scores)
    expected = 100 * np.heaviside(differences, 0.5).mean()  # a tie counts half
    auroc = compute_auroc(torch.tensor(in_distribution_scores), torch.tensor(ood_scores))
    assert auroc == pytest.approx(expected, abs=1e-9)


def test_constant_scores_detect_nothing():
    assert compute_auroc(torch.ones(9), torch.ones(4)) == 50
    assert compute_fpr95(torch.ones(9), torch.ones(4)) == 100


def test_fpr95_includes_scores_equal_to_the_threshold():
    assert compute_fpr95(torch.arange(1.0, 101), torch.tensor([5.9, 6, 7, 0])) == 50  # the 95th highest is 6


def test_class_angles_of_known_directions():
    directions = torch.tensor([-10.0, 10, 60, 120, 180]).deg2rad()
    norms = torch.arange(1, 6)[:, None]
    features = norms * torch.stack([directions.cos(), directions.sin()], dim=1)
    angles = compute_class_angles(features, torch.tensor([0, 0, 1, 1, 3]), [torch.tensor([[0.0, -2]])])
    expected = {
        "compactness_deg": [10, 30, np.nan, np.nan],
        "separability_deg": [135, 90, np.nan, 135],
        "ood_separability_deg": [90, 180, np.nan, 90],
    }
    for metric, values in expected.items():
        assert angles[metric].tolist() == pytest.approx(values, abs=0.05, nan_ok=True)


@pytest.fixture
def partition_accuracies():
    return pd.DataFrame({"part-1": [0, 90, 50, 30, 20], "part-2": [0, 0, 10, 20, 30]}, [0, 10, 20, 30, 40])


def test_forgetting_starts_at_the_end_of_the_last_phase(partition_accuracies):
    phases = [[0, 10, 0], [10, 15, 1], [15, 20, 0], [20, 25, 1], [25, 40, 2]]
    assert compute_forgetting(partition_accuracies, phases) == {"part-1": 30, "part-2": -15, "all": 7.5}


def test_forgetting_omits_the_final_partition(partition_accuracies):
    assert compute_forgetting(partition_accuracies, [[0, 40, 0]]) == {}


@pytest.mark.parametrize(
    ("later_accuracies", "expected"),
    [
        ([51, 40, 60], (0, 0, 100)),
        ([45, 42, 50], (8, 30, 100)),
        ([45, 55, 30], (5, 20, 100)),
        ([45, 46, 47], (5, 30, 0)),
    ],
)
def test_recovery_is_the_first_return_to_the_initial_accuracy(later_accuracies, expected):
    metrics = compute_recovery(pd.Series([0, 50, *later_accuracies], [0, 10, 20, 30, 40]), [10])
    assert tuple(metrics[name]["all"] for name in ("dip", "recovery_steps", "recovered")) == expected


def test_recovery_must_precede_the_next_change_point():
    accuracies = pd.Series([0, 50, 40, 60], [0, 10, 20, 30])
    assert compute_recovery(accuracies, [10, 20])["recovered"]["all"] == 50


def test_recovery_is_empty_without_change_points():
    assert compute_recovery(pd.Series([0, 50, 40, 60], [0, 10, 20, 30]), []) == {}
