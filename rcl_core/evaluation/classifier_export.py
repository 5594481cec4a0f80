"""Fits the classifier for `predict`, and writes it with its backbone and its data split."""

from pathlib import Path

import pandas as pd
from torch import nn

from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.data_config import ClassifierConfig
from rcl_core.evaluation.class_index import ClassIndex
from rcl_core.evaluation.classifier import BACKBONE_DIRECTORY, CLASSIFIER_FILE, Classifier
from rcl_core.evaluation.encoder import create_encoder
from rcl_core.evaluation.frozen import evaluate_frozen_features, select_labelled_datasets
from rcl_core.evaluation.result_files import EvaluationResults
from rcl_core.models.inputs import set_preprocessing
from rcl_core.models.weights import export_timm_model
from rcl_core.results import write_csv


def write_splits(datasets: StudyDatasets, directory: Path) -> None:
    """Write `directory/splits.csv` with the path, label, split and integer group ID of each image."""
    rows = pd.concat([images.rows for images in datasets.values()])
    group_ids, _ = pd.factorize(rows["group"])
    write_csv(rows[["path", "label", "split"]].assign(group=group_ids), directory / "splits.csv")


def fit_and_save_classifier(
    backbone: nn.Module, datasets: StudyDatasets, directory: Path, processes: int, config: ClassifierConfig
) -> EvaluationResults:
    """Fit a Classifier on the features of `backbone`, and save both, so that `predict` needs no run and no network.

    Args:
        backbone: A timm model without a classifier. Its preprocessing is replaced by that of `datasets`.
        datasets: Training, validation and test sets. Unlabelled images are ignored.
        directory: The output directory.
        processes: The number of processes for feature extraction.
        config: The `classifier.*` settings.

    Returns:
        The test accuracies of the probe, of k-NN and of the saved classifier ("classifier_top1").
    """
    classes = ClassIndex.from_labels(datasets.long_tailed.labels)
    datasets = select_labelled_datasets(datasets)
    set_preprocessing(backbone, datasets.long_tailed.preprocessing)  # which has the measured intensity range
    features = create_encoder(backbone).extract_features(datasets, processes)
    results, probes = evaluate_frozen_features(features, datasets, classes)
    classifier = Classifier.fit(probes, features, datasets, classes, config.prior)
    targets = classes.get_indices(datasets["test"].labels, "test")
    results.add_top1("classifier_top1", classifier.predict_indices(features["test"]), targets, classes)

    # Deleted first, so that an interruption cannot leave the previous classifier with the new backbone.
    (directory / CLASSIFIER_FILE).unlink(missing_ok=True)
    export_timm_model(backbone, directory / BACKBONE_DIRECTORY)
    classifier.save(directory)
    return results
