"""Builds the embedded data set from Debian's `dataset-fashion-mnist`: python -m rcl_core.data.fashion data"""

import gzip
import hashlib
import sys
from pathlib import Path

import numpy as np

from rcl_core.data.long_tail import compute_long_tail_counts, sort_indices_by_hash, split_long_tailed_indices
from rcl_core.errors import RclError

_DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
_CLASS_NAMES = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]
_VALIDATION_IMAGES_PER_CLASS = 200
_TEST_IMAGES_PER_CLASS = 500
# MNIST's files have the same names and headers, so only a checksum distinguishes the two data sets.
# These are checksums of the decompressed bytes, because Debian recompresses the files.
_MD5_CHECKSUMS = {
    "train-images-idx3": "f4a8712d7a061bf5bd6d2ca38dc4d50a",
    "train-labels-idx1": "9018921c3c673c538a1fc5bad174d6f9",
    "t10k-images-idx3": "8181f5470baa50b63fa0f6fddb340f0a",
    "t10k-labels-idx1": "15d484375f8d13e6eb1aabb0c3f46965",
}


def write_datasets(output_directory: Path, source_directory: Path = _DEBIAN_DIRECTORY) -> None:
    """Write long_tailed.npz, balanced.npz, validation.npz and test.npz from the IDX files in `source_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)

    images, labels = _read_split(source_directory, "train")
    long_tailed_counts = compute_long_tail_counts(len(_CLASS_NAMES), max_count=1280, min_count=5)
    equal_partitions = np.array_split(np.arange(sum(long_tailed_counts)), len(_CLASS_NAMES))
    balanced_counts = [len(partition) for partition in equal_partitions]
    split = split_long_tailed_indices(
        sort_indices_by_hash(images, labels), long_tailed_counts, balanced_counts, _VALIDATION_IMAGES_PER_CLASS
    )
    for name, indices in split._asdict().items():
        _write_npz(output_directory / f"{name}.npz", images[indices], labels[indices])

    images, labels = _read_split(source_directory, "t10k")
    indices_by_class = sort_indices_by_hash(images, labels)
    test_indices = np.concatenate([indices[:_TEST_IMAGES_PER_CLASS] for indices in indices_by_class.values()])
    _write_npz(output_directory / "test.npz", images[test_indices], labels[test_indices])


def _read_split(directory: Path, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 images, (n, 28, 28), and labels, (n,)."""
    pixels = _read_idx_file(directory, f"{prefix}-images-idx3", header_size=16)
    labels = _read_idx_file(directory, f"{prefix}-labels-idx1", header_size=8)
    return pixels.reshape(-1, 28, 28), labels


def _read_idx_file(directory: Path, name: str, header_size: int) -> np.ndarray:
    file = directory / f"{name}-ubyte.gz"
    content = gzip.decompress(file.read_bytes()) if file.exists() else b""
    if hashlib.md5(content).hexdigest() != _MD5_CHECKSUMS[name]:
        raise RclError(f"{file} is missing or is not Fashion-MNIST. Install dataset-fashion-mnist.")
    return np.frombuffer(content, np.uint8, offset=header_size)


def _write_npz(file: Path, images: np.ndarray, labels: np.ndarray) -> None:
    np.savez_compressed(file, images=images, labels=labels, classes=_CLASS_NAMES)


if __name__ == "__main__":
    write_datasets(Path(sys.argv[1]))
