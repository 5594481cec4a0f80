"""Display names and line styles of methods, shot groups and data sets."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from rcl_core.registry import get_method_spec, list_method_names
from rcl_core.study.spec import STREAMS

SHOT_GROUP_LABELS = {"many": "Many", "medium": "Medium", "few": "Few", "all": "All"}

_REFERENCE_LABELS = {"random": "Random features", "start": "Starting weights", "pixels": "Raw pixels"}
_PUBLISHED_NAMES = {("mae", "bal_bce"): "LiVT"}  # by method and long-tail correction
_DASH_PATTERNS = ((4, 1.5), (1, 1), (5, 1, 1, 1), (2, 3))
_DATASET_LABELS = {
    "line-drawing": "Line-drawing rendition",
    "blur": "Blur rendition",
    "noise": "Noise rendition",
    "colour": "Colour rendition",
    "imagenet-v2": "ImageNet-V2",
    "imagenet-sketch": "ImageNet-Sketch",
    "imagenet-r": "ImageNet-R",
    "imagenet-o": "ImageNet-O",
    "inat-ood": "iNaturalist-OOD",
    "openimage-o": "OpenImage-O",
    "texture": "Texture",
    "dtd": "DTD",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "digits": "Digits",
}


def _get_unique_label(name: str) -> str:
    """Return the label of a method or a reference. Tables group rows by label, so a duplicate gets `name` appended."""
    if name in _REFERENCE_LABELS:
        return _REFERENCE_LABELS[name]
    spec = get_method_spec(name)
    if spec.is_builtin:
        return spec.label
    other_labels = {get_method_spec(other).label for other in list_method_names() if other != name}
    other_labels.update(_REFERENCE_LABELS.values())
    return f"{spec.label} ({name})" if spec.label in other_labels else spec.label


def format_method_title(method: str, pretrain_data: str = "", correction: str = "") -> str:
    """Return the display name of a table row or a plotted line.

    Args:
        method: A method or a reference, optionally with variants, as in "simclr+replay".
        pretrain_data: The pre-training set or stream. The long-tailed set is the default and is not named.
        correction: The method that corrected the classifier for the long tail: the column `variant` of result files.
    """
    base_method, *variants = method.split("+")
    title = _get_unique_label(base_method)
    for variant in variants:
        title += f", {variant.replace('_', ' ')}"
    if correction:
        title += f" + {_get_unique_label(correction)}"
    if (method, correction) in _PUBLISHED_NAMES:
        title += f" ({_PUBLISHED_NAMES[method, correction]})"
    if pretrain_data in STREAMS:
        title += f", {pretrain_data} stream"
    elif pretrain_data == "balanced":
        title += ", balanced pre-training"
    return title


def assign_line_styles(methods: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Return matplotlib line properties by method. A variant, or a method whose color is taken, is dashed."""
    styles: dict[str, dict[str, Any]] = {}
    for method in dict.fromkeys(methods):
        base_method, *variants = method.split("+")
        color = get_method_spec(base_method).color
        used_patterns = [style["linestyle"] for style in styles.values() if style["color"] == color]
        if variants or "-" in used_patterns:
            dashed_count = len(used_patterns) - used_patterns.count("-")
            dash_pattern = _DASH_PATTERNS[dashed_count % len(_DASH_PATTERNS)]
            styles[method] = {"color": color, "linestyle": (0, dash_pattern)}
        else:
            styles[method] = {"color": color, "linestyle": "-"}
    return styles


def add_titles(rows: pd.DataFrame) -> pd.DataFrame:
    """Return result `rows` with the column `title`, and with display names for the shifted and OOD data sets."""
    keys = zip(rows["method"], rows["pretrain_data"], rows["variant"], strict=True)
    titles = [format_method_title(*key) for key in keys]
    is_external_dataset = rows["metric"].str.match("shift_|ood_(auroc|fpr)")
    datasets = rows["dataset"].mask(is_external_dataset, rows["dataset"].replace(_DATASET_LABELS))
    return rows.assign(title=titles, dataset=datasets)
