"""The geometry of a feature space: the class angles of the paper's Table 5, and two indicators of collapse."""

import torch
from torch import Tensor
from torch.nn import functional as F

_ANGLE_TILE_ROW_COUNT = 2048


def compute_class_angles(features: Tensor, labels: Tensor, ood_features: list[Tensor]) -> dict[str, Tensor]:
    """Return the mean angles, in degrees, from each class center, which is the mean direction of the class's features.

    Args:
        features: Shape (image_count, feature_dim).
        labels: Class indices, shape (image_count,).
        ood_features: One tensor of shape (ood_image_count, feature_dim) per OOD set. The sets are pooled.

    Returns:
        A tensor of shape (class_count,) per metric, with NaN where the angle is undefined. "compactness_deg" is the
        angle to the class's images, "separability_deg" to the other centers, and "ood_separability_deg" to the OOD
        images, if there are any.
    """
    unit_features = F.normalize(features, dim=1)
    class_sizes = torch.bincount(labels)
    is_present = class_sizes > 0
    class_sums = unit_features.new_zeros(len(class_sizes), features.shape[1]).index_add_(0, labels, unit_features)
    centers = F.normalize(class_sums, dim=1)  # (class_count, feature_dim)

    image_angles = _convert_to_degrees_((unit_features * centers[labels]).sum(dim=1))  # (image_count,)
    # A single image is its own center, so its class has no measurable compactness.
    compactness = torch.bincount(labels, image_angles) / class_sizes.where(class_sizes > 1, torch.nan)

    self_angles = _convert_to_degrees_(centers.square().sum(dim=1))  # 0, up to rounding
    separability = (_sum_angles(centers, centers[is_present]) - self_angles) / (is_present.sum() - 1)

    angles = {"compactness_deg": compactness, "separability_deg": separability}
    if ood_features:
        unit_ood_features = F.normalize(torch.cat(ood_features), dim=1)
        angles["ood_separability_deg"] = _sum_angles(centers, unit_ood_features) / len(unit_ood_features)
    return {metric: values.where(is_present & values.isfinite(), torch.nan) for metric, values in angles.items()}


def _convert_to_degrees_(cosines: Tensor) -> Tensor:
    """Convert `cosines` to angles in place."""
    return cosines.clamp_(-1, 1).acos_().rad2deg_()


def _sum_angles(centers: Tensor, unit_features: Tensor) -> Tensor:
    """Return the sum of the angles from each center to all of `unit_features`, with shape (class_count,)."""
    tile_sums = [
        _convert_to_degrees_(centers @ tile.T).sum(dim=1) for tile in unit_features.split(_ANGLE_TILE_ROW_COUNT)
    ]
    return torch.stack(tile_sums).sum(dim=0)


def compute_feature_spread(features: Tensor) -> float:
    """Return the RMS distance of the L2-normalized rows of `features` from their mean: 0 if collapsed, at most 1."""
    variances = F.normalize(features, dim=1).var(dim=0, correction=0)  # (feature_dim,)
    return float(variances.sum().sqrt())


def compute_effective_rank(features: Tensor) -> float:
    """Return exp(entropy) of the normalized singular values of the centered `features` (image_count, feature_dim)."""
    singular_values = torch.linalg.svdvals(features - features.mean(dim=0))
    distribution = singular_values / singular_values.sum().clamp(min=1e-30)
    return float(torch.special.entr(distribution).sum().exp())
