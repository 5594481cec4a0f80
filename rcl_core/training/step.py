"""The gradient of one window, independent of the chunk size and the number of processes.

A contrastive loss couples all N images of the window, so plain gradient accumulation would change it. The chain rule
is instead split at the backbone's features (gradient caching: Gao et al., 2021). Each process owns a shard of S
consecutive rows of the window, and passes it through the backbone in chunks of at most C rows.

1. Encode the shard chunk by chunk, and keep only the features:          images (C, ...) -> features (S, ...)
2. Gather the features, and backpropagate the window's loss to them:     features (N, ...) -> d loss / d features
3. Encode each chunk again, and backpropagate its rows of that gradient: (C, ...) -> d loss / d parameters
4. Sum the parameter gradients over the processes.

Phase 3 does not encode a chunk again if its autograd graph from phase 1 fits in memory. Otherwise it reproduces
phase 1 exactly, because every random number is a function of the seed, the step and the row.
If the loss is a mean over images (`Method.has_separable_loss`), phase 1 accumulates gradients and phase 3 is skipped.

A backbone with BatchNorm normalizes fixed groups of rows, which no shard or chunk divides. Phase 1 records the groups'
statistics, and phase 4 sums them too, so the running statistics move once per step and equally on all processes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rcl_core.config import Settings
from rcl_core.data.rng import StepRng
from rcl_core.data.streams import Stream
from rcl_core.errors import RclError, format_truncated_list
from rcl_core.methods.base import Batch, Features, Method
from rcl_core.models.backbone import TrainingBackbone
from rcl_core.models.batch_norm import GhostBatchNorm, record_statistics, split_rows
from rcl_core.training.distributed import DistributedContext
from rcl_core.training.hardware import Chunking, enable_tf32


class GradientOutput(NamedTuple):
    """What `WindowGradient` returns. All tensors are detached, on the device, and equal on all processes."""

    scalars: dict[str, Tensor]  # "loss", "grad_norm" and the method's own, each of shape ()
    features: Features  # each (N, ...)
    stop_request_count: Tensor  # the number of processes that were asked to stop, of shape ()


@dataclass(frozen=True)
class WindowGradient:
    """The forward and backward passes of one optimizer step. It never waits for the device."""

    method: Method
    stream: Stream
    settings: Settings
    context: DistributedContext
    chunking: Chunking
    bf16: bool

    def __call__(self, step: int, is_stop_requested: Callable[[], bool] = lambda: False) -> GradientOutput:
        """Store the gradient of the window of `step`, counted from 0, in each parameter's `.grad`."""
        self.method.zero_grad()
        window_indices = self.method.sample_window_indices(step, self.stream)  # (N,) indices into the data set
        chunk_rngs = self._split_shard(step)

        with record_statistics(self._ghost_norms):
            shard_features, cached_outputs = self._encode_shard(window_indices, chunk_rngs)
        features = self._gather_features(shard_features)
        if self.method.has_separable_loss:
            loss, scalars = self._compute_loss(features)
        else:
            differentiable_keys = [
                key for key, output in cached_outputs[chunk_rngs[-1]].items() if output.requires_grad
            ]
            loss, scalars, feature_gradients = self._backpropagate_loss(features, differentiable_keys)
            self._backpropagate_chunks(window_indices, chunk_rngs, cached_outputs, feature_gradients)
        stop_request_count = loss.new_full((), is_stop_requested())
        grad_norm = self._all_reduce_gradients(stop_request_count)

        for ghost_norm in self._ghost_norms:
            ghost_norm.update_running_statistics()
        if self.method.memory:
            self.method.memory.add_indices(window_indices, self.stream)
        scalars = {"loss": loss, "grad_norm": grad_norm, **scalars}
        return GradientOutput(_detach_tensors(scalars), _detach_tensors(features), stop_request_count)

    @cached_property
    def _ghost_norms(self) -> list[GhostBatchNorm]:
        """The student's and any teacher's. Each backbone keeps the statistics of its own activations."""
        backbones = [module for module in self.method.modules() if isinstance(module, TrainingBackbone)]
        return [backbone.ghost_norm for backbone in backbones if backbone.ghost_norm]

    @property
    def _group_size(self) -> int:
        return self.method.backbone.norm_group_size

    @property
    def _shard(self) -> range:
        return self.context.get_shard_range(self.settings.train.window, group_size=self._group_size)

    def _split_shard(self, step: int) -> list[StepRng]:
        """Return one RNG for each chunk of this process's shard. `rng.rows` is the chunk's range in the window."""
        chunk_rngs = split_rows(self._shard, self.chunking.size, self._group_size)
        return [StepRng(self.settings.seed, step, rows) for rows in chunk_rngs]

    def _encode_shard(
        self, window_indices: np.ndarray, chunk_rngs: list[StepRng]
    ) -> tuple[Features, dict[StepRng, Features]]:
        """Phase 1: run the teacher and the student on each chunk.

        Returns:
            The shard's detached features, each (S, ...), and the student's outputs with their autograd graphs for
            as many of the last chunks as fit in memory: at least one, or none if the loss is separable.
        """
        is_separable = self.method.has_separable_loss
        first_cached_index = len(chunk_rngs) - self.chunking.cached_chunk_count
        shard_features: Features = {}
        cached_outputs: dict[StepRng, Features] = {}
        for chunk_index, rng in enumerate(chunk_rngs):
            needs_graph = is_separable or chunk_index >= first_cached_index
            batch = self._build_batch(window_indices, rng)
            with torch.no_grad(), self.autocast():
                teacher_output = self.method.forward_teacher(batch, rng)  # each (C, ...)
            with torch.set_grad_enabled(needs_graph), self.autocast():
                student_output = self.method.forward_student(batch, rng)  # each (C, ...)
            if is_separable:
                _backpropagate(student_output["loss"].sum() / self.settings.train.window)
            elif needs_graph:
                cached_outputs[rng] = student_output
            _copy_into_shard(student_output | teacher_output, rng.rows, shard_features, self._shard)
        return shard_features, cached_outputs

    def _gather_features(self, shard_features: Features) -> Features:
        """Phase 2: concatenate the shards on every process, (S, ...) -> (N, ...)."""
        window = self.settings.train.window
        return {
            key: self.context.all_gather_rows(rows, window, self._group_size) for key, rows in shard_features.items()
        }

    def _backpropagate_loss(
        self, features: Features, differentiable_keys: list[str]
    ) -> tuple[Tensor, dict[str, Tensor], Features]:
        """Phase 2: compute the window's loss, and backpropagate it through the heads as far as the features.

        Returns:
            The loss, the method's other scalars, and the gradient of each of `differentiable_keys`, (N, ...).
        """
        leaves = {key: features[key].requires_grad_() for key in differentiable_keys}
        loss, scalars = self._compute_loss(features)
        with enable_tf32(self._uses_tf32):
            _backpropagate(loss)

        # Every process has computed the heads' complete gradient, and phase 4 sums over the processes.
        if self.context.world_size > 1:
            head_gradients = [parameter.grad for parameter in self.method.parameters() if parameter.grad is not None]
            if head_gradients:
                torch._foreach_div_(head_gradients, self.context.world_size)

        advice = "Use each in compute_window_loss, or detach it in forward_student."
        return loss, scalars, self._get_gradients(leaves, "features", advice)

    def _backpropagate_chunks(
        self,
        window_indices: np.ndarray,
        chunk_rngs: list[StepRng],
        cached_outputs: dict[StepRng, Features],
        feature_gradients: Features,
    ) -> None:
        """Phase 3: backpropagate each chunk's rows of `feature_gradients` through the student."""
        if not feature_gradients:  # the backbone is frozen
            return
        for rng in reversed(chunk_rngs):  # the cached chunks come first, which frees their activations
            if rng in cached_outputs:
                student_output = cached_outputs.pop(rng)
            else:
                batch = self._build_batch(window_indices, rng)
                with self.autocast():
                    student_output = self.method.forward_student(batch, rng)
            rows = slice(rng.rows.start, rng.rows.stop)
            outputs = [student_output[key] for key in feature_gradients]  # each (C, ...)
            grad_outputs = [gradient[rows] for gradient in feature_gradients.values()]  # each (C, ...)
            torch.autograd.backward(outputs, grad_outputs)

    def _all_reduce_gradients(self, stop_request_count: Tensor) -> Tensor:
        """Phase 4: sum the gradients, BatchNorm statistics and `stop_request_count` in place, in one collective.

        Returns:
            The gradient norm.
        """
        parameters: dict[str, Tensor] = {
            name: parameter for name, parameter in self.method.named_parameters() if parameter.requires_grad
        }
        advice = "Use each in the loss, or freeze it with requires_grad_(False)."
        gradients = list(self._get_gradients(parameters, "parameters", advice).values())
        statistics = [ghost_norm.sums for ghost_norm in self._ghost_norms if ghost_norm.sums is not None]
        self.context.all_reduce_tensors([*gradients, *statistics, stop_request_count])
        return torch.nn.utils.get_total_norm(gradients)

    def autocast(self) -> torch.autocast:
        """Return the mixed-precision context of every forward pass."""
        return torch.autocast(self.context.device.type, torch.bfloat16, enabled=self.bf16)

    @property
    def _uses_tf32(self) -> bool:
        """TF32 is for the window's loss only: in augmentation, its rounding would push pixel values past 1."""
        return self.bf16 and self.context.device.type == "cuda"

    def _build_batch(self, window_indices: np.ndarray, rng: StepRng) -> Batch:
        return self.method.build_batch(self.stream.images, window_indices, rng, self.context.device)

    def _compute_loss(self, features: Features) -> tuple[Tensor, dict[str, Tensor]]:
        with enable_tf32(self._uses_tf32), self.autocast():
            return self.method.compute_window_loss(features)

    def _get_gradients(self, tensors: dict[str, Tensor], kind: str, advice: str) -> dict[str, Tensor]:
        """Return the `.grad` of each tensor, or raise an RclError that names those without one."""
        gradients = {name: tensor.grad for name, tensor in tensors.items() if tensor.grad is not None}
        if len(gradients) < len(tensors):
            names = format_truncated_list(name for name in tensors if name not in gradients)
            raise RclError(f"These {kind} of method={self.settings.method} received no gradient: {names}. {advice}")
        return gradients


def _backpropagate(loss: Tensor) -> None:
    if loss.requires_grad:  # otherwise `_get_gradients` names the tensors that the loss is detached from
        loss.backward()


def _copy_into_shard(chunk_features: Features, chunk_rows: range, shard_features: Features, shard_rows: range) -> None:
    """Copy each (C, ...) tensor into its (S, ...) tensor, allocated on first use.

    Floating-point features are converted from bf16 to the default dtype. Integers and booleans keep their dtype.
    """
    start = chunk_rows.start - shard_rows.start
    for key, tensor in chunk_features.items():
        if tensor.shape[:1] != (len(chunk_rows),):
            raise RclError(
                f"The feature {key!r} must have one row for each of the chunk's {len(chunk_rows)} images, "
                f"got shape {tuple(tensor.shape)}."
            )
        if key not in shard_features:
            dtype = torch.get_default_dtype() if tensor.is_floating_point() else tensor.dtype
            shard_features[key] = tensor.new_empty(len(shard_rows), *tensor.shape[1:], dtype=dtype)
        shard_features[key][start : start + len(chunk_rows)] = tensor.detach()


def _detach_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return tensors that share the values, but keep no autograd graph and no `.grad` alive."""
    return {key: tensor.detach() for key, tensor in tensors.items()}
