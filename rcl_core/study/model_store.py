"""The directories of a study's models.

A job trains in a *working directory* under scratch, which is named after its fingerprint. DVC deletes a stage's outputs
before it reruns the stage, so only there can an interrupted run resume. The pipeline then *publishes* the finished job
to `StudyConfig.get_model_directory`, with a key file that records the fingerprint.
"""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rcl_core.config import Settings, reads_setting, resolve_settings
from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.data.streams import create_stream
from rcl_core.file_io import read_json, write_json
from rcl_core.run_directory import WEIGHTS_FILE, RunDirectory
from rcl_core.study.fingerprints import compute_digest, compute_job_fingerprint
from rcl_core.study.spec import Job, StudyConfig
from rcl_core.versions import TRAINING_VERSION

# It contains {"fingerprint": KEY}. In format 1 it contains a string: a digest that includes the source code.
KEY_FILE = "key.json"


@dataclass(frozen=True)
class ModelStore:
    """In each method, `initial_weights` is the run directory of `job.backbone_job`, or None if there is no such job."""

    config: StudyConfig
    datasets: StudyDatasets

    def find_directory(self, job: Job, initial_weights: Path | None) -> Path:
        """Return the published directory if it is current, and otherwise the working directory, which may not exist."""
        key = self._compute_key(job, initial_weights)
        stored_key = self._read_stored_key(job)
        is_format_1 = isinstance(stored_key, str)
        if stored_key == {"fingerprint": key} or (is_format_1 and self._is_format_1_run_current(job)):
            return self.config.get_model_directory(job)
        return self._get_working_directory(job, key)

    def publish_job(self, job: Job, initial_weights: Path | None) -> None:
        """Copy a finished job from its working directory to its published directory."""
        source = self.find_directory(job, initial_weights)
        destination = self.config.get_model_directory(job)
        if source != destination:
            shutil.copytree(source, destination, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
            write_json(destination / KEY_FILE, {"fingerprint": self._compute_key(job, initial_weights)})

    def delete_working_directory(self, job: Job) -> None:
        """Delete the working directory from which the job was published, if there is one."""
        stored_key = self._read_stored_key(job)
        if stored_key:
            key = stored_key if isinstance(stored_key, str) else stored_key["fingerprint"]
            shutil.rmtree(self._get_working_directory(job, key), ignore_errors=True)

    def _compute_key(self, job: Job, initial_weights: Path | None) -> str:
        parts: list[object] = [compute_job_fingerprint(self.config, self.datasets, job)]
        if initial_weights:
            with (initial_weights / WEIGHTS_FILE).open("rb") as weights_file:
                parts += [str(initial_weights), hashlib.file_digest(weights_file, "sha256").hexdigest()]
        return compute_digest(parts)

    def _get_working_directory(self, job: Job, key: str) -> Path:
        return self.config.scratch_directory / f"{job.name}-{key}"

    def _read_stored_key(self, job: Job) -> Any:
        key_file = self.config.get_model_directory(job) / KEY_FILE
        return read_json(key_file) if key_file.exists() else None

    def _is_format_1_run_current(self, job: Job) -> bool:
        """A format 1 key cannot be recomputed, so compare the settings and the data hash in `run.json`."""
        if job.recipe:  # run.json has the path of the initial weights, but not their hash
            return False
        settings = self.config.resolve_settings(job)
        if TRAINING_VERSION != 1 or settings.method_spec.version != 1:
            return False
        run = RunDirectory(self.config.get_model_directory(job))
        if run.read_settings().get_fingerprint_fields() != settings.get_fingerprint_fields():
            return False
        stream = create_stream(self.datasets[job.get_dataset_name(self.datasets)], settings)
        return run.read_metadata()["data"]["sha256"] == stream.compute_content_hash(with_labels=False)


def restore_unread_settings(settings: Settings, run: RunDirectory) -> Settings:
    """Return `settings` with the stored values of the settings that the method does not read, so that `run` resumes.

    Those settings are not in the fingerprint, so they may change while the working directory stays the same.
    """
    if not run.exists:
        return settings
    stored_values = run.read_settings().get_training_fields()
    unread_values = {key: value for key, value in stored_values.items() if not reads_setting(settings.method_spec, key)}
    return resolve_settings(settings.model_dump(), unread_values)
