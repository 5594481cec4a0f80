"""The style and the layout helpers that all figures share."""

import math
from typing import Any

import matplotlib as mpl
import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

FIGURE_WIDTH = 7.0  # inches: the text width of a two-column page


def use_report_style() -> Any:
    """Return a context manager and decorator that applies the style, and then restores matplotlib's settings."""
    return mpl.rc_context(
        {
            **sns.axes_style("ticks"),
            **sns.plotting_context("paper", font_scale=0.9),
            "font.family": "DejaVu Sans",
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.linewidth": 0.7,
            "legend.frameon": False,
            "text.parse_math": False,  # a class name or a method label can contain "$"
        }
    )


def create_subplots(row_count: int, column_count: int, height: float, sharex: bool = False) -> tuple[Figure, Any]:
    """Return a figure of `height` inches and its axes, of shape (row_count, column_count)."""
    figure = Figure(figsize=(FIGURE_WIDTH, height), layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False, sharex=sharex)


def create_time_series_grid(
    plot_count: int, column_count: int, x_label: str, legend_height: float, row_height: float
) -> tuple[Figure, list[Axes]]:
    """Return a figure and `plot_count` axes with a shared x axis, which the last plot of each column labels."""
    row_count = math.ceil(plot_count / column_count)
    figure, grid = create_subplots(row_count, column_count, legend_height + row_height * row_count, sharex=True)
    for unused_axis in grid.flat[plot_count:]:
        unused_axis.set_visible(False)
    axes = list(grid.flat[:plot_count])
    for axis in axes[-column_count:]:
        axis.set_xlabel(x_label)
        axis.tick_params(labelbottom=True)
    return figure, axes


def create_legend_marker(label: str, color: Any) -> Line2D:
    """Return a legend entry for the points of a scatter plot."""
    return Line2D([], [], marker="o", linestyle="", color=color, label=label)


def draw_image(axis: Axes, image: np.ndarray) -> None:
    """Draw `image`, of shape (height, width, 1 or 3), without ticks."""
    height, width, _ = image.shape
    axis.imshow(np.broadcast_to(image, (height, width, 3)), interpolation="nearest")
    axis.set(xticks=[], yticks=[])


def truncate_label(label: str, max_length: int = 18) -> str:
    """Return `label`, cut to `max_length` characters with an ellipsis if it is longer."""
    return label if len(label) <= max_length else label[: max_length - 1] + "…"
