"""Batched color jitter, grayscale conversion, Gaussian blur and solarization, each equal to torchvision's.

`images` is a float tensor of shape (n, channels, size, size) in [0, 1], with 1 or 3 channels. `amount` has shape
(n, 1, 1, 1), and 0 leaves an image unchanged: torchvision's brightness, contrast or saturation factor is 1 + amount.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rcl_core.data.device_transfer import copy_to_device
from rcl_core.data.transforms.crop import should_process_per_image
from rcl_core.data.transforms.parameters import ColorParameters

# Takes images and one parameter per image, of shape (n, 1, 1, 1). It may modify the images in place.
BatchTransform = Callable[[Tensor, Tensor], Tensor]

_MIN_BLUR_SIGMA = 0.2  # a narrower Gaussian gives an adjacent pixel a weight below 1e-5
_BLUR_TILE_SIZE = 32


def apply_color_transforms(images: Tensor, parameters: ColorParameters) -> Tensor:
    """Apply color jitter, grayscale conversion, blur and solarization to `images` in place, and return them."""
    is_rgb = images.shape[1] == 3
    adjustments: list[BatchTransform] = [adjust_brightness, adjust_contrast]
    if is_rgb:
        adjustments += [adjust_saturation, _adjust_hue]
    for scheduled_indices in parameters.jitter_order.T:  # (n,): the next adjustment of each image
        for index, adjust in enumerate(adjustments):
            apply_to_selected_images(images, scheduled_indices == index, adjust, parameters.jitter_amount[:, index])
    if is_rgb:
        apply_to_selected_images(images, parameters.grayscale, adjust_saturation, np.full(len(images), -1))
    apply_to_selected_images(images, parameters.blur_sigma > _MIN_BLUR_SIGMA, _blur_images, parameters.blur_sigma)
    apply_to_selected_images(images, parameters.solarize, _solarize_images, np.zeros(len(images)))
    return images


def apply_to_selected_images(
    images: Tensor, selection_mask: np.ndarray, transform: BatchTransform, amounts: np.ndarray
) -> None:
    """Replace the selected images with their transformed versions, in place.

    Args:
        images: Shape (n, channels, size, size).
        selection_mask: Booleans of shape (n,).
        transform: Called with selected images and their amounts.
        amounts: The parameter of `transform` for each image, of shape (n,).
    """
    if not selection_mask.any():
        return
    selected_rows = np.flatnonzero(selection_mask)
    selected_amounts = copy_to_device(amounts[selected_rows], images.device, images.dtype).view(-1, 1, 1, 1)
    if should_process_per_image(images.shape[-1], images.device):
        for row, amount in zip(selected_rows.tolist(), selected_amounts.split(1), strict=True):
            image = images[row : row + 1]
            image.copy_(transform(image, amount))
    else:
        row_indices = copy_to_device(selected_rows, images.device)
        selected_images = images.index_select(0, row_indices)
        images.index_copy_(0, row_indices, transform(selected_images, selected_amounts))


def _compute_luma(images: Tensor) -> Tensor:
    """Return the ITU-R 601 luma, of shape (n, 1, size, size)."""
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def blend_images(images: Tensor, reference: Tensor, amount: Tensor) -> Tensor:
    """Compute `(1 + amount) * images - amount * reference` in place, clamped to [0, 1]. -1 gives `reference`."""
    images.mul_(1 + amount)
    images.sub_(reference * amount)
    return images.clamp_(0, 1)


def adjust_brightness(images: Tensor, amount: Tensor) -> Tensor:
    """Scale the pixel values by 1 + amount, in place."""
    return images.mul_(1 + amount).clamp_(0, 1)


def adjust_contrast(images: Tensor, amount: Tensor) -> Tensor:
    """Scale the difference from each image's mean luma by 1 + amount, in place."""
    mean_luma = _compute_luma(images).mean(dim=(1, 2, 3), keepdim=True)  # (n, 1, 1, 1)
    return blend_images(images, mean_luma, amount)


def adjust_saturation(images: Tensor, amount: Tensor) -> Tensor:
    """Scale the difference from each pixel's luma by 1 + amount, in place. `images` must be RGB."""
    return blend_images(images, _compute_luma(images), amount)


def _adjust_hue(images: Tensor, amount: Tensor) -> Tensor:
    """Rotate the HSV hue by `amount` times 360 degrees, without branching on which channel is largest."""
    red, green, blue = images.split(1, dim=1)  # each (n, 1, size, size)
    value = torch.maximum(torch.maximum(red, green), blue)
    chroma = value - torch.minimum(torch.minimum(red, green), blue)

    # The hue is measured from cyan, in units of 60 degrees. |hue| is piecewise linear in `redness`.
    redness = (red - green).add_(red).sub_(blue)
    redness.div_(chroma.clamp(min=1e-12))  # -2 at cyan, 2 at red
    hue = redness.add(redness.clamp(-1, 1), alpha=-0.5).add_(1.5)  # 0 at cyan, 3 at red
    hue.copysign_(blue - green)
    hue.add_(6 * amount)

    # A channel equals value - chroma within 1 unit of its complementary hue, and value beyond 2 units.
    complementary_hues = torch.arange(0, 6, 2, device=images.device).view(3, 1, 1)  # cyan, magenta, yellow
    difference = hue - complementary_hues  # (n, 3, size, size)
    difference.sub_((difference / 6).round_(), alpha=6)  # wrapped to [-3, 3]
    chroma_weight = difference.abs_().sub_(2).clamp_(-1, 0)
    return chroma_weight.mul_(chroma).add_(value)


def _solarize_images(images: Tensor, _amount: Tensor) -> Tensor:
    """Invert the values above 0.5."""
    return torch.minimum(images, 1 - images)


def get_blur_radius(image_size: int) -> int:
    """Return the radius of a blur kernel that spans a tenth of `image_size`, and at least 3 pixels."""
    return max(1, math.ceil(image_size // 10 / 2))


def _build_blur_matrices(images: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """Return banded matrices of shape (n, size, size) that blur one axis of `images`, with reflection padding."""
    image_count = len(images)
    size = images.shape[-1]
    offsets = torch.arange(-radius, radius + 1, device=images.device)  # (kernel_size,)
    log_weights = -0.5 * (offsets / sigma.view(-1, 1)) ** 2  # (n, kernel_size)
    # The clamp prevents denormal weights, which CPUs multiply very slowly.
    kernels = log_weights.clamp_(min=-30).softmax(dim=1)

    source_indices = torch.arange(size, device=images.device)[:, None] + offsets  # (size, kernel_size)
    source_indices = source_indices.abs()  # reflected at the first pixel
    source_indices = size - 1 - (size - 1 - source_indices).abs()  # reflected at the last pixel
    matrices = images.new_zeros(image_count, size, size)
    return matrices.scatter_add_(2, source_indices.expand(image_count, -1, -1), kernels[:, None].expand(-1, size, -1))


def _blur_images(images: Tensor, sigma: Tensor) -> Tensor:
    """Apply a separable Gaussian blur with a standard deviation of `sigma` pixels, as two matrix products."""
    size = images.shape[-1]
    radius = get_blur_radius(size)
    matrices = _build_blur_matrices(images, sigma, radius)

    # The matrices are banded, so a tile of the output depends only on the input within `radius` of it.
    tile_size = _BLUR_TILE_SIZE if should_process_per_image(size, images.device) else size
    tiles = []
    for start in range(0, size, tile_size):
        output_slice = slice(start, start + tile_size)
        input_slice = slice(max(0, start - radius), start + tile_size + radius)
        tiles.append((input_slice, matrices[:, output_slice, input_slice]))  # weights: (n, outputs, inputs)

    pixel_rows = images.flatten(1, 2)  # (n, channels * size, size)
    images = torch.cat([pixel_rows[..., columns] @ weights.mT for columns, weights in tiles], dim=2).view_as(images)
    return torch.cat([weights[:, None] @ images[:, :, rows] for rows, weights in tiles], dim=2)
