"""Read-only access to the result files of a study."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rcl_core.errors import RclError
from rcl_core.file_io import read_json
from rcl_core.reporting.labels import add_titles, format_method_title
from rcl_core.results import RESULT_COLUMNS, read_results
from rcl_core.study.spec import STREAMS, Job, StudyConfig


class StudyResults:
    """The result files of the jobs that `study` lists. Files are read on first use, and nothing is written."""

    def __init__(self, study: StudyConfig) -> None:
        self.study = study

    def get_path(self, *parts: str) -> Path:
        """Return a path under `results/`, or raise an RclError if it does not exist."""
        path = self.study.get_result_path(*parts)
        if not path.exists():
            raise RclError(f"{path} is missing. Run the study's pipeline to compute it.")
        return path

    def _get_evaluation_path(self, job: Job, file_name: str) -> Path:
        return self.get_path("classifiers" if job.recipe else "frozen", job.name, file_name)

    def _read_optional_json(self, *parts: str) -> dict[str, Any] | None:
        path = self.study.get_result_path(*parts)
        return read_json(path) if path.exists() else None

    @cached_property
    def dataset_sizes(self) -> dict[str, int]:
        """The number of images in each data set, by name."""
        return read_json(self.get_path("data", "sizes.json"))

    @cached_property
    def classes(self) -> list[dict[str, Any]]:
        """Each class's `label`, shot `group` and number of training `images`, from the most frequent class."""
        return read_json(self.get_path("data", "classes.json"))

    @cached_property
    def duplicate_counts(self) -> dict[str, int] | None:
        """The counts of near-duplicate images, if the study searched for them."""
        return self._read_optional_json("data", "duplicates.json")

    @property
    def has_evaluation_labels(self) -> bool:
        return bool(self.dataset_sizes["scorable"])

    @property
    def has_balanced_set(self) -> bool:
        return "balanced" in self.dataset_sizes

    @property
    def chance_level(self) -> float:
        """The accuracy of guessing, in percent."""
        return 100 / len(self.classes)

    @property
    def feature_probe_metric(self) -> str:
        """The probe that best separates feature quality from classifier bias: on balanced labels, if there are any."""
        return "balanced_probe_top1" if self.has_balanced_set else "probe_top1"

    def read_job_rows(self, job: Job) -> pd.DataFrame:
        """Return the rows of the job's `results.csv`."""
        return read_results(self._get_evaluation_path(job, "results.csv"))

    def read_uncorrected_rows(self, job: Job) -> pd.DataFrame:
        """Return the job's rows without those of long-tail corrections, such as cRT."""
        return self.read_job_rows(job).query("variant == ''")

    def read_per_image_correctness(self, job: Job) -> dict[str, np.ndarray]:
        """Return arrays of shape (test_images,): correctness by metric, `classes`, `clusters` and shot group masks."""
        with np.load(self._get_evaluation_path(job, "correct.npz")) as arrays:
            return dict(arrays)

    @cached_property
    def raw_rows(self) -> pd.DataFrame:
        """The rows of all evaluated jobs, with the columns of `results.csv`."""
        if not self.has_evaluation_labels:
            return pd.DataFrame(columns=RESULT_COLUMNS, dtype=str)
        jobs = [*self.study.list_frozen_evaluation_jobs(), *self.study.list_supervised_jobs()]
        return pd.concat(map(self.read_job_rows, jobs), ignore_index=True)

    @cached_property
    def rows(self) -> pd.DataFrame:
        """`raw_rows` with display names."""
        return add_titles(self.raw_rows)

    @cached_property
    def main_rows(self) -> pd.DataFrame:
        """`rows` without the additional model sizes and the streams."""
        is_additional_size = self.rows["backbone"].isin(self.study.params.sizes)
        is_stream = self.rows["pretrain_data"].isin(STREAMS)
        return self.rows[~is_additional_size & ~is_stream]

    def has_metric(self, metric: str) -> bool:
        """Return whether any job measured `metric`."""
        return bool((self.raw_rows["metric"] == metric).any())

    def read_run_metadata(self, job: Job) -> dict[str, Any]:
        """Return the `run.json` of a pre-training job."""
        return read_json(self.get_path("training", job.name, "run.json"))

    @cached_property
    def pretraining_runs(self) -> dict[Job, dict[str, Any]]:
        """The `run.json` of each pre-training job at the study's main model size."""
        return {job: self.read_run_metadata(job) for job in self.study.list_frozen_evaluation_jobs() if job.is_trained}

    def compute_epoch_count(self, job: Job) -> float:
        """Return the length of a pre-training job in epochs."""
        metadata = self.read_run_metadata(job)
        return metadata["steps"] * metadata["settings"]["train"]["window"] / metadata["data"]["images"]

    def read_curves(self, job: Job) -> pd.DataFrame:
        """Return the training curves of a pre-training job, with the additional column `epoch`."""
        curves = pd.read_csv(self.get_path("training", job.name, "curves.csv"))
        step_count = self.read_run_metadata(job)["steps"]
        return curves.assign(epoch=curves["step"] * self.compute_epoch_count(job) / step_count)

    @cached_property
    def selected_job(self) -> Job | None:
        """The job whose backbone `rcl compare` exported, or None for any other study."""
        selection = self._read_optional_json("selected_backbone.json")
        if selection is None:
            return None
        jobs = {job.name: job for job in self.study.list_frozen_evaluation_jobs()}
        return jobs.get(selection["job"])

    @cached_property
    def auxiliary_results(self) -> "list[StudyResults]":
        """The results of the smaller studies that the key `indicative` lists."""
        return [StudyResults(study) for study in self.study.load_auxiliary_studies()]

    def format_job_title(self, job: Job) -> str:
        """Return the display name of `job`. With `model.weights`, the untrained backbone is not random."""
        if job.method == "random" and self.study.resolve_settings().model.weights:
            return format_method_title("start")
        return format_method_title(job.method, job.pretrain_data)
