"""A data set whose indices select both an image and the corruption that is applied when it is read."""

import zlib
from dataclasses import dataclass

import numpy as np

from rcl_core.data.corruptions import apply_corruption
from rcl_core.data.image_dataset import ImageDataset

ORIGINAL = "original"
JUNK = "junk"


@dataclass(frozen=True)
class CorruptedImageDataset(ImageDataset):
    """Index `c * len(self) + i` is image i with `corruption_names[c]`. `len(self)` counts each image once."""

    corruption_names: tuple[str, ...] = (ORIGINAL,)

    def get_sizes(self, indices: np.ndarray) -> np.ndarray:
        return super().get_sizes(indices % len(self))

    def get_images(self, indices: np.ndarray) -> list[np.ndarray]:
        """Return uint8 arrays of shape (height, width, 3): always RGB, because a window may mix corruptions."""
        corruption_indices, image_indices = np.divmod(indices, len(self))
        original_images = super().get_images(image_indices)
        return [
            _convert_to_rgb(_corrupt_image(pixels, self.corruption_names[corruption_index]))
            for pixels, corruption_index in zip(original_images, corruption_indices, strict=True)
        ]


def create_corrupted_dataset(images: ImageDataset, *corruption_names: str) -> CorruptedImageDataset:
    """Return `images` under each of `corruption_names`, which are ORIGINAL, JUNK or keys of CORRUPTIONS."""
    return CorruptedImageDataset(
        images.pixel_file, images.entries, images.rows, images.preprocessing, corruption_names=corruption_names
    )


def _corrupt_image(pixels: np.ndarray, corruption: str) -> np.ndarray:
    if corruption == ORIGINAL:
        return pixels
    if corruption == JUNK:
        return _create_junk_image(pixels)
    return apply_corruption(pixels, corruption)


def _convert_to_rgb(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)


def _create_junk_image(pixels: np.ndarray) -> np.ndarray:
    """Simulate a faulty camera: return a solid color or uniform noise, seeded with `pixels` and of the same size."""
    height, width = pixels.shape[:2]
    bit_generator = np.random.PCG64(zlib.crc32(pixels.tobytes()))
    is_solid_color = bit_generator.random_raw() % 2
    random_words = bit_generator.random_raw((1, 1, 1) if is_solid_color else (height, width, 1))
    colors = random_words.astype("<u8").view(np.uint8)[..., :3]  # the low 3 bytes of each 64-bit word
    return np.broadcast_to(colors, (height, width, 3)).copy()
