"""Trains any timm model through its public methods, with ghost BatchNorm and seeded stochastic depth."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rcl_core.data.device_transfer import copy_to_device
from rcl_core.data.rng import StepRng
from rcl_core.errors import RclError
from rcl_core.models.backbone import BackboneCost, TimmBackbone, TrainingBackbone, group_by_image
from rcl_core.models.batch_norm import GhostBatchNorm, list_batch_norm_layers, split_rows
from rcl_core.models.dropout import disable_dropout, replace_drop_paths
from rcl_core.models.inputs import get_preprocessing

_TRIAL_IMAGE_COUNT = 2  # the minimum for BatchNorm


class TimmTrainingBackbone(TimmBackbone, TrainingBackbone):
    """The model is in training mode only inside `encode_views`. `forward` always uses the running statistics.

    Args:
        model: A timm model on the CPU, without a classifier.
        norm_group_size: The number of rows in a BatchNorm group. With None, any running statistics are frozen, and
            training normalizes with them.
        has_drop_path: Whether to apply the model's DropPath layers, at the rates that it was created with.
    """

    def __init__(self, model: Any, norm_group_size: int | None, has_drop_path: bool) -> None:
        super().__init__(model)
        self.name = model.pretrained_cfg["architecture"]
        self.image_size = get_preprocessing(model).image_size
        disable_dropout(model)
        drop_paths = replace_drop_paths(model)
        self.drop_paths = drop_paths if has_drop_path else []
        self.frozen_norm_layers = [] if norm_group_size else list_batch_norm_layers(model)
        if norm_group_size:
            self.norm_group_size = norm_group_size
            self.ghost_norm = GhostBatchNorm(model)
        self._forward: Callable[..., Tensor] = TimmBackbone.forward
        self.eval()
        self._inspect_model()

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, whatever the mode of the parent module."""
        return super().train(False)

    @property
    def feature_dim(self) -> int:
        return self._feature_dim

    def forward(self, images: Tensor) -> Tensor:
        images = images.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)  # faster convolutions
        return self._forward(self, images)

    def encode_views(self, views: Tensor, rng: StepRng, role: str) -> Tensor:
        view_count, image_count = views.shape[:2]
        images = views.flatten(0, 1)
        scales = self._sample_drop_path_scales(rng, role, view_count)
        with self._enter_training_mode():
            if self.ghost_norm is None:
                return group_by_image(self._encode_images(images, scales), view_count)
            is_full_size = views.shape[-1] == self.image_size  # smaller views have other statistics than inference
            features = []
            for view_start in range(0, len(images), image_count):
                view_rows = range(view_start, view_start + image_count)
                for group in split_rows(view_rows, self.norm_group_size, self.norm_group_size):
                    rows = slice(group.start, group.stop)
                    with self.ghost_norm.normalize_group(len(group) if is_full_size else 0):
                        features.append(self._encode_images(images[rows], scales[rows]))
        return group_by_image(torch.cat(features), view_count)

    def _sample_drop_path_scales(self, rng: StepRng, role: str, view_count: int) -> Tensor:
        """Return (view_count * n, layer_count): a column for each of `drop_paths`, or none for the teacher."""
        mean = self.normalize.mean
        if role == "teacher" or not self.drop_paths:
            return mean.new_empty(view_count * len(rng.rows), 0)
        rates = np.array([layer.rate for layer in self.drop_paths])
        is_kept = rng.sample_per_view(f"{role} drop path", view_count, len(rates)) >= rates
        return copy_to_device(is_kept / (1 - rates), mean.device, mean.dtype)

    def _encode_images(self, images: Tensor, drop_path_scales: Tensor) -> Tensor:
        for layer, layer_scales in zip(self.drop_paths, drop_path_scales.unbind(1), strict=False):
            layer.scales = layer_scales
        return self(images)

    @contextmanager
    def _enter_training_mode(self) -> Iterator[None]:
        """Training mode matters even without BatchNorm: in eval mode, some models cache their attention biases."""
        self.model.train()
        for norm_layer in self.frozen_norm_layers:
            norm_layer.eval()
        try:
            yield
        finally:
            self.model.eval()
            for layer in self.drop_paths:
                layer.scales = None

    def _encode_trial_images(self, size: int) -> Tensor:
        """Run a forward pass as in training. Raise an RclError if the model does not accept `size` pixels."""
        images = torch.linspace(0, 1, _TRIAL_IMAGE_COUNT * 3 * size**2).view(-1, 3, size, size)
        with self._enter_training_mode(), self.ghost_norm.normalize_group(0) if self.ghost_norm else nullcontext():
            try:
                return self(images)
            except (RuntimeError, AssertionError, ValueError) as error:
                raise RclError(
                    f"{self.name} cannot encode views of {size} px, with model.image_size={self.image_size}: {error}"
                ) from error

    @torch.enable_grad()
    def _inspect_model(self) -> None:
        """Measure one pass, reject a model that would make the step inexact, and freeze the parameters it omits."""
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        parameter_addresses = {parameter.untyped_storage().data_ptr() for parameter in parameters}
        activations = {}

        def record_activation(tensor: Tensor) -> Tensor:
            address = tensor.untyped_storage().data_ptr()
            if tensor.ndim > 1 and address not in parameter_addresses:
                activations[address] = tensor.detach()
            return tensor.detach()

        initial_state = [torch.get_rng_state(), *(buffer.clone() for buffer in self.buffers())]
        with torch.autograd.graph.saved_tensors_hooks(record_activation, lambda tensor: tensor):
            features = self._encode_trial_images(self.image_size)
        if not all(map(torch.equal, initial_state, [torch.get_rng_state(), *self.buffers()])):
            raise RclError(
                f"{self.name} cannot be trained: it has random or stateful layers other than dropout, DropPath and "
                "BatchNorm, so its gradient would depend on train.chunk and train.processes."
            )
        if features.ndim != 2:
            raise RclError(f"{self.name} must return one feature vector per image, got shape {tuple(features.shape)}.")

        gradients = torch.autograd.grad(features.sum(), parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)
        self._feature_dim = features.shape[1]
        self._view_bytes = sum(tensor.nbytes for tensor in activations.values()) // _TRIAL_IMAGE_COUNT
        value_count = sum(tensor.numel() for tensor in activations.values()) // _TRIAL_IMAGE_COUNT
        self._mean_layer_value_count = max(1, value_count // len(activations))

    def get_local_view_size(self, target_size: float) -> int:
        size = round(target_size)
        with torch.no_grad():
            self._encode_trial_images(size)
        return size

    def estimate_cost(
        self, view_count: int, local_view_sizes: Sequence[int], device: torch.device, bf16: bool
    ) -> BackboneCost:
        """Scale the measurement of one fp32 view by the area of all views."""
        relative_area = view_count + sum((size / self.image_size) ** 2 for size in local_view_sizes)
        return BackboneCost(
            activation_bytes=round(relative_area * self._view_bytes),
            layer_value_count=round(relative_area * self._mean_layer_value_count),
            flop_count=0,
        )

    def compile_layers(self) -> None:
        self._forward = torch.compile(TimmBackbone.forward, dynamic=True)
