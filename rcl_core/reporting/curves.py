"""Training curves, of a study's finished runs or of a run in progress."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from IPython.display import display
from matplotlib.figure import Figure

from rcl_core.reporting.blocks import ReportFigure, Text
from rcl_core.reporting.labels import assign_line_styles
from rcl_core.reporting.study_results import StudyResults
from rcl_core.reporting.style import create_time_series_grid, use_report_style
from rcl_core.results import downsample_log
from rcl_core.run_directory import RunDirectory
from rcl_core.study.spec import STREAMS

_METRIC_LABELS = {
    "loss": "Loss",
    "knn_top1": "k-NN on training images (%)",
    "effective_rank": "Effective rank",
    "feature_spread": "Feature spread",
    "grad_norm": "Gradient norm",
    "attention_entropy": "Attention entropy (nats)",
    "attention_diagonal": "Attention on own image",
    "lr": "Learning rate",
    "images_per_s": "Images per second",
}
_REFRESH_INTERVAL_SECONDS = 10


@dataclass(frozen=True)
class RunCurves:
    """The logged `metrics` of one run, with one row per point, and its legend entry."""

    label: str
    metrics: pd.DataFrame
    line_style: dict[str, Any] = field(default_factory=dict)


@use_report_style()
def plot_curves(runs: list[RunCurves], x_column: str = "step") -> Figure:
    """Plot one panel per metric that any of `runs` logged, against `x_column`."""
    metrics = [metric for metric in _METRIC_LABELS if any(metric in run.metrics for run in runs)]
    figure, axes = create_time_series_grid(len(metrics), 3, x_column.capitalize(), legend_height=0.3, row_height=1.55)
    lines_by_label = {}
    for axis, metric in zip(axes, metrics, strict=True):
        for run in runs:
            if metric in run.metrics:
                points = run.metrics[[x_column, metric]].dropna()
                [line] = axis.plot(points[x_column], points[metric], linewidth=1.1, **run.line_style)
                lines_by_label[run.label] = line
        axis.set_title(_METRIC_LABELS[metric])
    figure.legend(lines_by_label.values(), lines_by_label.keys(), loc="outside upper center", ncols=4)
    return figure


def create_curves_figure(results: StudyResults) -> ReportFigure:
    """Return the curves of the pre-training runs, by epoch so that different window sizes align."""
    line_styles = assign_line_styles(job.method for job in results.pretraining_runs)
    runs = []
    for job in results.pretraining_runs:
        if job.pretrain_data in STREAMS:
            continue
        line_style = line_styles[job.method]
        if job.pretrain_data == "balanced":
            line_style = line_style | {"linestyle": ":"}
        runs.append(RunCurves(results.format_job_title(job), results.read_curves(job), line_style))
    window = results.study.resolve_settings().train.window
    caption = (
        "Training curves, one line per run. Losses of different objectives cannot be compared. k-NN, rank and spread "
        "are measured on a sample of each run's training images. Only RCL has attention; if it were uniform "
        f"over {window:,} images, its entropy would be {math.log(window):.1f} nats."
    )
    return ReportFigure.from_figure(plot_curves(runs, "epoch"), "curves", caption)


@contextmanager
def display_live_curves(run: RunDirectory, is_live: bool = True) -> Iterator[None]:
    """Display the curves of `run` in the notebook when the block ends and, if `live`, periodically while it runs."""
    display_handle = display(Text("Waiting for the first steps."), display_id=True)
    stop_event = threading.Event()

    def refresh_display() -> None:
        log = run.read_log()
        if display_handle and log:
            figure = plot_curves([RunCurves(run.read_settings().method, downsample_log(run))])
            caption = f"Up to step {len(log):,} of {run.read_metadata()['steps']:,}."
            display_handle.update(ReportFigure.from_figure(figure, "curves", caption))

    def refresh_until_stopped() -> None:
        while is_live and not stop_event.wait(_REFRESH_INTERVAL_SECONDS):
            refresh_display()

    thread = threading.Thread(target=refresh_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
    refresh_display()
