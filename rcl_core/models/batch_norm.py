"""Ghost BatchNorm (Hoffer et al., 2017): statistics of fixed groups of rows, whatever the chunks and processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

DEFAULT_GROUP_SIZE = 64


def list_batch_norm_layers(model: nn.Module) -> list[Any]:
    """Return the BatchNorm layers of `model`. They include timm's BatchNormAct2d, which is a subclass."""
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)]


def split_rows(rows: range, part_size: int, group_size: int) -> list[range]:
    """Split `rows` into consecutive parts of `part_size` rows, a multiple of `group_size`, without dividing a group.

    Rows after the last complete group belong to that group, so no group is too small for its statistics.
    """
    grouped_row_count = max(1, len(rows) - len(rows) % group_size)
    starts = range(0, grouped_row_count, part_size)
    return [rows[start:stop] for start, stop in pairwise([*starts, len(rows)])]


class GhostBatchNorm:
    """Keeps the BatchNorm layers of a model from updating their running statistics, except once per step.

    The layers are unchanged: the model is called once per group, inside `normalize_group`.

    Attributes:
        is_recording: Whether groups count toward the running statistics. It is False while a chunk is recomputed.
        sums: Each layer's mean and variance, then a 1, concatenated and summed over the rows of the recorded groups.
            It is None if no group was recorded since the last update.
    """

    def __init__(self, model: nn.Module) -> None:
        self.layers = list_batch_norm_layers(model)
        self.is_recording = False
        self.sums: Tensor | None = None

    @contextmanager
    def normalize_group(self, recorded_row_count: int) -> Iterator[None]:
        """Surround one forward pass in training mode. Its statistics are recorded with weight `recorded_row_count`."""
        states = [
            (layer.running_mean, layer.running_var, layer.num_batches_tracked, layer.momentum) for layer in self.layers
        ]
        for layer in self.layers:  # with a momentum of 1, the layer writes the group's statistics into the copies
            layer.running_mean = layer.running_mean.clone()
            layer.running_var = layer.running_var.clone()
            layer.num_batches_tracked = None
            layer.momentum = 1.0
        try:
            yield
            if self.is_recording and recorded_row_count:
                self._record_statistics(recorded_row_count)
        finally:
            for layer, state in zip(self.layers, states, strict=True):
                layer.running_mean, layer.running_var, layer.num_batches_tracked, layer.momentum = state

    def _record_statistics(self, row_count: int) -> None:
        statistics = [tensor for layer in self.layers for tensor in (layer.running_mean, layer.running_var)]
        group_sums = row_count * torch.cat([*statistics, statistics[0].new_ones(1)])
        self.sums = group_sums if self.sums is None else self.sums + group_sums

    def update_running_statistics(self) -> None:
        """Move the running statistics toward the mean of the recorded groups. `sums` must cover all processes.

        The first 1 / momentum updates are a plain average, so that a short run keeps nothing of the initial values.
        """
        if self.sums is None:
            return
        averages = self.sums[:-1] / self.sums[-1]
        self.sums = None
        layer_averages = averages.split([2 * len(layer.running_mean) for layer in self.layers])
        for layer, statistics in zip(self.layers, layer_averages, strict=True):
            mean, variance = statistics.chunk(2)
            layer.num_batches_tracked += 1
            weight = layer.num_batches_tracked.to(mean.dtype).reciprocal().clamp(min=layer.momentum or 0)
            layer.running_mean.lerp_(mean, weight)
            layer.running_var.lerp_(variance, weight)


@contextmanager
def record_statistics(ghost_norms: list[GhostBatchNorm]) -> Iterator[None]:
    """Count the groups that are normalized inside this context toward the next update of the running statistics."""
    for ghost_norm in ghost_norms:
        ghost_norm.sums = None
        ghost_norm.is_recording = True
    try:
        yield
    finally:
        for ghost_norm in ghost_norms:
            ghost_norm.is_recording = False
