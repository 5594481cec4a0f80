"""Attention and InfoNCE over a window of N rows, computed in row tiles so that no (N, N) matrix is allocated."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

TileFunction = Callable[..., Tensor]  # see map_row_tiles

# The maximum number of entries in one tile of an (N, N) matrix, by device type.
MAX_TILE_ENTRIES = {"cpu": 2**22, "cuda": 2**27}


def get_tile_entry_limit(device: torch.device) -> int:
    """Return the device's value of TILE_ENTRIES, or the CPU's for any other device type."""
    return MAX_TILE_ENTRIES.get(device.type, MAX_TILE_ENTRIES["cpu"])


def disable_autocast(device: torch.device) -> AbstractContextManager:
    """Return a context in which operations on `device` keep the dtype of their inputs."""
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


def compute_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return softmax(q k^T / sqrt(d)) v. The inputs and the result are (N, d)."""

    def attend_tile(_start: int, q_tile: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q_tile @ k.T).softmax(dim=1) @ v

    return map_row_tiles(attend_tile, q / q.shape[1] ** 0.5, k, v)


def compute_info_nce_loss(queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """Return InfoNCE on cosine similarities, multiplied by 2 * temperature as in MoCo v3.

    `queries` and `keys` are (N, d). The positive of queries[i] is keys[i], and the other keys are its negatives.
    """

    def compute_tile_losses(start: int, query_tile: Tensor, keys: Tensor) -> Tensor:
        target_indices = torch.arange(start, start + len(query_tile), device=query_tile.device)
        return F.cross_entropy(query_tile @ keys.T, target_indices, reduction="none")

    scaled_queries = F.normalize(queries, dim=1) / temperature
    unit_keys = F.normalize(keys, dim=1)
    losses = map_row_tiles(compute_tile_losses, scaled_queries, unit_keys)  # (N,)
    return 2 * temperature * losses.mean()


def map_row_tiles(function: TileFunction, rows: Tensor, *shared: Tensor) -> Tensor:
    """Concatenate `function(start, rows[start:stop], *shared)` over tiles of `rows`, with gradients.

    Args:
        function: Returns one row per row of its tile. It may allocate (tile_row_count, N) matrices, and must receive
            every tensor that needs a gradient as an argument.
        rows: (N, ...).
        *shared: Tensors that every tile reads in full.
    """
    tile_row_count = max(1, get_tile_entry_limit(rows.device) // len(rows))
    with disable_autocast(rows.device):  # in bf16, logits have errors of up to 0.1
        if tile_row_count >= len(rows):
            return function(0, rows, *shared)
        return _RecomputedTiles.apply(function, tile_row_count, rows, *shared)


class _RecomputedTiles(torch.autograd.Function):
    """Recomputes each tile in the backward pass, and writes all results into preallocated tensors.

    `torch.utils.checkpoint` would allocate each tile's small result between large temporary tensors, and the heap
    fragmentation costs gigabytes.
    """

    @staticmethod
    def forward(context: Any, function: TileFunction, tile_row_count: int, rows: Tensor, *shared: Tensor) -> Tensor:
        context.function = function
        context.tile_row_count = tile_row_count
        context.save_for_backward(rows, *shared)
        row_shape = function(0, rows[:1], *shared).shape[1:]
        output = rows.new_empty(len(rows), *row_shape)
        for start in range(0, len(rows), tile_row_count):
            tile_range = slice(start, start + tile_row_count)
            output[tile_range] = function(start, rows[tile_range], *shared)
        return output

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs = zip(context.saved_tensors, context.needs_input_grad[2:], strict=True)
        rows, *shared = (tensor.detach().requires_grad_(needs_grad) for tensor, needs_grad in inputs)
        grad_rows = torch.zeros_like(rows)
        for start in range(0, len(rows), context.tile_row_count):
            tile_range = slice(start, start + context.tile_row_count)
            tile = rows[tile_range].detach().requires_grad_()
            tile.grad = grad_rows[tile_range]  # a view, so autograd accumulates into grad_rows
            with torch.enable_grad():
                context.function(start, tile, *shared).backward(grad_output[tile_range])
        return None, None, grad_rows, *(tensor.grad for tensor in shared)
