"""The classifier that `predict` applies: a linear probe with calibrated confidence and an OOD flag."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self, get_args

import numpy as np
import pandas as pd
import safetensors
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional as F

from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.errors import RclError
from rcl_core.evaluation.class_index import ClassIndex
from rcl_core.evaluation.linear_probe import Probe, compute_balanced_weights, select_probe
from rcl_core.evaluation.thresholds import (
    CalibrationSamples,
    compute_image_thresholds,
    fit_class_thresholds,
    fit_shared_threshold,
    sample_training_images,
)
from rcl_core.file_io import atomic_write
from rcl_core.metrics.knn import find_nearest_neighbors
from rcl_core.models.linear_classifier import LinearClassifier
from rcl_core.tiles import TILE_ROW_COUNT

CLASSIFIER_FILE = "classifier.safetensors"
BACKBONE_DIRECTORY = "backbone"
CLASSIFIER_FORMAT = 2
_MAX_REFERENCES_PER_CLASS = 2000
_LOGIT_SCALES = np.geomspace(0.03, 100, 71).tolist()

Prior = Literal["balanced", "training"]


@dataclass(frozen=True)
class Classifier:
    """Classifies backbone features, and flags those that are far from every training image as OOD.

    Attributes:
        class_names: The name of each class, by class index.
        head: The probe, with the prior adjustment and the calibrated logit scale folded in.
        reference_features: L2-normalized features of training images, shape (reference_count, feature_dim).
        thresholds: Lower limits of the cosine similarity to the nearest reference, shape (class_count,). An image's
            threshold is their average, weighted by its class probabilities.
    """

    class_names: list[str]
    head: LinearClassifier
    reference_features: Tensor
    thresholds: Tensor

    @classmethod
    def fit(
        cls,
        probes: list[Probe],
        features: dict[str, Tensor],
        datasets: StudyDatasets,
        classes: ClassIndex,
        prior: Prior = "balanced",
    ) -> Self:
        """Select a probe, calibrate its confidence and fit the OOD thresholds. The test set is not read.

        Args:
            probes: The candidates that `evaluate_frozen_features` returns.
            features: Tensors of shape (image_count, feature_dim), under the keys "long_tailed" and "validation".
            datasets: The labelled images of those features.
            classes: The classes of the training images.
            prior: The class frequencies expected at prediction time. "balanced" subtracts the log training prior
                from the logits (Menon et al., 2021), calibrates with equal class weights and fits a threshold per
                class. "training" keeps the logits, calibrates with equal image weights and fits one threshold.
        """
        if prior not in get_args(Prior):
            raise RclError(f"classifier.prior must be one of {get_args(Prior)}, got {prior!r}.")
        train_labels = classes.get_indices(datasets.long_tailed.labels, "training")
        is_reference = _select_reference_images(train_labels)
        train_features = features["long_tailed"][is_reference]
        reference_features = F.normalize(train_features)
        validation = CalibrationSamples(
            features=features["validation"],
            labels=classes.get_indices(datasets["validation"].labels, "validation"),
            similarities=_compute_nearest_similarities(features["validation"], reference_features),
        )

        if prior == "training":
            probe = select_probe(probes, validation.features, validation.labels)
            head = _calibrate_head([probe], validation, torch.ones(len(validation.labels)))
            thresholds = fit_shared_threshold(validation.similarities).repeat(len(classes.names))
        else:
            log_prior = (torch.bincount(train_labels) / len(train_labels)).log()
            adjusted_probes = [replace(probe, bias=probe.bias - log_prior) for probe in probes]
            head = _calibrate_head(adjusted_probes, validation, compute_balanced_weights(validation.labels))
            group_ids = torch.tensor(pd.factorize(datasets.long_tailed.rows["group"])[0])
            # No independent image was closer to a training image than this.
            max_similarity = float(validation.similarities.max())
            training = sample_training_images(
                train_features, train_labels[is_reference], group_ids[is_reference], reference_features, max_similarity
            )
            thresholds = fit_class_thresholds(head, training, validation)
        return cls(classes.names, head, reference_features, thresholds)

    def predict_indices(self, features: Tensor) -> Tensor:
        """Return the predicted class index of each row of `features` (image_count, feature_dim)."""
        return self.head.predict(features)

    def predict_table(self, features: Tensor) -> pd.DataFrame:
        """Return the `class`, `confidence`, `ood` flag and `similarity` of each row of `features`."""
        tile_maxima = [
            self.head.compute_logits(tile).softmax(dim=1).max(dim=1) for tile in features.split(TILE_ROW_COUNT)
        ]
        confidences = torch.cat([maxima.values for maxima in tile_maxima]).numpy()
        class_indices = torch.cat([maxima.indices for maxima in tile_maxima]).numpy()
        similarities = _compute_nearest_similarities(features, self.reference_features).numpy()
        image_thresholds = compute_image_thresholds(self.head, self.thresholds, features).numpy()
        return pd.DataFrame(
            {
                "class": np.array(self.class_names, object)[class_indices],
                "confidence": confidences.astype(float).round(4),
                "ood": similarities < image_thresholds,
                "similarity": similarities.astype(float).round(4),
            }
        )

    def save(self, directory: Path) -> None:
        """Write CLASSIFIER_FILE into `directory`, in the format of docs/formats.md."""
        tensors = {
            "weight": self.head.weight.contiguous(),
            "bias": self.head.bias.contiguous(),
            "known": self.reference_features,
            "thresholds": self.thresholds,
        }
        metadata = {"format": CLASSIFIER_FORMAT, "classes": self.class_names}
        with atomic_write(directory / CLASSIFIER_FILE) as file:
            file.write(safetensors.torch.save(tensors, {"rcl": json.dumps(metadata)}))

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read CLASSIFIER_FILE from `directory`. Raise an RclError if it is missing or has a newer format."""
        path = directory / CLASSIFIER_FILE
        if not path.exists():
            raise RclError(
                f"{directory} has no {CLASSIFIER_FILE}. Pass the output directory of `rcl evaluate`, "
                "or of `rcl compare` on labelled images."
            )
        with safetensors.safe_open(path, "pt") as file:
            metadata = json.loads(file.metadata()["rcl"])
            if metadata["format"] not in range(1, CLASSIFIER_FORMAT + 1):
                raise RclError(
                    f"{path} has format {metadata['format']}, and this version reads formats 1 to "
                    f"{CLASSIFIER_FORMAT}. Upgrade rcl-core."
                )
            head = LinearClassifier(file.get_tensor("weight"), file.get_tensor("bias"))
            reference_features = file.get_tensor("known")
            if metadata["format"] == 1:  # one threshold for all classes
                thresholds = torch.full_like(head.bias, metadata["threshold"])
            else:
                thresholds = file.get_tensor("thresholds")
        return cls(metadata["classes"], head, reference_features, thresholds)


def _select_reference_images(labels: Tensor) -> Tensor:
    """Return a mask of the first `_MAX_REFERENCES_PER_CLASS` images of each class."""
    label_series = pd.Series(labels.numpy())
    indices_within_class = label_series.groupby(label_series).cumcount().to_numpy()
    return torch.tensor(indices_within_class < _MAX_REFERENCES_PER_CLASS)


def _compute_nearest_similarities(features: Tensor, reference_features: Tensor) -> Tensor:
    similarities, _ = find_nearest_neighbors(features, reference_features, 1)
    return similarities[:, 0]


def _calibrate_head(probes: list[Probe], validation: CalibrationSamples, image_weights: Tensor) -> LinearClassifier:
    """Return the probe and logit scale, as one layer, with the lowest validation loss under `image_weights`.

    With one or two validation images of a rare class, cross-entropy is a less noisy criterion than accuracy.
    """
    # (probe_count, scale_count)
    losses = torch.stack([_compute_scaled_losses(probe, validation, image_weights) for probe in probes])
    probe_index, scale_index = divmod(int(losses.argmin()), len(_LOGIT_SCALES))
    probe = probes[probe_index]
    scale = _LOGIT_SCALES[scale_index]
    return LinearClassifier(probe.weight * scale, probe.bias * scale)


def _compute_scaled_losses(probe: Probe, validation: CalibrationSamples, image_weights: Tensor) -> Tensor:
    """Return the weighted sum of validation cross-entropies for each of `_LOGIT_SCALES`."""
    # Platt's smoothing: without it, a validation set with no error would give a confidence of 1.
    smoothing = 1 / (len(image_weights) + 2)
    losses = torch.zeros(len(_LOGIT_SCALES), dtype=torch.float64)
    start = 0
    for logits in probe.iterate_logits(validation.features):
        rows = slice(start, start + len(logits))
        start = rows.stop
        labels = validation.labels[rows]
        for index, scale in enumerate(_LOGIT_SCALES):
            image_losses = F.cross_entropy(logits * scale, labels, reduction="none", label_smoothing=smoothing)
            losses[index] += image_losses @ image_weights[rows]
    return losses
