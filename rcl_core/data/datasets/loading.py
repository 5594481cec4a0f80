"""Loads the data sets that a study's `data` settings name."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from rcl_core.data.corruptions import CORRUPTIONS
from rcl_core.data.datasets.catalog import find_dataset_paths
from rcl_core.data.datasets.cifar import load_cifar_lt, read_cifar
from rcl_core.data.datasets.custom import load_custom_datasets
from rcl_core.data.datasets.imagenet import load_imagenet_lt, read_open_images, read_textures
from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.data.long_tail import get_shot_group
from rcl_core.data.manifest import Manifest
from rcl_core.data.readers.source import read_source
from rcl_core.data.store import load_images
from rcl_core.data_config import DatasetConfig
from rcl_core.errors import RclError
from rcl_core.preprocessing import Preprocessing

# The catalog keys that each data set requires. One that is not listed requires the key of its own name.
_CATALOG_KEYS: dict[str, list[str]] = {
    "embedded": [],
    "imagenet-lt": ["imagenet", "imagenet-lt train", "imagenet-lt val", "imagenet-lt test"],
    "inat2018": ["inat2018", "inat2018 train", "inat2018 val"],
    "digits": [],
    "openimage-o": ["openimage-o", "openimage-o list"],
}


def load_datasets(data: DatasetConfig, root: Path, preprocessing: Preprocessing) -> StudyDatasets:
    """Load the splits, shifted test sets and out-of-distribution sets of `data`, whose path is relative to `root`."""
    directory = root / Path(data.path).expanduser()
    if data.kind == "own":
        return load_custom_datasets(directory, preprocessing, near_duplicates=data.near_duplicates)

    # Decoding can take hours, so every path is checked and every list is read first.
    imagenet_shifts: list[str] = [name for name in data.shift if name not in CORRUPTIONS]
    catalog_keys = [key for name in (data.kind, *imagenet_shifts, *data.ood) for key in _CATALOG_KEYS.get(name, [name])]
    paths = find_dataset_paths(directory, catalog_keys)
    ood_manifests: dict[str, Manifest] = {name: _read_ood_set(name, paths) for name in data.ood}
    if imagenet_shifts and data.kind != "imagenet-lt":
        raise RclError(
            f"data.shift includes {imagenet_shifts[0]}, which has ImageNet's classes and requires "
            f"data.kind=imagenet-lt, got {data.kind}."
        )

    if data.kind == "embedded":
        datasets = _load_embedded(directory, preprocessing)
    elif data.kind == "imagenet-lt":
        datasets = load_imagenet_lt(paths, imagenet_shifts, preprocessing)
    elif data.kind == "inat2018":
        datasets = _load_inaturalist(paths, preprocessing)
    else:
        datasets = load_cifar_lt(read_cifar(paths[data.kind], data.kind), data.head, data.ratio, preprocessing)

    assert datasets.test is not None
    ood_sets = {name: load_images(manifest, preprocessing) for name, manifest in ood_manifests.items()}
    corrupted_sets = {name: replace(datasets.test, corruption=name) for name in data.shift if name in CORRUPTIONS}
    return replace(datasets, shifted=datasets.shifted | corrupted_sets, ood=ood_sets)


def _load_embedded(directory: Path, preprocessing: Preprocessing) -> StudyDatasets:
    return StudyDatasets(
        long_tailed=load_images(read_source(directory / "long_tailed.npz"), preprocessing),
        validation=load_images(read_source(directory / "validation.npz"), preprocessing),
        test=load_images(read_source(directory / "test.npz"), preprocessing),
        balanced=load_images(read_source(directory / "balanced.npz"), preprocessing),
    )


def _load_inaturalist(paths: dict[str, Path], preprocessing: Preprocessing) -> StudyDatasets:
    """Test on the official validation set, and validate on one training image per class.

    Few-shot classes give no validation image, nor do classes whose shot group that would change.
    """
    train_manifest = read_source(paths["inat2018 train"])
    test_manifest = read_source(paths["inat2018 val"])
    images = load_images(train_manifest, preprocessing)

    rows = images.rows.assign(digest=images.digests).reset_index(drop=True).sort_values("digest")
    class_sizes = rows.groupby("label")["path"].transform("size")
    shot_groups = class_sizes.map(get_shot_group)
    keeps_shot_group = (class_sizes - 1).map(get_shot_group) == shot_groups
    is_first_of_class = ~rows["label"].duplicated()
    is_validation = (is_first_of_class & keeps_shot_group & (shot_groups != "few")).sort_index()
    return StudyDatasets(
        long_tailed=images.select_subset(~is_validation),
        validation=images.select_subset(is_validation),
        test=load_images(test_manifest, preprocessing),
    )


def _read_ood_set(name: str, paths: dict[str, Path]) -> Manifest:
    if name == "digits":
        return _read_digits()
    if name == "texture":
        return read_textures(paths[name])
    if name == "openimage-o":
        return read_open_images(paths["openimage-o list"], paths[name])
    if name in ("cifar10", "cifar100"):
        return read_cifar(paths[name], name).select_test_rows()
    return read_source(paths[name]).select_test_rows()


def _read_digits() -> Manifest:
    """List scikit-learn's 8 x 8 digits. Its import takes a second, so that is deferred until they are decoded."""

    def read_arrays() -> np.ndarray:
        from sklearn.datasets import load_digits

        images = load_digits().images[..., None]  # (n, 8, 8, 1), from 0 to 16
        return (images * (255 / 16)).round().astype(np.uint8)

    module_spec = find_spec("sklearn")
    assert module_spec and module_spec.origin
    file = Path(module_spec.origin).parent / "datasets/data/digits.csv.gz"
    image_count = len(np.loadtxt(file, delimiter=",", usecols=0))
    paths = [f"digits#{index}" for index in range(image_count)]
    return Manifest.from_rows(file, file.parent, {"path": paths}, read_arrays)
