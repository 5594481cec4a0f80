"""timm's Muon (Jordan et al., 2024) for the backbone's hidden layers, with AdamW for all other parameters."""

from functools import partial
from typing import Any
from unittest import mock

import torch
from timm.optim import muon as timm_muon
from torch import Tensor, nn

from rcl_core.methods.base import Method
from rcl_core.models.backbone import Backbone
from rcl_core.training.hardware import should_use_bf16

_ADAMW_EPSILON = 1e-8  # torch's default; that of timm's Muon is 1e-7


class Muon(timm_muon.Muon):
    """timm's Muon, with its Newton-Schulz iteration in `iteration_dtype`."""

    def __init__(self, groups: list[dict], iteration_dtype: torch.dtype, **options: Any) -> None:
        super().__init__(groups, **options)
        self.iteration_dtype = iteration_dtype

    def step(self, closure: Any = None) -> Any:
        # The function has a `dtype` argument, which defaults to bf16, but timm's optimizer cannot pass it.
        orthogonalize = partial(timm_muon.zeropower_via_newtonschulz, dtype=self.iteration_dtype)
        with mock.patch.object(timm_muon, "zeropower_via_newtonschulz", orthogonalize):
            return super().step(closure)


def create_muon(method: Method, **options: Any) -> Muon:
    """Return Muon for `method.get_parameter_groups()`. `options` are further arguments of timm's class.

    The update is scaled to AdamW's typical root mean square, 0.2 times the learning rate (Liu et al., 2025), so one
    `train.lr` serves both. A convolution's weight is orthogonalized as (out_channels, in_channels * height * width).
    """
    hidden_weights = set(list_hidden_weights(method.backbone))
    groups = []
    for group in method.get_parameter_groups():
        groups += _split_group(group, hidden_weights)

    # A CPU always uses float32: bf16 is emulated on many, and the processes of a job must compute the same update.
    device = next(method.parameters()).device
    use_bf16 = device.type == "cuda" and should_use_bf16(method.settings.train.precision, device)
    return Muon(
        groups,
        iteration_dtype=torch.bfloat16 if use_bf16 else torch.float32,
        adjust_lr_fn="match_rms_adamw",
        conv_mode="flatten",
        betas=method.adam_betas,
        eps=_ADAMW_EPSILON,
        **options,
    )


def list_hidden_weights(backbone: Backbone) -> list[Tensor]:
    """Return the weights of the linear and convolutional layers, except the first layer and the classifier."""
    classifier_modules = set(backbone.get_classifier().modules())
    layers = [module for module in backbone.get_timm_model().modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    return [layer.weight for layer in layers[1:] if layer not in classifier_modules]


def _split_group(group: dict, hidden_weights: set[Tensor]) -> list[dict]:
    """Return a Muon group and an AdamW group with the options of `group`. Either may be empty.

    Within the Muon group, timm still uses AdamW for depthwise convolutions and for very narrow matrices.
    """
    parameters = list(group["params"])
    muon_parameters = [parameter for parameter in parameters if parameter in hidden_weights]
    adamw_parameters = [parameter for parameter in parameters if parameter not in hidden_weights]
    return [group | {"params": muon_parameters}, group | {"params": adamw_parameters, "use_fallback": True}]
