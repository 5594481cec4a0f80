"""DINOv2: DINO, plus iBOT's distillation of masked patches and the KoLeo regularizer."""

import math
from dataclasses import replace

import numpy as np
import torch
from lightly.loss import IBOTPatchLoss, KoLeoLoss
from lightly.models.modules.center import Center
from torch import Tensor, nn

from rcl_core.config import Settings
from rcl_core.data.device_transfer import copy_to_device
from rcl_core.data.rng import StepRng
from rcl_core.errors import RclError
from rcl_core.methods.base import ActivationSize, Batch, Features
from rcl_core.methods.dino import PATCH_TOKEN_ROW, Dino
from rcl_core.methods.losses import disable_autocast
from rcl_core.models.backbone import group_by_image
from rcl_core.models.vit import TokenMask, ViTBackbone

_BLOCK_COUNT = 16  # rectangles sampled per view
_MIN_BLOCK_AREA = 4  # in patches


class _FixedCenter(Center):
    def update(self, x: Tensor) -> None:
        """Disable lightly's update after each chunk. `Dino.update_teacher` updates the center once per step."""


def sample_block_masks(rng: StepRng, grid_size: int) -> np.ndarray:
    """Return iBOT's boolean masks for two views of n images, (2n, grid_size**2).

    Each view is masked with probability 0.5. Rectangles are then added until they cover 10% to 50% of its patches.
    """
    selection_samples, ratio_samples = rng.sample_per_view("hide", 2, 2).T  # each (2n,)
    mask_ratios = 0.1 + 0.4 * ratio_samples
    masked_counts = np.where(selection_samples < 0.5, np.ceil(mask_ratios * grid_size**2), 0)[:, None]  # (2n, 1)

    block_samples = rng.sample_per_view("blocks", 2, 4, _BLOCK_COUNT)
    area_samples, aspect_samples, top_samples, left_samples = block_samples.swapaxes(0, 1)  # each (2n, blocks)
    areas = _MIN_BLOCK_AREA + area_samples * (masked_counts - _MIN_BLOCK_AREA).clip(min=0)
    aspect_ratios = 0.3 * (1 / 0.09) ** aspect_samples  # log-uniform from 0.3 to 1 / 0.3
    row_masks = _create_interval_masks(np.sqrt(areas * aspect_ratios), top_samples, grid_size)
    column_masks = _create_interval_masks(np.sqrt(areas / aspect_ratios), left_samples, grid_size)
    is_in_block = row_masks[..., None] & column_masks[..., None, :]  # (2n, blocks, grid_size, grid_size)

    # Patches are masked in the order of the first block that contains them.
    block_indices = np.where(is_in_block, np.arange(_BLOCK_COUNT)[:, None, None], _BLOCK_COUNT)
    first_block_indices = block_indices.min(axis=1).reshape(len(masked_counts), -1)  # (2n, grid_size**2)
    patch_ranks = first_block_indices.argsort(kind="stable").argsort()
    return patch_ranks < masked_counts


def _create_interval_masks(lengths: np.ndarray, start_samples: np.ndarray, grid_size: int) -> np.ndarray:
    """Return (..., grid_size): True within an interval of each length, positioned by `start_samples` in [0, 1)."""
    lengths = lengths.round().clip(1, grid_size)[..., None]
    starts = np.floor(start_samples[..., None] * (grid_size - lengths + 1))
    offsets = np.arange(grid_size) - starts
    return (offsets >= 0) & (offsets < lengths)


class DinoV2(Dino):
    backbone: ViTBackbone
    teacher_backbone: ViTBackbone

    has_separable_loss = False  # KoLeo finds nearest neighbors in the whole window
    local_area_range = (0.05, 0.32)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if not self.backbone.has_class_token:
            raise RclError(
                f"method={settings.method} distills the class token, but {settings.model.backbone_name} has none. "
                "method=dino uses the pooled features."
            )
        self.mask_token = nn.Parameter(torch.zeros(self.backbone.embed_dim))
        self.patch_criterion = IBOTPatchLoss(settings.objective.prototypes)
        self.patch_criterion.center = _FixedCenter((1, settings.objective.prototypes))

    def forward_student(self, batch: Batch, rng: StepRng) -> Features:
        views = batch["views"].flatten(0, 1)  # (2n, channels, image_size, image_size)
        image_count = len(rng.rows)
        patch_count = self.backbone.patch_count
        grid_size = math.isqrt(patch_count)
        masks = sample_block_masks(rng, grid_size)
        is_masked = copy_to_device(masks, views.device)  # (2n, patch_count)
        # Found on the host, because indexing with a boolean tensor would synchronize with the device.
        view_indices, patch_indices = (copy_to_device(indices, views.device) for indices in masks.nonzero())

        # The tokens are (2n, token_count, embed_dim). Only the student's input is masked.
        student_tokens = self.backbone.forward_tokens(
            views,
            drop_path_scales=self.backbone.sample_drop_path_scales(rng, "student", 2),
            token_mask=TokenMask(is_masked, self.mask_token),
        )
        with torch.no_grad():
            teacher_tokens = self.teacher_backbone.forward_tokens(views)

        # iBOT's loss, on the masked patches: (masked_count, embed_dim).
        teacher_patches = teacher_tokens[:, -patch_count:][view_indices, patch_indices]
        student_patches = student_tokens[:, -patch_count:][view_indices, patch_indices]
        patch_embeddings, teacher_logits = self.compute_teacher_logits(teacher_patches)
        student_logits = self.projector(student_patches).float()
        self.patch_criterion.center.value.copy_(self.centres[PATCH_TOKEN_ROW])
        mask_grids = is_masked.unflatten(1, (grid_size, grid_size))
        ibot_loss = self.patch_criterion(teacher_logits, student_logits, mask_grids, self.teacher_temperature)

        # DINO's loss, on the class tokens: (n, 2, embed_dim).
        student_class_tokens = group_by_image(student_tokens[:, 0], 2)
        teacher_class_tokens = group_by_image(teacher_tokens[:, 0], 2)
        features = self.compute_distillation_loss(student_class_tokens, teacher_class_tokens, batch, rng)

        patch_embedding_sums = patch_embeddings.new_zeros(image_count, patch_embeddings.shape[1])
        patch_embedding_sums.index_add_(0, view_indices % image_count, patch_embeddings)
        return features | {
            "loss": features["loss"] + ibot_loss,
            "class_tokens": student_class_tokens,
            "patch_embedding_sums": patch_embedding_sums,
            "masked_counts": is_masked.view(2, image_count, -1).sum(dim=(0, 2)),
        }

    def compute_window_loss(self, features: Features) -> tuple[Tensor, dict[str, Tensor]]:
        masked_count = features["masked_counts"].sum().clamp(min=1)
        self.store_window_mean(PATCH_TOKEN_ROW, features["patch_embedding_sums"].sum(dim=0) / masked_count)
        distillation_loss, _ = super().compute_window_loss(features)
        koleo_criterion = KoLeoLoss()
        view1, view2 = features["class_tokens"].unbind(1)
        with disable_autocast(view1.device):
            koleo_loss = koleo_criterion(view1) + koleo_criterion(view2)
        loss = distillation_loss + self.settings.objective.koleo * koleo_loss
        return loss, {"koleo": koleo_loss.detach()}

    def estimate_activation_size(self) -> ActivationSize:
        dino_size = super().estimate_activation_size()
        patch_logit_count = 2 * self.backbone.patch_count * self.settings.objective.prototypes
        return replace(dino_size, extra_value_count=dino_size.extra_value_count + patch_logit_count)
