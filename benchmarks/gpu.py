"""`python -m benchmarks.gpu` runs the GPU tests, then measures training throughput. It needs no DVC or Jupyter."""

import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks import throughput
from benchmarks.harness import BENCHMARK_DIRECTORY, Metrics, Row, format_matmul_flops, record_table
from benchmarks.images import CIFAR_PNG, IMAGENET_JPEG, write_images
from benchmarks.throughput import COMPILE_OVERRIDES, ThroughputBenchmark
from benchmarks.training import format_rows

_IMAGE_COUNT = 9600


@dataclass(frozen=True)
class GpuCase:
    """With `is_compiled`, ours uses torch.compile, and the baseline is measured both with and without it."""

    benchmark: ThroughputBenchmark
    has_baseline: bool
    is_compiled: bool


# The warm-up steps consume the batches that the baseline's DataLoader prefetches during compilation.
_VIT_MINI = ThroughputBenchmark("vit_mini", 256, 48, 192, _IMAGE_COUNT, CIFAR_PNG)
_VIT_S = ThroughputBenchmark("vit_s", 256, 48, 96, _IMAGE_COUNT, IMAGENET_JPEG)
_VIT_B = ThroughputBenchmark("vit_b", 9600, 1, 2, _IMAGE_COUNT, IMAGENET_JPEG)
CASES = (
    GpuCase(_VIT_MINI, has_baseline=True, is_compiled=False),
    GpuCase(_VIT_S, has_baseline=True, is_compiled=True),
    # The baseline stores the activations of the whole window, so it cannot run the paper's window of 9,600.
    GpuCase(_VIT_B, has_baseline=False, is_compiled=True),
)


def _measure_trainers(case: GpuCase, image_directory: Path) -> Iterator[tuple[str, Metrics]]:
    benchmark = case.benchmark
    worker_count = throughput.MAX_WORKER_COUNT
    if case.has_baseline:
        yield "baseline", benchmark.measure_baseline(image_directory, None, worker_count)
    if case.has_baseline and case.is_compiled:
        yield "baseline, compiled", benchmark.measure_baseline(image_directory, COMPILE_OVERRIDES, worker_count)
    if case.is_compiled:
        yield "**ours**, `rcl`, compiled", benchmark.measure_ours(image_directory, COMPILE_OVERRIDES)
    else:
        yield "**ours**, `rcl`", benchmark.measure_ours(image_directory)


def measure_and_record_rows(cases: Iterable[GpuCase]) -> None:
    """Record the table after each row, so that a timeout loses only the measurement in progress."""
    completed_rows: list[Row] = []
    with tempfile.TemporaryDirectory() as directory:
        for case in cases:
            benchmark = case.benchmark
            image_directory = Path(directory, f"{benchmark.image_count}-{benchmark.image_format}")
            if not image_directory.exists():
                write_images(image_directory, benchmark.image_count, benchmark.image_format)
            metrics_by_trainer = {}
            for trainer, metrics in _measure_trainers(case, image_directory):
                metrics_by_trainer[trainer] = metrics
                record_table("gpu", completed_rows + format_rows(benchmark, metrics_by_trainer), format_matmul_flops())
            completed_rows += format_rows(benchmark, metrics_by_trainer)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("benchmarks.gpu requires a CUDA device, but torch.cuda.is_available() is False.")
    tests = subprocess.run([sys.executable, "-m", "pytest", "tests/test_gpu.py"], cwd=BENCHMARK_DIRECTORY.parent)
    if tests.returncode != 0:
        sys.exit(tests.returncode)
    measure_and_record_rows(CASES)


if __name__ == "__main__":
    main()
