"""Barlow Twins (Zbontar et al., 2021), as an example of a method that is defined outside rcl_core."""

import torch

from rcl_core import Method, MethodSpec, register_method


class BarlowTwins(Method):
    def __init__(self, settings):
        super().__init__(settings)
        self.projector = self.build_projector()  # its last layer standardizes each dimension over the window

    def compute_window_loss(self, features):
        first_view, second_view = features["student"].unbind(1)  # each (window, feature_dim)
        z1 = self.projector(first_view).float()  # (window, d)
        z2 = self.projector(second_view).float()
        correlation = z1.T @ z2 / len(z1)  # (d, d)
        diagonal = correlation.diagonal()
        invariance = (1 - diagonal).square().sum()
        redundancy = (correlation - torch.diag(diagonal)).square().sum()
        loss = invariance + self.settings.objective.redundancy_weight * redundancy
        return loss, {"redundancy": redundancy.detach()}


register_method(
    MethodSpec(
        name="barlow_twins",
        method_class=BarlowTwins,
        label="Barlow Twins",
        objective_settings={"redundancy_weight": 0.005},
    )
)
