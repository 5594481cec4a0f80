"""The pre-training baselines: DINO, DINOv2, MAE and BYOL."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from rcl_core import RclError, pretrain
from rcl_core.config import resolve_settings
from rcl_core.data.rng import StepRng
from rcl_core.methods.base import create_method
from rcl_core.methods.dino import CLASS_TOKEN_ROW
from rcl_core.methods.dinov2 import sample_block_masks
from rcl_core.training.trainer import Trainer
from tests.helpers import CPU_CONTEXT, TINY_SETTINGS, interrupt_at_step

WINDOW_RNG = StepRng(0, 0, range(16))


@pytest.mark.parametrize("method", ["byol", "dinov2", "mae", "finetune", "deit3", "linear"])
def test_resumed_run_matches_uninterrupted_run(photos, tmp_path, method):
    settings = TINY_SETTINGS | {"method": method}
    interrupt_at_step(3, photos, tmp_path / "resumed", settings)
    resumed_run = pretrain(photos, tmp_path / "resumed", settings)
    uninterrupted_run = pretrain(photos, tmp_path / "uninterrupted", settings)
    assert (resumed_run / "model.safetensors").read_bytes() == (uninterrupted_run / "model.safetensors").read_bytes()


@pytest.fixture
def dino_trainer(images):
    """A trainer with several chunks per window and a nonzero center."""
    trainer = Trainer(images, resolve_settings(TINY_SETTINGS, {"method": "dino", "train.chunk": 5}), CPU_CONTEXT)
    trainer.method.centres.normal_(std=0.01)
    return trainer


@pytest.fixture
def dino_batch(dino_trainer, images):
    window = dino_trainer.method.sample_window_indices(0, dino_trainer.gradient.stream)
    return dino_trainer.method.build_batch(images, window, WINDOW_RNG, CPU_CONTEXT.device)


def compute_teacher_logits(dino, batch):
    return [dino.teacher_projector(dino.teacher_backbone(view)) for view in batch["views"]]


def test_dino_has_four_local_views_of_half_the_size(dino_batch):
    assert dino_batch["local_views"].shape == (4, 16, 3, 8, 8)


def test_dino_loss_is_the_mean_over_view_pairs(dino_trainer, dino_batch):
    dino = dino_trainer.method
    center = dino.centres[CLASS_TOKEN_ROW]
    all_targets = [((logits - center) / 0.04).softmax(dim=1) for logits in compute_teacher_logits(dino, dino_batch)]
    all_logits = [dino.projector(dino.backbone(view)) for view in (*dino_batch["views"], *dino_batch["local_views"])]
    pair_losses = [
        F.cross_entropy(logits / 0.1, targets)
        for teacher_index, targets in enumerate(all_targets)
        for student_index, logits in enumerate(all_logits)
        if teacher_index != student_index
    ]
    assert len(pair_losses) == 10
    loss = dino_trainer.gradient(0).scalars["loss"]
    assert loss.item() == pytest.approx(torch.stack(pair_losses).mean().item(), rel=1e-5)


def test_dino_center_is_updated_once_per_step(dino_trainer, dino_batch):
    dino = dino_trainer.method
    mean_logits = torch.cat(compute_teacher_logits(dino, dino_batch)).mean(dim=0)
    expected = 0.9 * dino.centres[CLASS_TOKEN_ROW] + 0.1 * mean_logits
    dino_trainer.gradient(0)
    dino.update_teacher(0.99)
    torch.testing.assert_close(dino.centres[CLASS_TOKEN_ROW], expected)


@pytest.fixture(scope="module")
def ibot_masks():
    """The masks of 1,000 views, as (1000, 14, 14)."""
    return sample_block_masks(StepRng(0, 0, range(500)), 14).reshape(-1, 14, 14)


def test_ibot_masks_half_of_the_views(ibot_masks):
    assert 450 < ibot_masks.any(axis=(1, 2)).sum() < 550


def test_ibot_mask_ratio_spans_10_to_50_percent(ibot_masks):
    ratios = ibot_masks.mean(axis=(1, 2))
    assert 0.1 <= ratios[ratios > 0].min() < 0.12
    assert 0.48 < ratios.max() <= 0.5


def test_ibot_masks_are_contiguous(ibot_masks):
    adjacent_pair_count = (ibot_masks[:, 1:] & ibot_masks[:, :-1]).sum()
    assert adjacent_pair_count / ibot_masks.sum() > 0.7  # independent patches would give about 1 / 3


def test_mae_uses_masked_pixels_only_as_targets(images):
    mae = create_method(resolve_settings(TINY_SETTINGS, {"method": "mae"}))
    view = mae.build_batch(images, np.arange(16), WINDOW_RNG, CPU_CONTEXT.device)["view"]
    visible_indices = mae.backbone.sample_visible_patch_indices(WINDOW_RNG, "student", 1)
    visibility_grids = torch.zeros(16, 16).scatter(1, visible_indices, 1).view(16, 1, 4, 4)
    assert visibility_grids.mean() == 0.25
    modified_view = torch.where(F.interpolate(visibility_grids, 16) > 0, view, torch.rand(view.shape))

    predictions = []
    mae.to_pixels.register_forward_hook(lambda _module, _inputs, output: predictions.append(output))
    losses = mae.forward_student({"view": view}, WINDOW_RNG)["loss"]
    modified_losses = mae.forward_student({"view": modified_view}, WINDOW_RNG)["loss"]
    assert torch.equal(*predictions)
    assert not torch.allclose(losses, modified_losses)


def test_mae_requires_a_masked_patch():
    with pytest.raises(RclError, match=r"augment\.mask=0\.0 masks 0 of 16 patches"):
        create_method(resolve_settings(TINY_SETTINGS, {"method": "mae", "augment.mask": 0}))
