"""A study's configuration: its settings, its jobs and the paths of its files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from rcl_core.config import EXECUTION_KEYS, Settings, check_bare_weights, resolve_settings
from rcl_core.errors import RclError, format_unknown_name_error
from rcl_core.registry import MethodSpec, list_external_specs, list_method_names
from rcl_core.schema import flatten_mapping
from rcl_core.study.job import PIXEL_REFERENCE, PRETRAIN_DATA, RANDOM_REFERENCE, REFERENCES, STREAMS, Job
from rcl_core.study.params import RESULTS_DIRECTORY, ParamsFile, read_params_file

# The prefixes of the study's settings that also apply to supervised runs.
_SUPERVISED_PREFIXES = ("model.", "train.precision", *EXECUTION_KEYS)
# The method and the recipe that `sizes` repeats with other presets.
_SCALING_METHOD = "rcl"
_SCALING_RECIPE = "finetune"


@dataclass(frozen=True)
class StudyConfig(ParamsFile):
    """A validated `params.yaml`. It is immutable and writes no files: `runner.StudyRunner` executes it.

    Attributes:
        overrides: The settings of a notebook or a trial, by dotted key. They take precedence over the file's.
    """

    overrides: Mapping[str, Any] = field(default_factory=dict)
    _settings_cache: dict[tuple, Settings] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def load(cls, profile: str | Path, **overrides: Any) -> Self:
        """Read and validate a study.

        Args:
            profile: "quick", the name of a directory under profiles/, or the path of a `params.yaml`.
            **overrides: Training settings, nested or dotted.
        """
        content = read_params_file(_find_params_file(str(profile)))
        study = cls(**vars(content), overrides=flatten_mapping(overrides))
        study._check_lists()
        study._check_settings()
        return study

    def _check_lists(self) -> None:
        params = self.params
        for method in (*params.methods, *params.balanced_methods, *params.stream_methods):
            self._check_method(method, list_method_names("pretraining"))
        if bool(params.streams) != bool(params.stream_methods):
            raise RclError("`streams` and `stream_methods` go together, but one of them is empty. Set both or neither.")
        if params.sizes and not (_SCALING_METHOD in params.methods and _SCALING_RECIPE in params.recipes):
            raise RclError(f"`sizes` requires {_SCALING_METHOD} in `methods` and {_SCALING_RECIPE} in `recipes`.")
        preset = self.resolve_settings().preset
        if preset in params.sizes:
            raise RclError(f"`sizes` must not contain the study's own preset={preset}. Remove it from the list.")

    def _check_settings(self) -> None:
        """Resolve every layer, so that an invalid value fails now and not in a later stage."""
        main_settings = self.resolve_settings()
        for method, layer in self.per_method.items():
            resolve_settings({"method": method, "preset": main_settings.preset}, layer)
        for layer in self.variants.values():
            resolve_settings(self.training, layer)
        if not self.overrides:  # overrides apply to one job, and need not be valid for the others
            for job in self.list_evaluated_jobs():
                if self.resolve_settings(job).model.preprocessing != main_settings.model.preprocessing:
                    raise RclError(
                        f"All runs of a study must use the same {main_settings.model.image_size} px images, "
                        f"but {job.name} has another image size or preprocessing."
                    )
        if self.params.data.kind != "own":  # `compare` checks when it creates the study
            for layer in ({}, *self.per_method.values(), *self.variants.values()):
                check_bare_weights({**self.training, **layer, **self.overrides})

    def _check_method(self, method: str, valid_names: Sequence[str]) -> None:
        objective, *variants = method.split("+")
        if objective not in valid_names:
            raise RclError(format_unknown_name_error("method", objective, valid_names))
        for variant in variants:
            if variant not in self.variants:
                raise RclError(f"{method} needs `variants.{variant}` in {self.file}, with the settings it changes.")

    def resolve_settings(
        self, job: Job | None = None, stage: str = "", initial_weights: Path | None = None
    ) -> Settings:
        """Return the settings of one run. The result is cached.

        Args:
            job: The run's job. With None, the result has the settings that all pre-training runs share.
            stage: One of `job.stages`. The default is the first.
            initial_weights: A run directory that replaces `model.weights`.
        """
        cache_key = (job, stage, initial_weights)
        if cache_key not in self._settings_cache:
            layers = self._list_layers(job, stage) if job else [self.training, self.overrides]
            if initial_weights:
                layers.append({"model.weights": str(initial_weights)})
            self._settings_cache[cache_key] = resolve_settings(*layers)
        return self._settings_cache[cache_key]

    def _list_layers(self, job: Job, stage: str) -> list[Mapping[str, Any]]:
        """Return the settings layers of one of the job's runs, in increasing precedence."""
        job_settings: dict[str, Any] = {"seed": job.seed, "preset": job.preset}
        layers = [_select_applicable_settings(job, self.training)]
        if job.has_runs:
            job_settings["method"] = stage or job.recipe or job.objective
            layers.append(self.per_method.get(job_settings["method"], {}))
        if job.pretrain_data in STREAMS:
            job_settings["stream.kind"] = job.pretrain_data
        layers += [_select_applicable_settings(job, self.variants[name]) for name in job.variants]
        if stage in ("", job.recipe):  # overrides do not apply to follow-up stages
            layers.append(self.overrides)
        return [*layers, job_settings]

    def create_job(
        self,
        method: str,
        pretrain_data: str = "long_tailed",
        seed: int = 0,
        preset: str | None = None,
        recipe: str = "",
    ) -> Job:
        """Return a validated Job, which need not be in the study's lists. The default preset is the study's."""
        valid_methods = list_method_names("pretraining")
        if "+" not in method and pretrain_data not in STREAMS:
            references = [RANDOM_REFERENCE] if recipe else REFERENCES
            valid_methods = [*references, *valid_methods]
        self._check_method(method, valid_methods)
        if pretrain_data not in PRETRAIN_DATA:
            raise RclError(format_unknown_name_error("pretrain_data", pretrain_data, PRETRAIN_DATA))
        valid_recipes = list_method_names("scratch" if method == RANDOM_REFERENCE else "finetuning")
        if recipe and recipe not in valid_recipes:
            raise RclError(format_unknown_name_error(f"recipe for {method}:", recipe, valid_recipes))
        job = Job(method, pretrain_data, preset or self.resolve_settings().preset, seed, recipe)
        settings = resolve_settings(*self._list_layers(job, stage=""))  # also converts a seed given as a string
        return replace(job, preset=settings.preset, seed=settings.seed)

    def list_frozen_evaluation_jobs(self) -> list[Job]:
        """Return the references and the pre-training jobs of the study's preset, in the order of the tables."""
        params = self.params
        preset = self.resolve_settings().preset
        pairs = [(method, "long_tailed") for method in (*REFERENCES, *params.methods)]
        pairs += [(method, "balanced") for method in params.balanced_methods]
        pairs += [(method, stream) for stream in params.streams for method in params.stream_methods]
        jobs = []
        for method, pretrain_data in pairs:
            seeds = params.seeds[:1] if method == PIXEL_REFERENCE else params.seeds  # pixels do not depend on the seed
            jobs += [Job(method, pretrain_data, preset, seed) for seed in seeds]
        return jobs

    def list_scaling_jobs(self) -> list[Job]:
        """Return the pre-training jobs of the presets in `sizes`."""
        params = self.params
        return [Job(_SCALING_METHOD, "long_tailed", preset, seed) for preset in params.sizes for seed in params.seeds]

    def list_supervised_jobs(self) -> list[Job]:
        """Return the jobs of `from_scratch`, `recipes` and `sizes`, in that order."""
        params = self.params
        preset = self.resolve_settings().preset
        pairs = [(RANDOM_REFERENCE, recipe) for recipe in params.from_scratch]
        pairs += [(method, recipe) for method in params.methods for recipe in params.recipes]
        jobs = [Job(method, "long_tailed", preset, seed, recipe) for method, recipe in pairs for seed in params.seeds]
        return jobs + [replace(job, recipe=_SCALING_RECIPE) for job in self.list_scaling_jobs()]

    def list_evaluated_jobs(self) -> list[Job]:
        """Return every job that has a `results.csv`."""
        return [*self.list_frozen_evaluation_jobs(), *self.list_supervised_jobs()]

    def list_projection_jobs(self) -> list[Job]:
        """Return the jobs of the UMAP figure: each balanced job beside its long-tailed counterpart, then the rest."""
        paired_methods = self.params.balanced_methods

        def get_sort_key(job: Job) -> tuple[int, str]:
            method_index = paired_methods.index(job.method) if job.method in paired_methods else len(paired_methods)
            return method_index, job.pretrain_data

        jobs = self._select_projected_jobs(self.list_frozen_evaluation_jobs())
        return sorted((job for job in jobs if job.pretrain_data not in STREAMS), key=get_sort_key)

    def group_stream_jobs(self) -> dict[str, list[Job]]:
        """Return the jobs that train on a drifting stream and save snapshots, by `stream.kind`."""
        jobs_by_kind: dict[str, list[Job]] = {}
        for job in self.list_frozen_evaluation_jobs():
            stream = self.resolve_settings(job).stream
            if job.is_trained and stream.has_drift and stream.snapshots != 0:
                jobs_by_kind.setdefault(stream.kind, []).append(job)
        return jobs_by_kind

    def group_stream_projection_jobs(self) -> dict[str, list[Job]]:
        """Return the jobs whose snapshots are projected with UMAP, by `stream.kind`."""
        return {kind: self._select_projected_jobs(jobs) for kind, jobs in self.group_stream_jobs().items()}

    def _select_projected_jobs(self, jobs: list[Job]) -> list[Job]:
        """Return the trained jobs of the first seed. Variants are included only if there are no other jobs."""
        first_seed_jobs = [job for job in jobs if job.is_trained and job.seed == self.params.seeds[0]]
        return [job for job in first_seed_jobs if not job.variants] or first_seed_jobs

    def list_external_methods(self) -> list[MethodSpec]:
        """Return the methods that are not built in, and that `params.yaml` names or sets a setting of."""
        names = set(self.per_method)
        for job in self.list_evaluated_jobs():
            names.update(job.stages, [job.objective])
        keys = set(self.training).union(*self.per_method.values(), *self.variants.values())
        return [
            spec
            for spec in list_external_specs()
            if spec.name in names or any(f"objective.{name}" in keys for name in spec.objective_settings)
        ]

    def load_auxiliary_studies(self) -> "list[StudyConfig]":
        """Load the studies of `indicative`, whose results the report also reads."""
        return [StudyConfig.load(self.root / file) for file in self.params.indicative]

    @property
    def root(self) -> Path:
        return (self.file.parent / self.params.root).resolve()

    @property
    def work_directory(self) -> Path:
        return self.root / self.params.work

    @property
    def scratch_directory(self) -> Path:
        """The directory of unfinished runs and of all outputs of notebooks run by hand. DVC does not track it."""
        return self.work_directory / "scratch"

    @property
    def report_directory(self) -> Path:
        return self.root / self.params.reports

    def get_model_directory(self, job: Job) -> Path:
        """Return the directory to which the pipeline publishes the job's runs."""
        return self.work_directory / ("classifiers" if job.recipe else "models") / job.name

    def get_result_path(self, *parts: str) -> Path:
        """Return a path in the study's published results."""
        return self.report_directory.joinpath(RESULTS_DIRECTORY, *parts)

    def get_output_directory(self, outputs: str) -> Path:
        """Return where a notebook writes the report and its `results/`, for its parameter `outputs`."""
        directories = {"scratch": self.scratch_directory / "report", "pipeline": self.report_directory}
        if outputs not in directories:
            raise RclError(format_unknown_name_error("value of `outputs`", outputs, directories))
        return directories[outputs]


def _select_applicable_settings(job: Job, layer: Mapping[str, Any]) -> Mapping[str, Any]:
    """A study's settings are for pre-training. A supervised job uses only the model and execution settings."""
    if not job.recipe:
        return layer
    return {key: value for key, value in layer.items() if key.startswith(_SUPERVISED_PREFIXES)}


def list_profiles(root: Path) -> dict[str, Path]:
    """Return the `params.yaml` of each profile of the project `root`, by name. A nested one precedes its parent."""
    profiles = {"quick": root / "params.yaml"}
    directories = (file.parent for file in root.glob("profiles/**/params.yaml"))
    for directory in sorted(directories, reverse=True):
        profiles[directory.relative_to(root / "profiles").as_posix()] = directory / "params.yaml"
    return profiles


def _find_params_file(profile: str) -> Path:
    if profile.endswith((".yaml", ".yml")):
        if not Path(profile).is_file():
            raise RclError(f"There is no file {profile}.")
        return Path(profile).absolute()
    for directory in (Path.cwd(), *Path.cwd().parents):
        if (directory / "data.dvc").exists():
            profiles = list_profiles(directory)
            if profile not in profiles:
                raise RclError(format_unknown_name_error("profile", profile, profiles))
            return profiles[profile]
    raise RclError(f"profile={profile!r} is a name, which is valid only inside the project. Give a params.yaml path.")
