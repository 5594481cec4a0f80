"""The batched view augmentations against torchvision's, and the distributions of their parameters."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms.v2 import functional as TF

from rcl_core.config_sections import AugmentationConfig
from rcl_core.data.rng import StepRng
from rcl_core.data.transforms import crop
from rcl_core.data.transforms.color import get_blur_radius
from rcl_core.data.transforms.parameters import sample_global_view_parameters
from rcl_core.data.transforms.views import create_views

TORCHVISION_ADJUSTMENTS = (
    lambda image, amount: TF.adjust_brightness(image, 1 + amount),
    lambda image, amount: TF.adjust_contrast(image, 1 + amount),
    lambda image, amount: TF.adjust_saturation(image, 1 + amount),
    TF.adjust_hue,
)


def augment_with_torchvision(image, parameters, row, size):
    view = TF.resized_crop(image, *parameters.box[row].tolist(), [size, size], antialias=True)
    view = TF.to_dtype(view, torch.float32, scale=True)
    if parameters.flip[row]:
        view = TF.horizontal_flip(view)
    if parameters.vertical_flip[row]:
        view = TF.vertical_flip(view)
    if parameters.rotation[row]:
        view = TF.pad(view, size // 2, padding_mode="symmetric")
        view = TF.rotate(view, parameters.rotation[row].item(), InterpolationMode.BILINEAR)
        view = TF.center_crop(view, size)
    for index in parameters.jitter_order[row]:
        if index >= 0:
            view = TORCHVISION_ADJUSTMENTS[index](view, parameters.jitter_amount[row, index])
    if parameters.grayscale[row]:
        view = TF.rgb_to_grayscale(view, len(view))
    sigma = parameters.blur_sigma[row].item()
    if sigma:
        kernel_size = 2 * get_blur_radius(size) + 1
        view = TF.gaussian_blur(view, [kernel_size, kernel_size], [sigma, sigma])
    if parameters.solarize[row]:
        view = TF.solarize(view, 0.5)
    return view


def sample_default_parameters(view_index, image_size, view_size, image_count):
    image_sizes = np.tile(image_size, (image_count, 1))
    rng = StepRng(0, 0, range(image_count))
    return sample_global_view_parameters(view_index, image_sizes, view_size, AugmentationConfig(), rng)


@pytest.fixture(scope="module")
def view_parameters():
    return [sample_default_parameters(view_index, (256, 256), 224, 20_000) for view_index in range(2)]


@pytest.mark.parametrize("overrides", [{}, {"rotation": 180, "vertical_flip": 0.5, "grayscale": 0.5}])
@pytest.mark.parametrize(("size", "is_batched"), [(12, True), (32, True), (80, True), (80, False), (224, False)])
@given(seed=st.integers(0, 10**6), channel_count=st.sampled_from([1, 3]), crop_area=st.floats(0.08, 1))
def test_views_match_torchvision(overrides, size, is_batched, seed, channel_count, crop_area):
    image_count = 2 if size > 100 else 6
    generator = np.random.default_rng(seed)
    image_sizes = generator.integers(size, 2 * size, (image_count, 2))
    images = [generator.integers(0, 256, (height, width, channel_count), np.uint8) for height, width in image_sizes]
    augment = AugmentationConfig(crop_area=crop_area, **overrides)
    rng = StepRng(seed, 0, range(image_count))
    all_parameters = [sample_global_view_parameters(index, image_sizes, size, augment, rng) for index in range(2)]

    with mock.patch.object(crop, "MAX_BATCHED_CPU_IMAGE_SIZE", size if is_batched else 0):
        all_views = create_views(images, all_parameters, size, torch.device("cpu"))

    for row, pixels in enumerate(images):
        image = torch.from_numpy(pixels).permute(2, 0, 1)
        if is_batched:  # the batched path resizes in float32, and the per-image path in uint8
            image = image / 255
        for parameters, views in zip(all_parameters, all_views, strict=True):
            expected = augment_with_torchvision(image, parameters, row, size)
            torch.testing.assert_close(views[row], expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("image_size", [(60, 60), (48, 80), (120, 40)])
def test_crop_distribution_matches_torchvision(image_size):
    torch.manual_seed(0)
    image = torch.empty(3, *image_size)
    expected_boxes = np.array([RandomResizedCrop.get_params(image, (0.6, 1), (3 / 4, 4 / 3)) for _ in range(1000)])
    boxes = sample_default_parameters(0, image_size, 32, 4000).box
    assert ks_2samp(boxes, expected_boxes).statistic.max() < 0.07


@pytest.mark.parametrize(("view_index", "blur_probability", "solarize_probability"), [(0, 1, 0), (1, 0.1, 0.2)])
def test_transform_frequencies_match_recipe(view_parameters, view_index, blur_probability, solarize_probability):
    parameters = view_parameters[view_index]
    frequencies = {
        "flip": parameters.flip.mean(),
        "jitter": (parameters.jitter_order[:, 0] >= 0).mean(),
        "grayscale": parameters.grayscale.mean(),
        "blur": (parameters.blur_sigma > 0).mean(),
        "solarize": parameters.solarize.mean(),
    }
    expected = {
        "flip": 0.5,
        "jitter": 0.8,
        "grayscale": 0.2,
        "blur": blur_probability,
        "solarize": solarize_probability,
    }
    assert frequencies == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("view_index", [0, 1])
def test_jitter_range_matches_recipe(view_parameters, view_index):
    max_amounts = np.abs(view_parameters[view_index].jitter_amount).max(axis=0)
    assert max_amounts == pytest.approx([0.4, 0.4, 0.2, 0.1], abs=0.002)


def test_blur_sigma_range_matches_recipe(view_parameters):
    sigmas = view_parameters[0].blur_sigma
    assert (sigmas.min(), sigmas.max()) == pytest.approx((0.1, 2), abs=0.01)
