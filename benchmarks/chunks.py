"""RCL's training throughput when a window is divided into many chunks."""

import tempfile
from pathlib import Path

from benchmarks.harness import Row, record_table
from benchmarks.images import write_images
from benchmarks.throughput import ThroughputBenchmark

_SMALL_WINDOW = ThroughputBenchmark("vit_mini", window=256, warmup_steps=2, timed_steps=8, image_count=2048)
_LARGE_WINDOW = ThroughputBenchmark("vit_mini", window=2048, warmup_steps=1, timed_steps=2, image_count=2048)

# The benchmark and train.chunk of each row.
CASES = {
    "256 in one chunk": (_SMALL_WINDOW, 256),
    "256, default chunks": (_SMALL_WINDOW, None),
    "2,048, default chunks": (_LARGE_WINDOW, None),
    "2,048 in 32 chunks, 31 recomputed": (_LARGE_WINDOW, 64),
}


def measure_rows(cases: dict[str, tuple[ThroughputBenchmark, int | None]]) -> list[Row]:
    """Measure each case. The first must have one chunk: the others are reported relative to it."""
    throughputs = {}
    for title, (benchmark, chunk_size) in cases.items():
        with tempfile.TemporaryDirectory() as directory:
            image_directory = write_images(Path(directory), benchmark.image_count, benchmark.image_format)
            metrics = benchmark.measure_ours(image_directory, {"train.chunk": chunk_size})
        throughputs[title] = metrics["images_per_second"]
    one_chunk_throughput = next(iter(throughputs.values()))
    return [
        {
            "window": title,
            "images per second": f"{throughput:,.0f}",
            "relative to one chunk": f"{throughput / one_chunk_throughput:.0%}",
        }
        for title, throughput in throughputs.items()
    ]


def main() -> None:
    record_table("chunks", measure_rows(CASES))
