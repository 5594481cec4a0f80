"""Fingerprints: small JSON files in `stamps/` that hold everything that a stage's result depends on.

DVC stages depend on these files, and not on `params.yaml`, notebooks or source code. A fingerprint consists of data
hashes, the settings that the stage reads, and the versions in `rcl_core.versions` and `MethodSpec.version`.
"""

import hashlib
import json
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

from rcl_core import versions
from rcl_core.config import OPTIONAL_SETTINGS, Settings
from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.data.streams import create_stream
from rcl_core.errors import RclError
from rcl_core.file_io import read_json, write_json
from rcl_core.registry import get_method_spec
from rcl_core.study.job import PIXEL_REFERENCE, Job
from rcl_core.study.spec import StudyConfig

PREPROCESSING_KEYS = ("model.image_size", "model.crop_mode", "model.intensity_range", "model.color_management")
SAMPLE_VIEW_KEYS = (*PREPROCESSING_KEYS, "augment.crop_area", "augment.jitter", "augment.solarise")
# These enter the fingerprint of the sample views only where they differ from their defaults.
_OPTIONAL_SAMPLE_VIEW_FIELDS = {"grayscale", "rotation", "vertical_flip"}


def compute_digest(content: Any) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `content` as JSON, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def compute_data_fingerprint(study: StudyConfig, datasets: StudyDatasets) -> dict[str, Any]:
    """Return the data set's name, and a digest of each set's pixels, labels and groups.

    `rcl compare` checks stored comparisons against this value, so its format must not change.
    """
    digests = {}
    for name, images in sorted(datasets.items(), key=itemgetter(0)):
        content = [images.compute_content_hash(), images.labels.tolist(), images.rows["group"].tolist()]
        digests[name] = compute_digest(content)
    return {"name": study.params.data.name, "sets": digests}


def compute_job_fingerprint(study: StudyConfig, datasets: StudyDatasets, job: Job) -> dict[str, Any]:
    """Return the versions, settings and training data that determine the model of `job`, as JSON values.

    A fine-tuned model also depends on its pre-trained weights, which are a separate dependency of its stage.
    """
    if job.get_dataset_name(datasets) not in datasets:
        raise RclError(f"{study.params.data.name} has no {job.pretrain_data} set to pre-train on.")
    if not job.has_runs:
        return _compute_reference_fingerprint(job, study.resolve_settings(job))

    stage_settings = [study.resolve_settings(job, stage) for stage in job.stages]
    methods = [settings.method for settings in stage_settings]
    if job.is_trained:
        methods.append(job.objective)
    stream = create_stream(datasets[job.get_dataset_name(datasets)], study.resolve_settings(job))
    return {
        "training_version": versions.TRAINING_VERSION,
        "method_versions": {method: get_method_spec(method).version for method in sorted(methods)},
        "settings": [_get_sorted_fields(settings) for settings in stage_settings],
        "data": stream.compute_content_hash(with_labels=bool(job.recipe)),
    }


def _get_sorted_fields(settings: Settings) -> dict[str, Any]:
    """Sorted, because DVC hashes the file's bytes and the order of the settings is arbitrary."""
    return dict(sorted(settings.get_fingerprint_fields().items()))


def _select_fields(settings: Settings, keys: tuple[str, ...]) -> dict[str, Any]:
    fields = settings.get_training_fields()
    return {key: fields[key] for key in keys}


def _select_sample_view_fields(settings: Settings) -> dict[str, Any]:
    changed_fields = settings.augment.model_dump(include=_OPTIONAL_SAMPLE_VIEW_FIELDS, exclude_defaults=True)
    changed_keys = [f"augment.{name}" for name in sorted(changed_fields)]
    return _select_fields(settings, (*SAMPLE_VIEW_KEYS, *changed_keys))


def _compute_reference_fingerprint(job: Job, settings: Settings) -> dict[str, Any]:
    """Raw pixels depend only on the preprocessing, and an untrained backbone on its architecture and seed."""
    if job.method == PIXEL_REFERENCE:
        return {"settings": _select_fields(settings, PREPROCESSING_KEYS)}
    fields = _get_sorted_fields(settings)
    backbone_keys = [key for key in fields if key.startswith("model.") and key not in OPTIONAL_SETTINGS]
    return {
        "training_version": versions.TRAINING_VERSION,
        "settings": _select_fields(settings, (*backbone_keys, "seed")),
    }


def _get_fingerprint_path(study: StudyConfig, name: str) -> Path:
    return study.work_directory / "stamps" / f"{name}.json"


def check_fingerprint(study: StudyConfig, name: str, fingerprint: dict[str, Any]) -> None:
    """Raise an RclError unless `stamps/{name}.json` holds `fingerprint`.

    DVC records a stage's result under the file that `prepare` wrote, so the stage must have computed the same value.
    """
    path = _get_fingerprint_path(study, name)
    if not path.exists() or read_json(path) != fingerprint:
        raise RclError(f"The settings or data changed after the pipeline began ({path}). Run it again.")


def write_fingerprints(study: StudyConfig, datasets: StudyDatasets) -> None:
    """Write the fingerprints that `dvc.yaml` refers to. Raise an RclError if a job cannot train on `datasets`."""
    settings = study.resolve_settings()
    projection_jobs = chain(study.list_projection_jobs(), *study.group_stream_projection_jobs().values())
    fingerprints = {
        "data": compute_data_fingerprint(study, datasets),
        "evaluation": {"evaluation_version": versions.EVALUATION_VERSION},
        "views": {
            "training_version": versions.TRAINING_VERSION,
            "settings": _select_sample_view_fields(settings),
            "samples": study.params.data.samples,
        },
        "projections": [job.name for job in projection_jobs],
        "study": [study.params.model_dump(mode="json"), _get_sorted_fields(settings)],
    }
    for name, fingerprint in fingerprints.items():
        write_json(_get_fingerprint_path(study, name), fingerprint)

    for job in (*study.list_frozen_evaluation_jobs(), *study.list_scaling_jobs(), *study.list_supervised_jobs()):
        write_json(_get_fingerprint_path(study, job.name), compute_job_fingerprint(study, datasets, job))
        if job.has_runs:
            image_count = len(datasets[job.get_dataset_name(datasets)])
            for stage in job.stages:
                study.resolve_settings(job, stage).check_window(image_count)
