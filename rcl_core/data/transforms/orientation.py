"""Batched vertical flip and rotation. `images` is a float tensor of shape (n, channels, size, size) in [0, 1]."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rcl_core.data.transforms.color import apply_to_selected_images


def apply_orientation_transforms(images: Tensor, vertical_flip: np.ndarray, rotation: np.ndarray) -> Tensor:
    """Flip and then rotate `images` in place, and return them.

    Args:
        images: Shape (n, channels, size, size).
        vertical_flip: Booleans of shape (n,).
        rotation: Counterclockwise angles in degrees, of shape (n,).
    """
    apply_to_selected_images(images, vertical_flip, _flip_vertically, np.zeros(len(images)))
    apply_to_selected_images(images, rotation != 0, _rotate_images, rotation)
    return images


def _flip_vertically(images: Tensor, _amount: Tensor) -> Tensor:
    return images.flip(2)


def _rotate_images(images: Tensor, degrees: Tensor) -> Tensor:
    """Rotate about the center with bilinear interpolation. Reflection fills the corners, so no edge appears."""
    size = images.shape[-1]
    angles = degrees.deg2rad().view(-1, 1, 1)
    cosines = angles.cos()
    sines = angles.sin()
    output_x = (2 * torch.arange(size, device=images.device) + 1) / size - 1  # (size,): pixel centers in [-1, 1]
    output_y = output_x[:, None]
    input_x = cosines * output_x - sines * output_y  # (n, size, size)
    input_y = sines * output_x + cosines * output_y
    grid = torch.stack([input_x, input_y], dim=3)
    rotated_images = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    return rotated_images.clamp_(0, 1)  # the interpolation weights sum to 1 only up to rounding
