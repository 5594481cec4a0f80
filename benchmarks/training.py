"""RCL's training throughput against MoCo v3 built from lightly and timm."""

import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import Metrics, Row, format_matmul_flops, get_hardware_info, record_table
from benchmarks.images import IMAGENET_JPEG, write_images
from benchmarks.throughput import COMPILE_OVERRIDES, ThroughputBenchmark

BENCHMARKS = (
    ThroughputBenchmark("vit_mini", window=256, warmup_steps=2, timed_steps=12, image_count=1280),
    ThroughputBenchmark("vit_s", window=32, warmup_steps=1, timed_steps=2, image_count=96, image_format=IMAGENET_JPEG),
)


def format_rows(benchmark: ThroughputBenchmark, metrics_by_trainer: dict[str, Metrics]) -> list[Row]:
    """Return one row per trainer. Speedups are over the fastest trainer whose name starts with "baseline", if any."""
    throughputs = {trainer: metrics["images_per_second"] for trainer, metrics in metrics_by_trainer.items()}
    baseline_throughputs = [value for trainer, value in throughputs.items() if trainer.startswith("baseline")]
    rows = []
    for trainer, throughput in throughputs.items():
        decimal_count = 0 if throughput > 50 else 2
        rows.append(
            {
                "model, window": f"`{benchmark.preset}`, {benchmark.window:,}",
                "trainer": trainer,
                "images per second": f"{throughput:,.{decimal_count}f}",
                "speedup": f"{throughput / max(baseline_throughputs):.2f}" if baseline_throughputs else "",
                "FLOPS utilization": f"{benchmark.compute_flops_utilization(throughput):.0%}",
                "startup seconds": f"{metrics_by_trainer[trainer]['startup_seconds']:.0f}",
            }
        )
    return rows


def _measure_trainers(benchmark: ThroughputBenchmark, image_directory: Path) -> dict[str, Metrics]:
    name = f"baseline, {benchmark.precision}"
    metrics_by_trainer = {name: benchmark.measure_baseline(image_directory)}
    worker_count = metrics_by_trainer[name]["worker_count"]
    variants = (
        ("compiled", COMPILE_OVERRIDES, True),
        ("unfused attention", None, False),
        ("unfused attention, compiled", COMPILE_OVERRIDES, False),
    )
    for variant, overrides, fused_attention in variants:
        metrics = benchmark.measure_baseline(image_directory, overrides, worker_count, fused_attention)
        metrics_by_trainer[f"{name}, {variant}"] = metrics
    metrics_by_trainer[f"**ours**, `rcl`, {benchmark.precision}"] = benchmark.measure_ours(image_directory)
    return metrics_by_trainer


def measure_rows(benchmarks: Iterable[ThroughputBenchmark]) -> list[Row]:
    """Measure every trainer on each benchmark, in each precision that the device supports."""
    rows = []
    for benchmark in benchmarks:
        with tempfile.TemporaryDirectory() as directory:
            image_directory = write_images(Path(directory), benchmark.image_count, benchmark.image_format)
            for precision in get_hardware_info()["flops"]:
                variant = replace(benchmark, precision=precision)
                rows += format_rows(variant, _measure_trainers(variant, image_directory))
    return rows


def main() -> None:
    record_table("training", measure_rows(BENCHMARKS), format_matmul_flops())
