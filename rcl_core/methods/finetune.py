"""Supervised training of the whole model: MAE's fine-tuning recipe, and LiVT's Bal-BCE loss."""

from dataclasses import replace

import numpy as np
import torch
from timm.optim import param_groups_layer_decay
from torch import Tensor
from torch.nn import functional as F

from rcl_core.config import Settings
from rcl_core.data.device_transfer import copy_to_device
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.rng import StepRng
from rcl_core.data.transforms.mixup import apply_random_erasing, expand_to_pairs, mix_pairs
from rcl_core.data.transforms.rand_augment import apply_rand_augment
from rcl_core.methods.base import Batch, Features
from rcl_core.methods.supervised import SupervisedMethod


class FineTune(SupervisedMethod):
    """Cross-entropy with layer-wise learning-rate decay, RandAugment, erasing, mixup or CutMix, and label smoothing."""

    has_separable_loss = True
    adam_betas = (0.9, 0.999)
    pooling = "avg"
    label_smoothing = 0.1
    classifier_weight_std = 2e-5

    def __init__(self, settings: Settings, labels: np.ndarray) -> None:
        super().__init__(settings, labels)
        self.initialize_classifier(self.classifier_weight_std, self.pooling)

    def augment_view(self, view: Tensor, rng: StepRng) -> Tensor:
        augment = self.settings.augment
        normalization = self.backbone.normalize
        view = apply_rand_augment(view, augment.rand_augment, rng)
        return apply_random_erasing(view, augment.erase, normalization.mean.mean(), normalization.std.mean(), rng)

    def build_batch(self, images: ImageDataset, window: np.ndarray, rng: StepRng, device: torch.device) -> Batch:
        """Return the mixed "view", (n, channels, image_size, image_size), and its soft "targets", (n, class_count)."""
        class_count = len(self.class_names)
        # A row's mixing partner may be outside the chunk, so complete pairs are built and the extra rows removed.
        pair_rng = replace(rng, rows=expand_to_pairs(rng.rows, len(window)))
        batch = super().build_batch(images, window, pair_rng, device)
        targets = F.one_hot(batch["labels"], class_count).float()
        view, targets = mix_pairs(batch["view"], targets, self.settings.augment.mix, rng)
        start = rng.rows.start - pair_rng.rows.start
        chunk_range = slice(start, start + len(rng.rows))
        smoothed_targets = targets[chunk_range] * (1 - self.label_smoothing) + self.label_smoothing / class_count
        return {"view": view[chunk_range], "targets": smoothed_targets}

    def forward_student(self, batch: Batch, rng: StepRng) -> Features:
        features = self.backbone.encode_views(batch["view"][None], rng, "student")[:, 0]  # (n, feature_dim)
        classifier = self.backbone.get_classifier()
        logits = classifier(features).float()
        return {"loss": self.compute_image_losses(logits, batch["targets"])}

    def compute_image_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of each image, (n,), from logits and soft targets of shape (n, class_count)."""
        return F.cross_entropy(logits, targets, reduction="none")

    def get_parameter_groups(self) -> list[dict]:
        model = self.backbone.get_timm_model()
        train = self.settings.train
        names_without_decay = model.no_weight_decay() if hasattr(model, "no_weight_decay") else ()
        return param_groups_layer_decay(model, train.weight_decay, names_without_decay, layer_decay=train.layer_decay)


class BalancedBce(FineTune):
    """Bal-BCE: binary cross-entropy with the log-odds of each class's prior added to its logit, in training only."""

    def compute_image_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        prior = copy_to_device(self.class_counts / self.class_counts.sum(), logits.device, logits.dtype)
        class_losses = F.binary_cross_entropy_with_logits(logits + prior.logit(), targets, reduction="none")
        return class_losses.sum(dim=1)
