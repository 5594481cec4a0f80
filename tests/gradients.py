"""Helpers that compute and compare the gradient of one window, on any device."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch

from rcl_core.config import resolve_settings
from rcl_core.methods import losses
from rcl_core.training.trainer import Trainer
from tests import dense
from tests.helpers import CPU_CONTEXT, TINY_SETTINGS, TINY_TIMM_SETTINGS

DENSE_METHODS = ("rcl", "mocov3", "simclr")  # those that tests/dense.py implements
OTHER_METHODS = ("rcl_plus", "byol", "dino", "dinov2", "mae", "finetune", "bal_bce", "deit3", "linear", "crt")
STEP = 4


class LossAndGradient(NamedTuple):
    loss: float
    gradient: torch.Tensor  # of all trainable parameters, flattened


def create_trainer(context, images, method, chunk_size, **overrides):
    """Return a trainer with perturbed parameters, so that no bias is 0 and the teacher differs from the student."""
    base_overrides = {"method": method, "train.chunk": chunk_size, "model.drop_path": 0.3}
    base_settings = TINY_TIMM_SETTINGS if "model.architecture" in overrides else TINY_SETTINGS
    trainer = Trainer(images, resolve_settings(base_settings, base_overrides, overrides), context)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in trainer.method.parameters():
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator).to(parameter.device)
    return trainer


def flatten_gradients(method):
    return torch.cat([parameter.grad.flatten() for parameter in method.parameters() if parameter.requires_grad]).cpu()


def compute_gradient(trainer):
    with mock.patch.dict(losses.MAX_TILE_ENTRIES, cpu=50, cuda=50):  # several tiles, even in a small window
        loss = trainer.gradient(STEP).scalars["loss"]
    return LossAndGradient(loss.item(), flatten_gradients(trainer.method))


def compute_dense_gradient(images, method, context=CPU_CONTEXT, **overrides):
    trainer = create_trainer(context, images, method, None, **overrides)
    loss = dense.compute_window_loss(trainer.method, images, trainer.settings, STEP, context.device)
    loss.backward()
    return LossAndGradient(loss.item(), flatten_gradients(trainer.method))


def assert_gradients_match(actual, expected):
    assert actual.loss == pytest.approx(expected.loss, rel=1e-5)
    assert (actual.gradient - expected.gradient).norm() / expected.gradient.norm() < 1e-5
