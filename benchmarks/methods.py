"""The training throughput of each method against its implementation with lightly and timm."""

import tempfile
from pathlib import Path

from benchmarks.harness import Row, record_table
from benchmarks.images import write_images
from benchmarks.throughput import ThroughputBenchmark

METHOD_NAMES = ("mocov3", "simclr", "byol", "dino", "dinov2", "mae", "finetune")
BENCHMARK = ThroughputBenchmark("vit_mini", window=256, warmup_steps=2, timed_steps=5, image_count=1280)


def _measure_row(benchmark: ThroughputBenchmark, image_directory: Path, method_name: str) -> Row:
    overrides = {"method": method_name}
    fused = benchmark.measure_baseline(image_directory, overrides)
    unfused = benchmark.measure_baseline(image_directory, overrides, fused["worker_count"], fused_attention=False)
    baseline_throughput = max(fused["images_per_second"], unfused["images_per_second"])
    throughput = benchmark.measure_ours(image_directory, overrides)["images_per_second"]
    return {
        "method": f"`{method_name}`",
        "baseline": f"{baseline_throughput:,.0f}",
        "ours": f"{throughput:,.0f}",
        "speedup": f"{throughput / baseline_throughput:.2f}",
    }


def measure_rows(benchmark: ThroughputBenchmark) -> list[Row]:
    with tempfile.TemporaryDirectory() as directory:
        image_directory = write_images(Path(directory), benchmark.image_count, benchmark.image_format)
        return [_measure_row(benchmark, image_directory, method_name) for method_name in METHOD_NAMES]


def main() -> None:
    record_table("methods", measure_rows(BENCHMARK))
