"""Host-to-device copies that do not synchronize the host with a GPU."""

from functools import cache

import numpy as np
import torch
from torch import Tensor


def copy_to_device(array: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return `array` as a tensor on `device`. A CUDA copy is asynchronous; on the CPU, memory may be shared."""
    tensor = torch.as_tensor(np.ascontiguousarray(array), dtype=dtype)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def convert_to_float_tensor(pixels: np.ndarray, device: torch.device) -> Tensor:
    """Convert uint8 (n, height, width, channels) to float32 (n, channels, height, width) in [0, 1] on `device`."""
    return convert_to_channels_first_float(copy_to_device(pixels, device))


def convert_to_channels_first_float(pixels: Tensor) -> Tensor:
    """Convert uint8 (..., height, width, channels) to float32 (..., channels, height, width) in [0, 1]."""
    channels_first = pixels.movedim(-1, -3).contiguous()
    return channels_first.float().div_(255)


@cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def pack_images(images: list[np.ndarray], padding_size: int, device: torch.device) -> Tensor:
    """Return a flat uint8 tensor on `device`: the bytes of `images`, then `padding_size` uninitialized bytes.

    A CUDA copy uses a separate stream, so that it overlaps with the computation already queued.
    """
    is_cuda = device.type == "cuda"
    byte_count = sum(image.size for image in images)
    buffer = torch.empty(byte_count + padding_size, dtype=torch.uint8, pin_memory=is_cuda)
    np.concatenate([image.ravel() for image in images], out=buffer.numpy()[:byte_count])
    if not is_cuda:
        return buffer.to(device)
    compute_stream = torch.cuda.current_stream(device)
    copy_stream = _get_copy_stream(device)
    with torch.cuda.stream(copy_stream):
        buffer = buffer.to(device, non_blocking=True)
    compute_stream.wait_stream(copy_stream)
    buffer.record_stream(compute_stream)
    return buffer
