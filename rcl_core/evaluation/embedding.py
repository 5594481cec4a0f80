"""The features of a source's images, and the .npz file in which `embed` saves them."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from rcl_core.data.readers.source import Source, read_source
from rcl_core.data.store import load_images
from rcl_core.errors import RclError
from rcl_core.evaluation.encoder import create_encoder
from rcl_core.file_io import atomic_write
from rcl_core.models.inputs import override_preprocessing
from rcl_core.models.weights import load_model


def extract_source_features(
    model: str | Path, source: Source, processes: int, input_overrides: dict[str, Any]
) -> tuple[pd.Series, pd.Index, Tensor]:
    """Encode the readable images of `source`.

    Args:
        model: A run directory or a timm model.
        source: The images.
        processes: The number of processes for feature extraction.
        input_overrides: Fields of Preprocessing that replace those stored with the model.

    Returns:
        The paths of all images, the index labels in that series of the readable images, and their features with
        shape (readable_count, feature_dim).
    """
    manifest = read_source(source)
    backbone = load_model(model)
    override_preprocessing(backbone, input_overrides)
    encoder = create_encoder(backbone)
    images = load_images(manifest, encoder.preprocessing, skip_unreadable=True)
    paths = pd.Series(list(manifest.iterate_paths()), manifest.rows.index)
    features = encoder.extract_features({"all": images}, processes)["all"]
    return paths, images.rows.index, features


def check_feature_file(path: Path) -> None:
    """Raise an RclError unless `path` is an .npz file that is new or that `embed` wrote."""
    if path.suffix != ".npz":
        raise RclError(f"The output file must have the suffix .npz, got {path}.")
    if path.exists() and not _is_feature_file(path):
        raise RclError(f"{path} exists and was not written by `rcl embed`. Choose another output file.")


def _is_feature_file(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return set(archive.namelist()) == {"paths.npy", "features.npy"}


def write_feature_file(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Save `arrays` atomically as an .npz file that loads without pickle."""
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, **arrays)
