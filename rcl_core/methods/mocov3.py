"""MoCo v3: InfoNCE between each view's prediction and the teacher's projection of the other view."""

from torch import Tensor

from rcl_core.methods.base import Features, PredictorMethod
from rcl_core.methods.losses import compute_info_nce_loss


class MocoV3(PredictorMethod):
    def compute_window_loss(self, features: Features) -> tuple[Tensor, dict[str, Tensor]]:
        _, _, q1, q2, k1, k2 = self.apply_heads(features)
        temperature = self.settings.objective.temperature
        loss = compute_info_nce_loss(q1, k2, temperature) + compute_info_nce_loss(q2, k1, temperature)
        return loss, {}
