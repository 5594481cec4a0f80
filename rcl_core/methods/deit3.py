"""DeiT III: supervised training from scratch with LAMB, 3-Augment, repeated augmentation and binary cross-entropy."""

import math

import numpy as np
import torch
from timm.optim import Lamb
from torch import Tensor
from torch.nn import functional as F

from rcl_core.data.rng import StepRng
from rcl_core.data.streams import Stream
from rcl_core.data.transforms.color import apply_color_transforms
from rcl_core.data.transforms.parameters import sample_jitter_parameters, sample_three_augment_parameters
from rcl_core.methods.finetune import FineTune

_REPEAT_COUNT = 3  # augmented copies of each image in a window
_JITTER_STRENGTH = 0.3


class Deit3(FineTune):
    pooling = "token"
    label_smoothing = 0.0
    classifier_weight_std = 0.02  # LAMB's update is proportional to a layer's norm, so weights near 0 would stay there

    def sample_window_indices(self, step: int, stream: Stream) -> np.ndarray:
        window = self.settings.train.window
        distinct_indices = stream.sample_indices(step, math.ceil(window / _REPEAT_COUNT))
        # np.repeat would put an image's copies in adjacent rows, which mixup combines.
        return np.tile(distinct_indices, _REPEAT_COUNT)[:window]

    def augment_view(self, view: Tensor, rng: StepRng) -> Tensor:
        view = apply_color_transforms(view, sample_three_augment_parameters(view.shape[-1], rng))
        return apply_color_transforms(view, sample_jitter_parameters(_JITTER_STRENGTH, rng))

    def compute_image_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        binary_targets = (targets > 0).to(logits.dtype)  # both classes of a mixed image have target 1
        class_losses = F.binary_cross_entropy_with_logits(logits, binary_targets, reduction="none")
        return class_losses.mean(dim=1)

    def build_optimizer(self) -> torch.optim.Optimizer:
        return Lamb(self.get_parameter_groups())
