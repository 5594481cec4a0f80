"""Coverage and width of the confidence intervals, by simulation from models whose true accuracy is known."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from rcl_core.reporting.intervals import (
    Interval,
    compute_accuracy_interval,
    compute_accuracy_limits,
    compute_class_weights,
    compute_seed_interval,
    compute_seed_limits,
)

MIN_COVERAGE = 0.94
TRIAL_COUNT = 4000  # a coverage of 95% has a standard error of 0.34 points


@dataclass(frozen=True)
class Scenario:
    """A probit model: an image is correct if its difficulty, plus the effect of the seed, is below a threshold."""

    class_sizes: tuple[int, ...] = (50, 50)
    accuracy: float | tuple[float, ...] = 0.6  # by class
    baseline: float | tuple[float, ...] | None = None  # the accuracy of the method to subtract, if any
    seed_count: int = 1
    seed_std: float = 0.0  # in probits
    is_baseline_seed_independent: bool = False
    common_variance_fraction: float = 0.7  # of the difficulty's variance, common to all runs
    clusters: tuple[int, ...] | None = None  # by image
    cluster_variance_fraction: float = 0.0  # of that common variance
    contrast: str = "all"  # or "few", the last class, or "few minus all"


def simulate_limits(scenario, trial_count=TRIAL_COUNT):
    """Return the true value, and the estimates, lower limits and upper limits (trials)."""
    rng = np.random.default_rng(0)
    class_count = len(scenario.class_sizes)
    classes = np.repeat(np.arange(class_count), scenario.class_sizes)
    clusters = np.arange(len(classes)) if scenario.clusters is None else np.array(scenario.clusters)

    def sample_normal(variance, *shape):
        return variance**0.5 * rng.standard_normal((trial_count, *shape), dtype=np.float32)

    image_variance = scenario.common_variance_fraction * (1 - scenario.cluster_variance_fraction)
    cluster_variance = scenario.common_variance_fraction * scenario.cluster_variance_fraction
    common_difficulty = sample_normal(image_variance, 1, len(classes))  # (trials, 1, images)
    common_difficulty += sample_normal(cluster_variance, 1, clusters.max() + 1)[..., clusters]

    def sample_correctness(accuracy, seed_count, seed_std):
        thresholds = special.ndtri(np.broadcast_to(accuracy, class_count)) * np.hypot(1, seed_std)
        difficulty = common_difficulty + sample_normal(1 - scenario.common_variance_fraction, seed_count, len(classes))
        difficulty += sample_normal(seed_std**2, seed_count, 1)
        return (difficulty < thresholds[classes]).astype(float)

    terms = [(1, sample_correctness(scenario.accuracy, scenario.seed_count, scenario.seed_std))]
    true_values = 100 * np.broadcast_to(scenario.accuracy, class_count)
    if scenario.baseline is not None:
        if scenario.is_baseline_seed_independent:
            baseline_correctness = sample_correctness(scenario.baseline, seed_count=1, seed_std=0.0)
        else:
            baseline_correctness = sample_correctness(scenario.baseline, scenario.seed_count, scenario.seed_std)
        terms.append((-1, baseline_correctness))
        true_values -= 100 * np.array(scenario.baseline)
    all_weights = compute_class_weights(classes)
    few_weights = compute_class_weights(classes, classes == class_count - 1)
    weights, expected = {
        "all": (all_weights, true_values.mean()),
        "few": (few_weights, true_values[-1]),
        "few minus all": (few_weights - all_weights, true_values[-1] - true_values.mean()),
    }[scenario.contrast]
    return expected, *compute_accuracy_limits(terms, classes, clusters, weights)


def compute_coverage(expected, low, high):
    return np.mean((low <= expected) & (expected <= high))


BURSTS = Scenario(
    clusters=tuple(np.repeat(np.arange(20), [25, 10, 5, 3, 2, 1, 1, 1, 1, 1] * 2)), cluster_variance_fraction=1
)
TAIL = Scenario((40, 40, 20), (0.7, 0.5, 0.05), (0.6, 0.5, 0.02))
# By name: the scenario, and the largest mean width that passes, in points: about 6% above the measured one.
SCENARIOS = {
    "one seed": (Scenario(), 22),
    "one seed, paired": (Scenario(baseline=0.5), 24),
    **{
        f"{seed_count} seeds, {name}": (replace(scenario, seed_count=seed_count), max_width)
        for name, scenario, max_widths in [
            ("test variance dominant", Scenario(), (54, 24, 19)),
            ("seed variance dominant", Scenario(seed_std=0.4), (90, 67, 41)),
            ("paired, equal variances", Scenario(baseline=0.5, seed_std=0.15), (124, 47, 26)),
            ("paired, seed variance dominant", Scenario(baseline=0.5, seed_std=0.4), (167, 99, 54)),
        ]
        for seed_count, max_width in zip((2, 3, 5), max_widths, strict=True)
    },
    "99% of 300": (Scenario((100, 100, 100), 0.99), 2.8),
    "1% of 300": (Scenario((100, 100, 100), 0.01), 2.8),
    "rare disagreement": (Scenario((100, 100), 0.999, 0.984, common_variance_fraction=1), 5.4),
    "skewed over seeds": (Scenario((100, 100), 0.97, seed_count=3, seed_std=0.4), 23),
    "seed-independent baseline": (Scenario((100,), 0.95, 0.8, 3, 0.4, is_baseline_seed_independent=True), 41),
    "a class of 5": (Scenario((50, 50, 5), (0.9, 0.8, 0.6)), 42),
    "a class of 5, paired": (Scenario((50, 50, 5), (0.9, 0.8, 0.7), (0.9, 0.8, 0.3)), 62),
    "classes of 2": (Scenario((2,) * 10, 0.87), 38),
    "classes of 1": (Scenario((1,) * 10, 0.8), 68),
    "unequal bursts": (replace(BURSTS, accuracy=0.8, common_variance_fraction=1), 93),
    "unequal bursts, paired": (replace(BURSTS, accuracy=0.8, baseline=0.6, seed_count=3), 167),
    "4 sites": (Scenario(accuracy=0.8, clusters=(0, 1, 2, 3) * 25, cluster_variance_fraction=1), 91),
    "10 sites": (Scenario(accuracy=0.8, clusters=tuple(range(10)) * 10, cluster_variance_fraction=1), 53),
    "few": (replace(TAIL, contrast="few"), 43),
    "few minus all": (replace(TAIL, contrast="few minus all"), 33),
    "few, 3 seeds": (replace(TAIL, contrast="few", seed_count=3, seed_std=0.2), 78),
    "few minus all, 3 seeds": (replace(TAIL, contrast="few minus all", seed_count=3, seed_std=0.2), 60),
}


@pytest.mark.parametrize(("scenario", "max_width"), SCENARIOS.values(), ids=SCENARIOS)
def test_accuracy_intervals_cover_true_value_at_bounded_width(scenario, max_width):
    expected, _, low, high = simulate_limits(scenario)
    assert compute_coverage(expected, low, high) >= MIN_COVERAGE
    assert np.mean(high - low) <= max_width


@pytest.mark.parametrize("baseline", [None, 0.55])
@pytest.mark.parametrize(("seed_count", "max_ratio"), [(1, 1.15), (10, 1.3)])
def test_large_sample_width_approaches_known_variance_width(baseline, seed_count, max_ratio):
    seed_std = 0.03 if seed_count > 1 else 0.0
    scenario = Scenario((1000, 1000), 0.6, baseline, seed_count, seed_std)
    _, estimates, low, high = simulate_limits(scenario, trial_count=400)
    assert np.mean(high - low) <= max_ratio * 2 * 1.96 * estimates.std()  # std has a relative error of 3.5%


@pytest.mark.parametrize("seed_count", [2, 3, 5])
def test_seed_intervals_of_normal_metrics_are_exact(seed_count):
    first, second = np.random.default_rng(0).normal(size=(2, 20_000, seed_count))
    _, low, high = compute_seed_limits([(1, 2 + 3 * first), (-1, first + second)])
    assert MIN_COVERAGE <= compute_coverage(2, low, high) <= 0.96


@pytest.mark.parametrize("seed_count", [2, 3, 5])
def test_seed_intervals_cover_percentages_near_100(seed_count):
    effects = np.random.default_rng(0).normal(scale=0.3, size=(2, 20_000, seed_count))
    thresholds = special.ndtri([0.98, 0.995])[:, None, None] * np.hypot(1, 0.3)
    first, second = 100 * special.ndtr(thresholds + effects)
    _, low, high = compute_seed_limits([(1, first), (-1, second)], is_percentage=True)
    assert MIN_COVERAGE <= compute_coverage(98 - 99.5, low, high) <= 0.995


def test_one_seed_gives_infinite_seed_limits():
    interval = compute_seed_interval([(1, np.array([3.0]))])
    assert (interval.value, interval.low, interval.high) == (3, -np.inf, np.inf)


@pytest.mark.parametrize("correct_count", [0, 3, 150, 297, 300])
def test_one_class_and_one_seed_match_clopper_pearson(correct_count):
    indices = np.arange(300)
    classes = np.zeros(300, int)
    correct = indices[None] < correct_count
    interval = compute_accuracy_interval([(1, correct)], classes, indices, compute_class_weights(classes))
    expected = stats.binomtest(correct_count, 300).proportion_ci()
    assert (interval.low, interval.high) == pytest.approx((100 * expected.low, 100 * expected.high), abs=0.05)


def test_zero_weight_images_do_not_change_interval():
    correct = np.random.default_rng(0).random((3, 60)) < 0.5
    classes = np.append(np.arange(59) % 3, 3)
    clusters = np.arange(60) // 2
    is_few = classes >= 2
    masked = compute_accuracy_interval([(1, correct)], classes, clusters, compute_class_weights(classes, is_few))
    subset = compute_accuracy_interval(
        [(1, correct[:, is_few])], classes[is_few], clusters[is_few], compute_class_weights(classes[is_few])
    )
    assert (masked.low, masked.high) == pytest.approx((subset.low, subset.high))


def test_all_zero_weights_give_zero_interval():
    indices = np.arange(6)
    interval = compute_accuracy_interval([(1, np.eye(3, 6))], indices % 2, indices, np.zeros(6))
    assert (interval.low, interval.high) == (0, 0)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1), st.integers(1, 3), st.integers(1, 12), st.sampled_from([0, 0.5, 1]))
def test_swapping_methods_negates_interval(seed, seed_count, image_count, accuracy):
    rng = np.random.default_rng(seed)
    first = rng.random((seed_count, image_count)) < accuracy
    second = rng.random((1, image_count)) < 0.5
    classes, clusters = rng.integers(3, size=(2, image_count))
    weights = compute_class_weights(classes)
    forward = compute_accuracy_interval([(1, first), (-1, second)], classes, clusters, weights)
    backward = compute_accuracy_interval([(1, second), (-1, first)], classes, clusters, weights)
    assert -100 - 1e-9 <= forward.low <= forward.value <= forward.high <= 100 + 1e-9
    assert (forward.low, forward.high) == pytest.approx((-backward.high, -backward.low))


@pytest.mark.parametrize(
    ("interval", "expected"),
    [(Interval(-1.35, -2.67, -0.03), "-2.7 to -0.03"), (Interval(1.0, -1.0, 3.0), "-1.0 to +3.0")],
)
def test_only_limit_near_zero_gets_second_decimal(interval, expected):
    assert interval.format_limits("+") == expected
