"""A user's images, split into training, validation and test sets."""

from dataclasses import replace

from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.manifest import Manifest
from rcl_core.data.readers.source import Source, index
from rcl_core.data.splits import split_images
from rcl_core.data.store import load_images
from rcl_core.data_config import NearDuplicatePolicy
from rcl_core.errors import RclError, format_truncated_list
from rcl_core.preprocessing import Preprocessing


def load_custom_datasets(
    source: Source,
    preprocessing: Preprocessing,
    test: Source | None = None,
    near_duplicates: NearDuplicatePolicy = "group",
) -> StudyDatasets:
    """Decode a user's images and split them without leakage.

    Args:
        source: The images. Splits that it declares are kept, and missing ones are held out of its training images.
        preprocessing: How to decode them. An "auto" intensity range is measured on the training images.
        test: A test set that replaces any test split of `source`.
        near_duplicates: See `split_images`.
    """
    manifest = index(source)
    test_manifest = manifest.select_split("test") if test is None else index(test).select_test_rows()
    declared_sets = _load_declared_splits(manifest, test_manifest, preprocessing)
    if test is not None and (declared_sets["test"].labels == "").all():
        raise RclError(f"The test images in {test_manifest.source} have no labels.")

    rows = split_images(*declared_sets.values(), near_duplicates=near_duplicates)
    start = 0
    for split, images in declared_sets.items():
        declared_sets[split] = replace(images, rows=rows[start : start + len(images)])
        start += len(images)

    training_images = declared_sets["train"]
    datasets = StudyDatasets(
        long_tailed=training_images.select_subset(training_images.rows["split"] == "train"),
        validation=_select_holdout_set(declared_sets, "val"),
        test=_select_holdout_set(declared_sets, "test"),
    )
    if datasets.has_evaluation_labels:
        _check_classes(datasets)
    return datasets


def _load_declared_splits(
    manifest: Manifest, test_manifest: Manifest, preprocessing: Preprocessing
) -> dict[str, ImageDataset]:
    """Return the images of "train", and of "val" and "test" if they are declared."""
    # Only training skips unreadable images: a missing validation or test image would change the scores.
    training_images = load_images(manifest.select_training_rows(), preprocessing, skip_unreadable=True)
    declared_sets = {"train": training_images}
    for split, split_manifest in (("val", manifest.select_split("val")), ("test", test_manifest)):
        if len(split_manifest):
            images = load_images(split_manifest, training_images.preprocessing)
            declared_sets[split] = replace(images, rows=images.rows.assign(split=split))
    return declared_sets


def _select_holdout_set(declared_sets: dict[str, ImageDataset], split: str) -> ImageDataset | None:
    """Return the labelled images of `split`: the declared ones, or else those held out of the training images."""
    for name in (split, "train"):
        if name in declared_sets:
            images = declared_sets[name].select_labelled()
            is_in_split = images.rows["split"] == split
            if is_in_split.any():
                return images.select_subset(is_in_split)
    return None


def _check_classes(datasets: StudyDatasets) -> None:
    training_classes = set(datasets.long_tailed.labels)
    for name, images in datasets.items():
        if unknown_classes := sorted(set(images.labels) - training_classes):
            raise RclError(
                f"The {name} images have classes that the training images lack: "
                f"{format_truncated_list(map(repr, unknown_classes))}."
            )
