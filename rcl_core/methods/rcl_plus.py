"""RCL+, which is not in the paper: a decoupled contrastive loss on the backbone's features, with no head or teacher.

Its defaults also enable `memory.replay`, which any pre-training method can use. docs/drift.md has the ablations.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from rcl_core.methods.base import Features, Method
from rcl_core.methods.losses import map_row_tiles


def compute_decoupled_loss(view1: Tensor, view2: Tensor, temperature: float) -> Tensor:
    """Return InfoNCE among all 2N views, without the positive in the denominator (Yeh et al., 2022).

    `view1` and `view2` are (N, d). The loss is multiplied by 2 * temperature, like `compute_info_nce_loss`.
    """
    image_count = len(view1)
    unit_views = F.normalize(torch.cat([view1, view2]), dim=1)  # (2N, d)

    def compute_negative_terms(start: int, tile: Tensor, all_views: Tensor) -> Tensor:
        view_indices = torch.arange(start, start + len(tile), device=tile.device)
        image_indices = view_indices[:, None] % image_count
        same_image_columns = torch.cat([image_indices, image_indices + image_count], dim=1)
        logits = tile @ all_views.T  # (tile_row_count, 2N)
        logits.scatter_(1, same_image_columns, -torch.inf)
        return logits.logsumexp(dim=1)

    positive_terms = (unit_views[:image_count] * unit_views[image_count:]).sum(dim=1) / temperature  # (N,)
    negative_terms = map_row_tiles(compute_negative_terms, unit_views / temperature, unit_views)  # (2N,)
    return 2 * temperature * (negative_terms.mean() - positive_terms.mean())


class RclPlus(Method):
    def compute_window_loss(self, features: Features) -> tuple[Tensor, dict[str, Tensor]]:
        views = features["student"].unbind(1)  # each (N, feature_dim)
        # Each dimension is standardized over the window, so that none dominates the cosine.
        view1, view2 = (F.batch_norm(view, None, None, training=True) for view in views)
        return compute_decoupled_loss(view1, view2, self.settings.objective.temperature), {}
