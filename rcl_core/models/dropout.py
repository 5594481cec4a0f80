"""Replaces the layers of a timm model that draw from torch's global generator, which would depend on the chunks."""

from typing import Any

from timm.layers import DropPath
from torch import Tensor, nn


class SeededDropPath(nn.Module):
    """Stochastic depth with given multipliers, `scales` of shape (n,). It is the identity while they are None."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.scales: Tensor | None = None

    def forward(self, residual: Tensor) -> Tensor:
        if self.scales is None:
            return residual
        rows_per_image = len(residual) // len(self.scales)  # more than 1 if attention windows are in the batch axis
        scales = self.scales.to(residual.dtype).repeat_interleave(rows_per_image)
        return residual * scales.view(-1, *[1] * (residual.ndim - 1))


def replace_drop_paths(model: nn.Module) -> list[SeededDropPath]:
    """Replace each of timm's DropPath layers in `model` by a SeededDropPath of the same rate, and return those."""
    layers = []
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, DropPath):
            layers.append(SeededDropPath(module.drop_prob))
            model.set_submodule(name, layers[-1])
    return layers


def disable_dropout(model: nn.Module) -> None:
    """Set the rate of each dropout layer to 0, and each `drop_rate`, which timm passes to F.dropout."""
    module: Any
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.Dropout2d):
            module.p = 0.0
        if hasattr(module, "drop_rate"):
            module.drop_rate = 0.0
