"""The metrics and UMAP projections of a study's frozen features. Nothing here writes a file."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from rcl_core.data.datasets.study_datasets import StudyDatasets, filter_by_prefix
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.long_tail import build_class_table
from rcl_core.errors import RclError
from rcl_core.evaluation.class_index import ClassIndex
from rcl_core.evaluation.encoder import Encoder, create_encoder
from rcl_core.evaluation.frozen import evaluate_frozen_features, select_labelled_datasets
from rcl_core.evaluation.projection import project_features
from rcl_core.evaluation.result_files import EvaluationResults
from rcl_core.metrics.features import compute_class_angles
from rcl_core.models.weights import load_model
from rcl_core.run_directory import RunDirectory

MAX_PROJECTED_IMAGES = 3000
MAX_PROJECTED_IMAGES_PER_SNAPSHOT = 1000
PROJECTED_STEP_FRACTIONS = (0.2, 0.4, 0.6, 1)


def compute_frozen_metrics(features: dict[str, Tensor], datasets: StudyDatasets) -> EvaluationResults:
    """Fit and test the linear probe and k-NN, and measure the class angles on the test set.

    Args:
        features: The result of `StudyRunner.extract_features`: (image_count, feature_dim) by data set name.
        datasets: The study's data sets.
    """
    labelled_datasets = select_labelled_datasets(datasets)
    classes = ClassIndex.from_labels(datasets.long_tailed.labels)
    results, _ = evaluate_frozen_features(features, labelled_datasets, classes)
    test_targets = classes.get_indices(labelled_datasets["test"].labels, "test")
    ood_features = list(filter_by_prefix("ood", features).values())
    for metric, class_angles in compute_class_angles(features["test"], test_targets, ood_features).items():
        results.add_rows(metric, classes.average_by_group(class_angles))
    return results


def project_encoders(encoders: Iterable[tuple[str, Encoder]], datasets: StudyDatasets) -> dict[str, Any]:
    """Return the content of `umap.json`: one layout of the same images for each (job name, encoder) pair."""
    images = _sample_images(datasets, MAX_PROJECTED_IMAGES)
    return {
        "held_out": "test" in datasets,
        "labels": images.labels.tolist(),
        "classes": build_class_table(datasets.long_tailed.labels).to_dict("records"),
        "layouts": {name: _project_images(encoder, images) for name, encoder in encoders},
    }


def project_snapshots(runs: Mapping[str, RunDirectory], datasets: StudyDatasets) -> dict[str, Any]:
    """Return the "labels" of a sample of images, and their "layouts" by the key of `runs` and by snapshot step."""
    images = _sample_images(datasets, MAX_PROJECTED_IMAGES_PER_SNAPSHOT)
    layouts = {}
    for name, run in runs.items():
        snapshots = run.list_snapshots()
        if not snapshots:
            raise RclError(f"{run.directory} has no snapshots. Set stream.snapshots to 1 or more.")
        layouts[name] = {
            step: _project_images(create_encoder(load_model(snapshots[step])), images)
            for step in _select_projected_steps(list(snapshots))
        }
    return {"labels": images.labels.tolist(), "layouts": layouts}


def _select_projected_steps(snapshot_steps: list[int]) -> list[int]:
    """Return the distinct steps that are nearest to PROJECTED_STEP_FRACTIONS of the last step."""
    steps = np.array(snapshot_steps)
    nearest_indices = [np.abs(steps - fraction * steps[-1]).argmin() for fraction in PROJECTED_STEP_FRACTIONS]
    return np.unique(steps[nearest_indices]).tolist()


def _sample_images(datasets: StudyDatasets, max_image_count: int) -> ImageDataset:
    """Return a fixed random subset of the test set, or of the training set if there is no test set."""
    images = datasets.get("test", datasets.long_tailed)
    indices = np.random.default_rng(0).permutation(len(images))[:max_image_count]
    return images.select_subset(np.sort(indices))


def _project_images(encoder: Encoder, images: ImageDataset) -> list[list[float]] | str:
    """Return the UMAP coordinates as [xs, ys], or an error message, which the figure shows instead of the panel."""
    features = encoder.extract_features({"images": images})["images"]
    try:
        points = project_features(features.numpy())  # (image_count, 2)
    except RclError as error:
        return str(error)
    return points.astype(float).round(2).T.tolist()
