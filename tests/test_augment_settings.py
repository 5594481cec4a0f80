"""augment.rotation, augment.vertical_flip and augment.grayscale in every kind of view."""

from dataclasses import fields
from unittest import mock

import numpy as np
import pytest
import torch
from scipy.stats import kstest

from rcl_core.config import resolve_settings
from rcl_core.config_sections import AugmentationConfig
from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.data.rng import StepRng
from rcl_core.data.transforms.orientation import apply_orientation_transforms
from rcl_core.data.transforms.parameters import (
    sample_crop_parameters,
    sample_global_view_parameters,
    sample_local_view_parameters,
)
from rcl_core.file_io import read_json
from rcl_core.methods.base import create_method
from rcl_core.study.fingerprints import SAMPLE_VIEW_KEYS, write_fingerprints
from rcl_core.study.spec import StudyConfig
from tests.dvc_projects import write_params
from tests.helpers import TINY_SETTINGS, get_tiny_supervised_params

ORIENTATION_SETTINGS = {"augment.rotation": 180, "augment.vertical_flip": 0.5}
METHODS = ("rcl", "dino", "mae", "finetune", "linear")
SAMPLERS = {
    "view 0": lambda sizes, augment, rng: sample_global_view_parameters(0, sizes, 32, augment, rng),
    "view 1": lambda sizes, augment, rng: sample_global_view_parameters(1, sizes, 32, augment, rng),
    "local view": lambda sizes, augment, rng: sample_local_view_parameters(0, sizes, 16, (0.05, 0.4), augment, rng),
    "crop": sample_crop_parameters,
}
IMAGE_COUNT = 5000


def sample_parameters(view_name, **augment_values):
    image_sizes = np.full((IMAGE_COUNT, 2), 40)
    return SAMPLERS[view_name](image_sizes, AugmentationConfig(**augment_values), StepRng(0, 0, range(IMAGE_COUNT)))


def build_views(images, method_name, overrides, rows=range(16)):
    """Return each image tensor of the method's batch, as (view_count, len(rows), channels, size, size)."""
    method = create_method(resolve_settings(TINY_SETTINGS, {"method": method_name}, overrides), images)
    batch = method.build_batch(images, np.arange(16), StepRng(0, 3, rows), torch.device("cpu"))
    return [views.view(-1, *views.shape[-4:]) for views in batch.values() if views.ndim >= 4]


@pytest.mark.parametrize("view_name", SAMPLERS)
def test_rotation_is_uniform_in_both_directions(view_name):
    angles = sample_parameters(view_name, rotation=30).rotation
    assert kstest(angles, "uniform", (-30, 60)).statistic < 0.03


@pytest.mark.parametrize("view_name", SAMPLERS)
def test_vertical_flip_has_its_probability(view_name):
    assert sample_parameters(view_name, vertical_flip=0.3).vertical_flip.mean() == pytest.approx(0.3, abs=0.025)


@pytest.mark.parametrize("view_name", ["view 0", "view 1", "local view"])
@pytest.mark.parametrize("probability", [0, 0.6, 1])
def test_grayscale_has_its_probability(view_name, probability):
    frequency = sample_parameters(view_name, grayscale=probability).grayscale.mean()
    assert frequency == pytest.approx(probability, abs=0.025)


def test_flips_and_rotations_of_all_views_are_uncorrelated():
    columns = []
    for view_name in SAMPLERS:
        parameters = sample_parameters(view_name, rotation=180, vertical_flip=0.5)
        columns += [parameters.flip, parameters.vertical_flip, parameters.rotation]
    assert np.abs(np.corrcoef(columns) - np.eye(len(columns))).max() < 0.06


@pytest.mark.parametrize("view_name", SAMPLERS)
def test_orientation_changes_no_other_parameter(view_name):
    expected = sample_parameters(view_name)
    actual = sample_parameters(view_name, rotation=180, vertical_flip=0.5)
    names = [field.name for field in fields(expected)]
    changed_names = {name for name in names if not np.array_equal(getattr(actual, name), getattr(expected, name))}
    assert changed_names == {"rotation", "vertical_flip"}


@pytest.mark.parametrize("view_name", SAMPLERS)
def test_default_orientation_samples_no_random_numbers(view_name):
    with mock.patch.object(StepRng, "sample_uniform", autospec=True, side_effect=StepRng.sample_uniform) as sample:
        sample_parameters(view_name)
    assert sample.call_count == 1


def test_rotation_adds_no_border_and_stays_in_range():
    angles = np.linspace(-180, 180, 50)
    rotated_images = apply_orientation_transforms(torch.ones(50, 3, 15, 15), np.zeros(50, bool), angles)
    assert 1 - 1e-6 < rotated_images.min() <= rotated_images.max() <= 1


@pytest.mark.parametrize("quarter_turn_count", [-2, -1, 1, 2])
def test_right_angle_rotation_permutes_pixels(quarter_turn_count):
    image = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    expected = image.rot90(quarter_turn_count, (2, 3))
    actual = apply_orientation_transforms(image, np.zeros(1, bool), np.array([90.0 * quarter_turn_count]))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("method", ["rcl", "dino", "mae", "linear"])
def test_vertical_flip_applies_to_every_view(images, method):
    flipped_views = build_views(images, method, {"augment.vertical_flip": 1})
    expected = [views.flip(3) for views in build_views(images, method, {})]
    assert len(expected) == (2 if method == "dino" else 1)
    torch.testing.assert_close(flipped_views, expected)


@pytest.mark.parametrize("method", METHODS)
def test_rotation_applies_to_every_view(images, method):
    rotated_views = build_views(images, method, {"augment.rotation": 90})
    for rotated, original in zip(rotated_views, build_views(images, method, {}), strict=True):
        assert (rotated != original).flatten(2).any(dim=2).all()


@pytest.mark.parametrize("method", METHODS)
def test_oriented_views_are_independent_of_chunks(images, method):
    expected = [views[:, 5:12] for views in build_views(images, method, ORIENTATION_SETTINGS)]
    torch.testing.assert_close(build_views(images, method, ORIENTATION_SETTINGS, range(5, 12)), expected)


def compute_sample_view_settings(images, directory, overrides):
    write_params(directory, TINY_SETTINGS | get_tiny_supervised_params() | overrides)
    study = StudyConfig.load(directory / "params.yaml")
    datasets = StudyDatasets(long_tailed=images, validation=images, test=images, balanced=images)
    write_fingerprints(study, datasets)
    return read_json(study.work_directory / "stamps" / "views.json")["settings"]


@pytest.mark.parametrize("key", ["augment.rotation", "augment.vertical_flip", "augment.grayscale"])
def test_sample_view_fingerprint_includes_only_the_changed_setting(images, tmp_path, key):
    assert list(compute_sample_view_settings(images, tmp_path, {key: 0.5})) == [*SAMPLE_VIEW_KEYS, key]
