"""Images with more than 8 bits per sample, as from microscopes, scanners and satellites."""

from pathlib import Path

import numpy as np
from PIL import Image
from PIL.ExifTags import Base

SampleRange = tuple[float, float]  # Python integers if the samples are integers

_MIN_IS_WHITE = 0  # of TIFF's PhotometricInterpretation
_SEPARATE_PLANES = 2  # of TIFF's PlanarConfiguration
_UINT16_MAX = 65_535


def is_high_depth_gray(image: Image.Image) -> bool:
    """Whether `image` has one channel of 16-bit, 32-bit or floating-point samples."""
    return image.mode.startswith("I") or image.mode == "F"


def is_high_depth_color(image: Image.Image) -> bool:
    """Whether Pillow would keep only the high byte of each sample. `image` must not be loaded yet."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return bool(np.max(image.getexif()[Base.BitsPerSample]) > 8)
    return image.format == "PNG" and ";16" in str(vars(image)["tile"][0].args)


def is_min_white(image: Image.Image) -> bool:
    """Whether a TIFF stores white as its lowest value. Pillow inverts such files only up to 8 bits."""
    return image.format == "TIFF" and image.getexif().get(Base.PhotometricInterpretation) == _MIN_IS_WHITE


def read_color_samples(image: Image.Image, path: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the 16-bit color samples, (height, width, 3), and the 8-bit alpha, (height, width), if there is one."""
    import imagecodecs

    decode = imagecodecs.tiff_decode if image.format == "TIFF" else imagecodecs.png_decode
    samples = np.asarray(decode(Path(path).read_bytes()))
    if image.format == "TIFF" and image.getexif().get(Base.PlanarConfiguration) == _SEPARATE_PLANES:
        samples = np.moveaxis(samples, 0, -1)
    is_gray = samples.shape[2] < 3
    color = samples[..., [0, 0, 0]] if is_gray else samples[..., :3]
    alpha = (samples[..., -1] >> 8).astype(np.uint8) if image.mode == "RGBA" else None
    return color, alpha


def measure_sample_range(samples: np.ndarray) -> SampleRange:
    """Return the lowest and the highest finite sample."""
    finite_samples = samples[np.isfinite(samples)] if samples.dtype.kind == "f" else samples
    if not finite_samples.size:
        raise ValueError("no sample is finite")
    return finite_samples.min().item(), finite_samples.max().item()


def get_dtype_range(samples: np.ndarray) -> SampleRange:
    """Return the range that `intensity_range="dtype"` stands for."""
    return (0, 1) if samples.dtype.kind == "f" else (0, _UINT16_MAX)


def choose_intensity_range(sample_ranges: list[SampleRange]) -> SampleRange:
    """Return the smallest bit depth's range that covers every image, or the overall range of signed or float data."""
    low = min(low for low, _ in sample_ranges)
    high = max(high for _, high in sample_ranges)
    if low >= 0 and all(isinstance(high, int) for _, high in sample_ranges):
        bit_depth = max(1, int(high).bit_length())
        return 0.0, float(2**bit_depth - 1)
    return float(low), float(high if high > low else low + 1)


def convert_to_uint8(samples: np.ndarray, intensity_range: SampleRange, invert: bool) -> np.ndarray:
    """Map `intensity_range` linearly to 0..255. Samples outside it are clipped, and NaN becomes its low end."""
    low, high = intensity_range
    fractions = np.nan_to_num((samples - float(low)) / (high - low)).clip(0, 1)
    if invert:
        fractions = 1 - fractions
    return (fractions * 255).round().astype(np.uint8)
