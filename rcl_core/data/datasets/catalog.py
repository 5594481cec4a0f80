"""The expected paths and the download addresses of public data sets. Nothing is downloaded."""

from pathlib import Path
from typing import NamedTuple

from rcl_core.errors import RclError


class _CatalogEntry(NamedTuple):
    candidate_paths: list[str]  # relative to the data directory; the first that exists is used
    origin: str  # where a user can download it


_IMAGENET_LT_ORIGIN = "github.com/zhmiao/OpenLongTailRecognition-OLTR"
_INATURALIST_ORIGIN = "github.com/visipedia/inat_comp, under 2018"
_CIFAR_ORIGIN = "www.cs.toronto.edu/~kriz/cifar.html"
_DTD_ORIGIN = "www.robots.ox.ac.uk/~vgg/data/dtd"

_CATALOG = {
    "imagenet": _CatalogEntry(
        ["imagenet/ILSVRC/Data/CLS-LOC/train", "ILSVRC/Data/CLS-LOC/train", "imagenet/train"],
        "image-net.org (ILSVRC2012)",
    ),
    "imagenet-lt train": _CatalogEntry(
        ["ImageNet_LT_train.txt", "imagenet/ImageNet_LT_train.txt"], _IMAGENET_LT_ORIGIN
    ),
    "imagenet-lt val": _CatalogEntry(["ImageNet_LT_val.txt", "imagenet/ImageNet_LT_val.txt"], _IMAGENET_LT_ORIGIN),
    "imagenet-lt test": _CatalogEntry(["ImageNet_LT_test.txt", "imagenet/ImageNet_LT_test.txt"], _IMAGENET_LT_ORIGIN),
    "inat2018": _CatalogEntry(["inat2018/train_val2018"], _INATURALIST_ORIGIN),
    "inat2018 train": _CatalogEntry(
        ["inat2018/train2018.json", "inat2018/iNaturalist18_train.txt"], _INATURALIST_ORIGIN
    ),
    "inat2018 val": _CatalogEntry(["inat2018/val2018.json", "inat2018/iNaturalist18_val.txt"], _INATURALIST_ORIGIN),
    "cifar100": _CatalogEntry(["cifar-100-python.tar.gz", "cifar-100-python", "cifar100"], _CIFAR_ORIGIN),
    "cifar10": _CatalogEntry(
        ["cifar-10-python.tar.gz", "cifar-10-batches-py", "cifar10", "cifar10.npz"], _CIFAR_ORIGIN
    ),
    "imagenet-v2": _CatalogEntry(
        ["imagenetv2-matched-frequency-format-val", "ImageNetV2-matched-frequency"],
        "github.com/modestyachts/ImageNetV2",
    ),
    "imagenet-sketch": _CatalogEntry(
        ["imagenet-sketch/sketch", "sketch", "imagenet-sketch"], "github.com/HaohanWang/ImageNet-Sketch"
    ),
    "imagenet-r": _CatalogEntry(["imagenet-r"], "people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar"),
    "imagenet-o": _CatalogEntry(["imagenet-o"], "people.eecs.berkeley.edu/~hendrycks/imagenet-o.tar"),
    "dtd": _CatalogEntry(["dtd/images", "dtd.npz"], _DTD_ORIGIN),
    "texture": _CatalogEntry(["dtd/images"], _DTD_ORIGIN),
    "inat-ood": _CatalogEntry(
        ["iNaturalist/images"], "pages.cs.wisc.edu/~huangrui/imagenet_ood_dataset/iNaturalist.tar.gz"
    ),
    "openimage-o": _CatalogEntry(["openimage-o"], "the Open Images V3 test set"),
    "openimage-o list": _CatalogEntry(["openimage_o.txt"], "github.com/haoqiwang/vim, under datalists"),
}


def find_dataset_paths(data_directory: Path, keys: list[str]) -> dict[str, Path]:
    """Return the file or directory of each catalog key. One RclError lists all that are missing."""
    paths = {}
    missing_descriptions = []
    for key in keys:
        entry = _CATALOG[key]
        existing_paths = [path for path in entry.candidate_paths if (data_directory / path).exists()]
        if existing_paths:
            paths[key] = data_directory / existing_paths[0]
        else:
            missing_descriptions.append(f"  {' or '.join(entry.candidate_paths)}, from {entry.origin}")
    if missing_descriptions:
        heading = f"These paths are missing from {data_directory} (symbolic links are accepted):"
        raise RclError("\n".join([heading, *missing_descriptions]))
    return paths
