"""95% confidence intervals for accuracies and their paired differences, over test images and seeds.

Each side of an interval is the root sum of squares of a test-sample margin and a seed margin (MOVER: Zou and Donner,
2008, Statistics in Medicine 27). Each margin keeps its own quantile, because pooled degrees of freedom undercover
when two or three seeds agree by chance.

`comparison_count` is the number of intervals that must hold simultaneously (Bonferroni correction).
"""

from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from rcl_core.reporting.cluster_sample import ClusterSample

MIN_VERDICT_SEEDS = 3
_TAIL_PROBABILITY = 0.025

Limits = tuple[np.ndarray, np.ndarray, np.ndarray]  # estimate, lower limit, upper limit
Term = tuple[float, np.ndarray]  # a coefficient, and the values that it multiplies


@dataclass(frozen=True)
class Interval:
    """An estimate and its confidence limits, which need not be symmetric and are infinite if unknown."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def is_above(self, threshold: float) -> bool:
        return self.low > threshold

    def format_limits(self, sign: str = "") -> str:
        """Return "LOW to HIGH". `sign` is the sign option of a format specification, such as "+"."""
        formatted_limits = []
        for limit in (self.low, self.high):
            # The sign of a limit decides a verdict, so one that would round to 0 gets a second decimal.
            precision = 2 if 0 < abs(limit) < 0.05 else 1
            formatted_limits.append(f"{limit:{sign}.{precision}f}")
        return " to ".join(formatted_limits)


def _sum_terms(terms: list[Term]) -> np.ndarray:
    return np.asarray(sum(coefficient * values for coefficient, values in terms))


def _compute_student_margin(values: np.ndarray, comparison_count: int) -> np.ndarray:
    seed_count = values.shape[-1]
    standard_error = values.std(axis=-1, ddof=1) / np.sqrt(seed_count)
    return stats.t.isf(_TAIL_PROBABILITY / comparison_count, seed_count - 1) * standard_error


def _compute_logit_ratio(proportions: np.ndarray, direction: float, comparison_count: int) -> np.ndarray:
    """The margin in `direction` of Student's interval on the logit scale (delta method), over the symmetric margin."""
    mean = proportions.mean(axis=-1).clip(1e-9, 1 - 1e-9)
    margin = _compute_student_margin(proportions, comparison_count).clip(1e-9)
    limit = special.expit(special.logit(mean) + direction * margin / (mean * (1 - mean)))
    return np.abs(limit - mean) / margin


def _compute_seed_margin(terms: list[Term], direction: int, comparison_count: int) -> np.ndarray:
    """The margin (trials) in `direction` (-1 or 1) for a linear combination of proportions (trials, seeds).

    Near 0 or 1 a proportion is skewed over seeds and Student's margin undercovers. The result is therefore at least
    the MOVER combination of the terms' logit margins, with their sample correlation over seeds.
    """
    rescaled = []
    for coefficient, proportions in terms:
        if proportions.shape[-1] > 1:
            ratio = _compute_logit_ratio(proportions, direction * np.sign(coefficient), comparison_count)
            rescaled.append((coefficient, ratio[:, None] * proportions))
    symmetric_margin = _compute_student_margin(_sum_terms(terms), comparison_count)
    logit_margin = _compute_student_margin(_sum_terms(rescaled), comparison_count)
    return np.maximum(symmetric_margin, logit_margin)


def compute_seed_limits(terms: list[Term], comparison_count: int = 1, is_percentage: bool = False) -> Limits:
    """Limits (trials) over seeds only, for a linear combination of metrics (trials, seeds) that are paired by seed.

    Set `is_percentage` if each metric lies in [0, 100]. With one seed the limits are infinite.
    """
    values = _sum_terms(terms)
    mean = values.mean(axis=1)
    if values.shape[1] < 2:
        return mean, mean - np.inf, mean + np.inf
    if not is_percentage:
        margin = _compute_student_margin(values, comparison_count)
        return mean, mean - margin, mean + margin
    proportions = [(100 * coefficient, metric / 100) for coefficient, metric in terms]
    low = mean - _compute_seed_margin(proportions, -1, comparison_count)
    high = mean + _compute_seed_margin(proportions, 1, comparison_count)
    return mean, low, high


def compute_class_weights(classes: np.ndarray, selected: np.ndarray | None = None) -> np.ndarray:
    """Each image's weight (images) in the mean over classes: all, or those that the mask `selected` includes."""
    if selected is None:
        selected = np.ones(len(classes), bool)
    _, class_index, class_sizes = np.unique(classes, return_inverse=True, return_counts=True)
    class_count = len(np.unique(classes[selected]))
    return selected / (class_sizes[class_index] * class_count)


def _split_into_accuracies(terms: list[Term], weights: np.ndarray) -> list[Term]:
    """The same weighted sum as a linear combination of proportions (trials, seeds), one per term and sign of weight."""
    accuracies = []
    for sign, correct in terms:
        for same_sign_weights in (weights.clip(min=0), weights.clip(max=0)):
            if same_sign_weights.any():
                total_weight = same_sign_weights.sum()
                accuracies.append((sign * total_weight, correct @ same_sign_weights / total_weight))
    return accuracies


def compute_accuracy_limits(
    terms: list[Term], classes: np.ndarray, clusters: np.ndarray, weights: np.ndarray, comparison_count: int = 1
) -> Limits:
    """Limits (trials), in points, for a weighted accuracy or a paired difference of two.

    With one seed they hold for those runs; with more, for the mean over all possible seeds.

    Args:
        terms: Each method's sign and its correctness (trials, seeds, images), 0 or 1. Methods are paired by seed and
            by image. A seed-independent method may have one row. Trials are independent experiments.
        classes: Each image's class (images).
        clusters: Each image's cluster (images). Clusters are independent and may span classes.
        weights: Each image's weight (images), constant within a class. A contrast has negative weights.
        comparison_count: The number of intervals that must hold simultaneously.
    """
    values = _sum_terms(terms)  # (trials, seeds, images)
    image_means = values.mean(axis=1)
    estimate = image_means @ weights
    if not weights.any():
        return estimate, estimate, estimate
    min_value = sum(min(sign, 0) for sign, _ in terms)
    max_value = sum(max(sign, 0) for sign, _ in terms)
    value_range = (min_value, max_value)
    sample = ClusterSample(classes, clusters, weights)
    tail_probability = _TAIL_PROBABILITY / comparison_count
    squared_margins = sample.compute_margins(image_means, value_range, tail_probability) ** 2  # (2, trials)
    if values.shape[1] > 1:
        accuracies = _split_into_accuracies(terms, weights)
        seed_margins = np.array([_compute_seed_margin(accuracies, sign, comparison_count) for sign in (-1, 1)])
        # Both margins include the seed-by-image interaction, which must count once.
        overlap = stats.norm.isf(tail_probability) ** 2 * sample.compute_interaction_variance(values)
        squared_margins += (seed_margins**2 - overlap).clip(min=0)
    lower_margin, upper_margin = np.sqrt(squared_margins)
    extremes = np.outer(value_range, weights)
    low = np.maximum(estimate - lower_margin, extremes.min(axis=0).sum())
    high = np.minimum(estimate + upper_margin, extremes.max(axis=0).sum())
    return 100 * estimate, 100 * low, 100 * high


def compute_seed_interval(terms: list[Term], comparison_count: int = 1, is_percentage: bool = False) -> Interval:
    """`compute_seed_limits` for one experiment, whose metrics have shape (seeds)."""
    batch = [(coefficient, metric[None]) for coefficient, metric in terms]
    limits = compute_seed_limits(batch, comparison_count, is_percentage)
    return Interval(*(limit.item() for limit in limits))


def compute_accuracy_interval(
    terms: list[Term], classes: np.ndarray, clusters: np.ndarray, weights: np.ndarray, comparison_count: int = 1
) -> Interval:
    """`compute_accuracy_limits` for one experiment, whose correctness arrays have shape (seeds, images)."""
    batch = [(sign, correct[None].astype(float)) for sign, correct in terms]
    limits = compute_accuracy_limits(batch, classes, clusters, weights, comparison_count)
    return Interval(*(limit.item() for limit in limits))
