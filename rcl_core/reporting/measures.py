"""The quantities that claims compare: a value from any result rows, and a confidence interval from a study's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from rcl_core.reporting.intervals import (
    Interval,
    Term,
    compute_accuracy_interval,
    compute_class_weights,
    compute_seed_interval,
)
from rcl_core.reporting.study_results import StudyResults
from rcl_core.study.spec import Job

JobGroup = list[Job]  # jobs that differ only in their seed


def compute_metric_mean(rows: pd.DataFrame, metric: str, group: str = "all") -> float:
    """Return the mean of `metric` on the shot `group`, over any data sets and OOD scores, or NaN if it is absent."""
    is_selected = (rows["metric"] == metric) & (rows["group"] == group)
    return float(rows["value"][is_selected].mean())


@dataclass(frozen=True)
class PerImageAccuracy:
    """A mean class accuracy. It is paired by test image, so its interval covers the test sample and the seeds.

    Attributes:
        name: The display name.
        metric: The name in result files.
        group: The shot group whose classes are averaged.
        subtracts_overall: Whether the accuracy over all classes is subtracted from the group's.
    """

    covers_test_sample: ClassVar[bool] = True

    name: str
    metric: str
    group: str = "all"
    subtracts_overall: bool = False

    def compute_value(self, rows: pd.DataFrame) -> float:
        """Return the point estimate from result `rows`."""
        value = compute_metric_mean(rows, self.metric, self.group)
        if self.subtracts_overall:
            value -= compute_metric_mean(rows, self.metric)
        return value

    def is_measured(self, results: StudyResults, jobs: JobGroup) -> bool:
        """Return False if the metric is absent, the shot group is empty, or `correct.npz` has no mask for it."""
        if self.group != "all" and self.group not in results.read_per_image_correctness(jobs[0]):
            return False
        return bool(np.isfinite(self.compute_value(results.read_uncorrected_rows(jobs[0]))))

    def _compute_interval(
        self,
        results: StudyResults,
        signed_groups: list[tuple[int, JobGroup]],
        comparison_count: int = 1,
        subtracts_overall: bool = False,
    ) -> Interval:
        terms: list[Term] = []
        for sign, jobs in signed_groups:
            correctness = [results.read_per_image_correctness(job)[self.metric] for job in jobs]
            terms.append((sign, np.array(correctness)))  # (seeds, images)
        _, first_jobs = signed_groups[0]
        test_set = results.read_per_image_correctness(first_jobs[0])
        classes = test_set["classes"]
        group_mask = None if self.group == "all" else test_set[self.group]
        weights = compute_class_weights(classes, group_mask)
        if subtracts_overall:
            weights -= compute_class_weights(classes)
        return compute_accuracy_interval(terms, classes, test_set["clusters"], weights, comparison_count)

    def compute_difference(
        self, results: StudyResults, first: JobGroup, second: JobGroup, comparison_count: int = 1
    ) -> Interval:
        """Return `first` minus `second`, with limits that hold for `comparison_count` intervals simultaneously."""
        return self._compute_interval(results, [(1, first), (-1, second)], comparison_count, self.subtracts_overall)

    def is_above_chance(self, results: StudyResults, jobs: JobGroup) -> bool:
        """Return whether `jobs` beat guessing and, for frozen features, also a probe on untrained features."""
        if not jobs[0].recipe:
            untrained_jobs = [Job("random", "long_tailed", job.preset, job.seed) for job in jobs]
            gain = self._compute_interval(results, [(1, jobs), (-1, untrained_jobs)])
            if not gain.is_above(0):
                return False
        return self._compute_interval(results, [(1, jobs)]).is_above(results.chance_level)


@dataclass(frozen=True)
class PerRunMetric:
    """A metric with one value per run, so its interval covers the seeds only.

    Attributes:
        name: The display name.
        compute_value: Returns the value from a run's result rows.
        get_chance_level: Returns the value of a model that has learned nothing.
        is_percentage: Whether the value is bounded by 0 and 100, and therefore skewed near either.
    """

    covers_test_sample: ClassVar[bool] = False

    name: str
    compute_value: Callable[[pd.DataFrame], float]
    get_chance_level: Callable[[StudyResults], float] = lambda _: -np.inf
    is_percentage: bool = False

    def _compute_values(self, results: StudyResults, jobs: JobGroup) -> np.ndarray:
        return np.array([self.compute_value(results.read_uncorrected_rows(job)) for job in jobs])

    def is_measured(self, results: StudyResults, jobs: JobGroup) -> bool:
        """Return whether the result files of `jobs` have this metric."""
        return bool(np.isfinite(self.compute_value(results.read_uncorrected_rows(jobs[0]))))

    def compute_difference(
        self, results: StudyResults, first: JobGroup, second: JobGroup, comparison_count: int = 1
    ) -> Interval:
        """Return `first` minus `second`, with limits that hold for `comparison_count` intervals simultaneously."""
        terms: list[Term] = [(1, self._compute_values(results, first)), (-1, self._compute_values(results, second))]
        return compute_seed_interval(terms, comparison_count, self.is_percentage)

    def is_above_chance(self, results: StudyResults, jobs: JobGroup) -> bool:
        """Return whether the lower confidence limit of `jobs` exceeds the chance level."""
        values = self._compute_values(results, jobs)
        interval = compute_seed_interval([(1, values)], is_percentage=self.is_percentage)
        return interval.is_above(self.get_chance_level(results))


Measure = PerImageAccuracy | PerRunMetric
