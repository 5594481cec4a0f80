"""Synthetic features for the `evaluation` and `scale` sections."""

import torch
from torch import Tensor

_TILE_ROW_COUNT = 4096


def create_features(image_count: int, feature_dim: int, class_count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Return features of shape (image_count, feature_dim), and their labels.

    The classes are overlapping Gaussians, with the same means for every seed. They are long-tailed for seed 0, the
    training set, and otherwise equally likely. The variance of dimension i decays as 1 / i, like a backbone's spectrum.
    """
    class_means = torch.randn(class_count, feature_dim, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    exponent = -0.7 if seed == 0 else 0
    class_weights = torch.arange(1.0, class_count + 1) ** exponent
    sampled_labels = torch.multinomial(class_weights, image_count, replacement=True, generator=generator)
    labels = torch.cat([torch.arange(class_count), sampled_labels])[:image_count]  # every class occurs

    features = torch.randn(image_count, feature_dim, generator=generator)
    scales = torch.arange(1, feature_dim + 1) ** -0.5
    # In place and in tiles, so that the setup does not raise the measured peak memory.
    for tile, tile_labels in zip(features.split(_TILE_ROW_COUNT), labels.split(_TILE_ROW_COUNT), strict=True):
        tile.add_(class_means[tile_labels], alpha=4 / feature_dim**0.5)
        tile.mul_(scales)
    return features, labels
