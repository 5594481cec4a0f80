"""The interface between an image encoder and the code that trains or evaluates it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rcl_core.data.rng import StepRng
from rcl_core.errors import RclError
from rcl_core.models.batch_norm import GhostBatchNorm
from rcl_core.models.inputs import InputNormalization, get_preprocessing


class Backbone(nn.Module, ABC):
    """A timm model as a map from images in [0, 1] to one feature vector per image."""

    normalize: InputNormalization

    @abstractmethod
    def get_timm_model(self) -> Any:
        """Return the wrapped timm model, which is what a run exports."""

    @property
    @abstractmethod
    def feature_dim(self) -> int:
        """The width of the pre-logits features that `forward` returns."""

    @abstractmethod
    def forward(self, images: Tensor) -> Tensor:
        """Encode (n, 1 or 3, height, width) as (n, feature_dim), without masking or stochastic depth."""

    def encode_views(self, views: Tensor, rng: StepRng, role: str) -> Tensor:
        """Encode the augmented views of a chunk, with the masking and stochastic depth that the backbone supports.

        Args:
            views: (view_count, n, channels, height, width), in [0, 1].
            rng: The random numbers of these n rows of the window.
            role: The prefix of the RNG keys, so each role has its own masks. "teacher" disables stochastic depth.

        Returns:
            (n, view_count, feature_dim).
        """
        return group_by_image(self(views.flatten(0, 1)), len(views))

    def get_classifier(self) -> Any:
        """Return the layer that maps (n, feature_dim) to logits. It is nn.Identity until `reset_classifier`."""
        return self.get_timm_model().get_classifier()

    def reset_classifier(self, class_names: list[str], pooling: str | None = None) -> None:
        """Replace the classifier with a new one, and store `class_names` for export.

        Args:
            class_names: The label of each logit.
            pooling: A timm `global_pool` value that replaces class-token pooling. Any other pooling is kept.
        """
        model = self.get_timm_model()
        if pooling and getattr(model, "global_pool", None) == "token":
            model.reset_classifier(len(class_names), pooling)
        else:
            model.reset_classifier(len(class_names))
        classifier = model.get_classifier()
        if not isinstance(classifier, nn.Linear) or classifier.bias is None:
            raise RclError(
                f"Supervised methods need a classifier that is one nn.Linear with a bias, but that of "
                f"{model.pretrained_cfg['architecture']} is a {type(classifier).__name__}."
            )
        model.pretrained_cfg |= {"num_classes": len(class_names), "label_names": class_names}

    @property
    def is_trainable(self) -> bool:
        """Whether any parameter outside the classifier receives a gradient."""
        classifier = self.get_classifier()
        layers = classifier if isinstance(classifier, tuple) else [classifier]  # a distilled model has two
        classifier_parameters = {parameter for layer in layers for parameter in layer.parameters()}
        return any(parameter.requires_grad for parameter in set(self.parameters()) - classifier_parameters)


@dataclass(frozen=True)
class BackboneCost:
    """Estimates for the forward and backward pass of all views of one image.

    Attributes:
        activation_bytes: The memory that autograd retains for the backward pass.
        layer_value_count: The number of values in one layer's output.
        flop_count: The number of floating-point operations, or 0 if unknown: `train.compile=auto` then never compiles.
    """

    activation_bytes: int
    layer_value_count: int
    flop_count: int


class TrainingBackbone(Backbone):
    """A Backbone that a Method can train: an image's features depend on no image outside its group.

    Attributes:
        norm_group_size: The number of consecutive rows of the window that share BatchNorm statistics. A chunk must
            consist of whole groups, as `batch_norm.split_rows` defines them.
        ghost_norm: The statistics that the step must update, or None if there are none.
    """

    norm_group_size = 1
    ghost_norm: GhostBatchNorm | None = None

    @abstractmethod
    def get_local_view_size(self, target_size: float) -> int:
        """Return the side of a view near `target_size` pixels that the model accepts, or raise an RclError."""

    @abstractmethod
    def estimate_cost(
        self, view_count: int, local_view_sizes: Sequence[int], device: torch.device, bf16: bool
    ) -> BackboneCost:
        """Estimate the cost of `view_count` full-size views, and of one smaller view per side in `local_view_sizes`."""

    @abstractmethod
    def compile_layers(self) -> None:
        """Apply torch.compile for any chunk size and view size, without changing the state dict's keys."""


class TimmBackbone(Backbone):
    """Any timm model, run through its public methods, for evaluation."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.normalize = InputNormalization(model)
        self.model = model

    def get_timm_model(self) -> Any:
        return self.model

    @property
    def feature_dim(self) -> int:
        """Measured on one image: `num_features` omits hidden layers of the head, and some heads concatenate outputs."""
        image_size = get_preprocessing(self.model).image_size
        image = self.normalize.mean.new_zeros(1, 3, image_size, image_size)
        was_training = self.model.training
        self.model.eval()  # so that BatchNorm statistics are not updated
        with torch.no_grad():
            features = self(image)
        self.model.train(was_training)
        return features.shape[-1]

    def forward(self, images: Tensor) -> Tensor:
        inputs = self.normalize(images)
        # Without a classifier, timm defines the features as the model's output. In VOLO they include an auxiliary head.
        if self.model.num_classes == 0:
            return self.model(inputs)
        return self.model.forward_head(self.model.forward_features(inputs), pre_logits=True)


def group_by_image(features: Tensor, view_count: int) -> Tensor:
    """Rearrange (view_count * n, ...), ordered by view, as (n, view_count, ...)."""
    return features.unflatten(0, (view_count, -1)).transpose(0, 1)
