"""Trains and evaluates the jobs of a study, and writes their result files."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor, nn

from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.errors import RclError
from rcl_core.evaluation.encoder import Encoder, PixelFeatures, create_encoder
from rcl_core.evaluation.finetuned import evaluate_classifiers
from rcl_core.evaluation.frozen import select_labelled_datasets
from rcl_core.evaluation.result_files import EvaluationResults, write_evaluation_results
from rcl_core.evaluation.snapshots import SnapshotEvaluator
from rcl_core.file_io import read_json, write_json
from rcl_core.models.factory import create_initial_model
from rcl_core.models.weights import load_model
from rcl_core.registry import get_method_spec
from rcl_core.run_directory import RunDirectory
from rcl_core.study.data_summary import write_data_summary
from rcl_core.study.datasets import load_study_datasets
from rcl_core.study.evaluations import compute_frozen_metrics, project_encoders, project_snapshots
from rcl_core.study.fingerprints import check_fingerprint, compute_data_fingerprint, compute_job_fingerprint
from rcl_core.study.job import PIXEL_REFERENCE, Job
from rcl_core.study.model_store import ModelStore, restore_unread_settings
from rcl_core.study.params import METHODS_FILE, RESULTS_DIRECTORY
from rcl_core.study.spec import StudyConfig
from rcl_core.study.training_summary import write_training_summary
from rcl_core.training.pretrain import pretrain_images

SELECTED_BACKBONE_FILE = "selected_backbone.json"


class StudyRunner:
    """Executes a study. Only the `train_*` methods train; the others raise an RclError if a model is missing.

    Args:
        config: The study.
        outputs: With "scratch", everything is written under `config.scratch_directory`. With "pipeline", the study's
            own models and results are written, and the settings and data must match the fingerprint files.
        datasets: The study's data sets. By default they are loaded on first use.
    """

    def __init__(self, config: StudyConfig, outputs: str = "scratch", datasets: StudyDatasets | None = None) -> None:
        self.config = config
        self.outputs = outputs
        self.is_pipeline = outputs == "pipeline"
        self.results_directory = config.get_output_directory(outputs) / RESULTS_DIRECTORY
        if datasets is not None:
            self.datasets = datasets

    @cached_property
    def datasets(self) -> StudyDatasets:
        # In the pipeline, the `prepare` stage has pulled and verified the pinned data.
        return load_study_datasets(self.config, verify_pinned_data=not self.is_pipeline)

    @cached_property
    def _model_store(self) -> ModelStore:
        return ModelStore(self.config, self.datasets)

    @cached_property
    def _backbone_runner(self) -> "StudyRunner":
        """The runner of `Job.backbone_job`. The overrides of a supervised job do not apply to its backbone."""
        return StudyRunner(replace(self.config, overrides={}), self.outputs, self.datasets)

    def get_initial_weights(self, job: Job) -> Path | None:
        """Return the pre-trained run that a supervised job starts from, or None if it has none."""
        return self._backbone_runner.get_trained_directory(job.backbone_job) if job.backbone_job else None

    def get_training_directory(self, job: Job) -> Path:
        """Return the directory that `train_job` uses. It need not exist yet."""
        return self._model_store.find_directory(job, self.get_initial_weights(job))

    def get_trained_directory(self, job: Job) -> Path:
        """Return the directory of a finished job, or raise an RclError."""
        if self.is_pipeline:
            directory = self.config.get_model_directory(job)
            advice = "Without --allow-missing, `dvc repro` trains it."
        else:
            directory = self.get_training_directory(job)
            advice = "Call train_missing_jobs first."
        if not all(RunDirectory(directory / stage).is_finished for stage in job.stages):
            raise RclError(f"{directory} is not on this machine, or is unfinished. {advice}")
        return directory

    def train_job(self, job: Job) -> Path:
        """Train or resume each unfinished run of `job`, and return its directory. Its backbone must be trained."""
        self._check_job_fingerprint(job)
        images = self.datasets[job.get_dataset_name(self.datasets)]
        directory = self.get_training_directory(job)
        for stage in job.stages:
            is_follow_up = stage != job.recipe
            initial_weights = directory / job.recipe if is_follow_up else self.get_initial_weights(job)
            run = RunDirectory(directory / stage)
            if not run.is_finished:
                settings = self.config.resolve_settings(job, stage, initial_weights)
                pretrain_images(images, run, restore_unread_settings(settings, run))
        return directory

    def train_missing_backbone(self, job: Job) -> None:
        """Pre-train the backbone of a supervised job under scratch. In the pipeline, an earlier stage does that."""
        if job.backbone_job and not self.is_pipeline:
            self._backbone_runner.train_job(job.backbone_job)

    def train_missing_jobs(self, jobs: Iterable[Job]) -> None:
        """Train `jobs` and their backbones under scratch. In the pipeline, earlier stages do that."""
        for job in jobs:
            if job.has_runs and not self.is_pipeline:
                self.train_missing_backbone(job)
                self.train_job(job)

    def publish_job(self, job: Job) -> None:
        """In the pipeline, copy a finished job to the output directory of its DVC stage."""
        if self.is_pipeline:
            self._model_store.publish_job(job, self.get_initial_weights(job))

    def delete_working_copies(self, job: Job) -> None:
        """In the pipeline, delete the scratch copies of `job` and its backbone. DVC must have recorded both."""
        if self.is_pipeline:
            self._model_store.delete_working_directory(job)
            if job.backbone_job:
                self._model_store.delete_working_directory(job.backbone_job)

    def load_backbone(self, job: Job) -> nn.Module:
        """Return the timm model of a pre-training job, or the initial model for the reference "random"."""
        if job.is_trained:
            return load_model(self.get_trained_directory(job))
        return create_initial_model(self.config.resolve_settings(job))

    def extract_features(self, job: Job) -> dict[str, Tensor]:
        """Return the job's frozen features of the labelled and OOD sets by name, each (image_count, feature_dim)."""
        datasets = dict(select_labelled_datasets(self.datasets))
        if job.method != PIXEL_REFERENCE:
            datasets |= {f"ood/{name}": images for name, images in self.datasets.ood.items()}
        return self._create_encoder(job).extract_features(datasets, self.config.resolve_settings().train.processes)

    def evaluate_snapshots(self, job: Job) -> list[dict[str, Any]]:
        """Return the result rows over time of a pre-training job that saved snapshots. Other jobs have none."""
        if not job.is_trained:
            return []
        run = RunDirectory(self.get_trained_directory(job))
        return SnapshotEvaluator(run, self.datasets).compute_rows() if run.stream_file.exists() else []

    def evaluate_classifiers(self, job: Job) -> EvaluationResults:
        """Evaluate each run of a supervised job on the test set, the shifted sets and the OOD sets."""
        self._check_data_fingerprint()
        self._check_job_fingerprint(job)
        directory = self.get_trained_directory(job)
        runs = {stage: directory / stage for stage in job.stages}
        has_extra_ood_scores = job.is_trained and bool(get_method_spec(job.objective).extra_ood_scores)
        process_count = self.config.resolve_settings().train.processes
        return evaluate_classifiers(runs, self.datasets, has_extra_ood_scores, process_count)

    def evaluate_job(self, job: Job) -> pd.DataFrame:
        """Evaluate a job's classifiers, or its frozen features if it has no recipe. Write and return the results."""
        if job.recipe:
            results = self.evaluate_classifiers(job)
        else:
            results = compute_frozen_metrics(self.extract_features(job), self.datasets)
            results.rows += self.evaluate_snapshots(job)
        return self.write_results(job, results)

    def write_results(self, job: Job, results: EvaluationResults) -> pd.DataFrame:
        """Write the job's result files, and return the rows of its `results.csv`."""
        directory = self._create_result_directory("classifiers" if job.recipe else "frozen", job.name)
        test_images = self.datasets["test"].select_labelled()
        return write_evaluation_results(directory, results, test_images, **self._build_result_columns(job))

    def write_data_summary(self) -> Path:
        """Write the data set sizes, the class counts and sample views, and return their directory."""
        self._check_data_fingerprint()
        directory = self._create_result_directory("data")
        write_data_summary(self.datasets, self.config.params.data, self.config.resolve_settings(), directory)
        return directory

    def write_training_summary(self, job: Job, run_directory: Path) -> None:
        """Write the curves, final metrics and metadata of the job's finished run in `run_directory`."""
        write_training_summary(RunDirectory(run_directory), self._create_result_directory("training", job.name))

    def write_projections(self) -> Path:
        """Write the UMAP layouts of `config.list_projection_jobs` and of each stream. Return the former's file."""
        encoders = ((job.name, self._create_encoder(job)) for job in self.config.list_projection_jobs())
        file = self._create_result_directory("feature_space") / "umap.json"
        write_json(file, project_encoders(encoders, self.datasets), indent=None)
        for jobs in self.config.group_stream_projection_jobs().values():
            self.write_snapshot_projections(jobs)
        return file

    def write_snapshot_projections(self, jobs: Sequence[Job]) -> Path:
        """Write the UMAP layouts of several snapshots of `jobs`, which share a stream and a seed. Return the file."""
        runs = {job.method: RunDirectory(self.get_trained_directory(job)) for job in jobs}
        projections = project_snapshots(runs, self.datasets)
        stream = runs[jobs[-1].method].read_stream()
        file = self._create_result_directory("feature_space") / f"{stream['kind']}.json"
        write_json(file, {"stream": stream, "seed": jobs[-1].seed, **projections}, indent=None)
        return file

    def select_backbone(self) -> Job:
        """Record and return the evaluated job with the best probe on validation. The untrained one wins a tie."""

        def read_validation_accuracy(job: Job) -> float:
            return read_json(self.results_directory / "frozen" / job.name / "chosen.json")["probe_top1"]["validation"]

        jobs = [job for job in self.config.list_frozen_evaluation_jobs() if job.method != PIXEL_REFERENCE]
        best_job = max(jobs, key=read_validation_accuracy)
        write_json(self.results_directory / SELECTED_BACKBONE_FILE, {"job": best_job.name})
        return best_job

    def _create_encoder(self, job: Job) -> Encoder:
        self._check_data_fingerprint()
        self._check_job_fingerprint(job)
        if job.method == PIXEL_REFERENCE:
            return Encoder(PixelFeatures(), self.config.resolve_settings(job).model.preprocessing)
        return create_encoder(self.load_backbone(job))

    def _build_result_columns(self, job: Job) -> dict[str, Any]:
        """Return the values that identify `job` in each row of `results.csv`."""
        if job.is_trained or job.method == PIXEL_REFERENCE:
            method = job.method
        elif job.recipe:
            method = job.recipe
        else:
            method = "start" if self.config.resolve_settings().model.weights else job.method
        image_count = len(self.datasets[job.get_dataset_name(self.datasets)])
        return {
            "method": method,
            "backbone": "" if job.method == PIXEL_REFERENCE else job.preset,
            "pretrain_data": job.pretrain_data if job.is_trained else "",
            "seed": job.seed,
            "step": self.config.resolve_settings(job).get_step_count(image_count) if job.has_runs else 0,
            "dataset": self.config.params.data.name,
        }

    def _create_result_directory(self, *parts: str) -> Path:
        """Create a directory under `results/`, and update METHODS_FILE so that a report needs no plugin."""
        directory = self.results_directory.joinpath(*parts)
        directory.mkdir(parents=True, exist_ok=True)
        methods_file = self.results_directory / METHODS_FILE
        stored_metadata = read_json(methods_file) if methods_file.exists() else []
        metadata = [spec.to_metadata() for spec in self.config.list_external_methods()]
        if metadata != stored_metadata:
            write_json(methods_file, metadata)
        return directory

    def _check_data_fingerprint(self) -> None:
        if self.is_pipeline:
            check_fingerprint(self.config, "data", compute_data_fingerprint(self.config, self.datasets))

    def _check_job_fingerprint(self, job: Job) -> None:
        # Computed in both modes, because it raises an RclError if the job's data set is missing.
        fingerprint = compute_job_fingerprint(self.config, self.datasets, job)
        if self.is_pipeline:
            check_fingerprint(self.config, job.name, fingerprint)
