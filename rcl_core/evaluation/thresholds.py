"""Per-class OOD thresholds on the cosine similarity to the nearest training image.

A rare class is sampled sparsely, so its images lie far from their nearest neighbors. One threshold for all classes
therefore flags many in-distribution images of rare classes or, if it is low enough for those, few OOD images.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rcl_core.console import logger
from rcl_core.devices import get_default_device
from rcl_core.evaluation.linear_probe import compute_balanced_weights
from rcl_core.models.linear_classifier import LinearClassifier

FALSE_POSITIVE_RATE = 0.05
_MAX_QUERIES_PER_CLASS = 200
_SHRINKAGE_COUNT = 20  # at this sample count, a class's empirical quantile and the pooled estimate have equal weight
_MIN_DISTANCE = 1e-6  # the float32 rounding error of a cosine
_QUERY_TILE_ROW_COUNT = 512
_REFERENCE_TILE_ROW_COUNT = 8192


@dataclass(frozen=True)
class CalibrationSamples:
    """In-distribution images on which confidence and thresholds are calibrated.

    Attributes:
        features: Shape (image_count, feature_dim).
        labels: Class indices, shape (image_count,).
        similarities: The cosine similarity of each image to the nearest training image outside its group.
    """

    features: Tensor
    labels: Tensor
    similarities: Tensor


def compute_image_thresholds(head: LinearClassifier, class_thresholds: Tensor, features: Tensor) -> Tensor:
    """Average `class_thresholds` (class_count,) by each image's class probabilities, giving shape (image_count,)."""
    # Averaging the offsets from the minimum returns equal thresholds without a rounding error.
    minimum = class_thresholds.min()
    offsets = class_thresholds - minimum
    expected_offsets = [logits.softmax(dim=1) @ offsets for logits in head.iterate_logits(features)]
    return minimum + torch.cat(expected_offsets)


def fit_shared_threshold(similarities: Tensor) -> Tensor:
    """Return the split-conformal threshold, a scalar, for the held-out `similarities` (image_count,)."""
    image_count = len(similarities)
    rank = _get_conformal_rank(image_count)
    if rank == 0:
        logger.info(
            f"With {image_count} validation images, up to 1 in {image_count + 1} in-distribution images "
            "will be flagged as OOD."
        )
    return similarities.kthvalue(max(1, rank)).values


def sample_training_images(
    features: Tensor, labels: Tensor, group_ids: Tensor, reference_features: Tensor, max_similarity: float
) -> CalibrationSamples:
    """Sample up to `_MAX_QUERIES_PER_CLASS` training images per class, with their leave-one-group-out similarities.

    Args:
        features: Shape (image_count, feature_dim).
        labels: The class index of each image.
        group_ids: An integer per image, equal for images that may be near-duplicates.
        reference_features: `features`, L2-normalized.
        max_similarity: A pair with a higher cosine similarity counts as near-duplicates, whatever its groups.
    """
    shuffled_labels = pd.Series(labels.numpy()).sample(frac=1, random_state=0)
    sampled_labels = shuffled_labels.groupby(shuffled_labels).head(_MAX_QUERIES_PER_CLASS)
    indices = torch.tensor(sampled_labels.index.to_numpy())
    similarities = _compute_out_of_group_similarities(reference_features, group_ids, indices, max_similarity)
    has_neighbor = similarities.isfinite()
    indices = indices[has_neighbor]
    return CalibrationSamples(features[indices], labels[indices], similarities[has_neighbor])


def fit_class_thresholds(
    head: LinearClassifier, training: CalibrationSamples, validation: CalibrationSamples
) -> Tensor:
    """Return thresholds (class_count,) that flag `FALSE_POSITIVE_RATE` of a class-balanced in-distribution set.

    The validation set has too few images of a rare class to estimate a quantile, so the training images count too.
    """
    labels = torch.cat([training.labels, validation.labels])
    similarities = torch.cat([training.similarities, validation.similarities])
    distances = (1 - similarities).clamp(min=_MIN_DISTANCE)
    radii = _estimate_class_radii(distances, labels, len(head.bias))

    # An image's class is unknown at prediction time, so the radii are rescaled for the rule that is applied then.
    image_radii = [compute_image_thresholds(head, radii, samples.features) for samples in (training, validation)]
    ratios = distances / torch.cat(image_radii)
    balanced_scale = _compute_balanced_quantile(ratios, labels)
    # Training images can be closer to each other than new images are to them, so validation sets a lower bound.
    validation_ratios = ratios[len(training.labels) :]
    rank = max(1, _get_conformal_rank(len(validation_ratios)))
    validation_scale = float(validation_ratios.topk(rank).values[-1])
    return 1 - max(balanced_scale, validation_scale) * radii


def _get_conformal_rank(sample_count: int) -> int:
    return int(FALSE_POSITIVE_RATE * (sample_count + 1))


def _compute_balanced_quantile(values: Tensor, labels: Tensor) -> float:
    """Return the (1 - FALSE_POSITIVE_RATE) quantile of `values`, with equal total weight for each class."""
    weights = compute_balanced_weights(labels)
    return float(np.quantile(values.numpy(), 1 - FALSE_POSITIVE_RATE, weights=weights.numpy(), method="inverted_cdf"))


def _estimate_class_radii(distances: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Estimate the upper quantile of each class's cosine distances; a class without samples gets the mean radius."""
    class_distances = pd.Series(distances.numpy()).groupby(labels.numpy())
    # A few samples determine a mean but not a quantile, so the ratio of the two is pooled over all classes.
    class_means = torch.tensor(class_distances.transform("mean").to_numpy())
    ratios = distances / class_means
    pooled_radii = class_distances.mean() * _compute_balanced_quantile(ratios, labels)
    empirical_radii = class_distances.quantile(1 - FALSE_POSITIVE_RATE, interpolation="higher")
    empirical_weights = class_distances.size() / (class_distances.size() + _SHRINKAGE_COUNT)
    radii = empirical_weights * empirical_radii + (1 - empirical_weights) * pooled_radii
    radii = radii.reindex(range(class_count), fill_value=radii.mean())
    return torch.tensor(radii.to_numpy(), dtype=torch.float32)


def _compute_out_of_group_similarities(
    reference_features: Tensor, group_ids: Tensor, indices: Tensor, max_similarity: float
) -> Tensor:
    """For each row in `indices`, return its highest similarity up to `max_similarity` to another group, or -inf."""
    reference_features = reference_features.to(get_default_device())
    group_ids = group_ids.to(get_default_device())
    feature_tiles = reference_features.split(_REFERENCE_TILE_ROW_COUNT)
    group_id_tiles = group_ids.split(_REFERENCE_TILE_ROW_COUNT)
    nearest_similarities = []
    for query_indices in indices.split(_QUERY_TILE_ROW_COUNT):
        queries = reference_features[query_indices]
        query_group_ids = group_ids[query_indices, None]
        tile_maxima = []
        for tile, tile_group_ids in zip(feature_tiles, group_id_tiles, strict=True):
            similarities = queries @ tile.T  # (query_count, tile_row_count)
            is_duplicate = (query_group_ids == tile_group_ids) | (similarities > max_similarity)
            similarities.masked_fill_(is_duplicate, -torch.inf)
            tile_maxima.append(similarities.amax(dim=1))
        nearest_similarities.append(torch.stack(tile_maxima).amax(dim=0))
    return torch.cat(nearest_similarities).cpu()
