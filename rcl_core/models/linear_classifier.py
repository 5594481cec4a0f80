"""A linear classifier on fixed features."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from rcl_core.tiles import TILE_ELEMENT_COUNT


@dataclass(frozen=True)
class LinearClassifier:
    """The parameters of a linear layer. Each method takes `features` of shape (n, feature_dim)."""

    weight: Tensor  # (class_count, feature_dim)
    bias: Tensor  # (class_count,)

    def compute_logits(self, features: Tensor) -> Tensor:
        """Return (n, class_count)."""
        return F.linear(features, self.weight, self.bias)

    def iterate_logits(self, features: Tensor) -> Iterator[Tensor]:
        """Yield the logits of consecutive rows, in tiles of bounded size."""
        tile_row_count = max(1, TILE_ELEMENT_COUNT // len(self.bias))
        return map(self.compute_logits, features.split(tile_row_count))

    def predict(self, features: Tensor) -> Tensor:
        """Return the index of each row's largest logit, as (n,)."""
        return torch.cat([logits.argmax(dim=1) for logits in self.iterate_logits(features)])
