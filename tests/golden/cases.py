"""Small, fixed computations whose results are stored in values.json.

DVC trusts a stored result for as long as its version is unchanged, so a change to these numbers needs a new version.
After incrementing it, `python -m tests.golden.cases` records the new values. It never replaces those of a version.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

from rcl_core import pretrain
from rcl_core.config import VIT_SHAPE_KEYS, resolve_settings
from rcl_core.data.corruptions import CORRUPTIONS
from rcl_core.data.readers.source import read_source
from rcl_core.data.store import load_images
from rcl_core.evaluation.class_index import ClassIndex
from rcl_core.evaluation.encoder import Encoder, PixelFeatures, create_encoder
from rcl_core.evaluation.finetuned import compute_shifted_accuracy
from rcl_core.evaluation.linear_probe import fit_lda, fit_probe_grid, select_probe
from rcl_core.file_io import read_json, write_json
from rcl_core.metrics.drift import compute_forgetting, compute_recovery
from rcl_core.metrics.features import compute_class_angles
from rcl_core.metrics.knn import compute_class_accuracies, find_nearest_neighbors, predict_knn_labels
from rcl_core.metrics.ood import compute_auroc, compute_fpr95, fit_ood_scores
from rcl_core.models.factory import create_initial_model
from rcl_core.models.weights import load_classifier
from rcl_core.preprocessing import Preprocessing
from rcl_core.registry import get_method_spec, list_method_names
from rcl_core.run_directory import RunDirectory
from rcl_core.versions import EVALUATION_VERSION, TRAINING_VERSION

VALUES_FILE = Path(__file__).with_name("values.json")
SETTINGS = {
    "model.image_size": 16,
    "model.crop_mode": "center",
    "model.patch": 4,
    "model.width": 16,
    "model.depth": 2,
    "model.heads": 2,
    "model.head_hidden": 32,
    "model.head_out": 16,
    "model.drop_path": 0.1,
    "train.window": 12,
    "train.steps": 4,
    "train.lr": 0.02,
    "train.precision": "fp32",
}
BATCH_NORM_SETTINGS = {"preset": "plain16", "model.norm_group_size": 5, "model.drop_path": 0}
STREAM_KINDS = ("sudden", "recurring", "gradual", "domain", "noise", "junk", "time")
TRAINING_CLASS_SIZES = (110, 30, 25, 8)


@dataclass(frozen=True)
class Case:
    version: str
    compute: Callable[[], list[float]]


@cache
def get_temporary_directory():
    return tempfile.TemporaryDirectory()


def make_directory():
    return Path(tempfile.mkdtemp(dir=get_temporary_directory().name))


@cache
def write_source():
    """Write 30 images in three classes, with capture times, and return their table."""
    directory = make_directory()
    rng = np.random.RandomState(0)  # NumPy keeps this generator's output fixed
    rows = []
    for index in range(30):
        coarse_pixels = rng.randint(0, 256, (4, 4, 3)).astype(np.uint8)
        image = Image.fromarray(coarse_pixels).resize((20 + index % 7, 24), Image.Resampling.BICUBIC)
        image.save(directory / f"{index}.png")
        rows.append({"path": f"{index}.png", "label": "aaabbc"[index % 6], "time": f"2024-01-{30 - index:02}"})
    pd.DataFrame(rows).to_csv(directory / "images.csv", index=False)
    return directory / "images.csv"


def train_run(overrides):
    if overrides["method"] == "lws":
        overrides = overrides | {
            "model.weights": str(train_run({"method": "finetune"}).directory),
            "preset": "vit_mini",
        }
    is_cnn = overrides.get("preset") == BATCH_NORM_SETTINGS["preset"]
    settings = {key: value for key, value in SETTINGS.items() if not (is_cnn and key in VIT_SHAPE_KEYS)}
    return RunDirectory(pretrain(write_source(), make_directory(), settings | overrides))


def compute_training_values(overrides):
    """Return each step's loss and gradient norm, and the norm of the exported weights."""
    run = train_run(overrides)
    logged_values = [line[name] for line in run.read_log() for name in ("loss", "grad_norm")]
    weights = torch.nn.utils.parameters_to_vector(load_classifier(run.directory).parameters())
    return [*logged_values, weights.norm().item()]


def compute_batch_norm_values():
    """Return each step's loss, and the sum of each of the exported running statistics."""
    run = train_run(BATCH_NORM_SETTINGS | {"method": "mocov3", "train.lr": 0.002})
    buffers = load_classifier(run.directory).buffers()
    return [*(line["loss"] for line in run.read_log()), *(buffer.abs().sum().item() for buffer in buffers)]


def compute_feature_values(method):
    """Return a checksum of the features of the images, as they are and under each corruption."""
    preprocessing = Preprocessing(16)
    images = load_images(read_source(write_source()), preprocessing)
    encoder = (
        Encoder(PixelFeatures(), preprocessing)
        if method == "pixels"
        else create_encoder(create_initial_model(resolve_settings(SETTINGS)))
    )
    datasets = {name: replace(images, corruption=name) for name in ("", *CORRUPTIONS)}
    return [features[:, ::3].abs().sum().item() for features in encoder.extract_features(datasets).values()]


def make_features(seed, class_sizes=(40, 40, 40, 40)):
    """Return overlapping Gaussian classes: features of shape (n, 12) and labels of shape (n,)."""
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    features = np.random.RandomState(seed).normal(1, 1, (len(labels), 12)) + 2 * np.eye(12)[labels]
    return torch.from_numpy(features).float(), torch.from_numpy(labels)


def make_class_index():
    return ClassIndex.from_labels(np.repeat(list("abcd"), TRAINING_CLASS_SIZES))


def compute_probe_values():
    probe = select_probe(fit_probe_grid(*make_features(0, TRAINING_CLASS_SIZES)), *make_features(1))
    features, labels = make_features(2)
    accuracies = make_class_index().average_by_group(compute_class_accuracies(probe.predict(features), labels))
    return [probe.penalty, *accuracies.values()]


def compute_knn_values():
    training_features, training_labels = make_features(0, TRAINING_CLASS_SIZES)
    features, labels = make_features(2)
    similarities, indices = find_nearest_neighbors(features, training_features, 5)
    return compute_class_accuracies(predict_knn_labels(similarities, training_labels[indices]), labels).tolist()


def compute_angle_values():
    features, labels = make_features(2)
    return torch.cat(list(compute_class_angles(features, labels, [-make_features(3)[0]]).values())).tolist()


def compute_shift_values():
    classifier = fit_lda(*make_features(0, TRAINING_CLASS_SIZES))
    top1_by_group, top5 = compute_shifted_accuracy(classifier, *make_features(2, (40, 0, 40, 40)), make_class_index())
    return [*top1_by_group.values(), top5]


def compute_ood_values():
    features, labels = make_features(0, TRAINING_CLASS_SIZES)
    score_functions = fit_ood_scores(features, labels, fit_lda(features, labels), True)
    in_features = make_features(2)[0]
    out_features = make_features(3)[0].flip(1)
    return [
        metric(score(in_features), score(out_features))
        for score in score_functions.values()
        for metric in (compute_auroc, compute_fpr95)
    ]


def compute_drift_values():
    accuracies = pd.DataFrame({"part-1": [10, 50, 40, 30, 35], "all": [10, 30, 25, 35, 33]}, [0, 2, 4, 6, 8])
    recovery_metrics = compute_recovery(accuracies["all"], [2, 6])
    return [
        compute_forgetting(accuracies, [[0, 2, 0], [2, 8, 1]])["all"],
        *(row["all"] for row in recovery_metrics.values()),
    ]


def list_cases():
    cases = {}
    for method in list_method_names():
        spec = get_method_spec(method)
        if not spec.is_builtin:
            continue
        overrides = {"method": method} | ({"objective.prototypes": 32} if method.startswith("dino") else {})
        cases[method] = Case(f"{TRAINING_VERSION}.{spec.version}", partial(compute_training_values, overrides))
    for kind in STREAM_KINDS:
        overrides = {
            "method": "simclr",
            "stream.kind": kind,
            "stream.phases": 2,
            "train.steps": 8,
            "memory.replay": 0.25,
        }
        cases[f"{kind} stream"] = Case(cases["simclr"].version, partial(compute_training_values, overrides))
    cases["batch norm"] = Case(cases["mocov3"].version, compute_batch_norm_values)
    muon = {"method": "rcl", "train.optimizer": "muon"}
    cases["muon"] = Case(cases["rcl"].version, partial(compute_training_values, muon))
    rotation = {"method": "simclr", "augment.rotation": 180, "augment.vertical_flip": 0.5, "augment.grayscale": 0.5}
    cases["rotation"] = Case(cases["simclr"].version, partial(compute_training_values, rotation))
    metrics = {
        "random features": partial(compute_feature_values, "random"),
        "pixel features": partial(compute_feature_values, "pixels"),
        "probe": compute_probe_values,
        "knn": compute_knn_values,
        "angles": compute_angle_values,
        "shift": compute_shift_values,
        "ood": compute_ood_values,
        "drift": compute_drift_values,
    }
    return cases | {name: Case(str(EVALUATION_VERSION), compute) for name, compute in metrics.items()}


def record_new_versions():
    stored_values = read_json(VALUES_FILE)
    for name, case in list_cases().items():
        if stored_values.get(name, {}).get("version") != case.version:
            stored_values[name] = {
                "version": case.version,
                "values": [float(f"{value:.7g}") for value in case.compute()],
            }
    write_json(VALUES_FILE, stored_values)


if __name__ == "__main__":
    record_new_versions()
