"""The estimated cost of running the ImageNet-LT profile."""

from pathlib import Path

import pandas as pd

from rcl_core.reporting.blocks import Table
from rcl_core.reporting.labels import format_method_title

COST_FILE = Path(__file__).with_name("cost.csv")  # written by `python -m benchmarks cost`

_A100_PEAK_FLOPS = 312e12
_MIN_UTILIZATION = 0.3
_MAX_UTILIZATION = 0.5


def _format_gpu_hours(flop_count: float) -> str:
    min_hours = flop_count / (_A100_PEAK_FLOPS * _MAX_UTILIZATION * 3600)
    max_hours = flop_count / (_A100_PEAK_FLOPS * _MIN_UTILIZATION * 3600)
    return f"{min_hours:,.0f} to {max_hours:,.0f}"


def build_cost_table() -> Table:
    """Return the operation count and the A100 hours of each pre-training run, the supervised runs and their total."""
    runs = pd.read_csv(COST_FILE, keep_default_na=False)
    pretraining_titles = runs["method"].map(format_method_title) + ", " + runs["preset"]
    titles = pretraining_titles.where(runs["stage"] == "", "All supervised runs")
    run_flop_counts = runs["images"] * runs["gflop_an_image"] * 1e9
    flop_counts = run_flop_counts.groupby(titles, sort=False).sum()
    flop_counts["The whole profile"] = flop_counts.sum()
    cells = {
        "Run": flop_counts.index,
        "Exaflops": [f"{flop_count / 1e18:.1f}" for flop_count in flop_counts],
        "A100 hours": [_format_gpu_hours(flop_count) for flop_count in flop_counts],
    }
    caption = (
        "An estimate, not a timing, for one seed of the ImageNet-LT profile: PyTorch's operation count per image, "
        f"times the number of images that each run processes. The hours assume {_MIN_UTILIZATION:.0%} to "
        f"{_MAX_UTILIZATION:.0%} utilization of the {_A100_PEAK_FLOPS / 1e12:.0f} TFLOPS in bf16 that NVIDIA quotes, "
        "which must also cover recomputed chunks, attention over the window and data loading. Evaluation is excluded."
    )
    return Table("cost", caption, pd.DataFrame(cells))
