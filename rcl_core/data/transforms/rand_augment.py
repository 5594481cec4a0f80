"""timm's RandAugment policy `rand-m9-mstd0.5-inc1`, for a batch on the training device.

It has no measured speed advantage on a CPU over timm's, which transforms one PIL image at a time. Unlike timm's, it
is chunk-invariant: the result for an image does not depend on the chunk size or the process count.

Each operation takes `images` of shape (n, channels, size, size) in [0, 1], and `level` of shape (n, 1, 1, 1) in
[-1, 1]: the signed magnitude divided by 10. Operations without a direction ignore the sign.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as TF

from rcl_core.data.rng import StepRng
from rcl_core.data.transforms.color import (
    BatchTransform,
    adjust_brightness,
    adjust_contrast,
    adjust_saturation,
    apply_to_selected_images,
    blend_images,
)

# The entries of a 2 x 3 affine matrix that differ from the identity, by (row, column). Each has shape (n,).
AffineEntries = dict[tuple[int, int], Tensor]

_LAYER_COUNT = 2
_LAYER_PROBABILITY = 0.5
_LEVEL_STD = 0.05
_FILL_VALUE = 128 / 255


def _quantize_to_8_bits(images: Tensor) -> Tensor:
    """Return the nearest 8-bit values, from 0 to 255, as floats."""
    return (images * 255).round_()


def _posterize_images(images: Tensor, level: Tensor) -> Tensor:
    dropped_bit_count = 4 + (4 * level.abs()).floor()
    bin_width = 2**dropped_bit_count
    bin_indices = (_quantize_to_8_bits(images) / bin_width).floor_()
    return bin_indices.mul_(bin_width / 255)


def _solarize_images(images: Tensor, level: Tensor) -> Tensor:
    threshold = 256 - (256 * level.abs()).floor()
    return torch.where(_quantize_to_8_bits(images) < threshold, images, 1 - images)


def _brighten_dark_pixels(images: Tensor, level: Tensor) -> Tensor:
    increment = (110 * level.abs()).floor() / 255
    return torch.where(_quantize_to_8_bits(images) < 128, images + increment, images)


def _adjust_color(images: Tensor, level: Tensor) -> Tensor:
    is_rgb = images.shape[1] == 3
    return adjust_saturation(images, 0.9 * level) if is_rgb else images


def _adjust_sharpness(images: Tensor, level: Tensor) -> Tensor:
    smoothed_images = TF.adjust_sharpness(images, 0)
    return blend_images(images, smoothed_images, 0.9 * level)


def _create_affine_operation(compute_entries: Callable[[Tensor], AffineEntries]) -> BatchTransform:
    """Return the operation whose matrix, from output to input coordinates in [-1, 1], is `compute_entries(level)`."""

    def warp_images(images: Tensor, level: Tensor) -> Tensor:
        matrices = torch.eye(2, 3, device=images.device).repeat(len(images), 1, 1)  # (n, 2, 3)
        for (row, column), values in compute_entries(level.flatten()).items():
            matrices[:, row, column] = values
        grid = F.affine_grid(matrices, list(images.shape), align_corners=False)  # (n, size, size, 2)
        warped_images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
        is_inside = (grid.abs() <= 1).all(dim=3)  # (n, size, size)
        return torch.where(is_inside[:, None], warped_images, _FILL_VALUE)

    return warp_images


def _compute_rotation_entries(level: Tensor) -> AffineEntries:
    angle = (30 * level).deg2rad()
    return {(0, 0): angle.cos(), (0, 1): -angle.sin(), (1, 0): angle.sin(), (1, 1): angle.cos()}


# timm's names, in timm's order. Operations are sampled by index, so the order affects results.
OPERATIONS: dict[str, BatchTransform] = {
    "AutoContrast": lambda images, _: TF.autocontrast(images),
    "Equalize": lambda images, _: TF.equalize(images),
    "Invert": lambda images, _: 1 - images,
    "Rotate": _create_affine_operation(_compute_rotation_entries),
    "PosterizeIncreasing": _posterize_images,
    "SolarizeIncreasing": _solarize_images,
    "SolarizeAdd": _brighten_dark_pixels,
    "ColorIncreasing": _adjust_color,
    "ContrastIncreasing": lambda images, level: adjust_contrast(images, 0.9 * level),
    "BrightnessIncreasing": lambda images, level: adjust_brightness(images, 0.9 * level),
    "SharpnessIncreasing": _adjust_sharpness,
    "ShearX": _create_affine_operation(lambda level: {(0, 1): 0.3 * level, (0, 2): 0.3 * level}),
    "ShearY": _create_affine_operation(lambda level: {(1, 0): 0.3 * level, (1, 2): 0.3 * level}),
    "TranslateXRel": _create_affine_operation(lambda level: {(0, 2): 0.9 * level}),
    "TranslateYRel": _create_affine_operation(lambda level: {(1, 2): 0.9 * level}),
}


def apply_rand_augment(images: Tensor, magnitude: float, rng: StepRng) -> Tensor:
    """Apply up to 2 random OPERATIONS to each image in place, and return `images`.

    Args:
        images: Shape (len(rng.rows), channels, size, size), in [0, 1].
        magnitude: The mean magnitude, from 0 to 10. 0 disables RandAugment.
        rng: The random numbers of the images' rows.
    """
    if magnitude == 0:
        return images
    for layer in range(_LAYER_COUNT):
        selection_samples, operation_samples, sign_samples, noise_samples = rng.sample_uniform(
            f"rand augment {layer}", 4
        ).T
        normal_samples = torch.special.ndtri(torch.from_numpy(noise_samples)).numpy()  # the inverse normal CDF
        unsigned_levels = (magnitude / 10 + _LEVEL_STD * normal_samples).clip(0, 1)
        levels = np.sign(sign_samples - 0.5) * unsigned_levels
        is_selected = selection_samples < _LAYER_PROBABILITY
        operation_indices = (operation_samples * len(OPERATIONS)).astype(int)
        for index, operation in enumerate(OPERATIONS.values()):
            apply_to_selected_images(images, is_selected & (operation_indices == index), operation, levels)
    return images
