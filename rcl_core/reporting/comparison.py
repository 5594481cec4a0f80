"""Ranks methods by paired differences in accuracy, computed from per-image correctness."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import numpy as np
import pandas as pd

from rcl_core.reporting.blocks import Table
from rcl_core.reporting.intervals import (
    MIN_VERDICT_SEEDS,
    Interval,
    Term,
    compute_accuracy_interval,
    compute_class_weights,
)
from rcl_core.reporting.study_results import StudyResults


def describe_interval_coverage(seed_count: int) -> str:
    """Return the sources of variance that an accuracy interval over `seed_count` seeds includes."""
    return "the test sample and the variation between seeds" if seed_count > 1 else "the test sample only"


@dataclass(frozen=True)
class Comparison:
    """Methods and untrained references, evaluated on the same test images.

    Attributes:
        correctness: By title, whether each test image was classified correctly, of shape (seeds, images).
        classes: Each image's class, of shape (images,).
        clusters: Each image's cluster of correlated images, of shape (images,).
        references: The titles that are not methods. A seed-independent reference has one row.
    """

    correctness: dict[str, np.ndarray]
    classes: np.ndarray
    clusters: np.ndarray
    references: tuple[str, ...]

    @classmethod
    def from_results(cls, results: StudyResults) -> Self:
        """Compare the linear probes, on long-tailed labels, of the jobs that pre-train on the long-tailed set."""
        jobs = [job for job in results.study.list_frozen_evaluation_jobs() if job.pretrain_data == "long_tailed"]
        if any(job.is_trained and not job.variants for job in jobs):
            jobs = [job for job in jobs if not job.variants]  # `gains.py` compares the variants
        rows_by_title: dict[str, list[np.ndarray]] = {}
        for job in jobs:
            arrays = results.read_per_image_correctness(job)
            rows_by_title.setdefault(results.format_job_title(job), []).append(arrays["probe_top1"])
        correctness = {title: np.array(rows, float) for title, rows in rows_by_title.items()}
        references = dict.fromkeys(results.format_job_title(job) for job in jobs if not job.is_trained)
        return cls(correctness, arrays["classes"], arrays["clusters"], tuple(references))

    @property
    def methods(self) -> list[str]:
        return [title for title in self.correctness if title not in self.references]

    @property
    def seed_count(self) -> int:
        """The smallest number of seeds among the methods."""
        return min(len(self.correctness[title]) for title in self.methods)

    @property
    def can_rank(self) -> bool:
        return self.seed_count >= MIN_VERDICT_SEEDS

    def _compute_interval(self, terms: list[Term], comparison_count: int) -> Interval:
        weights = compute_class_weights(self.classes)
        return compute_accuracy_interval(terms, self.classes, self.clusters, weights, comparison_count)

    def compute_accuracy(self, title: str, comparison_count: int = 1) -> Interval:
        """Return the mean class accuracy of `title`, in percent."""
        interval = self._compute_interval([(1, self.correctness[title])], comparison_count)
        # Without rounding, summation error could make 16.45 display differently than in the tables.
        return replace(interval, value=round(interval.value, 9))

    def _rank_methods(self) -> list[str]:
        return sorted(self.methods, key=lambda title: -self.compute_accuracy(title).value)

    def _list_pairs(self) -> list[tuple[str, str]]:
        methods = self._rank_methods() if self.can_rank else self.methods
        reference_pairs = [(method, reference) for reference in self.references for method in methods]
        return [*combinations(methods, 2), *reference_pairs]

    def compute_difference(self, first: str, second: str) -> Interval:
        """Return the accuracy of `first` minus that of `second`, corrected for the number of pairs."""
        terms: list[Term] = [(1, self.correctness[first]), (-1, self.correctness[second])]
        return self._compute_interval(terms, comparison_count=len(self._list_pairs()))

    def _describe_difference(self, difference: Interval) -> str:
        if not self.can_rank:
            return f"not ranked: under {MIN_VERDICT_SEEDS} seeds"
        if not difference.excludes_zero:
            return "no clear difference"
        return "higher" if difference.value > 0 else "lower"

    def build_table(self) -> Table:
        """Return the difference of every pair of methods, and of every method from every reference."""
        rows = []
        for first, second in self._list_pairs():
            difference = self.compute_difference(first, second)
            row = {
                "Pair": f"{first} against {second}",
                "Points": f"{difference.value:+z.1f}",
                "95% interval": difference.format_limits("+"),
                "The first is": self._describe_difference(difference),
            }
            rows.append(row)
        caption = (
            "Paired differences in the linear probe on long-tailed labels, over all classes. The intervals hold "
            f"simultaneously at 95% and cover {describe_interval_coverage(self.seed_count)}."
        )
        return Table("differences", caption, pd.DataFrame(rows))

    def _describe_without_ranking(self) -> str:
        scores = []
        for title in (*self.methods, *self.references):
            accuracy = self.compute_accuracy(title)
            scores.append(f"{title} {accuracy.value:.1f}% ({accuracy.format_limits()})")
        return (
            f"These runs score, with 95% intervals: {'; '.join(scores)}. The methods are not ranked: "
            f"that takes {MIN_VERDICT_SEEDS} seeds, and this study has {self.seed_count}."
        )

    def _describe_best(self, best: str, other_methods: list[str]) -> str:
        # The maximum of several estimates is biased upward, so its interval is corrected for the selection.
        accuracy = self.compute_accuracy(best, comparison_count=len(self.methods))
        score = f"{accuracy.value:.1f}"
        other_scores = {f"{self.compute_accuracy(method).value:.1f}" for method in other_methods}
        if not other_methods:
            rank = ""
        elif score in other_scores:
            rank = "joint highest of the methods, "
        else:
            rank = "highest of the methods, "
        return f"{best} scores {rank}{score}% (95% interval: {accuracy.format_limits()})."

    def _describe_margin(self, best: str, other: str) -> str:
        difference = self.compute_difference(best, other)
        other_score = f"{other} ({self.compute_accuracy(other).value:.1f}%)"
        if not difference.excludes_zero:
            return f"There is no clear difference from {other_score}."
        direction = "above" if difference.value > 0 else "below"
        return f"It is {abs(difference.value):.1f} points {direction} {other_score}."

    def describe_verdict(self) -> str:
        """Compare the best method with every other entry. With too few seeds, list the scores in the study's order."""
        if not self.can_rank:
            return self._describe_without_ranking()
        best, *other_methods = self._rank_methods()
        margins = [self._describe_margin(best, other) for other in (*other_methods, *self.references)]
        return " ".join([self._describe_best(best, other_methods), *margins])
