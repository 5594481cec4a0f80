"""The time and peak memory of indexing a directory, building its store and finding near-duplicates, by file count."""

import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import joblib
import numpy as np
from PIL import Image

from benchmarks.baseline.decoding import decode_without_signature, skip_signature
from benchmarks.harness import Metrics, Row, measure_in_subprocess, measure_seconds, record_table
from benchmarks.images import ImageFormat, write_images
from rcl_core.data import decoding, store
from rcl_core.data.duplicates.search import find_duplicate_groups
from rcl_core.data.readers.source import read_source
from rcl_core.preprocessing import Preprocessing

FILE_COUNTS = (20_000, 200_000)
DUPLICATE_INTERVAL = 10  # every tenth file is a near-duplicate of the previous file


def write_mosaics(directory: Path, tiles: np.ndarray, indices: range) -> None:
    """Write a 128 x 96 JPEG for each index: a random 4 x 4 mosaic of `tiles`, of shape (n, 24, 32, 3)."""

    def write_mosaic(index: int) -> None:
        is_duplicate = index % DUPLICATE_INTERVAL == 1
        rng = np.random.default_rng(index - 1 if is_duplicate else index)
        tile_grid = tiles[rng.integers(len(tiles), size=(4, 4))]  # (4, 4, 24, 32, 3)
        pixels = tile_grid.swapaxes(1, 2).reshape(96, 128, 3)
        if is_duplicate:
            brightness = rng.uniform(0.6, 1.3)
            pixels = (pixels * brightness).clip(0, 255).astype(np.uint8)
        path = directory / str(index % 100) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, quality=70 if is_duplicate else 90)

    with ThreadPoolExecutor(joblib.cpu_count()) as executor:
        list(executor.map(write_mosaic, indices))


def _load_store(image_directory: Path) -> store.ImageDataset:
    return store.load_images(read_source(image_directory), Preprocessing(64))


def _measure_without_detection(image_directory: Path) -> Metrics:
    with (
        mock.patch.object(store, "decode_image", decode_without_signature),  # for worker processes
        mock.patch.object(decoding, "compute_signature", skip_signature),  # for threads of this process
    ):
        start_time = time.perf_counter()
        images = _load_store(image_directory)
        build_seconds = time.perf_counter() - start_time
    if any(images.signatures.tobytes()):
        raise RuntimeError("The baseline computed signatures: the patches of rcl_core.data had no effect.")
    return {"build_seconds": build_seconds}


def _measure_with_detection(image_directory: Path) -> Metrics:
    start_time = time.perf_counter()
    images = _load_store(image_directory)
    group_indices = find_duplicate_groups(images.signatures)  # -1 for an image without a near-duplicate
    build_seconds = time.perf_counter() - start_time
    return {
        "build_seconds": build_seconds,
        "reopen_seconds": measure_seconds(lambda: _load_store(image_directory)),
        "store_bytes": images.pixel_file.stat().st_size,
        "duplicate_count": int((group_indices >= 0).sum()),
    }


def _measure_row(image_directory: Path, file_count: int) -> Row:
    baseline_seconds = measure_in_subprocess(_measure_without_detection, image_directory)["build_seconds"]
    metrics = measure_in_subprocess(_measure_with_detection, image_directory)
    expected_duplicate_count = 2 * file_count // DUPLICATE_INTERVAL  # both images of each pair
    return {
        "files": f"{file_count:,}",
        "seconds to build": f"{baseline_seconds:.1f}",
        "with detection": f"{metrics['build_seconds']:.1f}",
        "detection overhead": f"{metrics['build_seconds'] / baseline_seconds - 1:.0%}",
        "seconds to reopen": f"{metrics['reopen_seconds']:.1f}",
        "near-duplicates found": f"{metrics['duplicate_count']:,} of {expected_duplicate_count:,}",
        "store (GB)": f"{metrics['store_bytes'] / 1e9:.2f}",
        "peak memory (GB)": f"{metrics['peak_memory_gb']:.2f}",
    }


def measure_rows(file_counts: Iterable[int], tile_count: int = 1000) -> list[Row]:
    """Measure one directory as it grows to each of `file_counts`, which must be increasing."""
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        tile_directory = write_images(Path(directory, "tiles"), tile_count, ImageFormat(32, 24, "png"))
        tiles = np.stack([np.asarray(Image.open(path)) for path in sorted(tile_directory.glob("*/*"))])
        image_directory = Path(directory, "mosaics")
        written_count = 0
        for file_count in file_counts:
            write_mosaics(image_directory, tiles, range(written_count, file_count))
            written_count = file_count
            rows.append(_measure_row(image_directory, file_count))
    return rows


def main() -> None:
    record_table("store", measure_rows(FILE_COUNTS))
