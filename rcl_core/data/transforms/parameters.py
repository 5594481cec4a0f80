"""Samples the random augmentation parameters on the host. Every array has one row per image.

`image_sizes` is an integer array of shape (n, 2): the height and width of each stored image.
"""

from dataclasses import dataclass

import numpy as np

from rcl_core.config_sections import AugmentationConfig
from rcl_core.data.rng import StepRng

_FLIP_PROBABILITY = 0.5
_JITTER_PROBABILITY = 0.8
_MAX_JITTER_AMOUNTS = np.array([0.4, 0.4, 0.2, 0.1])  # brightness, contrast, saturation, hue
_BLUR_SIGMA_RANGE = (0.1, 2.0)  # in pixels, at an image size of 224

_CROP_ASPECT_RATIO_RANGE = (3 / 4, 4 / 3)
_CROP_ATTEMPT_COUNT = 10
_CROP_SAMPLE_COUNT = 2 * _CROP_ATTEMPT_COUNT + 2  # an area and an aspect ratio per attempt, then top and left


@dataclass(frozen=True)
class CropParameters:
    box: np.ndarray  # (n, 4): top, left, height and width, in pixels
    flip: np.ndarray  # (n,) booleans: the horizontal flip
    vertical_flip: np.ndarray  # (n,) booleans
    rotation: np.ndarray  # (n,) in degrees, counterclockwise


@dataclass(frozen=True)
class ColorParameters:
    jitter_order: np.ndarray  # (n, up to 4): columns of jitter_amount in order of application; -1 skips one
    jitter_amount: np.ndarray  # (n, 4): change of brightness, contrast, saturation and hue; 0 is no change
    grayscale: np.ndarray  # (n,) booleans
    blur_sigma: np.ndarray  # (n,) in pixels; 0 is no blur
    solarize: np.ndarray  # (n,) booleans


@dataclass(frozen=True)
class ViewParameters(CropParameters, ColorParameters):
    """All the parameters of one augmented view of each image."""


def sample_global_view_parameters(
    view_index: int, image_sizes: np.ndarray, view_size: int, augment: AugmentationConfig, rng: StepRng
) -> ViewParameters:
    """Sample view 0 or 1 of BYOL's recipe: view 0 is always blurred, and only view 1 may be solarized."""
    return _sample_view_parameters(
        f"view {view_index}",
        image_sizes,
        augment,
        rng,
        area_range=(augment.crop_area, 1),
        blur_probability=(1.0, 0.1)[view_index],
        blur_reference_size=view_size,
        solarize_probability=(0.0, augment.solarise)[view_index],
    )


def sample_local_view_parameters(
    view_index: int,
    image_sizes: np.ndarray,
    view_size: int,
    area_range: tuple[float, float],
    augment: AugmentationConfig,
    rng: StepRng,
) -> ViewParameters:
    """Sample one of DINO's local views, whose crop covers a fraction of the image in `area_range`."""
    return _sample_view_parameters(
        f"small view {view_index}",
        image_sizes,
        augment,
        rng,
        area_range=area_range,
        blur_probability=0.5,
        blur_reference_size=view_size * 224 / 96,  # DINO uses the same sigmas for 96 px and 224 px views
        solarize_probability=0,
    )


def _sample_view_parameters(
    rng_key: str,
    image_sizes: np.ndarray,
    augment: AugmentationConfig,
    rng: StepRng,
    *,
    area_range: tuple[float, float],
    blur_probability: float,
    blur_reference_size: float,
    solarize_probability: float,
) -> ViewParameters:
    samples = rng.sample_uniform(rng_key, 14 + _CROP_SAMPLE_COUNT)
    flip_samples, jitter_samples, grayscale_samples, blur_samples, sigma_samples, solarize_samples = samples[:, :6].T
    order_samples = samples[:, 6:10]
    amount_samples = samples[:, 10:14]
    crop_samples = samples[:, 14:]
    has_jitter = jitter_samples < _JITTER_PROBABILITY
    blur_sigmas = _compute_blur_sigmas(sigma_samples, blur_reference_size)
    return ViewParameters(
        box=_compute_crop_boxes(image_sizes, area_range, crop_samples),
        flip=flip_samples < _FLIP_PROBABILITY,
        vertical_flip=_sample_vertical_flips(rng_key, augment.vertical_flip, rng),
        rotation=_sample_rotations(rng_key, augment.rotation, rng),
        jitter_order=np.where(has_jitter[:, None], order_samples.argsort(axis=1), -1),
        jitter_amount=(2 * amount_samples - 1) * _MAX_JITTER_AMOUNTS * augment.jitter,
        grayscale=grayscale_samples < augment.grayscale,
        blur_sigma=np.where(blur_samples < blur_probability, blur_sigmas, 0),
        solarize=solarize_samples < solarize_probability,
    )


def sample_crop_parameters(image_sizes: np.ndarray, augment: AugmentationConfig, rng: StepRng) -> CropParameters:
    """Sample a crop of at least the fraction augment.crop_area of each image, its flips and its rotation."""
    samples = rng.sample_uniform("crop", 1 + _CROP_SAMPLE_COUNT)
    return CropParameters(
        box=_compute_crop_boxes(image_sizes, (augment.crop_area, 1), samples[:, 1:]),
        flip=samples[:, 0] < _FLIP_PROBABILITY,
        vertical_flip=_sample_vertical_flips("crop", augment.vertical_flip, rng),
        rotation=_sample_rotations("crop", augment.rotation, rng),
    )


def sample_jitter_parameters(max_amount: float, rng: StepRng) -> ColorParameters:
    """Sample brightness, contrast and saturation changes of up to `max_amount` for every image, in a random order."""
    image_count = len(rng.rows)
    order_samples, amount_samples = np.split(rng.sample_uniform("jitter", 6), 2, axis=1)  # each (n, 3)
    amounts = np.zeros((image_count, 4))
    amounts[:, :3] = (2 * amount_samples - 1) * max_amount
    return ColorParameters(
        jitter_order=order_samples.argsort(axis=1),
        jitter_amount=amounts,
        grayscale=np.zeros(image_count, bool),
        blur_sigma=np.zeros(image_count),
        solarize=np.zeros(image_count, bool),
    )


def sample_three_augment_parameters(view_size: int, rng: StepRng) -> ColorParameters:
    """Sample DeiT III's 3-Augment: one of grayscale conversion, blur and solarization for each image."""
    image_count = len(rng.rows)
    choice_samples, sigma_samples = rng.sample_uniform("one of three", 2).T
    choices = (choice_samples * 3).astype(int)
    return ColorParameters(
        jitter_order=np.empty((image_count, 0), int),
        jitter_amount=np.zeros((image_count, 4)),
        grayscale=choices == 0,
        blur_sigma=np.where(choices == 1, _compute_blur_sigmas(sigma_samples, view_size), 0),
        solarize=choices == 2,
    )


def _sample_vertical_flips(rng_key: str, probability: float, rng: StepRng) -> np.ndarray:
    if probability == 0:
        return np.zeros(len(rng.rows), bool)
    return rng.sample_uniform(f"{rng_key} vertical flip", 1)[:, 0] < probability


def _sample_rotations(rng_key: str, max_degrees: float, rng: StepRng) -> np.ndarray:
    if max_degrees == 0:
        return np.zeros(len(rng.rows))
    samples = rng.sample_uniform(f"{rng_key} rotation", 1)[:, 0]
    return (2 * samples - 1) * max_degrees


def _compute_blur_sigmas(uniform_samples: np.ndarray, image_size: float) -> np.ndarray:
    """Map samples in [0, 1) to _BLUR_SIGMA_RANGE, scaled in proportion to `image_size`."""
    min_sigma, max_sigma = _BLUR_SIGMA_RANGE
    sigmas = min_sigma + uniform_samples * (max_sigma - min_sigma)
    return sigmas * image_size / 224


def _compute_crop_boxes(
    image_sizes: np.ndarray, area_range: tuple[float, float], uniform_samples: np.ndarray
) -> np.ndarray:
    """Map samples of shape (n, _CROP_SAMPLE_COUNT) to boxes of shape (n, 4), as RandomResizedCrop does.

    The box is the first attempt that fits in the image, or else the largest center crop with an allowed aspect ratio.
    """
    min_area, max_area = area_range
    min_ratio, max_ratio = _CROP_ASPECT_RATIO_RANGE
    split_columns = [_CROP_ATTEMPT_COUNT, 2 * _CROP_ATTEMPT_COUNT]
    area_samples, ratio_samples, corner_samples = np.split(uniform_samples, split_columns, axis=1)

    area_fractions = min_area + area_samples * (max_area - min_area)  # (n, attempts)
    areas = image_sizes.prod(axis=1, keepdims=True) * area_fractions
    aspect_ratios = min_ratio * (max_ratio / min_ratio) ** ratio_samples  # log-uniform
    squared_sizes = np.stack([areas / aspect_ratios, areas * aspect_ratios], axis=2)
    attempt_sizes = np.sqrt(squared_sizes).round()  # (n, attempts, 2): height and width
    is_valid = ((attempt_sizes >= 1) & (attempt_sizes <= image_sizes[:, None])).all(axis=2)  # (n, attempts)
    has_valid_attempt = is_valid.any(axis=1, keepdims=True)

    first_valid_sizes = attempt_sizes[np.arange(len(image_sizes)), is_valid.argmax(axis=1)]  # (n, 2)
    fallback_sizes = np.minimum(image_sizes, (image_sizes[:, ::-1] * max_ratio).round())
    crop_sizes = np.where(has_valid_attempt, first_valid_sizes, fallback_sizes)
    margins = image_sizes - crop_sizes
    random_corners = np.floor(corner_samples * (margins + 1))
    corners = np.where(has_valid_attempt, random_corners, margins // 2)  # (n, 2): top and left
    return np.concatenate([corners, crop_sizes], axis=1).astype(np.int64)
