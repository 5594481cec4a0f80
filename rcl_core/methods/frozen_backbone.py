"""The methods that train only a classifier: the paper's linear probe, and cRT and LWS (Kang et al., 2020)."""

from typing import Any

import numpy as np
import torch
from timm.optim import Lars
from torch import Tensor, nn
from torch.nn import functional as F

from rcl_core.config import Settings
from rcl_core.data.rng import StepRng
from rcl_core.data.samplers import sample_class_balanced_indices
from rcl_core.data.streams import Stream
from rcl_core.data.transforms.color import apply_color_transforms
from rcl_core.data.transforms.parameters import sample_jitter_parameters
from rcl_core.errors import RclError
from rcl_core.methods.base import Batch, Features
from rcl_core.methods.supervised import SupervisedMethod
from rcl_core.models.weights import load_classifier


class FrozenBackboneMethod(SupervisedMethod):
    """Trains a new classifier with cross-entropy. The backbone needs no gradient, so it runs in `forward_teacher`."""

    def __init__(self, settings: Settings, labels: np.ndarray) -> None:
        super().__init__(settings, labels)
        self.backbone.requires_grad_(False)
        self.initialize_classifier(weight_std=0.01)

    def forward_teacher(self, batch: Batch, rng: StepRng) -> Features:
        return {"features": self.backbone(batch["view"]), "labels": batch["labels"]}

    def forward_student(self, batch: Batch, rng: StepRng) -> Features:
        return {}

    def compute_logits(self, features: Tensor) -> Tensor:
        """Map the window's features, (N, feature_dim), to (N, class_count)."""
        classifier = self.backbone.get_classifier()
        return classifier(features)

    def compute_window_loss(self, features: Features) -> tuple[Tensor, dict[str, Tensor]]:
        logits = self.compute_logits(features["features"])
        return F.cross_entropy(logits, features["labels"]), {}


class LinearProbeMethod(FrozenBackboneMethod):
    """The paper's linear probe: random crops, BatchNorm without affine parameters, and LARS."""

    def __init__(self, settings: Settings, labels: np.ndarray) -> None:
        super().__init__(settings, labels)
        self.norm = nn.BatchNorm1d(self.backbone.feature_dim, eps=1e-6, affine=False)

    def compute_logits(self, features: Tensor) -> Tensor:
        return super().compute_logits(self.norm(features))

    def build_optimizer(self) -> torch.optim.Optimizer:
        matrix_group, vector_group = self.get_parameter_groups()
        return Lars([matrix_group | {"always_adapt": True}, vector_group], momentum=0.9, trust_coeff=1e-3)

    @torch.no_grad()
    def get_export_model(self) -> nn.Module:
        """Fold the BatchNorm statistics into the classifier, in place."""
        classifier = self.backbone.get_classifier()
        classifier.weight /= (self.norm.get_buffer("running_var") + self.norm.eps).sqrt()
        classifier.bias -= classifier.weight @ self.norm.get_buffer("running_mean")
        return super().get_export_model()


class Crt(FrozenBackboneMethod):
    """Classifier re-training (cRT): a new classifier for a fine-tuned backbone, with class-balanced sampling."""

    def __init__(self, settings: Settings, labels: np.ndarray) -> None:
        super().__init__(settings, labels)
        self.indices_sorted_by_class = np.argsort(self.class_indices, kind="stable")

    def sample_window_indices(self, step: int, stream: Stream) -> np.ndarray:
        window = self.settings.train.window
        sorted_indices = sample_class_balanced_indices(self.settings.seed, step, window, self.class_counts)
        return self.indices_sorted_by_class[sorted_indices]

    def augment_view(self, view: Tensor, rng: StepRng) -> Tensor:
        jitter_parameters = sample_jitter_parameters(0.4 * self.settings.augment.jitter, rng)
        return apply_color_transforms(view, jitter_parameters)

    def build_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.get_parameter_groups(), momentum=0.9)


class Lws(Crt):
    """Learnable weight scaling (LWS): one multiplier per class of the fine-tuned classifier, trained as in cRT."""

    def __init__(self, settings: Settings, labels: np.ndarray) -> None:
        super().__init__(settings, labels)
        weights = settings.model.weights
        finetuned_model: Any = load_classifier(weights) if weights else None
        if finetuned_model is None or finetuned_model.pretrained_cfg.get("label_names") != self.class_names:
            raise RclError(
                f"method={settings.method} requires model.weights to be a run that was fine-tuned on these same "
                f"labels, got model.weights={weights}."
            )
        classifier = self.backbone.get_classifier()
        classifier.load_state_dict(finetuned_model.get_classifier().state_dict())
        classifier.requires_grad_(False)
        self.scales = nn.Parameter(torch.ones(len(self.class_names)))

    def compute_logits(self, features: Tensor) -> Tensor:
        return super().compute_logits(features) * self.scales

    @torch.no_grad()
    def get_export_model(self) -> nn.Module:
        """Fold the scales into the classifier, in place."""
        classifier = self.backbone.get_classifier()
        classifier.weight *= self.scales[:, None]
        classifier.bias *= self.scales
        return super().get_export_model()
