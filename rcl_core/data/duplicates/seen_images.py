"""A record of the images that a run was trained on, to find them again in a test set.

A run's directory may be published, so it contains only hashes, which match identical pixels. Signatures match
near-duplicates too, but they are thumbnails, so they are kept in the private cache beside the image stores.
"""

from pathlib import Path

import numpy as np
from filelock import FileLock

from rcl_core.console import logger
from rcl_core.data.duplicates.search import has_near_duplicate
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.store import get_cache_directory
from rcl_core.errors import format_truncated_list
from rcl_core.file_io import atomic_write
from rcl_core.run_directory import RunDirectory


def record_training_images(run: RunDirectory, images: ImageDataset) -> None:
    """Record `images` as the training set of `run`, whose run.json must exist."""
    signatures_file = _get_signatures_file(run)
    signatures_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_write(run.image_hashes_file) as file:
        np.save(file, _get_short_hashes(images))
    with FileLock(signatures_file.with_name("lock")), atomic_write(signatures_file) as file:
        np.save(file, images.signatures)


def count_seen_images(run: RunDirectory, test: ImageDataset) -> int | None:
    """Report and return the number of `test` images that `run` was trained on; None if it has no record of them."""
    if not run.image_hashes_file.exists():
        logger.info(
            f"{run.directory} does not record its training images, so their overlap with the test set is unknown."
        )
        return None
    is_seen = np.isin(_get_short_hashes(test), np.load(run.image_hashes_file))
    signatures_file = _get_signatures_file(run)
    if signatures_file.exists():
        is_seen |= has_near_duplicate(test.signatures, np.load(signatures_file))
    else:
        logger.info(
            f"{run.directory} was trained with another cache, so only identical pixels count as overlap with it."
        )
    if is_seen.any():
        logger.info(
            f"{is_seen.sum():,} of {len(test):,} test images, or near-duplicates of them, are among the training "
            f"images of {run.directory}, so the scores may be optimistic: "
            f"{format_truncated_list(test.rows['path'][is_seen])}."
        )
    return int(is_seen.sum())


def _get_short_hashes(images: ImageDataset) -> np.ndarray:
    return np.ascontiguousarray(images.entries["sha256"][:, :8]).view("<u8").ravel()


def _get_signatures_file(run: RunDirectory) -> Path:
    return get_cache_directory() / "signatures" / f"{run.read_metadata()['data']['sha256']}.npy"
