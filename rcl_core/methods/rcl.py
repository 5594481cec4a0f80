"""Resilient contrastive learning (RCL): MoCo v3's networks, with attention over the window before the loss."""

import torch
from torch import Tensor

from rcl_core.methods.base import Features, PredictorMethod
from rcl_core.methods.losses import compute_attention, compute_info_nce_loss, disable_autocast

_MONITORED_ROW_COUNT = 256  # the window is shuffled, so its first rows are a random sample


def intervention_loss(
    v1: Tensor,
    v2: Tensor,
    q1: Tensor,
    q2: Tensor,
    k1: Tensor,
    k2: Tensor,
    temperature: float = 0.2,
    block: int | None = None,
) -> Tensor:
    """Return the loss of Equation 9 for views 1 and 2 of N images. Each tensor is (N, d) and not normalized.

    Args:
        v1, v2: The student's projections.
        q1, q2: The student's predictions from v1 and v2.
        k1, k2: The teacher's projections. They receive no gradient.
        temperature: T of the InfoNCE loss.
        block: If set, attention is restricted to consecutive blocks of this many rows. The loss still spans all N.
    """
    c1 = _compute_intervention(q2, k1.detach(), v1, block)
    c2 = _compute_intervention(q1, k2.detach(), v2, block)
    # Equation 9: 2T * cross_entropy(normalize(c2) normalize(c1)^T / T), where the target of row i is i.
    return compute_info_nce_loss(c2, c1, temperature)


def _compute_intervention(q: Tensor, k: Tensor, v: Tensor, block: int | None) -> Tensor:
    """Equation 8: c = softmax(q k^T / sqrt(d)) v, within each block of rows."""
    block_size = block or len(q)
    blocks = zip(q.split(block_size), k.split(block_size), v.split(block_size), strict=True)
    return torch.cat([compute_attention(*qkv) for qkv in blocks])


class Rcl(PredictorMethod):
    def compute_window_loss(self, features: Features) -> tuple[Tensor, dict[str, Tensor]]:
        v1, v2, q1, q2, k1, k2 = self.apply_heads(features)
        block = self.settings.objective.attention_block
        loss = intervention_loss(v1, v2, q1, q2, k1, k2, self.settings.objective.temperature, block)
        return loss, compute_attention_statistics(q2[:block], k1[:block])


@torch.no_grad()
def compute_attention_statistics(q: Tensor, k: Tensor) -> dict[str, Tensor]:
    """Return the mean entropy of an attention row, in nats, and the mean weight that an image gives to itself."""
    with disable_autocast(q.device):
        scores = q[:_MONITORED_ROW_COUNT] @ k.T / q.shape[1] ** 0.5
        attention_weights = scores.softmax(dim=1)
    return {
        "attention_entropy": torch.special.entr(attention_weights).sum(dim=1).mean(),
        "attention_diagonal": attention_weights.diagonal().mean(),
    }
