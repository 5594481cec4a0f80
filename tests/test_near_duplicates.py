"""Near-duplicates are grouped, and distinct images with a shared background are not."""

import io
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter

from rcl_core.data.decoding import decode_image
from rcl_core.data.duplicates import search
from rcl_core.data.duplicates.search import find_duplicate_groups, has_near_duplicate
from rcl_core.preprocessing import Preprocessing
from tests.helpers import make_image

IMAGE_SIZE = 96


def create_texture(seed, contrast=40, width=IMAGE_SIZE):
    texture = gaussian_filter(np.random.default_rng(seed).normal(size=(IMAGE_SIZE, width)), 5)
    return 128 + contrast * texture / texture.std()


def add_noise(pixels, seed, std=3):
    return pixels + np.random.default_rng(seed).normal(0, std, pixels.shape)


def convert_to_image(pixels):
    return Image.fromarray(np.clip(pixels, 0, 255).round().astype(np.uint8))


def compress_as_jpeg(pixels):
    file = io.BytesIO()
    convert_to_image(pixels).save(file, "JPEG", quality=40)
    return np.asarray(Image.open(file))


def compute_signatures(arrays, image_size=48, crop_mode="squash"):
    preprocessing = Preprocessing(image_size, crop_mode)
    return np.stack(
        [decode_image(np.atleast_3d(convert_to_image(pixels)), preprocessing).signature for pixels in arrays]
    )


def get_largest_group_size(groups):
    return np.bincount(groups[groups >= 0], minlength=1).max()


def assert_groups_equal(groups, expected):
    assert (groups >= 0).all()
    assert len(set(zip(groups, expected, strict=True))) == len(set(groups)) == len(set(expected))


TRANSFORMS = {
    "jpeg": compress_as_jpeg,
    "resize": lambda pixels: np.asarray(convert_to_image(pixels).resize((40, 40))),
    "underexposure": lambda pixels: 0.4 * pixels,
    "clipped_highlights": lambda pixels: 1.6 * pixels,
    "gamma": lambda pixels: 255 * (pixels.clip(0) / 255) ** 0.6,
    "noise": lambda pixels: add_noise(pixels, 0, std=10),
    "shift": lambda pixels: pixels[2:, 2:],
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transformed_copy_is_grouped_with_its_original_only(transform):
    originals = [create_texture(seed) for seed in range(30)]
    groups = find_duplicate_groups(compute_signatures(originals + list(map(TRANSFORMS[transform], originals[:20]))))
    assert_groups_equal(np.r_[groups[:20], groups[30:]], np.arange(40) % 20)
    assert (groups[20:30] == -1).all()


def test_exposures_of_each_part_under_shared_lighting_form_one_group():
    lighting = np.outer(np.hanning(2 * IMAGE_SIZE)[IMAGE_SIZE // 2 : -IMAGE_SIZE // 2], np.ones(IMAGE_SIZE))
    parts = [lighting * create_texture(seed, contrast=12) for seed in range(60)]
    exposures = [gain * part for part in parts for gain in (0.5, 0.8, 1.2, 1.6, 2.0)]
    signatures = compute_signatures(add_noise(pixels, seed) for seed, pixels in enumerate(exposures))
    assert_groups_equal(find_duplicate_groups(signatures), np.arange(300) // 5)


@pytest.mark.parametrize(("image_size", "crop_mode"), [(16, "squash"), (32, "border"), (224, "center")])
def test_signatures_match_across_decoded_sizes_and_crop_modes(image_size, crop_mode):
    arrays = [create_texture(seed, width=128) for seed in range(30)]
    queries = compute_signatures(arrays[:20], image_size, crop_mode)
    assert has_near_duplicate(queries, compute_signatures(arrays[10:])).tolist() == [False] * 10 + [True] * 10


def test_near_duplicates_among_the_queries_are_no_match_in_the_references():
    queries = compute_signatures([create_texture(0), 0.8 * create_texture(0)])
    assert not has_near_duplicate(queries, compute_signatures([create_texture(1)])).any()
    assert not has_near_duplicate(queries, queries[:0]).any()
    assert has_near_duplicate(queries[:0], queries[:0]).shape == (0,)


@pytest.mark.parametrize("image_count", [6, 100])
@pytest.mark.parametrize(("contrast", "object_size"), [(40, 8), (10, 5), (0, 12)], ids=["scene", "texture", "plain"])
def test_an_object_at_different_positions_on_one_background_is_distinct(contrast, object_size, image_count):
    arrays = []
    for index in range(image_count):
        top, left = 3 + 9 * np.array(divmod(37 * index % 100, 10))
        pixels = create_texture(0, contrast)
        pixels[top : top + object_size, left : left + object_size] -= 100
        arrays.append(add_noise(pixels, index))
    assert (find_duplicate_groups(compute_signatures(arrays)) == -1).all()


@pytest.mark.parametrize("contrast", [0, 40], ids=["blank", "textured"])
def test_a_background_without_visible_differences_does_not_become_one_group(contrast):
    signatures = compute_signatures(add_noise(create_texture(0, contrast), seed) for seed in range(300))
    assert get_largest_group_size(find_duplicate_groups(signatures)) <= 3


def test_one_shape_in_different_colors_is_distinct():
    shading = create_texture(0)[..., None]
    signatures = compute_signatures([shading * color for color in ([1, 0.3, 0.3], [0.3, 0.7, 0.3], [0.3, 0.4, 1])])
    assert (find_duplicate_groups(signatures) == -1).all()


def test_distinct_smooth_images_are_not_grouped():
    signatures = compute_signatures(np.asarray(make_image("ant", index)) for index in range(1000))
    assert (find_duplicate_groups(signatures) == -1).all()


def test_a_slow_pan_does_not_chain_into_one_group():
    panorama = create_texture(0, width=IMAGE_SIZE + 100)
    frames = [panorama[:, left : left + IMAGE_SIZE] for left in range(100)]
    others = [np.asarray(make_image("ant", index)) for index in range(400)]
    assert get_largest_group_size(find_duplicate_groups(compute_signatures(frames + others))) < len(frames) / 2


def test_200_near_duplicates_of_each_image_take_a_linear_number_of_comparisons():
    originals = [create_texture(seed) for seed in range(6)]
    gains = np.random.default_rng(0).uniform(0.6, 1.3, 1200)
    signatures = compute_signatures(add_noise(gain * originals[index % 6], index) for index, gain in enumerate(gains))
    with mock.patch.object(search, "compute_distances", wraps=search.compute_distances) as spy:
        groups = find_duplicate_groups(signatures)
    assert_groups_equal(groups, np.arange(1200) % 6)
    assert sum(len(call.args[1]) for call in spy.call_args_list) < 4 * 1200


@pytest.fixture(scope="module")
def mixed_signatures():
    originals = [np.asarray(make_image("ant", index)) for index in range(300)]
    return compute_signatures(originals + [0.7 * pixels for pixels in originals[:100]] + originals[50:150])


@given(st.integers(0, 10**6))
def test_groups_do_not_depend_on_the_order(mixed_signatures, seed):
    order = np.random.default_rng(seed).permutation(len(mixed_signatures))
    expected = find_duplicate_groups(mixed_signatures)
    assert expected.max() + 1 == 150
    assert np.array_equal(find_duplicate_groups(mixed_signatures[order]), expected[order])
