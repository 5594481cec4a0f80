"""Images stored as arrays in one `.npz` file."""

import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from rcl_core.data.manifest import Manifest
from rcl_core.data.readers.labels import normalize_labels
from rcl_core.errors import RclError, format_truncated_list


def read_npz(file: Path) -> Manifest:
    """Read the array `images`, and the optional arrays `labels` and `classes`, which integer labels index."""
    image_count = len(_load_image_array(file))
    columns = {"path": [f"{file.name}#{index}" for index in range(image_count)]}
    arrays = _load_arrays(file, "labels", "classes")
    if "labels" in arrays:
        labels = _format_labels(file, image_count, arrays["labels"], arrays.get("classes"))
        columns["label"] = normalize_labels(file, pd.Series(labels, dtype=str)).tolist()
    return Manifest.from_rows(file, file.parent, columns, read_arrays=partial(_load_image_array, file))


def _load_arrays(file: Path, *names: str) -> dict[str, np.ndarray]:
    """Return those of `names` that `file` contains."""
    try:
        with np.load(file, allow_pickle=False) as archive:
            if "images" not in archive:
                raise RclError(f"{file} has no array named 'images', only: {format_truncated_list(archive)}.")
            return {name: archive[name] for name in names if name in archive}
    except (ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise RclError(f"{file} is not an .npz file of numeric or string arrays: {error}") from error


def _load_image_array(file: Path) -> np.ndarray:
    """Return uint8 images of shape (n, height, width, channels), with 1 or 3 channels."""
    images = _load_arrays(file, "images")["images"]
    if images.ndim == 3:
        images = images[..., None]
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] not in (1, 3):
        raise RclError(
            f"'images' in {file} must be uint8, N x height x width or N x height x width x 3, "
            f"but is {images.dtype} of shape {images.shape}."
        )
    return images


def _format_labels(file: Path, image_count: int, labels: np.ndarray, classes: np.ndarray | None) -> list[str]:
    """Convert the array `labels` to one string per image."""
    if labels.shape not in ((image_count,), (image_count, 1)):
        raise RclError(f"{file} has {image_count:,} images but 'labels' of shape {labels.shape}.")
    labels = labels.ravel()
    if labels.dtype.kind in "US":
        return labels.astype(str).tolist()
    labels = _convert_to_integers(file, labels)
    if classes is not None and image_count and labels.max() >= len(classes):
        raise RclError(f"{file} has label {labels.max()} but only {len(classes)} 'classes'.")
    class_names = [] if classes is None else classes.astype(str).tolist()
    return [_format_label(label, class_names) for label in labels.tolist()]


def _convert_to_integers(file: Path, labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind in "iu":
        return labels
    if labels.dtype.kind != "f":
        raise RclError(f"'labels' in {file} must be integers or strings, but is {labels.dtype}.")
    labels = np.where(np.isnan(labels), -1, labels)  # an integer column becomes float once it contains NaN
    invalid_labels = labels[np.isinf(labels) | (labels != labels.round())]
    if invalid_labels.size:
        raise RclError(f"'labels' in {file} must be integers or strings, but contains {invalid_labels[0]}.")
    return labels.astype(np.int64)


def _format_label(label: int, class_names: list[str]) -> str:
    """Every negative label means unlabelled. -1 is left to `normalize_labels`, which reports it."""
    if label < -1:
        return ""
    if label >= 0 and class_names:
        return class_names[label]
    return str(label)
