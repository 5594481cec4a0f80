"""Random access to decoded images in a memory-mapped store."""

import fcntl
import hashlib
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from rcl_core.data.corruptions import apply_corruption
from rcl_core.data.duplicates.signatures import SIGNATURE_DTYPE
from rcl_core.preprocessing import Preprocessing

# Per image: the byte offset in the pixel file, (height, width, channels), the pixels' digest, and the signature.
ENTRY_DTYPE = np.dtype([("offset", "<i8"), ("shape", "<i4", 3), ("sha256", "u1", 32), ("signature", SIGNATURE_DTYPE)])


@dataclass(frozen=True)
class ImageDataset:
    """A selection of a store's images, with their manifest rows. Pickling it copies no pixels.

    Attributes:
        pixel_file: The store's uint8 pixels, one image after another. Images may differ in shape.
        entries: One value of ENTRY_DTYPE per image.
        rows: One manifest row per image, in the same order.
        preprocessing: How the images were decoded, with the measured intensity range if any image needed one.
        corruption: The name of the corruption that `get_center_crops` applies, or "" for none.
    """

    pixel_file: Path
    entries: np.ndarray
    rows: pd.DataFrame
    preprocessing: Preprocessing
    corruption: str = ""

    def __post_init__(self) -> None:
        _ = self._pixels  # map and lock the file immediately, so that no other process deletes the store

    def __len__(self) -> int:
        return len(self.entries)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_pixels"}

    @cached_property
    def _pixels(self) -> np.ndarray:
        with self.pixel_file.open("rb") as file:
            # The lock lasts as long as the mapping. `store._delete_unused_stores` skips locked files.
            fcntl.flock(file, fcntl.LOCK_SH)
            return np.asarray(np.memmap(file, mode="r"))

    @property
    def labels(self) -> np.ndarray:
        """Class names, of shape (n,), with "" for an unlabelled image."""
        return self.rows["label"].to_numpy(dtype=object)

    @property
    def digests(self) -> list[bytes]:
        """The SHA-256 of each image's decoded pixels."""
        return [digest.tobytes() for digest in self.entries["sha256"]]

    @property
    def signatures(self) -> np.ndarray:
        """One value of SIGNATURE_DTYPE for each image."""
        return self.entries["signature"]

    def compute_content_hash(self, with_labels: bool = False) -> str:
        """Hash the pixels, their order, the corruption and optionally the labels. File paths have no effect."""
        label_text = "\0".join(self.labels) if with_labels else ""
        content = self.entries["sha256"].tobytes() + os.fsencode(self.corruption + label_text)
        return hashlib.sha256(content).hexdigest()

    def select_labelled(self) -> Self:
        return self.select_subset(self.labels != "")

    def select_subset(self, indices: ArrayLike) -> Self:
        """Return the images that integer `indices` or a boolean mask select. No pixels are copied."""
        index_array = np.asarray(indices)
        return replace(self, entries=self.entries[index_array], rows=self.rows.iloc[index_array])

    def get_sizes(self, indices: np.ndarray) -> np.ndarray:
        """Return the height and width of each image, of shape (len(indices), 2)."""
        return self.entries["shape"][indices, :2]

    def get_images(self, indices: np.ndarray) -> list[np.ndarray]:
        """Return a read-only uint8 view of each image, of shape (height, width, channels)."""
        entries = self.entries[indices]
        return list(map(self._get_image, entries["offset"].tolist(), entries["shape"].tolist()))

    def get_center_crops(self, indices: np.ndarray, size: int) -> np.ndarray:
        """Return uint8 crops, (len(indices), size, size, channels), positioned as by torchvision's CenterCrop."""
        crops = []
        for image in self.get_images(indices):
            top = round((image.shape[0] - size) / 2)
            left = round((image.shape[1] - size) / 2)
            crops.append(image[top : top + size, left : left + size])
        if self.corruption:
            crops = [apply_corruption(crop, self.corruption) for crop in crops]
        return np.stack(crops)

    def _get_image(self, offset: int, shape: list[int]) -> np.ndarray:
        height, width, channel_count = shape
        return self._pixels[offset : offset + height * width * channel_count].reshape(shape)
