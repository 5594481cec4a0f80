"""Batched crop, antialiased bilinear resize and horizontal flip, equal to torchvision's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rcl_core.data.device_transfer import convert_to_channels_first_float, copy_to_device, pack_images
from rcl_core.data.transforms.parameters import CropParameters

MAX_BATCHED_CPU_IMAGE_SIZE = 64


def should_process_per_image(image_size: int, device: torch.device) -> bool:
    """Return whether a loop over the images is faster than batched operations.

    On a GPU and for small images, the cost is the overhead per call. For large images on a CPU, it is per pixel.
    """
    return device.type == "cpu" and image_size > MAX_BATCHED_CPU_IMAGE_SIZE


def crop_and_resize(
    images: list[np.ndarray], view_parameters: Sequence[CropParameters], size: int, device: torch.device
) -> Tensor:
    """Crop, resize and horizontally flip every image once for each view.

    Args:
        images: n uint8 arrays of shape (height, width, channels). Heights and widths may differ.
        view_parameters: For each view, the parameters of the n images.
        size: The height and width of the output.
        device: The device of the output.

    Returns:
        A float tensor in [0, 1] of shape (views * n, channels, size, size): all images of view 0, then of view 1.
    """
    boxes = np.concatenate([parameters.box for parameters in view_parameters])  # (views * n, 4)
    flips = np.concatenate([parameters.flip for parameters in view_parameters])  # (views * n,)
    if should_process_per_image(size, device):
        return _crop_per_image(images * len(view_parameters), boxes, flips, size)
    return _crop_batch(images, boxes, flips, size, device)


def _crop_per_image(images: list[np.ndarray], boxes: np.ndarray, flips: np.ndarray, size: int) -> Tensor:
    """Resize each crop in uint8, as Pillow does, which on a CPU is several times as fast as in float32."""
    channel_count = images[0].shape[2]
    views = torch.empty(len(images), channel_count, size, size)
    for view, image, box, flip in zip(views, images, boxes.tolist(), flips, strict=True):
        top, left, height, width = box
        region = torch.from_numpy(image[top : top + height, left : left + width].copy())
        region = region[None].permute(0, 3, 1, 2)  # (1, channels, height, width)
        resized = F.interpolate(region, size, mode="bilinear", antialias=True)[0].contiguous()
        view.copy_(resized.flip(2) if flip else resized)
        view.mul_(1 / 255)
    return views


def _crop_batch(
    images: list[np.ndarray], boxes: np.ndarray, flips: np.ndarray, size: int, device: torch.device
) -> Tensor:
    """Resize all crops in float32, with one batched matrix product for each axis."""
    regions = convert_to_channels_first_float(_extract_crop_regions(images, boxes, device))
    _, channel_count, max_height, max_width = regions.shape
    heights, widths = copy_to_device(boxes[:, 2:], device, torch.float32).T
    flip_mask = copy_to_device(flips, device)
    vertical_weights = _build_resize_matrices(heights, max_height, size, torch.zeros_like(flip_mask))
    horizontal_weights = _build_resize_matrices(widths, max_width, size, flip_mask)
    resized = regions.flatten(1, 2) @ horizontal_weights.mT  # (crops, channels * max_height, size)
    resized = resized.unflatten(1, (channel_count, max_height))
    return vertical_weights[:, None] @ resized  # (crops, channels, size, size)


def _extract_crop_regions(images: list[np.ndarray], boxes: np.ndarray, device: torch.device) -> Tensor:
    """Return uint8 regions of shape (crops, max_height, max_width, channels), with each box at the top left.

    Box i is in image `i % len(images)`. The values outside a box are arbitrary: the resize gives them zero weight.
    """
    shapes = np.array([image.shape for image in images])  # (n, 3)
    channel_count = int(shapes[0, 2])
    byte_counts = shapes.prod(axis=1)
    image_indices = np.arange(len(boxes)) % len(images)
    image_offsets = (byte_counts.cumsum() - byte_counts)[image_indices, None]  # (crops, 1)
    image_widths = shapes[image_indices, 1:2]  # (crops, 1)

    top, left, height, width = boxes.T[..., None]  # each (crops, 1)
    source_rows = top + np.minimum(np.arange(height.max()), height - 1)  # (crops, max_height)
    row_offsets = image_offsets + (source_rows * image_widths + left) * channel_count
    bytes_per_row = int(width.max()) * channel_count

    buffer = pack_images(images, bytes_per_row, device)
    rows_by_offset = buffer.unfold(0, bytes_per_row, 1)  # a view of shape (offsets, bytes_per_row)
    regions = rows_by_offset[copy_to_device(row_offsets, device)]  # (crops, max_height, bytes_per_row)
    return regions.unflatten(2, (-1, channel_count))


def _build_resize_matrices(lengths: Tensor, max_length: int, size: int, flip_mask: Tensor) -> Tensor:
    """Return weights of shape (crops, size, max_length) that resize the first `lengths` pixels of an axis to `size`."""
    lengths = lengths[:, None, None]
    scales = lengths / size  # (crops, 1, 1)
    output_centers = torch.arange(size, device=lengths.device)[:, None] + 0.5  # (size, 1)
    input_centers = torch.arange(max_length, device=lengths.device) + 0.5  # (max_length,)
    output_centers = torch.where(flip_mask[:, None, None], size - output_centers, output_centers)
    distances = (input_centers - output_centers * scales).abs_()  # (crops, size, max_length)
    # A triangle filter, widened when downsampling to antialias.
    weights = (scales.clamp(min=1) - distances).clamp_(min=0)
    weights *= input_centers < lengths
    return weights.div_(weights.sum(dim=2, keepdim=True))
