"""`rcl compare`: creates or reopens a study of a user's images, in one directory and without DVC.

This module does not import torch, so an invalid setting is reported immediately.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field

from rcl_core.config import check_bare_weights, check_objective_overrides, check_setting_key, resolve_settings
from rcl_core.console import logger
from rcl_core.data.datasets.custom import load_custom_datasets
from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.data.manifest import Manifest
from rcl_core.data.readers.source import Source, read_source
from rcl_core.data_config import FORMAT_1_EVALUATION, ClassifierConfig, NearDuplicatePolicy, SampleConfig
from rcl_core.errors import RclError
from rcl_core.file_io import atomic_write, read_json
from rcl_core.pipeline.stored_split import load_stored_split
from rcl_core.run_directory import lock_output_directory
from rcl_core.schema import ConfigModel, flatten_mapping, get_schema_fields, list_differences, validate_mapping
from rcl_core.study.fingerprints import compute_data_fingerprint
from rcl_core.study.params import MethodList, SeedList
from rcl_core.study.spec import StudyConfig
from rcl_core.training.pretrain import check_timm_settings, resolve_preprocessing

_PARAMS_FILE = "params.yaml"
_COMPARISON_PARAMS = {"root": ".", "work": "work", "reports": ".", "data.kind": "own"}  # the same in every comparison
_LIST_KEYS = ("methods", "seeds")
_KEY_ALIASES = {"method": "methods", "seed": "seeds"}


class ComparisonConfig(ConfigModel):
    """The settings of `compare` that are not training settings."""

    methods: MethodList = Field(["rcl", "mocov3", "simclr"], min_length=1)
    seeds: SeedList = Field([0], min_length=1)
    minutes: float = Field(30, gt=0)
    data: SampleConfig = SampleConfig.model_validate({})
    classifier: ClassifierConfig = ClassifierConfig.model_validate({})


def compare(source: Source, out: str | Path, settings: Mapping[str, Any] | None = None, **more: Any) -> Path:
    """Pre-train each method on `source`, evaluate it on any labels there, and write a report.

    The same call resumes after an interruption. A later call may add methods and seeds.

    Args:
        source: The images: a directory, a table or an .npz file.
        out: The directory for the report, the runs and the best backbone.
        settings: Training settings and the keys of `ComparisonConfig`, nested or dotted.
        **more: More settings, which take precedence.

    Returns:
        The path of `report.html`.
    """
    config, overrides = _parse_settings(flatten_mapping({**(settings or {}), **more}))
    manifest = read_source(source)
    directory = Path(out).expanduser().absolute()
    if manifest.source.is_dir() and directory.resolve().is_relative_to(manifest.source.resolve()):
        raise RclError(f"{directory} is inside {manifest.source}, so its figures would be read as input images.")
    with lock_output_directory(directory, _is_comparison(directory)):
        if (directory / _PARAMS_FILE).exists():
            study, datasets = _reopen_comparison(manifest, directory, config, overrides)
        else:
            study, datasets = _create_comparison(manifest, directory, config, overrides)
        from rcl_core.pipeline.comparison_stages import run_comparison  # imports torch

        return run_comparison(study, datasets)


def _parse_settings(values: Mapping[str, Any]) -> tuple[ComparisonConfig, dict[str, Any]]:
    """Validate dotted `values`, and separate the ComparisonConfig from the training settings."""
    overrides = {_KEY_ALIASES.get(key, key): value for key, value in values.items()}
    config_keys = get_schema_fields(ComparisonConfig)
    for key in overrides:
        check_setting_key(key, config_keys)
    config_values = {key: overrides.pop(key) for key in config_keys if key in overrides}
    for key in _LIST_KEYS:
        if key in config_values:
            config_values[key] = _parse_list(config_values[key])
    config = validate_mapping(ComparisonConfig, config_values)
    for method in config.methods:
        resolve_settings(overrides, {"method": method})
    return config, overrides


def _parse_list(value: Any) -> list[Any]:
    """Accept a list, a single value, or a string such as "a,b" or "[a, b]"."""
    if isinstance(value, list | tuple):
        return list(value)
    return [entry.strip() for entry in str(value).strip("[]").split(",")]


def _read_params(directory: Path) -> dict[str, Any]:
    return flatten_mapping(yaml.safe_load((directory / _PARAMS_FILE).read_bytes()))


def _write_params(directory: Path, params: dict[str, Any]) -> None:
    with atomic_write(directory / _PARAMS_FILE) as file:
        file.write(yaml.safe_dump(params, sort_keys=False, allow_unicode=True, encoding="utf-8"))


def _is_comparison(directory: Path) -> bool:
    """Return whether `directory` has a `params.yaml` that `compare` wrote."""
    try:
        return _COMPARISON_PARAMS.items() <= _read_params(directory).items()
    except (OSError, yaml.YAMLError, AttributeError):
        return False


def _create_comparison(
    manifest: Manifest, directory: Path, config: ComparisonConfig, overrides: dict[str, Any]
) -> tuple[StudyConfig, StudyDatasets]:
    """Split the images, select a model and a step count, and write `params.yaml`."""
    check_bare_weights(overrides)
    check_objective_overrides(overrides, config.methods)
    from rcl_core.pipeline import plan  # imports torch

    model_settings = plan.select_model_settings(manifest, overrides)
    for method in config.methods:
        check_timm_settings(resolve_settings(model_settings, overrides, {"method": method}))
    preprocessing = resolve_preprocessing(resolve_settings(model_settings, overrides).model)
    datasets = load_custom_datasets(manifest, preprocessing, near_duplicates=config.data.near_duplicates)
    run_count = len(config.methods) * len(config.seeds)
    budget = plan.estimate_step_budget(datasets, model_settings, overrides, run_count, config.minutes)

    params = _COMPARISON_PARAMS | {"data.name": manifest.source.name, "data.path": str(manifest.source)}
    params |= flatten_mapping(config.model_dump(exclude={"minutes"}))
    _write_params(directory, params | model_settings | budget.settings | overrides)
    study = StudyConfig.load(directory / _PARAMS_FILE)
    logger.info(plan.format_plan(study.resolve_settings(), len(datasets.long_tailed), run_count, budget.total_seconds))
    return study, datasets


def _reopen_comparison(
    manifest: Manifest, directory: Path, config: ComparisonConfig, overrides: dict[str, Any]
) -> tuple[StudyConfig, StudyDatasets]:
    """Add methods and seeds to `params.yaml`. Raise an RclError if the training settings or the data differ."""
    stored_study = StudyConfig.load(directory / _PARAMS_FILE)
    stored_params: dict[str, Any] = FORMAT_1_EVALUATION | _read_params(directory)
    requested_params = flatten_mapping(config.model_dump(exclude={"minutes"}, exclude_unset=True))
    for key in _LIST_KEYS:
        entries = [*stored_params[key], *requested_params.get(key, [])]
        requested_params[key] = list(dict.fromkeys(entries))
    params = stored_params | requested_params | overrides

    differences = _list_training_differences(stored_study, overrides)
    differences += list_differences(stored_params, {"data.near_duplicates": params["data.near_duplicates"]})
    if differences:
        raise RclError(_format_conflict(directory, "; ".join(differences)))
    for method in params["methods"][len(stored_params["methods"]) :]:
        check_timm_settings(resolve_settings(stored_study.training, {"method": method}))
    datasets = _load_unchanged_datasets(manifest, stored_study, stored_params["data.near_duplicates"])
    if datasets is None:
        raise RclError(_format_conflict(directory, "the images, labels or groups"))
    if "minutes" in config.model_fields_set:
        logger.info(f"The step count was fixed when {directory} was created, so `minutes` has no effect.")
    _write_params(directory, params)
    return StudyConfig.load(directory / _PARAMS_FILE), datasets


def _format_conflict(directory: Path, differences: str) -> str:
    return f"{directory} holds another comparison, which is kept. These differ: {differences}."


def _list_training_differences(study: StudyConfig, overrides: Mapping[str, Any]) -> list[str]:
    """Describe each setting that `overrides` would change for one of the study's methods."""
    differences = []
    for method in study.params.methods:
        method_layer = {"method": study.create_job(method).objective}
        stored_settings = resolve_settings(study.training, method_layer)
        requested_settings = resolve_settings(study.training, overrides, method_layer)
        differences += list_differences(stored_settings.get_training_fields(), requested_settings.get_training_fields())
    return list(dict.fromkeys(differences))


def _load_unchanged_datasets(
    manifest: Manifest, study: StudyConfig, near_duplicates: NearDuplicatePolicy
) -> StudyDatasets | None:
    """Return the data sets that `study` was created with, or None if `manifest` no longer provides them."""
    preprocessing = resolve_preprocessing(study.resolve_settings().model)
    datasets = load_custom_datasets(manifest, preprocessing, near_duplicates=near_duplicates)
    fingerprint_file = study.work_directory / "stamps/data.json"
    if not fingerprint_file.exists() or read_json(fingerprint_file) == compute_data_fingerprint(study, datasets):
        return datasets

    # Format 1 read fewer time and label fields, so its split of the same source may differ from a new one.
    is_format_1 = "model.crop_mode" not in _read_params(study.file.parent)
    splits_file = study.report_directory / "splits.csv"
    if not is_format_1 or not splits_file.exists():
        return None
    datasets = load_stored_split(manifest, preprocessing, splits_file)
    if read_json(fingerprint_file) != compute_data_fingerprint(study, datasets):
        return None
    logger.info(
        f"Continuing with the images, labels and split in {splits_file}. A new comparison would differ from them."
    )
    return datasets
