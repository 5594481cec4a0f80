"""Deterministic image corruptions, for drifting streams and as small-scale substitutes for the paper's shifted sets."""

import zlib
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFilter, ImageOps

_NOISE_STD = 38  # in 8-bit intensity levels


def _convert_to_line_drawing(image: Image.Image) -> Image.Image:
    contours = image.convert("L").filter(ImageFilter.CONTOUR)
    return ImageOps.autocontrast(contours)


def _apply_gaussian_blur(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(image.width / 28))


def _add_gaussian_noise(image: Image.Image) -> Image.Image:
    pixels = np.asarray(image)
    # Seeded with the pixels. Unlike Generator's, RandomState's output is stable across NumPy releases.
    rng = np.random.RandomState(zlib.crc32(pixels.tobytes()))
    noisy_pixels = pixels + rng.normal(0, _NOISE_STD, pixels.shape)
    return Image.fromarray(noisy_pixels.clip(0, 255).round().astype(np.uint8))


def _apply_false_color(image: Image.Image) -> Image.Image:
    return ImageOps.colorize(image.convert("L"), "navy", "gold")


# The keys appear in settings and result files.
CORRUPTIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "line-drawing": _convert_to_line_drawing,
    "blur": _apply_gaussian_blur,
    "noise": _add_gaussian_noise,
    "colour": _apply_false_color,
}


def apply_corruption(pixels: np.ndarray, corruption: str) -> np.ndarray:
    """Apply `CORRUPTIONS[corruption]` to uint8 `pixels` of shape (height, width, channels).

    The result has 1 channel for "line-drawing", 3 for "colour", and otherwise as many as `pixels`.
    """
    is_grayscale = pixels.shape[2] == 1
    image = Image.fromarray(pixels[..., 0] if is_grayscale else pixels)
    corrupted_image = CORRUPTIONS[corruption](image)
    return np.atleast_3d(np.asarray(corrupted_image))
