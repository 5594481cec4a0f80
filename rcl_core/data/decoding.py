"""Decodes and resizes one image. Worker processes import this, so it must not import pandas, torch or pydantic."""

import io
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base

from rcl_core.data import intensity
from rcl_core.data.duplicates.signatures import compute_signature
from rcl_core.preprocessing import Preprocessing

_MAX_PIXELS = 120_000_000
_MAX_ASPECT_RATIO = 3
# The JPEG decoder downscales to no less than this size, so that smaller images are resized exactly.
_MIN_DRAFT_SIZE = 1024
_ICC_COLOR_SPACES = {"L": "GRAY", "RGB": "RGB ", "CMYK": "CMYK"}  # by Pillow's mode
_ICC_INPUT_MODES = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}  # any other mode is converted to RGB
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")


class ImageDecodeError(Exception):
    """A file is not a supported image, or exceeds the pixel limit."""


@dataclass(frozen=True)
class DecodedImage:
    """The result of decoding one image. `pixels` is None if there is an `error` or the intensity range is "auto"."""

    pixels: np.ndarray | None = None  # uint8, (height, width, channels)
    signature: np.ndarray | None = None
    sample_range: intensity.SampleRange | None = None  # only with more than 8 bits per sample
    error: str = ""


def open_image(path: str | Path) -> Image.Image:
    """Read only the header, so that an image above the pixel limit is rejected before it is decoded."""
    size_error = f"more than the limit of {_MAX_PIXELS // 10**6} megapixels"
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=_FORMATS)
    except Image.DecompressionBombError:
        raise ImageDecodeError(size_error) from None
    except UnidentifiedImageError:
        is_empty = Path(path).stat().st_size == 0
        raise ImageDecodeError("empty file" if is_empty else "not an image") from None
    if image.width * image.height > _MAX_PIXELS:
        image.close()
        raise ImageDecodeError(size_error)
    return image


def read_shorter_side(path: str) -> int:
    """Return the smaller of the image's width and height from its header, or 0 if the header is unreadable."""
    with suppress(Exception), open_image(path) as image:
        return min(image.size)
    return 0


def decode_image(source: str | np.ndarray, preprocessing: Preprocessing) -> DecodedImage:
    """Decode and resize one image. A failure is returned in `DecodedImage.error`, not raised.

    Args:
        source: A file path, decoded to sRGB, or a uint8 array, (height, width, 1 or 3), which keeps its channels.
        preprocessing: The output geometry, intensity range and color management.
    """
    if isinstance(source, np.ndarray):
        is_gray = source.shape[2] == 1
        image = Image.fromarray(source[..., 0] if is_gray else source)
        return _resize_image(image, preprocessing)
    try:
        with open_image(source) as image:
            return _decode_file(image, source, preprocessing)
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        message = getattr(error, "strerror", None) or str(error)
        return DecodedImage(error=message or type(error).__name__)


def _decode_file(image: Image.Image, path: str, preprocessing: Preprocessing) -> DecodedImage:
    applies_color = preprocessing.color_management == "apply"
    profile = image.info.get("icc_profile") if applies_color or image.mode == "CMYK" else None
    intensity_range = preprocessing.intensity_range
    is_high_depth_color = intensity_range != "dtype" and intensity.is_high_depth_color(image)
    sample_range = None
    if is_high_depth_color or intensity.is_high_depth_gray(image):
        invert = applies_color and intensity.is_min_white(image)
        if is_high_depth_color:
            samples, alpha = intensity.read_color_samples(image, path)
        else:
            samples = np.asarray(image)
            alpha = None
        sample_range = intensity.measure_sample_range(samples)
        if intensity_range == "auto":
            return DecodedImage(sample_range=sample_range)
        if intensity_range == "dtype":
            intensity_range = intensity.get_dtype_range(samples)
        pixels = intensity.convert_to_uint8(samples, intensity_range, invert)
        orientation = image.getexif().get(Base.Orientation, 1)
        image = Image.fromarray(pixels if alpha is None else np.dstack([pixels, alpha]))
        image.getexif()[Base.Orientation] = orientation
    draft_size = max(_MIN_DRAFT_SIZE, 2 * preprocessing.resize_size)
    image.draft(None, (draft_size, draft_size))
    ImageOps.exif_transpose(image, in_place=True)
    return _resize_image(_convert_to_srgb(image, profile), preprocessing, sample_range)


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for sRGB itself, and for a damaged or mismatched profile, which viewers ignore too."""
    with suppress(OSError, ImageCms.PyCMSError):
        source_profile = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if source_profile.profile.xcolor_space != _ICC_COLOR_SPACES[mode]:
            return None
        transform = ImageCms.buildTransform(source_profile, ImageCms.createProfile("sRGB"), mode, "RGB")
        return None if mode == "RGB" and _is_identity(transform) else transform
    return None


def _is_identity(transform: ImageCms.ImageCmsTransform) -> bool:
    """Whether a lattice of RGB colors changes by rounding only. Most photos embed sRGB, which then costs nothing."""
    lattice = np.indices((16, 16, 16)).reshape(3, 1, -1).T  # (4096, 1, 3), from 0 to 15
    colors = (lattice * 17).astype(np.uint8)
    converted = np.asarray(transform.apply(Image.fromarray(colors)))
    return bool(np.abs(converted.astype(int) - colors).max() <= 1)


def _convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Apply the ICC `profile`, and composite transparent pixels on white."""
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    mode = _ICC_INPUT_MODES.get(image.mode, "RGB")
    transform = _build_srgb_transform(profile, mode) if profile else None
    if transform:
        image = transform.apply(image.convert(mode))
    if alpha:
        image = image.convert("RGBA")
        image.putalpha(alpha)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")


def _resize_image(
    image: Image.Image, preprocessing: Preprocessing, sample_range: intensity.SampleRange | None = None
) -> DecodedImage:
    """Resize as timm does for evaluation."""
    size = preprocessing.resize_size
    resampling = Image.Resampling[preprocessing.interpolation.upper()]
    if preprocessing.crop_mode == "center":
        resized = _resize_shorter_side(image, size, resampling)
    elif preprocessing.crop_mode == "squash":
        resized = image.resize((size, size), resampling)
    else:
        scale = max(image.size) / size
        width, height = (max(1, round(length / scale)) for length in image.size)
        resized = image.resize((width, height), resampling)
    signature = compute_signature(resized)
    padded = _pad_image(resized, preprocessing)
    return DecodedImage(np.atleast_3d(np.asarray(padded)), signature, sample_range)


def _pad_image(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Center a resized image on a canvas that contains the crop. The result is square in mode "border"."""
    min_size = max(preprocessing.resize_size, preprocessing.image_size)
    if min(image.size) >= min_size:
        return image
    canvas_size = (max(image.width, min_size), max(image.height, min_size))
    if preprocessing.crop_mode == "border":
        canvas = Image.new("RGB", canvas_size, preprocessing.border_color)
    else:
        canvas = Image.new(image.mode, canvas_size)
    left = (canvas.width - image.width) // 2
    top = (canvas.height - image.height) // 2
    canvas.paste(image, (left, top))
    return canvas


def _resize_shorter_side(image: Image.Image, size: int, resampling: Image.Resampling) -> Image.Image:
    """Resize the shorter side to `size`. The longer is center-cropped to _MAX_ASPECT_RATIO, which no crop exceeds."""
    shorter_side = min(image.size)
    width = min(image.width, _MAX_ASPECT_RATIO * shorter_side)
    height = min(image.height, _MAX_ASPECT_RATIO * shorter_side)
    left = (image.width - width) / 2
    top = (image.height - height) / 2
    output_size = (size * width // shorter_side, size * height // shorter_side)
    return image.resize(output_size, resampling, (left, top, left + width, top + height))


def map_batch(function: Callable[..., Any], images: list[str] | np.ndarray, *arguments: Any) -> list[Any]:
    """Run one task of `parallel.map_images`. It is defined here so that workers do not import pandas."""
    return [function(image, *arguments) for image in images]
