"""CIFAR-10 and CIFAR-100, from the official archive, its extracted directory, or a copy as PNG files."""

import hashlib
import io
import pickle
import tarfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.data.long_tail import compute_long_tail_counts, sort_indices_by_hash, split_long_tailed_indices
from rcl_core.data.manifest import Manifest
from rcl_core.data.readers.source import read_source
from rcl_core.data.store import load_images
from rcl_core.errors import RclError, format_truncated_list
from rcl_core.preprocessing import Preprocessing

_IMAGE_SIZE = 32
_VALIDATION_IMAGE_COUNT = 2000  # over all classes
_ALLOWED_NUMPY_GLOBALS = {"_reconstruct": np.empty(0).__reduce__()[0], "ndarray": np.ndarray, "dtype": np.dtype}


class _ArrayUnpickler(pickle.Unpickler):
    """Loads built-in values and NumPy arrays, and rejects any other global."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _ALLOWED_NUMPY_GLOBALS:
            return _ALLOWED_NUMPY_GLOBALS[name]
        raise RclError(f"A CIFAR file contains a pickled {module}.{name}, but only NumPy arrays are allowed.")


def read_cifar(path: Path, kind: str) -> Manifest:
    """List the training and test images at `path`. `kind` is "cifar10" or "cifar100"."""
    if path.name.startswith("cifar-"):
        return _read_official_files(path, kind)
    manifest = read_source(path)
    if manifest.rows["path"].str.contains(r"\.jpe?g$", case=False).any():
        raise RclError(f"{path} is a JPEG copy, whose pixels differ from CIFAR's. Use the official archive.")
    return manifest


def _read_official_files(path: Path, kind: str) -> Manifest:
    from torchvision import datasets  # for its lists of file names and checksums

    dataset_class = getattr(datasets, kind.upper())
    metadata_name = dataset_class.meta["filename"]
    checksums = dict(dataset_class.train_list + dataset_class.test_list)
    checksums[metadata_name] = dataset_class.meta["md5"]
    batches = _load_pickled_files(path, checksums)
    class_names = batches[metadata_name][dataset_class.meta["key"]]

    records = []
    pixel_batches = []
    for split, file_list in (("train", dataset_class.train_list), ("test", dataset_class.test_list)):
        for name, _ in file_list:
            pixel_batches.append(batches[name]["data"])
            labels = batches[name].get("fine_labels") or batches[name]["labels"]
            for index, label in enumerate(labels):
                records.append({"path": f"{name}#{index}", "label": class_names[label], "split": split})

    @cache
    def read_arrays() -> np.ndarray:
        images = np.concatenate(pixel_batches).reshape(-1, 3, _IMAGE_SIZE, _IMAGE_SIZE)  # (n, 3, 32, 32)
        return images.transpose(0, 2, 3, 1)  # (n, 32, 32, 3)

    return Manifest.from_rows(path, path.parent, records, read_arrays)


def _load_pickled_files(path: Path, checksums: dict[str, str]) -> dict[str, Any]:
    """Verify and unpickle each file that `checksums` maps to an MD5 digest."""
    contents = _read_files(path, set(checksums))
    invalid_names = [name for name, md5 in checksums.items() if hashlib.md5(contents.get(name, b"")).hexdigest() != md5]
    if invalid_names:
        raise RclError(
            f"These files of {path} are missing or fail their MD5 check: {format_truncated_list(invalid_names)}. "
            "Download it again."
        )
    return {name: _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load() for name, content in contents.items()}


def _read_files(path: Path, names: set[str]) -> dict[str, bytes]:
    """Return the bytes of those `names` that exist in the directory or tar archive `path`."""
    if path.is_dir():
        return {name: (path / name).read_bytes() for name in names if (path / name).exists()}
    contents = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = Path(member.name).name
                if member.isfile() and name in names and (file := archive.extractfile(member)):
                    contents[name] = file.read()
    except (tarfile.TarError, EOFError) as error:
        raise RclError(f"{path} is corrupt ({error}). Download it again.") from None
    return contents


def load_cifar_lt(manifest: Manifest, head_count: int, ratio: float, preprocessing: Preprocessing) -> StudyDatasets:
    """Subsample CIFAR to a long tail. Class sizes decrease in alphabetical order.

    Args:
        manifest: The result of `read_cifar`.
        head_count: The number of training images in the largest class.
        ratio: The size of the largest class divided by that of the smallest.
        preprocessing: How the returned images are decoded. It has no effect on which are selected.
    """
    train_manifest = manifest.select_split("train")
    test_manifest = manifest.select_split("test")
    if not len(train_manifest) or not len(test_manifest):
        raise RclError(f"{manifest.source} must have train/ and test/ directories, each with one directory per class.")

    originals = load_images(train_manifest, replace(preprocessing, image_size=_IMAGE_SIZE, crop_pct=1.0))
    class_names, labels = np.unique(originals.labels, return_inverse=True)
    class_count = len(class_names)
    long_tailed_counts = compute_long_tail_counts(class_count, head_count, head_count / ratio)
    balanced_counts = [sum(long_tailed_counts) // class_count] * class_count
    is_too_small = np.bincount(labels) < np.maximum(long_tailed_counts, balanced_counts)
    if is_too_small.any():
        raise RclError(
            f"These classes of {manifest.source} have too few images for data.head={head_count} and "
            f"data.ratio={ratio:g}: {format_truncated_list(class_names[is_too_small])}."
        )
    indices_by_class = sort_indices_by_hash(originals.get_images(np.arange(len(originals))), labels)
    validation_count = _VALIDATION_IMAGE_COUNT // class_count
    split = split_long_tailed_indices(indices_by_class, long_tailed_counts, balanced_counts, validation_count)

    images = load_images(train_manifest, preprocessing)
    return StudyDatasets(
        long_tailed=images.select_subset(split.long_tailed),
        validation=images.select_subset(split.validation),
        test=load_images(test_manifest, preprocessing),
        balanced=images.select_subset(split.balanced),
    )
