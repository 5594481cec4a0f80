"""Creates augmented views of a batch on the training device. Every result is a float tensor in [0, 1]."""

from collections.abc import Sequence
from dataclasses import fields

import numpy as np
import torch
from torch import Tensor

from rcl_core.config_sections import AugmentationConfig
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.rng import StepRng
from rcl_core.data.transforms.color import apply_color_transforms
from rcl_core.data.transforms.crop import crop_and_resize
from rcl_core.data.transforms.orientation import apply_orientation_transforms
from rcl_core.data.transforms.parameters import (
    ColorParameters,
    CropParameters,
    ViewParameters,
    sample_crop_parameters,
    sample_global_view_parameters,
)


def create_random_crop(
    images: ImageDataset,
    indices: np.ndarray,
    size: int,
    augment: AugmentationConfig,
    rng: StepRng,
    device: torch.device,
) -> Tensor:
    """Return a random resized, flipped and rotated crop of each image, of shape (len(indices), channels, size, size).

    `indices` has one index into `images` for each of `rng.rows`.
    """
    parameters = sample_crop_parameters(images.get_sizes(indices), augment, rng)
    return _apply_geometric_transforms(images.get_images(indices), [parameters], size, device)


def create_view_pair(
    images: ImageDataset,
    indices: np.ndarray,
    size: int,
    augment: AugmentationConfig,
    rng: StepRng,
    device: torch.device,
) -> Tensor:
    """Return the two global views of each image, of shape (2, len(indices), channels, size, size).

    `indices` has one index into `images` for each of `rng.rows`.
    """
    image_sizes = images.get_sizes(indices)
    view_parameters = [sample_global_view_parameters(index, image_sizes, size, augment, rng) for index in range(2)]
    return create_views(images.get_images(indices), view_parameters, size, device)


def create_views(
    images: list[np.ndarray], view_parameters: list[ViewParameters], size: int, device: torch.device
) -> Tensor:
    """Apply the geometric and the color transforms of each view to every image.

    Args:
        images: n uint8 arrays of shape (height, width, channels). Heights and widths may differ.
        view_parameters: For each view, the parameters of the n images.
        size: The height and width of the views.
        device: The device of the result.

    Returns:
        A tensor of shape (views, n, channels, size, size).
    """
    views = _apply_geometric_transforms(images, view_parameters, size, device)  # (views * n, channels, size, size)
    views = apply_color_transforms(views, _concatenate_color_parameters(view_parameters))
    return views.unflatten(0, (len(view_parameters), -1))


def _apply_geometric_transforms(
    images: list[np.ndarray], view_parameters: Sequence[CropParameters], size: int, device: torch.device
) -> Tensor:
    """Crop, resize, flip and rotate. The arguments and the result are those of `crop_and_resize`."""
    views = crop_and_resize(images, view_parameters, size, device)
    vertical_flip = np.concatenate([parameters.vertical_flip for parameters in view_parameters])
    rotation = np.concatenate([parameters.rotation for parameters in view_parameters])
    return apply_orientation_transforms(views, vertical_flip, rotation)


def _concatenate_color_parameters(view_parameters: list[ViewParameters]) -> ColorParameters:
    arrays = {
        field.name: np.concatenate([getattr(parameters, field.name) for parameters in view_parameters])
        for field in fields(ColorParameters)
    }
    return ColorParameters(**arrays)
