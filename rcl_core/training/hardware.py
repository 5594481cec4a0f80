"""Selects the precision, compilation and chunk size for a device."""

import ctypes
import math
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec

import psutil
import torch

from rcl_core.config_sections import Precision
from rcl_core.errors import RclError
from rcl_core.methods.base import Method
from rcl_core.methods.losses import get_tile_entry_limit
from rcl_core.models.backbone import BackboneCost, TrainingBackbone
from rcl_core.training.distributed import DistributedContext

# The chunk size affects rounding, so a change to these estimates changes the last bits of results.
_MAX_CPU_MEMORY_BYTES = 4.5e9
_CPU_MEMORY_FRACTION = 0.6  # of available memory
_GPU_MEMORY_FRACTION = 0.75  # of free memory; the rest is for fragmentation and temporary tensors
_MAX_CPU_LAYER_VALUES = 800_000  # in one layer's output for a chunk; about what fits in the CPU's caches
_MIN_CPU_CHUNK_SIZE = 4
_AUGMENTATION_BYTES_PER_PIXEL = 120  # for all views of an image and their temporary tensors
_FLOAT32_BYTES = 4

_MIN_FLOPS_TO_COMPILE = 3e16  # a few minutes on a large GPU

# Parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def should_use_bf16(precision: Precision, device: torch.device) -> bool:
    """Resolve `train.precision`. "auto" requires native bf16 instructions, because emulation is slower than fp32."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return _has_cpu_bf16_instructions()


def _has_cpu_bf16_instructions() -> bool:
    return torch.cpu._is_avx512_bf16_supported()  # private API


@contextmanager
def enable_tf32(enabled: bool) -> Iterator[None]:
    """If `enabled`, let a GPU compute fp32 matrix products in TF32, which has 3 more mantissa bits than bf16."""
    if not enabled:  # even setting the current value changes a global that torch.compile guards on
        yield
        return
    previous_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous_precision)


def should_compile(method: Method, context: DistributedContext, steps: int) -> bool:
    """Resolve `train.compile`. "auto" compiles on a supported GPU if `steps` steps outweigh the compilation time."""
    train = method.settings.train
    if train.compile != "auto":
        return train.compile == "always"
    if context.device.type != "cuda":
        return False
    flops_per_image = _estimate_backbone_cost(method, context.device, bf16=False).flop_count
    flops_per_process = flops_per_image * train.window * steps / context.world_size
    return flops_per_process > _MIN_FLOPS_TO_COMPILE and _is_triton_usable(context.device)


def _is_triton_usable(device: torch.device) -> bool:
    is_ampere_or_newer = torch.cuda.get_device_capability(device) >= (8, 0)
    has_c_compiler = shutil.which("gcc") is not None  # Triton compiles its kernel launchers
    return is_ampere_or_newer and has_c_compiler and find_spec("triton") is not None


def compile_backbones(method: Method) -> None:
    """Apply torch.compile to each backbone of `method`: the student's and any teacher's."""
    for module in method.children():
        if isinstance(module, TrainingBackbone):
            module.compile_layers()


def get_device_name(device: torch.device) -> str:
    """Return the GPU's model name, or the CPU's with its thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    cpu_name = capabilities.get("cpu_name", platform.machine())
    return f"{cpu_name}, {torch.get_num_threads()} threads"


def configure_malloc() -> None:
    """Make glibc reuse freed memory. By default it returns large blocks to the kernel, so each step page-faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)


@dataclass(frozen=True)
class Chunking:
    """How a process splits its rows of the window into micro-batches."""

    size: int  # the number of images in a chunk
    cached_chunk_count: (
        int  # the number of chunks whose activations are cached for the backward pass; the others are recomputed
    )


def choose_chunking(method: Method, context: DistributedContext, bf16: bool) -> Chunking:
    """Return `train.chunk` if it is set, and otherwise a chunk size that fits the GPU's memory or the CPU's caches.

    On a CPU, available memory determines only the number of cached chunks, which does not affect the result.
    The size is rounded down to whole BatchNorm groups, and is at least one group.
    """
    settings = method.settings
    group_size = method.backbone.norm_group_size
    if settings.train.chunk:
        return Chunking(group_size * max(1, settings.train.chunk // group_size), cached_chunk_count=1)

    backbone_cost = _estimate_backbone_cost(method, context.device, bf16)
    augmentation_bytes = _AUGMENTATION_BYTES_PER_PIXEL * settings.model.image_size**2
    extra_bytes = _FLOAT32_BYTES * method.estimate_activation_size().extra_value_count
    bytes_per_image = backbone_cost.activation_bytes + augmentation_bytes + extra_bytes
    window_bytes = _estimate_window_bytes(method, context.device)

    if context.device.type == "cuda":
        free_bytes = _get_free_gpu_bytes(context.device)
        budget_bytes = _GPU_MEMORY_FRACTION * free_bytes - window_bytes
        max_chunk_size = int(budget_bytes / bytes_per_image)
        min_chunk_size = min(group_size, settings.train.window)
        if max_chunk_size < min_chunk_size:
            keys = "train.window" if group_size == 1 else "train.window or model.norm_group_size"
            required_bytes = (window_bytes + min_chunk_size * bytes_per_image) / _GPU_MEMORY_FRACTION
            raise RclError(
                f"A train.window of {settings.train.window:,} needs about {required_bytes / 1e9:.1f} GB on each GPU, "
                f"and {free_bytes / 1e9:.1f} GB is free. Lower {keys}, or set train.chunk to skip this check."
            )
    else:
        available_bytes = _CPU_MEMORY_FRACTION * psutil.virtual_memory().available / context.local_world_size
        budget_bytes = min(_MAX_CPU_MEMORY_BYTES, available_bytes) - window_bytes
        max_chunk_size = max(_MIN_CPU_CHUNK_SIZE, _MAX_CPU_LAYER_VALUES // backbone_cost.layer_value_count)

    window_group_count = max(1, settings.train.window // group_size)
    shard_group_count = math.ceil(window_group_count / context.world_size)
    chunk_count = math.ceil(shard_group_count / max(1, max_chunk_size // group_size))
    chunk_size = group_size * math.ceil(shard_group_count / chunk_count)  # the chunks are as equal in size as possible
    cached_chunk_count = max(1, int(budget_bytes / (chunk_size * bytes_per_image)))
    return Chunking(chunk_size, cached_chunk_count)


def _estimate_backbone_cost(method: Method, device: torch.device, bf16: bool) -> BackboneCost:
    activation_size = method.estimate_activation_size()
    return method.backbone.estimate_cost(activation_size.view_count, activation_size.local_view_sizes, device, bf16)


def _estimate_window_bytes(method: Method, device: torch.device) -> int:
    """Estimate the memory that is independent of the chunk size: heads, loss tiles, parameters and optimizer state."""
    model = method.settings.model
    window = method.settings.train.window
    head_values_per_view = 8 * model.head_hidden + 16 * model.head_out + 4 * method.backbone.feature_dim
    head_values = 2 * window * head_values_per_view
    tile_values = 4 * min(get_tile_entry_limit(device), window**2)  # logits, probabilities and their gradients
    parameter_count = sum(parameter.numel() for parameter in method.parameters() if parameter.requires_grad)
    parameter_values = 4 * parameter_count  # with their gradients and Adam's two moments
    return _FLOAT32_BYTES * (head_values + tile_values + parameter_values)


def _get_free_gpu_bytes(device: torch.device) -> int:
    """Return the device's free memory plus the unused part of PyTorch's allocator cache."""
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes + cached_bytes
