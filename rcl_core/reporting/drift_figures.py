"""Plots of a drifting stream: its composition, the accuracy over time, and projections of snapshots."""

from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rcl_core.reporting.figures import Projection, draw_projection
from rcl_core.reporting.labels import assign_line_styles, format_method_title
from rcl_core.reporting.style import (
    create_legend_marker,
    create_subplots,
    create_time_series_grid,
    truncate_label,
    use_report_style,
)
from rcl_core.results import get_partition_group

# The content of a run's stream.json. `parts` has the partition names, `class_parts` each class's partition index,
# `turns` each phase as (start step, end step, partition index), and `changes` the steps of the change points.
StreamMetadata = dict[str, Any]

_MAX_LABEL_COUNT = 12
_MAX_PLOTTED_PARTITION_COUNT = 6
_UNASSIGNED_COLOR = (0.7, 0.7, 0.7)
_PANEL_TITLES = {  # by metric and group
    ("lda_top1", "all"): "All classes (%)",
    ("lda_top1", "few"): "Few (%)",
    ("teacher_lead", "all"): "Teacher's lead (points)",
    ("teacher_gap_deg", "all"): "Teacher gap (degrees)",
    ("memory_share", "few"): "Few in the memory (%)",
}


@use_report_style()
def plot_stream_composition(stream: StreamMetadata) -> Figure:
    """Plot a heat map of each class's or partition's fraction of the incoming images, by step."""
    figure, axes = create_subplots(1, 1, height=2.3)
    axis = axes[0, 0]
    class_partitions = stream["class_parts"]
    row_labels = list(class_partitions) or stream["parts"]
    percentages = np.array(stream["arrivals"]).T / 10  # (rows, step intervals), stored in parts per thousand
    norm = LogNorm() if class_partitions else Normalize(0, 100)
    extent = (0, stream["steps"], len(row_labels) - 0.5, -0.5)
    heat_map = axis.imshow(percentages, "mako_r", norm, aspect="auto", interpolation="nearest", extent=extent)
    colorbar = figure.colorbar(heat_map, label="Share of arrivals (%)", format="{x:g}", aspect=14, pad=0.02)
    colorbar.minorticks_off()
    row_partitions = pd.Series(list(class_partitions.values()))
    if len(row_labels) <= _MAX_LABEL_COUNT:
        axis.set_yticks(range(len(row_labels)), [truncate_label(label) for label in row_labels])
    elif 1 < row_partitions.nunique() <= _MAX_LABEL_COUNT:
        center_rows = row_partitions.index.to_series().groupby(row_partitions).mean()
        axis.set_yticks(center_rows, [stream["parts"][partition] for partition in center_rows.index])
    axis.set_xlabel("Step")
    return figure


def _index_snapshot_values(rows: pd.DataFrame) -> pd.Series:
    """Return the values and the derived metric `teacher_lead`, indexed by metric, group, method, seed and step."""
    index = ["group", "method", "seed", "step"]
    metrics = rows.astype({"step": int}).pivot(index=index, columns="metric", values="value")
    if "teacher_lda_top1" in metrics:
        metrics["teacher_lead"] = metrics["teacher_lda_top1"] - metrics["lda_top1"]
    values = metrics.stack().dropna()
    return values.reorder_levels(["metric", *index]).sort_index()


def _select_partitions(stream: StreamMetadata) -> list[int]:
    """Return evenly spaced partition indices, or none if the stream has a single partition."""
    partition_count = len(stream["parts"])
    if partition_count < 2:
        return []
    indices = np.linspace(0, partition_count - 1, _MAX_PLOTTED_PARTITION_COUNT)
    return indices.round().astype(int).tolist()


def _mark_phases(axis: Axes, stream: StreamMetadata, partition: int | None) -> None:
    """Shade the phases of `partition`, or mark all change points if it is None."""
    if partition is None:
        for step in stream["changes"]:
            axis.axvline(step, color="0.85", linewidth=0.6, zorder=0)
        return
    for start_step, end_step, phase_partition in stream["turns"]:
        if phase_partition == partition:
            axis.axvspan(start_step, end_step, color="0.92", linewidth=0, zorder=0)


@use_report_style()
def plot_accuracy_over_time(rows: pd.DataFrame, stream: StreamMetadata) -> Figure:
    """Plot each method's snapshot metrics in `rows`: the mean over seeds, in a band from the minimum to the maximum."""
    values = _index_snapshot_values(rows)
    partitions = {("lda_top1", get_partition_group(partition)): partition for partition in _select_partitions(stream)}
    partition_titles = {key: f"{stream['parts'][partition].capitalize()} (%)" for key, partition in partitions.items()}
    titles = {key: title for key, title in (_PANEL_TITLES | partition_titles).items() if key in values.index}
    line_styles = assign_line_styles(rows["method"])
    column_count = 3 if len(titles) in (3, 5, 6, 9) else 4
    figure, axes = create_time_series_grid(len(titles), column_count, "Step", legend_height=0.6, row_height=1.5)
    for axis, (key, title) in zip(axes, titles.items(), strict=True):
        for method, method_values in values[key].groupby("method"):
            by_step = method_values.groupby("step").agg(["mean", "min", "max"])
            color = line_styles[method]["color"]
            axis.plot(by_step["mean"], linewidth=1.1, **line_styles[method])
            axis.fill_between(by_step.index, by_step["min"], by_step["max"], color=color, alpha=0.15, linewidth=0)
        axis.set_title(title, fontsize=7.5)
        _mark_phases(axis, stream, partitions.get(key))
    handles = [Line2D([], [], label=format_method_title(method), **style) for method, style in line_styles.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=3)
    return figure


@use_report_style()
def plot_snapshot_projections(
    projections: dict[str, dict[str, Projection]], labels: list[str], stream: StreamMetadata
) -> Figure:
    """Plot `projections[method][step]` of the images with `labels`, with a row per method and a column per step.

    Points are colored by partition if the partitions are sets of classes, and otherwise by class.
    """
    class_partitions = stream["class_parts"]
    if len(set(class_partitions.values())) > 1:
        legend_labels = stream["parts"]
        color_indices = np.array([class_partitions.get(label, -1) for label in labels])
        palette_name = "turbo"
    else:
        legend_labels = sorted(set(labels))
        color_indices = np.searchsorted(legend_labels, labels)
        palette_name = "husl"
    palette = np.array([*sns.color_palette(palette_name, len(legend_labels)), _UNASSIGNED_COLOR])
    row_count = len(projections)
    column_count = max(map(len, projections.values()))
    figure, axes = create_subplots(row_count, column_count, height=0.6 + 1.6 * row_count)
    for axis in axes.flat:
        axis.set(xticks=[], yticks=[], frame_on=False)
    for row_axes, (method, projections_by_step) in zip(axes, projections.items(), strict=True):
        row_axes[0].set_ylabel(format_method_title(method))
        for axis, (step, projection) in zip(row_axes, projections_by_step.items(), strict=False):
            draw_projection(axis, projection, palette[color_indices], marker_size=2.5)
            axis.set_title(f"Step {int(step):,}", fontsize=7.5)
    if 1 < len(legend_labels) <= _MAX_LABEL_COUNT:
        markers = [
            create_legend_marker(truncate_label(label), color)
            for label, color in zip(legend_labels, palette[:-1], strict=True)
        ]
        figure.legend(handles=markers, loc="outside upper center", ncols=6)
    return figure
