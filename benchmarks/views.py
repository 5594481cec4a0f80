"""The throughput of creating two augmented views on one core: ours from the store, and lightly's from image files."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torchvision.datasets import ImageFolder

from benchmarks.baseline.methods import create_two_view_transform
from benchmarks.harness import Metrics, Row, measure_in_subprocess, measure_seconds, record_table
from benchmarks.images import CIFAR_PNG, IMAGENET_JPEG, ImageFormat, write_images
from rcl_core import index
from rcl_core.config import resolve_settings
from rcl_core.data.rng import StepRng
from rcl_core.data.store import load_images
from rcl_core.data.transforms.views import create_view_pair
from rcl_core.training.hardware import configure_malloc


class Case(NamedTuple):
    preset: str
    image_format: ImageFormat
    image_count: int  # a multiple of chunk_size
    chunk_size: int


CASES = {
    "500 x 375 JPEG, 224 px views": Case("vit_s", IMAGENET_JPEG, image_count=400, chunk_size=8),
    "32 px PNG": Case("vit_mini", CIFAR_PNG, image_count=4096, chunk_size=64),
}


def _measure_throughputs(image_directory: Path, case: Case) -> Metrics:
    torch.set_num_threads(1)
    configure_malloc()
    settings = resolve_settings({"preset": case.preset})
    images = load_images(index(image_directory), settings.model.preprocessing)
    baseline_dataset = ImageFolder(image_directory, create_two_view_transform(settings))

    def run_baseline_epoch() -> None:
        for image_index in range(len(baseline_dataset)):
            baseline_dataset[image_index]

    def run_our_epoch() -> None:
        chunks = np.arange(len(images)).reshape(-1, case.chunk_size)
        for step, indices in enumerate(chunks):
            rng = StepRng(0, step, range(case.chunk_size))
            create_view_pair(images, indices, settings.model.image_size, settings.augment, rng, torch.device("cpu"))

    def measure_throughput(run_epoch: Callable[[], None]) -> float:
        return len(images) / min(measure_seconds(run_epoch) for _ in range(2))

    return {"baseline": measure_throughput(run_baseline_epoch), "ours": measure_throughput(run_our_epoch)}


def measure_rows(cases: dict[str, Case]) -> list[Row]:
    rows = []
    for title, case in cases.items():
        with tempfile.TemporaryDirectory() as directory:
            image_directory = write_images(Path(directory), case.image_count, case.image_format)
            throughputs = measure_in_subprocess(_measure_throughputs, image_directory, case)
        rows.append(
            {
                "images": title,
                "baseline": f"{throughputs['baseline']:,.0f}",
                "ours": f"{throughputs['ours']:,.0f}",
                "speedup": f"{throughputs['ours'] / throughputs['baseline']:.1f}",
            }
        )
    return rows


def main() -> None:
    record_table("views", measure_rows(CASES))
