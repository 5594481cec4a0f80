"""DINO: from every view, the student predicts the teacher's distribution over prototypes for the other global views."""

import warnings

import numpy as np
import torch
from lightly.loss import DINOLoss
from lightly.models.modules import DINOProjectionHead
from torch import Tensor, nn
from torch.nn import functional as F

from rcl_core.config import Settings
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.rng import StepRng
from rcl_core.data.transforms.parameters import sample_local_view_parameters
from rcl_core.data.transforms.views import create_views
from rcl_core.methods.base import ActivationSize, Batch, Features, MomentumMethod
from rcl_core.methods.losses import disable_autocast

# The rows of `Dino.centres` and `Dino.window_means`. Only DINOv2 uses the second.
CLASS_TOKEN_ROW = 0
PATCH_TOKEN_ROW = 1

_CENTER_MOMENTUM = 0.9
_INITIAL_TEACHER_TEMPERATURE = 0.04
_TEMPERATURE_WARMUP_FRACTION = 0.3
_FROZEN_PROTOTYPE_FRACTION = 0.01  # the last layer is frozen for 1 epoch of 100


class _FixedCenterDinoLoss(DINOLoss):
    def update_center(self, teacher_out: Tensor) -> None:
        """Disable lightly's update after each chunk. `Dino.update_teacher` updates the center once per step."""


class Dino(MomentumMethod):
    centres: Tensor  # (2, prototypes): the EMA of the teacher's mean logits
    window_means: Tensor  # (2, prototypes): the teacher's mean logits in the previous window

    has_separable_loss = True
    adam_betas = (0.9, 0.999)
    local_area_range = (0.05, 0.4)  # fractions of the image's area

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        prototype_count = settings.objective.prototypes
        # The authors use local views of 96 pixels with global views of 224.
        self.local_view_size = self.backbone.get_local_view_size(settings.model.image_size * 96 / 224)
        self.criterion = _FixedCenterDinoLoss(prototype_count)
        self.register_buffer("centres", torch.zeros(2, prototype_count))
        self.register_buffer("window_means", torch.zeros(2, prototype_count))

    def build_projector(self) -> nn.Module:
        config = self.settings.model
        prototype_count = self.settings.objective.prototypes
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # lightly uses a deprecated weight_norm
            head = DINOProjectionHead(self.backbone.feature_dim, config.head_hidden, config.head_out, prototype_count)
        head.last_layer.weight = head.last_layer.weight.detach()  # deepcopy, for the teacher, rejects non-leaf tensors
        return head

    def update_teacher(self, momentum: float) -> dict[str, float]:
        self.centres.lerp_(self.window_means, 1 - _CENTER_MOMENTUM)
        return super().update_teacher(momentum)

    def build_batch(self, images: ImageDataset, window: np.ndarray, rng: StepRng, device: torch.device) -> Batch:
        """Add "local_views", (local_crops, n, channels, local_view_size, local_view_size), to the two global views."""
        indices = rng.select_rows(window)
        image_sizes = images.get_sizes(indices)
        view_parameters = [
            sample_local_view_parameters(
                view_index, image_sizes, self.local_view_size, self.local_area_range, self.settings.augment, rng
            )
            for view_index in range(self.settings.objective.local_crops)
        ]
        local_views = create_views(images.get_images(indices), view_parameters, self.local_view_size, device)
        return super().build_batch(images, window, rng, device) | {"local_views": local_views}

    def forward_teacher(self, batch: Batch, rng: StepRng) -> Features:
        """Return nothing: the teacher runs in `forward_student`, because its logits are too large to gather."""
        return {}

    def forward_student(self, batch: Batch, rng: StepRng) -> Features:
        with torch.no_grad():
            teacher_features = self.teacher_backbone.encode_views(batch["views"], rng, "teacher")
        global_features = self.backbone.encode_views(batch["views"], rng, "student")
        return self.compute_distillation_loss(global_features, teacher_features, batch, rng)

    def compute_distillation_loss(
        self, global_features: Tensor, teacher_features: Tensor, batch: Batch, rng: StepRng
    ) -> Features:
        """Encode the local views, and compute DINO's loss for one chunk.

        Args:
            global_features: The student's features of the global views, (n, 2, feature_dim).
            teacher_features: The teacher's features of the same views, (n, 2, feature_dim).
            batch: The result of `build_batch`.
            rng: The random numbers of the chunk's rows.

        Returns:
            "loss", the chunk's mean loss repeated to (n,), and "embeddings", the teacher's mean embedding of each
            image, (n, head_out).
        """
        local_features = self.backbone.encode_views(batch["local_views"], rng, "student small")
        student_features = torch.cat([global_features, local_features], dim=1)  # (n, 2 + local_crops, feature_dim)
        teacher_embeddings, teacher_logits = self.compute_teacher_logits(teacher_features)
        student_logits = self.projector(student_features).float()  # (n, 2 + local_crops, prototypes)
        self.criterion.center.copy_(self.centres[CLASS_TOKEN_ROW])
        with disable_autocast(student_logits.device):
            loss = self.criterion(teacher_logits.unbind(1), student_logits.unbind(1), self.teacher_temperature)
        return {"loss": loss.expand(len(student_logits)), "embeddings": teacher_embeddings.mean(dim=1)}

    @torch.no_grad()
    def compute_teacher_logits(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Map (..., feature_dim) to the teacher's unit embeddings, (..., head_out), and logits, (..., prototypes)."""
        embeddings = self.teacher_projector.get_submodule("layers")(features).float()
        embeddings = F.normalize(embeddings, dim=-1)
        return embeddings, self._apply_teacher_prototypes(embeddings)

    def _apply_teacher_prototypes(self, embeddings: Tensor) -> Tensor:
        return self.teacher_projector.get_submodule("last_layer")(embeddings).float()

    def store_window_mean(self, row: int, mean_embedding: Tensor) -> None:
        """Store the window's mean logits. Logits are linear in the embedding, so they follow from its mean."""
        self.window_means[row] = self._apply_teacher_prototypes(mean_embedding)

    @property
    def teacher_temperature(self) -> float:
        """This step's value of a linear warm-up to `objective.teacher_temperature`."""
        increase = self.settings.objective.teacher_temperature - _INITIAL_TEACHER_TEMPERATURE
        warmup_progress = min(1, self.progress / _TEMPERATURE_WARMUP_FRACTION)
        return _INITIAL_TEACHER_TEMPERATURE + increase * warmup_progress

    def compute_window_loss(self, features: Features) -> tuple[Tensor, dict[str, Tensor]]:
        self.store_window_mean(CLASS_TOKEN_ROW, features["embeddings"].mean(dim=0))
        return super().compute_window_loss(features)

    def get_frozen_parameters(self) -> list[Tensor]:
        if self.progress >= _FROZEN_PROTOTYPE_FRACTION:
            return []
        return list(self.projector.get_submodule("last_layer").parameters())

    def estimate_activation_size(self) -> ActivationSize:
        objective = self.settings.objective
        logit_count = (2 + objective.local_crops) * objective.prototypes
        return ActivationSize(
            view_count=2,
            local_view_sizes=(self.local_view_size,) * objective.local_crops,
            extra_value_count=4 * logit_count,  # with the softmax's intermediate results
        )
