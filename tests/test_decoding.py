"""File formats, bit depths, color metadata and crop modes."""

import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import timm
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms

from rcl_core.data.decoding import decode_image
from rcl_core.data.intensity import choose_intensity_range
from rcl_core.data.readers.source import read_source
from rcl_core.data.store import load_images
from rcl_core.preprocessing import Preprocessing
from tests.helpers import make_image, save_image

RAMP = np.tile(np.linspace(0, 1, 16), (16, 1))
ROTATE_90_CLOCKWISE = 6  # an EXIF orientation


def load_pixels(source, **options):
    images = load_images(read_source(source), Preprocessing(16, **options))
    return images.get_center_crops(np.arange(len(images)), 16)


def make_linear_profile():
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    curve_offset = profile.index(b"para")
    profile[curve_offset + 8 : curve_offset + 16] = bytes([0, 0, 0, 0, 0, 1, 0, 0])  # a gamma of 1
    return bytes(profile)


def make_rotated_jpeg():
    """Return an image with a red left half, and save options whose EXIF orientation turns that half to the top."""
    image = Image.new("RGB", (16, 8), "blue")
    image.paste("red", (0, 0, 8, 8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = ROTATE_90_CLOCKWISE
    return image, {"format": "JPEG", "exif": exif, "subsampling": 0}


@pytest.mark.parametrize(
    ("image", "options", "expected_color"),
    [
        (Image.fromarray(np.full((8, 8), 128 * 257, np.uint16)), {"format": "PNG"}, (128, 128, 128)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), {"format": "JPEG"}, (255, 0, 0)),
        (Image.new("RGB", (8, 8), "red").quantize(), {"format": "GIF"}, (255, 0, 0)),
        (Image.new("RGBA", (8, 8), (9, 9, 9, 0)), {"format": "PNG"}, (255, 255, 255)),
        (Image.new("P", (8, 8)), {"format": "PNG", "transparency": 0}, (255, 255, 255)),
        (*make_rotated_jpeg(), (255, 0, 0)),
    ],
    ids=["uint16", "cmyk", "palette", "alpha", "transparent_palette", "exif_orientation"],
)
def test_file_decodes_to_its_displayed_color(tmp_path, image, options, expected_color):
    file = save_image(image, tmp_path / "image.JPEG", **options)  # the format is detected from the content
    pixels = decode_image(str(file), Preprocessing(8, intensity_range=(0, 65_535))).pixels
    assert pixels.shape == (max(image.size), 8, 3)
    assert pixels[1, -2].tolist() == pytest.approx(expected_color, abs=3)


def test_image_above_the_pixel_limit_is_rejected_from_its_header(tmp_path):
    file = save_image(Image.new("L", (8, 8)), tmp_path / "large.png")
    content = bytearray(file.read_bytes())
    content[16:24] = struct.pack(">II", 12_000, 12_000)  # the IHDR chunk's width and height
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    file.write_bytes(content)
    assert decode_image(str(file), Preprocessing(8)).error == "more than the limit of 120 megapixels"


@pytest.mark.parametrize(
    ("name", "samples"),
    [
        ("10bit.tif", (RAMP * 1023).astype(np.uint16)),
        ("12bit.png", (RAMP * 4095).astype(np.uint16)),
        ("16bit.png", (RAMP * 65_535).astype(np.uint16)),
        ("8bit_in_int32.tif", (RAMP * 255).astype(np.int32)),
        ("signed.tif", (RAMP * 3000 - 1000).astype(np.int32)),
        ("float.tif", (RAMP * 255).astype(np.float32)),
    ],
)
def test_high_depth_ramp_spans_black_to_white(tmp_path, name, samples):
    pixels = load_pixels(save_image(Image.fromarray(samples), tmp_path / name))
    np.testing.assert_allclose(pixels[0, ..., 0], RAMP * 255, atol=1)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_12_bit_color_keeps_its_low_bits(tmp_path, suffix):
    expected = np.dstack([RAMP, RAMP.T, 1 - RAMP])
    imagecodecs.imwrite(tmp_path / f"color.{suffix}", (expected * 4095).astype(np.uint16))
    np.testing.assert_allclose(load_pixels(tmp_path)[0], expected * 255, atol=1)


def test_nan_samples_are_black(tmp_path):
    samples = np.where(RAMP.T > 0.9, np.nan, RAMP).astype(np.float32)
    pixels = load_pixels(save_image(Image.fromarray(samples), tmp_path / "nan.tif"))[0, ..., 0]
    assert pixels[0, -1] == 255
    assert pixels[-1, -1] == 0


def test_one_intensity_range_applies_to_the_entire_data_set(tmp_path):
    for name, value in {"a.tif": 1000, "b.tif": 4000}.items():
        save_image(Image.fromarray(np.full((16, 16), value, np.uint16)), tmp_path / name)
    save_image(Image.new("L", (16, 16), 77), tmp_path / "c.png")
    assert load_pixels(tmp_path)[:, 0, 0, 0].tolist() == [round(255 * 1000 / 4095), round(255 * 4000 / 4095), 77]


def test_clipped_images_are_named(tmp_path, capsys):
    save_image(Image.fromarray((RAMP * 4095).astype(np.uint16)), tmp_path / "bright.tif")
    load_pixels(tmp_path, intensity_range=(0, 1023))
    assert "clipped in 1 images: bright.tif" in capsys.readouterr().out


@given(st.lists(st.lists(st.integers(-100, 70_000), min_size=2, max_size=2).map(sorted), min_size=1))
def test_intensity_range_covers_every_sample_in_the_fewest_bits(sample_ranges):
    low, high = choose_intensity_range(sample_ranges)
    assert low < high
    assert low <= np.min(sample_ranges)
    assert np.max(sample_ranges) <= high
    assert high - low <= max(1, 2 * (np.max(sample_ranges) - low))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_min_is_white_is_inverted_once(tmp_path, dtype):
    samples = (RAMP * np.iinfo(dtype).max).astype(dtype)
    imagecodecs.imwrite(tmp_path / "inverted.tif", samples, photometric="miniswhite")
    np.testing.assert_allclose(load_pixels(tmp_path)[0, ..., 0], (1 - RAMP) * 255, atol=1)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_high_depth_image_is_rotated_once(tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = ROTATE_90_CLOCKWISE
    save_image(Image.fromarray((RAMP * 4095).astype(np.uint16)), tmp_path / f"rotated.{suffix}", exif=exif)
    np.testing.assert_allclose(load_pixels(tmp_path)[0, ..., 0], RAMP.T * 255, atol=1)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
@pytest.mark.parametrize(("color_management", "expected"), [("apply", 128), ("ignore", 55)])
def test_icc_profile_follows_color_management(tmp_path, mode, color_management, expected):
    image = Image.new("RGB", (16, 16), (55, 55, 55)).convert(mode, palette=Image.Palette.ADAPTIVE)
    save_image(image, tmp_path / "linear.png", icc_profile=make_linear_profile())
    np.testing.assert_allclose(load_pixels(tmp_path, color_management=color_management), expected, atol=1)


def test_damaged_icc_profile_is_ignored(tmp_path):
    save_image(Image.new("RGB", (16, 16), (55, 55, 55)), tmp_path / "damaged.png", icc_profile=b"not a profile")
    assert (load_pixels(tmp_path) == 55).all()


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(61, 23), (20, 45), (30, 30)])
def test_crop_mode_matches_timm(tmp_path, crop_mode, size):
    image = make_image("ant", 0, size)
    transform = timm.data.create_transform(
        16, crop_pct=1, crop_mode=crop_mode, interpolation="bicubic", normalize=False
    )
    expected = transform(image).permute(1, 2, 0).numpy()
    np.testing.assert_array_equal(load_pixels(save_image(image, tmp_path / "a.png"), crop_mode=crop_mode)[0], expected)


@pytest.mark.parametrize("crop_mode", ["squash", "border"])
def test_panorama_keeps_its_ends(tmp_path, crop_mode):
    image = Image.new("RGB", (320, 40), "blue")
    image.paste("red", (0, 0, 40, 40))
    pixels = load_pixels(save_image(image, tmp_path / "panorama.png"), crop_mode=crop_mode)
    assert pixels[0, 8, 0].tolist() == pytest.approx([255, 0, 0], abs=5)


def test_worker_modules_import_no_large_library():
    code = "import sys, rcl_core.data.decoding, rcl_core.data.readers.exif; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"pandas", "torch", "pydantic"}.isdisjoint(module_names)
