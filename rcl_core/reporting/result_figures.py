"""Captioned figures of the training data and the feature space, from their result files."""

from pathlib import Path

import numpy as np
import pandas as pd

from rcl_core.file_io import read_json
from rcl_core.reporting.blocks import ReportFigure
from rcl_core.reporting.figures import plot_class_histogram, plot_feature_space, plot_sample_views
from rcl_core.reporting.labels import format_method_title
from rcl_core.study.spec import StudyConfig


def create_class_histogram(data_directory: Path) -> ReportFigure | None:
    """Return the histogram of `classes.json` in `data_directory`, or None for unlabelled data."""
    classes = read_json(data_directory / "classes.json")
    if not classes:
        return None
    figure = plot_class_histogram(pd.DataFrame(classes))
    return ReportFigure.from_figure(figure, "classes", "Training images of each class, on a logarithmic scale.")


def create_sample_views(data_directory: Path) -> ReportFigure | None:
    """Return the images of `views.npz` in `data_directory`, or None if `data.samples=0` stored none."""
    views_file = data_directory / "views.npz"
    if not views_file.exists():
        return None
    with np.load(views_file) as views:
        figure = plot_sample_views(views["pixels"], views["labels"].tolist())
    return ReportFigure.from_figure(figure, "views", "Training images and two augmented views of each, before masking.")


def create_feature_space_figure(study: StudyConfig, projection_file: Path) -> ReportFigure:
    """Return the UMAP projections in `projection_file` of the projection jobs of `study`."""
    content = read_json(projection_file)
    projections = {}
    for job in study.list_projection_jobs():
        title = f"{format_method_title(job.method)}\n{job.pretrain_data.replace('_', '-')} pre-training"
        projections[title] = content["layouts"][job.name]
    class_sizes = {entry["label"]: entry["images"] for entry in content["classes"]}
    figure = plot_feature_space(projections, content["labels"], class_sizes)
    split = "held-out" if content["held_out"] else "training"
    caption = (
        f"UMAP of the same {len(content['labels']):,} {split} images under each backbone, seed "
        f"{study.params.seeds[0]}. Each panel is fitted separately, and UMAP preserves neighborhoods but not areas or "
        "distances."
    )
    if class_sizes:
        caption += " Dark classes are rare in the long-tailed set and light ones frequent."
    return ReportFigure.from_figure(figure, "feature_space", caption)
