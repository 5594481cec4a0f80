"""Interactive figures of one run: nearest neighbors, the intervention's attention and the feature space."""

import shutil
from collections.abc import Callable
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from IPython.display import display
from ipywidgets import interactive
from torch import Tensor

from rcl_core.data.readers.source import read_source
from rcl_core.data.rng import StepRng
from rcl_core.data.store import load_images
from rcl_core.errors import RclError
from rcl_core.evaluation.encoder import create_encoder
from rcl_core.evaluation.projection import project_features
from rcl_core.methods.base import create_method
from rcl_core.methods.losses import compute_attention
from rcl_core.methods.rcl import Rcl
from rcl_core.metrics.knn import find_nearest_neighbors
from rcl_core.models.weights import load_model
from rcl_core.reporting import tour_figures
from rcl_core.reporting.blocks import ReportFigure, Text
from rcl_core.run_directory import WEIGHTS_FILE, RunDirectory
from rcl_core.study.pinned_data import require_pinned_data
from rcl_core.study.spec import StudyConfig
from rcl_core.training import checkpoints

PRETRAINED_DIRECTORY = "pretrained"
PINNED_DIRECTORIES = (PRETRAINED_DIRECTORY, "data")
MAX_IMAGES = 3000
MAX_WINDOW = 256
QUERY_COUNT = 4  # rows of a gallery
MATCH_COUNT = 8  # images beside each query
NEARBY_IMAGE_COUNT = 16  # images beside the feature space


def pack_runs(study: StudyConfig) -> Path:
    """Copy the first seed's runs to `pretrained/` in half precision, without optimizer state. Return the directory."""
    output_directory = study.root / PRETRAINED_DIRECTORY
    for method in study.params.methods:
        job = study.create_job(method, seed=study.params.seeds[0])
        _pack_run(RunDirectory(study.get_model_directory(job)), RunDirectory(output_directory / method))
    return output_directory


def _pack_run(source: RunDirectory, destination: RunDirectory) -> None:
    checkpoint = checkpoints.load_latest_checkpoint(source)
    if not checkpoint:
        raise RclError(f"{source.directory} has no checkpoint. `dvc repro` trains it.")
    destination.directory.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", source.metadata_file.name):
        shutil.copyfile(source.directory / name, destination.directory / name)
    weights = _convert_to_half(safetensors.torch.load_file(source.directory / WEIGHTS_FILE))
    (destination.directory / WEIGHTS_FILE).write_bytes(safetensors.torch.save(weights))
    if _has_attention(source):  # computing it needs the heads and the teacher
        packed_checkpoint = {"step": checkpoint["step"], "model": _convert_to_half(checkpoint["model"])}
        checkpoints.save_checkpoint(destination, packed_checkpoint, keep=1)


def _convert_to_half(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def _has_attention(run: RunDirectory) -> bool:
    return issubclass(run.read_settings().method_spec.load_class(), Rcl)


def _resolve_path(name: str) -> Path:
    """Return `name` as a path. A missing path in PINNED_DIRECTORIES is pulled, and is relative to the project root."""
    path = Path(name).expanduser()
    if path.exists() or path.parts[0] not in PINNED_DIRECTORIES:
        return path
    root = StudyConfig.load("quick").root
    require_pinned_data(root / path.parts[0])
    return root / path


def display_with_sliders(plot: Callable[..., ReportFigure | Text], **ranges: tuple[float, ...]) -> None:
    """Display `plot()`, and call it again whenever a slider moves.

    The figure is a cell output and not a widget, so it is saved with the notebook and an error fails the cell.

    Args:
        plot: A function whose parameters have default values.
        **ranges: (minimum, maximum) or (minimum, maximum, step) for each parameter that gets a slider.
    """
    display_handle = display(plot(), display_id=True)
    parameters = signature(plot).parameters
    sliders: dict[str, Any] = {}

    def update_figure(_change: object) -> None:
        arguments = {name: slider.value for name, slider in sliders.items()}
        display_handle.update(plot(**arguments))

    for name, value_range in ranges.items():
        slider = interactive.widget_from_abbrev(value_range, parameters[name].default)
        slider.description = name
        slider.continuous_update = False
        slider.observe(update_figure, "value")
        sliders[name] = slider
    display(*sliders.values())


class Tour:
    """The features that the run directory `run` gives to at most MAX_IMAGES random images of `source`."""

    def __init__(self, run: str, source: str) -> None:
        self.run = RunDirectory(_resolve_path(run))
        self.encoder = create_encoder(load_model(self.run.directory))
        manifest = read_source(_resolve_path(source))
        images = load_images(manifest, self.encoder.preprocessing, skip_unreadable=True)
        self.images = images.select_subset(np.random.default_rng(0).permutation(len(images))[:MAX_IMAGES])
        self.features = self.encoder.extract_features({"images": self.images})["images"]  # (image_count, feature_dim)

    @property
    def window(self) -> int:
        """The number of images over which attention is computed."""
        return min(len(self.images), MAX_WINDOW)

    @cached_property
    def attention_weights(self) -> Tensor | None:
        """Equation 8's (window, window) matrix with training views and masks, or None without an RCL checkpoint."""
        checkpoint = checkpoints.load_latest_checkpoint(self.run)
        if not checkpoint:
            return None
        method = create_method(self.run.read_settings())
        if not isinstance(method, Rcl):
            return None
        method.load_state_dict(checkpoint["model"])
        rng = StepRng(0, 0, range(self.window))
        with torch.no_grad():
            batch = method.build_batch(self.images, np.arange(self.window), rng, torch.device("cpu"))
            features = method.forward_student(batch, rng) | method.forward_teacher(batch, rng)
            *_, q2, k1, _ = method.apply_heads(features)  # each (window, head_out)
            return compute_attention(q2, k1, torch.eye(self.window))  # identity values return the weights

    @cached_property
    def layout(self) -> np.ndarray:
        """The UMAP coordinates of the images, scaled to [0, 1], with shape (image_count, 2)."""
        points = project_features(self.features.numpy())
        return (points - points.min(axis=0)) / np.ptp(points, axis=0)

    def plot_neighbors(self, start: int = 0) -> ReportFigure:
        """Plot the nearest neighbors of QUERY_COUNT images, from index `start`."""
        queries = self.features[start : start + QUERY_COUNT]
        similarities, indices = find_nearest_neighbors(queries, self.features, MATCH_COUNT + 1)
        # The first neighbor is the query itself.
        annotations = [[f"{similarity:.2f}" for similarity in row] for row in similarities[:, 1:].tolist()]
        caption = "Each image on the left, and its nearest neighbors by cosine similarity."
        return self._plot_gallery(start, indices[:, 1:], annotations, caption)

    def plot_attention(self, start: int = 0) -> ReportFigure | Text:
        """Plot the images with the largest attention weights for QUERY_COUNT images, from index `start`."""
        weights = self.attention_weights
        if weights is None:
            return Text("Attention is available only for a run of rcl that still has a checkpoint.")
        top_weights, top_indices = weights[start : start + QUERY_COUNT].topk(min(MATCH_COUNT, self.window))
        annotations = [[f"{weight:.1%}" for weight in row] for row in top_weights.tolist()]
        caption = (
            f"Each image on the left, and those in a window of {self.window} to which it attends most. On average an "
            f"image gives itself {weights.diagonal().mean():.1%}, where uniform attention gives {1 / self.window:.1%}."
        )
        labels = self.images.labels[: self.window]
        if labels.all():
            is_same_class = labels[:, None] == labels  # (window, window)
            same_class_weight = weights.numpy()[is_same_class].sum() / self.window
            caption += f" It gives its own class {same_class_weight:.0%}, against {is_same_class.mean():.0%}."
        return self._plot_gallery(start, top_indices, annotations, caption)

    def plot_feature_space(self, x: float = 0.5, y: float = 0.5) -> ReportFigure:
        """Plot the UMAP layout and the images nearest to the point (`x`, `y`), with both coordinates in [0, 1]."""
        distances = np.linalg.norm(self.layout - (x, y), axis=1)
        nearest_indices = distances.argsort()[:NEARBY_IMAGE_COUNT]
        pixels = self.images.get_center_crops(nearest_indices, self.encoder.image_size)
        figure = tour_figures.plot_neighborhood(self.layout, self.images.labels, (x, y), nearest_indices, pixels)
        caption = "UMAP of the images, colored by class, and those nearest to the cross."
        return ReportFigure.from_figure(figure, "lens", caption)

    def _plot_gallery(
        self, start: int, match_indices: Tensor, annotations: list[list[str]], caption: str
    ) -> ReportFigure:
        """`match_indices` and `annotations` have shape (query_count, match_count). The queries begin at `start`."""
        query_indices = np.arange(start, start + len(match_indices))
        indices = np.column_stack([query_indices, match_indices.numpy()])  # (query_count, 1 + match_count)
        pixels = self.images.get_center_crops(indices.ravel(), self.encoder.image_size)
        figure = tour_figures.plot_gallery(pixels, self.images.labels[indices], annotations)
        return ReportFigure.from_figure(figure, "gallery", f"{caption} A red frame marks another class.")
