"""The result files that describe a study's data sets."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

from rcl_core.config import Settings
from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.data.device_transfer import convert_to_float_tensor
from rcl_core.data.duplicates.counts import summarize_duplicates
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.long_tail import build_class_table
from rcl_core.data.rng import StepRng
from rcl_core.data.transforms.views import create_view_pair
from rcl_core.data_config import DatasetConfig
from rcl_core.file_io import write_json


def write_data_summary(
    datasets: StudyDatasets, data_config: DatasetConfig, settings: Settings, directory: Path
) -> None:
    """Write the set sizes, the image count of each class and `data_config.samples` sample views to `directory`."""
    train_images = datasets.long_tailed
    sizes = {name: len(images) for name, images in datasets.items()}
    sizes |= {"labelled": len(train_images.select_labelled()), "scorable": datasets.has_evaluation_labels}
    write_json(directory / "sizes.json", sizes)
    if data_config.kind == "own":
        write_json(directory / "duplicates.json", summarize_duplicates(datasets))

    class_table = build_class_table(train_images.labels)
    if datasets.balanced is not None:
        class_table["balanced"] = class_table["label"].map(datasets.balanced.rows["label"].value_counts())
    write_json(directory / "classes.json", class_table.to_dict("records"))

    views_file = directory / "views.npz"
    views_file.unlink(missing_ok=True)
    if data_config.samples:
        indices = _select_sample_indices(train_images, class_table["label"], data_config.samples)
        pixels = _create_sample_views(train_images, indices, settings)
        np.savez_compressed(views_file, pixels=pixels, labels=train_images.labels[indices].astype(str))


def _select_sample_indices(images: ImageDataset, class_labels: pd.Series, sample_count: int) -> np.ndarray:
    """Return the first image of evenly spaced classes, or evenly spaced images if there are no labels."""
    first_indices = [int(np.argmax(images.labels == label)) for label in class_labels]
    candidates = np.array(first_indices or range(len(images)))
    selection = np.linspace(0, len(candidates) - 1, min(sample_count, len(candidates))).astype(int)
    return candidates[selection]


def _create_sample_views(images: ImageDataset, indices: np.ndarray, settings: Settings) -> np.ndarray:
    """Return each image and two augmented views of it, as uint8 of shape (3, n, height, width, channels)."""
    image_size = settings.model.image_size
    device = torch.device("cpu")
    rng = StepRng(0, 0, range(len(indices)))
    views = create_view_pair(images, indices, image_size, settings.augment, rng, device)  # (2, n, c, h, w)
    originals = convert_to_float_tensor(images.get_center_crops(indices, image_size), device)  # (n, c, h, w)
    pixels = torch.cat([originals[None], views]).permute(0, 1, 3, 4, 2)  # (3, n, h, w, c)
    return (255 * pixels).round().to(torch.uint8).numpy()
