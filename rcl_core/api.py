"""The public functions that apply a finished run or any timm model: `embed`, `evaluate` and `predict`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rcl_core.console import logger
from rcl_core.data.datasets.custom import load_custom_datasets
from rcl_core.data.readers.source import Source, read_source
from rcl_core.errors import RclError
from rcl_core.evaluation.classifier import BACKBONE_DIRECTORY, Classifier
from rcl_core.evaluation.classifier_export import fit_and_save_classifier, write_splits
from rcl_core.evaluation.embedding import check_feature_file, extract_source_features, write_feature_file
from rcl_core.evaluation.metadata import (
    EvaluationInputs,
    count_overlap,
    get_result_columns,
    is_evaluation_directory,
    resolve_evaluation_config,
    write_evaluation_metadata,
)
from rcl_core.evaluation.options import parse_evaluation_overrides, parse_input_overrides
from rcl_core.evaluation.result_files import write_evaluation_results
from rcl_core.evaluation.snapshots import SnapshotEvaluator
from rcl_core.models.inputs import get_preprocessing, override_preprocessing
from rcl_core.models.weights import load_model
from rcl_core.run_directory import RunDirectory, lock_output_directory


def embed(
    model: str | Path,
    source: Source,
    out: str | Path | None = None,
    processes: int = 1,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, np.ndarray]:
    """Compute the backbone features of each image in `source`. Unreadable images are reported and skipped.

    Args:
        model: A run directory, the directory of a timm model, or the name of a pre-trained timm model.
        source: An image directory, a table or annotation file, an .npz file, or the result of `index`.
        out: An .npz file in which to save the result. It may replace only an earlier result of `embed`.
        processes: The number of processes, one per GPU.
        settings: `model.image_size`, `model.crop_mode`, `model.intensity_range` and `model.color_management`, dotted
            or nested. They replace the preprocessing in the model's timm config.

    Returns:
        "paths", strings of shape (image_count,), and "features", float32 of shape (image_count, feature_dim).

    Raises:
        RclError: If a setting is invalid, `model` or `source` cannot be read, or `out` is not an .npz file or holds
            other data.
    """
    input_overrides = parse_input_overrides(settings or {})
    output_file = Path(out).expanduser() if out else None
    if output_file:
        check_feature_file(output_file)
    paths, readable_index, features = extract_source_features(model, source, processes, input_overrides)
    arrays = {"paths": paths[readable_index].to_numpy(dtype=str), "features": features.numpy()}
    if output_file:
        write_feature_file(output_file, arrays)
    return arrays


def evaluate(
    model: str | Path,
    train: Source,
    test: Source,
    out: str | Path,
    processes: int = 1,
    settings: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Fit a linear probe and k-NN on frozen features, measure their test accuracy, and save a classifier for `predict`.

    The snapshots of a run on a stream are evaluated too. Repeating a finished call refits with its stored settings.

    Args:
        model: A run directory, the directory of a timm model, or the name of a pre-trained timm model.
        train: Labelled images, in any form that `embed` accepts. Hyperparameters are selected on their validation
            split, which is held out automatically if the source declares none.
        test: Labelled images, used only for the reported metrics.
        out: The output directory, for the result files, evaluation.json, the classifier and a copy of the backbone.
        processes: The number of processes for feature extraction, one per GPU.
        settings: The settings of `embed`, `classifier.prior` and `data.near_duplicates`, dotted or nested. By default
            the model receives the whole image, even if its timm config specifies a center crop.

    Returns:
        The table of `out/results.csv`, with one value per row. docs/formats.md describes its columns.

    Raises:
        RclError: If a setting is invalid, `model` or a test image cannot be read, `train` has fewer than 2 classes or
            lacks a class of `test`, or `out` holds other files or a different evaluation.
    """
    overrides = parse_evaluation_overrides(settings or {})
    output_directory = Path(out).expanduser()
    train_manifest = read_source(train)
    test_manifest = read_source(test)
    inputs = EvaluationInputs.from_arguments(model, train_manifest, test_manifest)
    backbone = load_model(model)
    run = RunDirectory(Path(model).expanduser())  # does not exist for a timm name

    with lock_output_directory(output_directory, is_evaluation_directory(output_directory)):
        config = resolve_evaluation_config(output_directory, inputs, overrides, backbone)
        # Every model is evaluated with the filter that training uses, so that all receive the same pixels.
        override_preprocessing(backbone, config.model.model_dump(exclude_none=True) | {"interpolation": "bicubic"})
        preprocessing = get_preprocessing(backbone)
        datasets = load_custom_datasets(train_manifest, preprocessing, test_manifest, config.data.near_duplicates)
        if not datasets.has_evaluation_labels:
            raise RclError(
                f"train={inputs.train} must have labelled images of at least 2 classes, "
                "and enough of them to hold out a validation set."
            )
        columns = get_result_columns(inputs, run)
        write_evaluation_metadata(output_directory, inputs, config, count_overlap(datasets, run))
        write_splits(datasets, output_directory)

        results = fit_and_save_classifier(backbone, datasets, output_directory, processes, config.classifier)
        if run.stream_file.exists():
            results.rows += SnapshotEvaluator(run, datasets).compute_rows()
        return write_evaluation_results(output_directory, results, datasets["test"], **columns)


def predict(
    folder: str | Path, source: Source, processes: int = 1, settings: Mapping[str, Any] | None = None
) -> pd.DataFrame:
    """Classify each image in `source` with a saved classifier.

    Args:
        folder: The output directory of `evaluate`, or of `compare` on labelled images.
        source: The images, in any form that `embed` accepts. Their labels are ignored.
        processes: The number of processes, one per GPU.
        settings: The settings of `embed`. By default, images are preprocessed like the classifier's training images,
            and only then are `confidence` and `ood` calibrated.

    Returns:
        One row per image, with its `path`, the predicted `class`, that class's probability as `confidence`, the
        out-of-distribution flag `ood`, and the cosine `similarity` to the nearest training image. An unreadable
        image has only a `path`.

    Raises:
        RclError: If a setting is invalid, `source` cannot be read, or `folder` has no classifier in a known format.
    """
    input_overrides = parse_input_overrides(settings or {})
    directory = Path(folder).expanduser()
    classifier = Classifier.load(directory)
    if input_overrides:
        logger.info("`confidence` and `ood` are calibrated only for the model.* settings stored with the classifier.")
    backbone_directory = directory / BACKBONE_DIRECTORY
    paths, readable_index, features = extract_source_features(backbone_directory, source, processes, input_overrides)
    predictions = classifier.predict_table(features).set_axis(readable_index)
    predictions = predictions.astype({"ood": "boolean"})  # nullable, for the unreadable images
    return paths.to_frame("path").join(predictions).reset_index(drop=True)
