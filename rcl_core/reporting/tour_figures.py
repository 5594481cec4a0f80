"""Plots of individual images, for the tour notebook."""

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rcl_core.reporting.figures import draw_projection
from rcl_core.reporting.style import FIGURE_WIDTH, create_subplots, draw_image, truncate_label, use_report_style

_QUERY_FRAME_COLOR = "#0173b2"
_OTHER_CLASS_FRAME_COLOR = "#d62728"


def _draw_thumbnail(axis: Axes, image: np.ndarray, title: str, frame_color: str = "none") -> None:
    draw_image(axis, image)
    axis.spines[:].set(visible=True, color=frame_color, linewidth=2)
    axis.set_title(title, fontsize=6.5, pad=3)


@use_report_style()
def plot_gallery(images: np.ndarray, labels: np.ndarray, annotations: list[list[str]]) -> Figure:
    """Plot rows of images, each starting with a query. An image of another class than its query is framed in red.

    Args:
        images: Pixels in row-major order, of shape (rows * columns, height, width, channels).
        labels: Classes, of shape (rows, columns).
        annotations: Text for each image but the queries, of shape (rows, columns - 1).
    """
    row_count, column_count = labels.shape
    figure, axes = create_subplots(row_count, column_count, height=1.05 * row_count)
    for (row, column), image in zip(np.ndindex(labels.shape), images, strict=True):
        label = labels[row, column]
        if column == 0:
            annotation = ""
            frame_color = _QUERY_FRAME_COLOR
        else:
            annotation = annotations[row][column - 1]
            frame_color = "none" if label == labels[row, 0] else _OTHER_CLASS_FRAME_COLOR
        _draw_thumbnail(axes[row, column], image, f"{truncate_label(str(label), 11)}\n{annotation}", frame_color)
    return figure


@use_report_style()
def plot_neighborhood(
    projection: np.ndarray,
    labels: np.ndarray,
    query_point: tuple[float, float],
    neighbor_indices: np.ndarray,
    neighbor_images: np.ndarray,
) -> Figure:
    """Plot a projection next to the 16 images that are nearest to a point in it.

    Args:
        projection: Coordinates in [0, 1], of shape (images, 2).
        labels: Classes, of shape (images,).
        query_point: The point's coordinates.
        neighbor_indices: The nearest images' rows in `projection`, of shape (16,).
        neighbor_images: Their pixels, of shape (16, height, width, channels).
    """
    figure = Figure(figsize=(FIGURE_WIDTH, 3.6), layout="constrained")
    projection_panel, image_panel = figure.subfigures(1, 2, squeeze=False)[0]
    class_names, class_indices = np.unique(labels, return_inverse=True)
    palette = np.array(sns.color_palette("husl", len(class_names)))
    axis = projection_panel.subplots(subplot_kw={"xticks": [0, 0.5, 1], "yticks": [0, 0.5, 1]})
    draw_projection(axis, projection.T.tolist(), palette[class_indices], marker_size=4)
    axis.scatter(*projection[neighbor_indices].T, s=14, facecolors="none", edgecolors="black", linewidths=0.6)
    axis.plot(*query_point, "k+", markersize=12)
    image_axes = image_panel.subplots(4, 4).flat
    for image_axis, image, label in zip(image_axes, neighbor_images, labels[neighbor_indices], strict=True):
        _draw_thumbnail(image_axis, image, truncate_label(label, 12))
    return figure
