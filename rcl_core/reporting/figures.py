"""Plots of the training data and of the feature space."""

import math
import string
import textwrap
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from rcl_core.reporting.labels import SHOT_GROUP_LABELS
from rcl_core.reporting.style import create_legend_marker, create_subplots, draw_image, truncate_label, use_report_style

Projection = list[list[float]] | str  # coordinates of shape (2, images), or the reason that there are none

_MAX_NAMED_CLASS_COUNT = 25
_MAX_HORIZONTAL_LABEL_COUNT = 10
_MAX_LEGEND_CLASS_COUNT = 12
_SHOT_GROUP_COLORS = {"many": "#7fbf9b", "medium": "#3b7f9e", "few": "#3d2c5e"}
_SHOT_GROUP_RANGES = {"many": "over 100", "medium": "20 to 100", "few": "under 20"}
_FREQUENCY_COLORMAP = sns.blend_palette(sns.color_palette("viridis", 20)[:19], as_cmap=True)


def _set_class_ticks(axis: Axes, ranks: np.ndarray, labels: pd.Series) -> None:
    if len(labels) > _MAX_HORIZONTAL_LABEL_COUNT:
        tick_labels = [truncate_label(label) for label in labels]
        axis.set_xticks(ranks, tick_labels, rotation=40, ha="right", rotation_mode="anchor")
    else:
        axis.set_xticks(ranks, [truncate_label(label, 11) for label in labels])


@use_report_style()
def plot_class_histogram(classes: pd.DataFrame) -> Figure:
    """Plot the training images per class. `classes` has the columns `label`, `images`, `group` and maybe `balanced`."""
    figure, axes = create_subplots(1, 1, height=2.4)
    axis = axes[0, 0]
    has_class_names = len(classes) <= _MAX_NAMED_CLASS_COUNT
    ranks = np.arange(1, len(classes) + 1)
    legend_handles: list[Any] = []
    for group, group_classes in classes.groupby("group", sort=False):
        color = _SHOT_GROUP_COLORS[group]
        group_ranks = ranks[group_classes.index]
        if has_class_names:
            bars = axis.bar(group_ranks, group_classes["images"], color=color, width=0.72)
            axis.bar_label(bars, fmt="{:,.0f}", fontsize=7, padding=1, bbox={"color": "white", "pad": 0})
        else:
            edges = np.append(group_ranks, group_ranks[-1] + 1) - 0.5
            axis.stairs(group_classes["images"], edges, fill=True, color=color)
        label = f"{SHOT_GROUP_LABELS[group]}: {_SHOT_GROUP_RANGES[group]} images"
        legend_handles.append(Patch(color=color, label=label))
    if "balanced" in classes:
        balanced_count = classes["balanced"].mean()
        legend_handles.append(axis.axhline(balanced_count, color="0.35", linestyle=":", zorder=0, label="Balanced set"))
    axis.set(yscale="log", ylabel="Training images", ylim=(0.8, 2 * classes["images"].max()))
    axis.yaxis.set_major_formatter("{x:,.0f}")
    axis.tick_params(which="minor", left=False, labelleft=False)
    if has_class_names:
        _set_class_ticks(axis, ranks, classes["label"])
    else:
        axis.set_xlabel("Classes, from the most frequent")
    figure.legend(handles=legend_handles, loc="outside upper center", ncols=4)
    return figure


@use_report_style()
def plot_sample_views(pixels: np.ndarray, labels: list[str]) -> Figure:
    """Plot images above their two augmented views. `pixels` has shape (3, images, height, width, channels)."""
    figure, axes = create_subplots(3, len(labels), height=2.35)
    for row_axes, row_images, row_label in zip(axes, pixels, ("Image", "View 1", "View 2"), strict=True):
        for axis, image in zip(row_axes, row_images, strict=True):
            draw_image(axis, image)
            axis.set_frame_on(False)
        row_axes[0].set_ylabel(row_label)
    for axis, label in zip(axes[0], labels, strict=True):
        axis.set_title(truncate_label(label, 11), fontsize=7)
    return figure


def draw_projection(axis: Axes, projection: Projection, colors: np.ndarray, marker_size: float) -> None:
    """Draw `projection` as a framed scatter plot, with `colors` of shape (images, 3 or 4)."""
    axis.set_frame_on(True)
    axis.spines[:].set(visible=True, color="0.8")
    if isinstance(projection, str):
        axis.text(0.5, 0.5, textwrap.fill(projection, 30), ha="center", va="center", transform=axis.transAxes)
        return
    order = np.random.default_rng(0).permutation(len(colors))  # so that no class is drawn on top of all others
    x, y = np.array(projection)[:, order]
    axis.scatter(x, y, c=colors[order], s=marker_size, linewidths=0, rasterized=True)


def _add_frequency_legend(figure: Figure, axes: Any, class_sizes: dict[str, int], norm: LogNorm) -> None:
    if len(class_sizes) <= _MAX_LEGEND_CLASS_COUNT:
        markers = [
            create_legend_marker(f"{truncate_label(label)} ({size:,})", _FREQUENCY_COLORMAP(norm(size)))
            for label, size in class_sizes.items()
        ]
        figure.legend(handles=markers, loc="outside right center", title="Class (long-tailed images)")
        return
    mappable = ScalarMappable(norm, _FREQUENCY_COLORMAP)
    colorbar = figure.colorbar(mappable, ax=axes, shrink=0.7, aspect=30, format="{x:,.0f}")
    ticks = np.geomspace(min(class_sizes.values()), max(class_sizes.values()), 4).round()
    colorbar.set_ticks(np.unique(ticks).tolist())
    colorbar.minorticks_off()
    colorbar.set_label("Training images of the class")


@use_report_style()
def plot_feature_space(projections: dict[str, Projection], labels: list[str], class_sizes: dict[str, int]) -> Figure:
    """Plot one panel per projection, colored by class frequency.

    Args:
        projections: Projections of the same images, by panel title.
        labels: The class of each image.
        class_sizes: The number of training images of each class. It is empty for unlabelled data.
    """
    column_count = 2 if len(projections) == 4 else min(len(projections), 3)
    row_count = math.ceil(len(projections) / column_count)
    height = max(2.6, row_count * 5.2 / max(2, column_count))
    figure, axes = create_subplots(row_count, column_count, height)
    min_class_size = min(class_sizes.values(), default=1)
    max_class_size = max(class_sizes.values(), default=1)
    norm = LogNorm(min_class_size, max_class_size + 1)
    image_class_sizes = np.array([class_sizes.get(label, min_class_size) for label in labels], float)
    colors = _FREQUENCY_COLORMAP(norm(image_class_sizes))  # (images, 4)
    marker_size = float(np.clip(9000 / len(labels), 3, 16))
    for axis in axes.flat:
        axis.set(xticks=[], yticks=[], frame_on=False)
    for letter, axis, (title, projection) in zip(string.ascii_lowercase, axes.flat, projections.items(), strict=False):
        axis.set_title(f"({letter}) {title}")
        draw_projection(axis, projection, colors, marker_size)
    if class_sizes:
        _add_frequency_legend(figure, axes, class_sizes, norm)
    return figure
