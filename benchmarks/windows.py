"""The time and peak memory of one RCL step, by window size."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.harness import Metrics, Row, measure_in_subprocess, measure_seconds, record_table
from rcl_core import index
from rcl_core.config import resolve_settings
from rcl_core.data.store import load_images
from rcl_core.training.distributed import init_distributed
from rcl_core.training.trainer import Trainer

WINDOWS = (512, 2000, 8000, 32_000)


def _measure_first_step(npz_file: Path, window: int) -> Metrics:
    settings = resolve_settings({"preset": "vit_mini", "train.window": window})
    with init_distributed() as context:
        images = load_images(index(npz_file), settings.model.preprocessing)
        trainer = Trainer(images, settings, context)
        return {"seconds": measure_seconds(trainer.step)}


def measure_rows(windows: Sequence[int]) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        npz_file = Path(directory, "noise.npz")
        np.savez(npz_file, images=np.random.default_rng(0).integers(0, 256, (max(windows), 32, 32, 3), np.uint8))
        for window in windows:
            metrics = measure_in_subprocess(_measure_first_step, npz_file, window)
            rows.append(
                {
                    "window": f"{window:,}",
                    "seconds per step": f"{metrics['seconds']:.1f}",
                    "images per second": f"{window / metrics['seconds']:,.0f}",
                    "peak memory (GB)": f"{metrics['peak_memory_gb']:.2f}",
                }
            )
    return rows


def main() -> None:
    record_table("windows", measure_rows(WINDOWS))
