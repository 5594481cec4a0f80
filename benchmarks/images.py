"""Writes the input images of the benchmarks: random crops of scikit-learn's two sample photographs."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

CLASS_COUNT = 10


class ImageFormat(NamedTuple):
    width: int
    height: int
    extension: str


IMAGENET_JPEG = ImageFormat(500, 375, "jpg")
CIFAR_PNG = ImageFormat(32, 32, "png")


def write_images(directory: Path, image_count: int, image_format: ImageFormat) -> Path:
    """Write `image_count` files into CLASS_COUNT class subdirectories of `directory`, and return `directory`."""
    from sklearn.datasets import load_sample_images  # a lazy import, to keep it out of measured peak memory

    photos = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    width, height, extension = image_format

    def write_image(index: int, left: int, top: int, crop_size: int) -> None:
        box = (left, top, left + crop_size, top + crop_size)
        image = photos[index % len(photos)].resize((width, height), box=box, reducing_gap=1.0)
        class_directory = directory / str(index % CLASS_COUNT)
        class_directory.mkdir(parents=True, exist_ok=True)
        image.save(class_directory / f"{index}.{extension}", quality=90)

    lefts, tops, crop_sizes = np.random.default_rng(0).integers((0, 0, 100), (200, 150, 270), (image_count, 3)).T
    with ThreadPoolExecutor() as executor:
        list(executor.map(write_image, range(image_count), lefts, tops, crop_sizes))
    return directory
