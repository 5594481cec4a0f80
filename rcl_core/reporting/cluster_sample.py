"""The sampling error of a weighted sum over test images that are stratified by class and correlated within clusters."""

import numpy as np
from scipy import sparse, stats


class ClusterSample:
    """The test images of non-zero weight, aggregated into cells. A cell is the images of one class in one cluster.

    `classes`, `clusters` and `weights` have shape (images), and `weights` is constant within a class.
    """

    def __init__(self, classes: np.ndarray, clusters: np.ndarray, weights: np.ndarray) -> None:
        image_indices = np.flatnonzero(weights)
        keys = np.column_stack([classes, clusters])[image_indices]
        cells, cell_index, cell_sizes = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
        _, self._class_index = np.unique(cells[:, 0], return_inverse=True)
        _, cluster_index = np.unique(cells[:, 1], return_inverse=True)
        class_sizes = np.bincount(self._class_index, cell_sizes)
        self._weights = np.bincount(cell_index, weights[image_indices])
        self._leverage = cell_sizes / class_sizes[self._class_index]
        cell_range = np.arange(len(cells))
        shape = (len(weights), len(cells))
        self._to_cell_means = sparse.csc_array((1 / cell_sizes[cell_index], (image_indices, cell_index)), shape)
        self._to_class_means = sparse.csc_array((self._leverage, (cell_range, self._class_index)))
        self._to_cluster_sums = sparse.csc_array((np.ones(len(cells)), (cell_range, cluster_index)))

    def _compute_residuals(self, values: np.ndarray) -> np.ndarray:
        """CR2 residuals (rows, clusters) of `values` (rows, images): Bell and McCaffrey, 2002, Survey Methodology."""
        cell_means = values @ self._to_cell_means
        class_means = cell_means @ self._to_class_means
        residuals = cell_means - class_means[:, self._class_index]
        # A class with one cluster has no residual of its own, so it is compared with the mean over classes.
        is_singleton = self._leverage == 1
        residuals[:, is_singleton] = cell_means[:, is_singleton] - class_means.mean(axis=1, keepdims=True)
        scale = self._weights / np.sqrt(np.where(is_singleton, 1, 1 - self._leverage))
        return (scale * residuals) @ self._to_cluster_sums

    def _compute_max_shift(self, class_means: np.ndarray, value_range: tuple[float, float], sign: int) -> np.ndarray:
        """The largest change (trials), in the direction `sign`, that one more cluster can cause in the estimate."""
        minimum, maximum = value_range
        extremes = np.where(sign * self._weights > 0, maximum, minimum)
        cell_shifts = np.abs(self._weights * (extremes - class_means[:, self._class_index]))
        cluster_weights = np.abs(self._weights) @ self._to_cluster_sums
        # The added cluster also adds to the total weight: 1 / (n + 1), not 1 / n, for n equal clusters.
        normalizer = 1 + cluster_weights / cluster_weights.sum()
        return (cell_shifts @ self._to_cluster_sums / normalizer).max(axis=1)

    def compute_margins(
        self, values: np.ndarray, value_range: tuple[float, float], tail_probability: float
    ) -> np.ndarray:
        """The lower and upper margins (2, trials) for the weighted sum of `values` (trials, images) in `value_range`.

        This adapts the gamma interval of Fay and Feuer (1997, Statistics in Medicine 16) to bounded values. Each limit
        adds the most influential cluster once more, with the most extreme outcome, as Clopper and Pearson's limit adds
        one observation. The quantile is that of a gamma distribution with the first three cumulants of the residuals
        under exponential weights. The added cluster covers the errors that a small class or sample fails to show.
        """
        class_means = values @ self._to_cell_means @ self._to_class_means
        residuals = self._compute_residuals(values)
        squares = residuals**2
        sum_of_squares = squares.sum(axis=1)
        sum_of_cubes = (squares * residuals).sum(axis=1)
        margins = []
        for sign in (-1, 1):
            shift = self._compute_max_shift(class_means, value_range, sign)
            std = np.sqrt(sum_of_squares + shift**2).clip(min=1e-12)
            skewness = 2 * (sign * sum_of_cubes + shift**3) / std**3
            margins.append(shift + std * stats.pearson3.ppf(1 - tail_probability, skewness))
        return np.array(margins)

    def compute_interaction_variance(self, values: np.ndarray) -> np.ndarray:
        """The seed-by-cluster component (trials) of the variance, for `values` (trials, seeds, images)."""
        trial_count, seed_count, image_count = values.shape
        residuals = self._compute_residuals(values.reshape(-1, image_count))
        variances = residuals.reshape(trial_count, seed_count, -1).var(axis=1, ddof=1)
        return variances.sum(axis=1) / seed_count
