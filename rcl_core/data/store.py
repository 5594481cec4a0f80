"""The on-disk cache of decoded images.

A store is three files named by a fingerprint of the source's files: `.pixels` holds the images, `.npy` one
ENTRY_DTYPE value per image, and `.json` the metadata. The `.json` file is written last and marks the store complete.
"""

import fcntl
import hashlib
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import platformdirs
from filelock import FileLock

from rcl_core.console import create_progress_bar, logger
from rcl_core.data.decoding import DecodedImage, decode_image
from rcl_core.data.image_dataset import ENTRY_DTYPE, ImageDataset
from rcl_core.data.intensity import SampleRange, choose_intensity_range
from rcl_core.data.manifest import Manifest
from rcl_core.data.parallel import map_images
from rcl_core.errors import RclError, format_truncated_list
from rcl_core.file_io import atomic_write, read_json, write_json
from rcl_core.preprocessing import Preprocessing

_FORMAT_VERSION = 2
_MAX_REPORTED_FILES = 5
_SIZE_SAMPLE_COUNT = 16  # images that are decoded to estimate a store's size
_FREE_SPACE_FACTOR = 1.1
_MIN_REPORTED_BYTES = 100e6


def get_cache_directory() -> Path:
    """Return $RCL_CACHE, or the platform's cache directory for the user."""
    return Path(os.environ.get("RCL_CACHE") or platformdirs.user_cache_dir("rcl")).absolute()


def load_images(manifest: Manifest, preprocessing: Preprocessing, skip_unreadable: bool = False) -> ImageDataset:
    """Open the store of the manifest's images, and build it first if it is missing or out of date.

    Args:
        manifest: The images to load.
        preprocessing: How to decode and resize them.
        skip_unreadable: Whether to report and omit images that cannot be decoded, instead of raising RclError.
    """
    directory = _get_store_directory(manifest, preprocessing)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(directory / "lock"):
        base_path = directory / _compute_fingerprint(manifest)
        metadata_file = base_path.with_suffix(".json")
        if not metadata_file.exists():
            _build_store(manifest, preprocessing, base_path)
        entries = np.load(base_path.with_suffix(".npy"))
        metadata = read_json(metadata_file)
        is_readable = entries["shape"][:, 0] > 0
        if metadata["unreadable"]:
            message = _describe_unreadable_images(manifest, metadata["unreadable"], metadata_file)
            if not skip_unreadable or not is_readable.any():
                raise RclError(f"{message} Replace or remove them.")
            logger.info(f"{message} They are skipped.")
        if sample_ranges := metadata["sample_ranges"]:
            preprocessing = _resolve_intensity_range(preprocessing, sample_ranges)
            _report_intensity_range(preprocessing, sample_ranges)
        pixel_file = base_path.with_suffix(".pixels")
        return ImageDataset(pixel_file, entries[is_readable], manifest.rows[is_readable], preprocessing)


def _get_store_directory(manifest: Manifest, preprocessing: Preprocessing) -> Path:
    """Return one directory per source, split and preprocessing, so that a changed source replaces its store."""
    splits = sorted(set(manifest.rows["split"]))
    key = f"{manifest.source.resolve()} {splits} {preprocessing}"
    return get_cache_directory() / "stores" / hashlib.sha256(os.fsencode(key)).hexdigest()[:16]


def _compute_fingerprint(manifest: Manifest) -> str:
    """Hash the store format, the row index, and each file's path, size and timestamps."""
    digest = hashlib.sha256(f"{_FORMAT_VERSION} {ENTRY_DTYPE.descr}".encode())
    digest.update(manifest.rows.index.to_numpy().tobytes())
    paths = [str(manifest.source)] if manifest.read_arrays else manifest.iterate_paths()
    for path in paths:
        try:
            stat = os.stat(path)  # noqa: PTH116 (pathlib is three times slower here)
            digest.update(os.fsencode(f"{path} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}\n"))
        except OSError:
            digest.update(os.fsencode(f"{path} missing\n"))
    return digest.hexdigest()[:16]


def _describe_unreadable_images(manifest: Manifest, errors: list[tuple[str, str]], metadata_file: Path) -> str:
    details = format_truncated_list((f"{path} ({error})" for path, error in errors), _MAX_REPORTED_FILES)
    message = f"{len(errors):,} of {len(manifest):,} images in {manifest.source} cannot be read: {details}."
    if len(errors) > _MAX_REPORTED_FILES:
        message += f" All are listed in {metadata_file}."
    return message


def _resolve_intensity_range(preprocessing: Preprocessing, sample_ranges: dict[str, SampleRange]) -> Preprocessing:
    """Replace an intensity range of "auto" with one that covers `sample_ranges`, which are keyed by image path."""
    if preprocessing.intensity_range != "auto":
        return preprocessing
    return replace(preprocessing, intensity_range=choose_intensity_range(list(sample_ranges.values())))


def _report_intensity_range(preprocessing: Preprocessing, sample_ranges: dict[str, SampleRange]) -> None:
    if isinstance(preprocessing.intensity_range, str):
        return
    low, high = preprocessing.intensity_range
    message = f"{len(sample_ranges):,} images have over 8 bits per sample; model.intensity_range is {low:g},{high:g}."
    clipped_paths = [path for path, (lowest, highest) in sample_ranges.items() if lowest < low or highest > high]
    if clipped_paths:
        message += (
            f" Values outside it are clipped in {len(clipped_paths):,} images: {format_truncated_list(clipped_paths)}."
        )
    logger.info(message)


def _build_store(manifest: Manifest, preprocessing: Preprocessing, base_path: Path) -> None:
    """Decode all images and write the store's three files. An unreadable image gets an entry of zeros."""
    _delete_unused_stores(base_path.parent)
    _check_free_space(manifest, preprocessing, base_path.parent)
    entries = np.zeros(len(manifest), ENTRY_DTYPE)
    paths = manifest.rows["path"].tolist()
    errors = []
    sample_ranges: dict[str, SampleRange] = {}
    is_pending = np.ones(len(manifest), bool)
    with (
        atomic_write(base_path.with_suffix(".pixels")) as file,
        create_progress_bar("Decoding", len(manifest), "images") as progress_bar,
    ):
        # An image that needs the data set's intensity range is measured in the first pass and decoded in the second.
        while is_pending.any():
            decoded_images = map_images(decode_image, manifest.select_rows(is_pending), preprocessing)
            for index, image in zip(np.flatnonzero(is_pending), decoded_images, strict=True):
                if image.sample_range:
                    sample_ranges[paths[index]] = image.sample_range
                if image.error:
                    errors.append((paths[index], image.error))
                elif image.pixels is not None:
                    entries[index] = _append_image(file, image)
                else:
                    continue
                is_pending[index] = False
                progress_bar.update()
            if sample_ranges:
                preprocessing = _resolve_intensity_range(preprocessing, sample_ranges)
    with atomic_write(base_path.with_suffix(".npy")) as file:
        np.save(file, entries)
    metadata = {"source": str(manifest.source), "unreadable": errors, "sample_ranges": sample_ranges}
    write_json(base_path.with_suffix(".json"), metadata)


def _append_image(file: IO[bytes], image: DecodedImage) -> tuple[Any, ...]:
    """Write the image's pixels to `file`, and return the fields of its ENTRY_DTYPE value."""
    assert image.pixels is not None
    content = image.pixels.tobytes()
    digest = np.frombuffer(hashlib.sha256(content).digest(), np.uint8)
    offset = file.tell()
    file.write(content)
    return offset, image.pixels.shape, digest, image.signature


def _delete_unused_stores(directory: Path) -> None:
    """Delete the earlier stores of a source, except those that a process on any node has mapped."""
    for pixel_file in directory.glob("*.pixels*"):
        fingerprint = pixel_file.name.partition(".")[0]
        with pixel_file.open("r+b") as file, suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in sorted(directory.glob(f"{fingerprint}.*")):  # the .json file first
                path.unlink()


def _check_free_space(manifest: Manifest, preprocessing: Preprocessing, directory: Path) -> None:
    required_bytes = _estimate_bytes_per_image(manifest, preprocessing) * len(manifest)
    free_bytes = shutil.disk_usage(directory).free
    message = (
        f"{len(manifest):,} images at {preprocessing.resize_size} px require about {required_bytes / 1e6:,.0f} MB "
        f"in {directory}"
    )
    if _FREE_SPACE_FACTOR * required_bytes > free_bytes:
        raise RclError(f"{message}, where {free_bytes / 1e6:,.0f} MB is free. Set RCL_CACHE to a larger disk.")
    if required_bytes > _MIN_REPORTED_BYTES:
        logger.info(f"{message}.")


def _estimate_bytes_per_image(manifest: Manifest, preprocessing: Preprocessing) -> float:
    square_bytes = 3 * preprocessing.resize_size**2
    if preprocessing.crop_mode != "center" or manifest.read_arrays:
        return square_bytes
    # "center" keeps each image's aspect ratio, so measure a sample.
    stride = len(manifest) // _SIZE_SAMPLE_COUNT + 1
    images = [decode_image(path, preprocessing) for path in manifest.iterate_paths(slice(None, None, stride))]
    byte_counts = [image.pixels.size for image in images if image.pixels is not None]
    return float(np.mean(byte_counts)) if byte_counts else square_bytes
