"""The control: RCL with identity attention, so that c = v and neither predictor nor teacher is needed.

This is SimCLR's loss in one direction, with negatives from the other view only.
"""

from torch import Tensor

from rcl_core.config import Settings
from rcl_core.methods.base import Features, Method
from rcl_core.methods.losses import compute_info_nce_loss


class SimClr(Method):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.projector = self.build_projector()

    def compute_window_loss(self, features: Features) -> tuple[Tensor, dict[str, Tensor]]:
        views = features["student"].unbind(1)  # each (N, feature_dim)
        v1, v2 = (self.projector(view).to(view.dtype) for view in views)
        return compute_info_nce_loss(v2, v1, self.settings.objective.temperature), {}
