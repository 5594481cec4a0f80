"""The base class of the methods that train a classifier on labels."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from rcl_core.config import Settings
from rcl_core.data.device_transfer import copy_to_device
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.long_tail import build_class_table
from rcl_core.data.rng import StepRng
from rcl_core.data.transforms.views import create_random_crop
from rcl_core.errors import RclError
from rcl_core.methods.base import ActivationSize, Batch, Method


class SupervisedMethod(Method):
    """A method with labels and one view per image. A subclass calls `initialize_classifier` in its `__init__`.

    Args:
        settings: The run's settings.
        labels: The class name of each training image, (image_count,).

    Attributes:
        class_names: The label of each logit.
        class_counts: The number of training images in each class, (class_count,).
        class_indices: Each training image's index into `class_names`, (image_count,).
    """

    def __init__(self, settings: Settings, labels: np.ndarray) -> None:
        super().__init__(settings)
        class_table = build_class_table(labels)
        if len(class_table) < 2:
            raise RclError(
                f"method={settings.method} requires labelled images of at least 2 classes, got {len(class_table)}."
            )
        self.class_names: list[str] = class_table["label"].tolist()
        self.class_counts: np.ndarray = class_table["images"].to_numpy()
        self.class_indices: np.ndarray = pd.Index(self.class_names).get_indexer(labels)

    def initialize_classifier(self, weight_std: float, pooling: str | None = None) -> None:
        """Give the backbone a new classifier with normal weights. `pooling` is that of `Backbone.reset_classifier`."""
        self.backbone.reset_classifier(self.class_names, pooling)
        classifier = self.backbone.get_classifier()
        nn.init.normal_(classifier.weight, std=weight_std)
        nn.init.zeros_(classifier.bias)

    def build_batch(self, images: ImageDataset, window: np.ndarray, rng: StepRng, device: torch.device) -> Batch:
        """Return "view", (n, channels, image_size, image_size), and its class indices as "labels", (n,)."""
        indices = rng.select_rows(window)
        view = create_random_crop(images, indices, self.settings.model.image_size, self.settings.augment, rng, device)
        return {"view": self.augment_view(view, rng), "labels": copy_to_device(self.class_indices[indices], device)}

    def augment_view(self, view: Tensor, rng: StepRng) -> Tensor:
        """Apply the augmentations that follow the random crop to (n, channels, image_size, image_size)."""
        return view

    def estimate_activation_size(self) -> ActivationSize:
        return ActivationSize(view_count=1, extra_value_count=8 * len(self.class_names))  # logits and soft targets
