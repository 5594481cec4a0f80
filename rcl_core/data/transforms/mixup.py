"""Random erasing, mixup and CutMix, with timm's distributions.

They have no measured speed advantage over timm's on a CPU. Unlike timm's, they are chunk-invariant: the result for
an image does not depend on the chunk size or the process count.
"""

import numpy as np
import torch
from torch import Tensor

from rcl_core.data.device_transfer import copy_to_device
from rcl_core.data.rng import StepRng

_MIXUP_ALPHA = 0.8
_CUTMIX_ALPHA = 1.0
_MIN_ERASED_FRACTION = 0.02
_MAX_ERASED_FRACTION = 1 / 3
_MIN_ERASED_ASPECT_RATIO = 0.3


def apply_random_erasing(images: Tensor, probability: float, mean: Tensor, std: Tensor, rng: StepRng) -> Tensor:
    """Replace a random rectangle in some images with Gaussian noise, in place, and return `images`.

    Args:
        images: Shape (len(rng.rows), channels, size, size).
        probability: The probability that an image is modified.
        mean: The mean of the model's input normalization, and of the noise.
        std: The corresponding standard deviation, so that the normalized noise is standard normal.
        rng: The random numbers of the images' rows.
    """
    size = images.shape[-1]
    selection_samples, area_samples, aspect_samples, top_samples, left_samples = rng.sample_uniform("erase", 5).T
    area_fractions = _MIN_ERASED_FRACTION + area_samples * (_MAX_ERASED_FRACTION - _MIN_ERASED_FRACTION)
    areas = size**2 * area_fractions
    aspect_ratios = _MIN_ERASED_ASPECT_RATIO ** (1 - 2 * aspect_samples)  # log-uniform
    box_sizes = np.sqrt([areas * aspect_ratios, areas / aspect_ratios])  # (2, n)
    heights, widths = box_sizes.round().clip(1, size - 1).astype(int)
    for row in np.flatnonzero(selection_samples < probability):
        top = int(top_samples[row] * (size - heights[row] + 1))
        left = int(left_samples[row] * (size - widths[row] + 1))
        region = images[row, :, top : top + heights[row], left : left + widths[row]]
        generator = rng.create_generator(f"erased row {rng.rows[row]}")
        noise = generator.standard_normal(region.shape, np.float32)
        region.copy_(copy_to_device(noise, images.device) * std + mean)
    return images


def expand_to_pairs(rows: range, window: int) -> range:
    """Extend `rows` by at most one row at each end, to the complete pairs (2i, 2i + 1) that `mix_pairs` requires."""
    start = rows.start - rows.start % 2
    stop = rows.stop + rows.stop % 2
    return range(start, min(window, stop))


def mix_pairs(images: Tensor, targets: Tensor, probability: float, rng: StepRng) -> tuple[Tensor, Tensor]:
    """Mix rows 2i and 2i + 1 with mixup or CutMix, which are equally likely. An unpaired last row is unchanged.

    The whole window shares the choice of method, the mixing weight and the CutMix box.

    Args:
        images: Shape (n, channels, size, size), starting at an even row of the window. CutMix modifies it in place.
        targets: Class probabilities of shape (n, classes).
        probability: The probability that the step is mixed.
        rng: The random numbers of the step.

    Returns:
        The mixed images and targets.
    """
    generator = rng.create_generator("mix")
    if generator.random() >= probability:
        return images, targets
    partner_rows = torch.arange(len(images), device=images.device) ^ 1  # 1, 0, 3, 2, ...
    partner_rows = partner_rows.clamp(max=len(images) - 1)
    if generator.random() < 0.5:
        partner_weight = generator.beta(_MIXUP_ALPHA, _MIXUP_ALPHA)
        images = images.lerp(images[partner_rows], partner_weight)
    else:
        partner_weight = _apply_cutmix(images, partner_rows, generator)
    return images, targets.lerp(targets[partner_rows], partner_weight)


def _apply_cutmix(images: Tensor, partner_rows: Tensor, generator: np.random.Generator) -> float:
    """Copy one random box from each image's partner, in place. Return the box's fraction of the image area."""
    size = images.shape[-1]
    area_fraction = generator.beta(_CUTMIX_ALPHA, _CUTMIX_ALPHA)
    half_size = int(size * area_fraction**0.5) // 2
    center_y, center_x = generator.integers(size, size=2)
    rows = slice(max(0, center_y - half_size), center_y + half_size)
    columns = slice(max(0, center_x - half_size), center_x + half_size)
    regions = images[..., rows, columns]  # a view, clipped to the image
    regions.copy_(regions[partner_rows])
    return regions.shape[-2] * regions.shape[-1] / size**2
