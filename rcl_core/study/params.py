"""The schema of a study's `params.yaml`, and its parser."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, Field

from rcl_core.config import PAPER_PREPROCESSING, PresetName, check_setting_key
from rcl_core.config_sections import StreamName
from rcl_core.data_config import ClassifierConfig, DatasetConfig
from rcl_core.errors import RclError, format_unknown_name_error
from rcl_core.file_io import read_json
from rcl_core.registry import MethodKind, list_method_names, register_stored_method
from rcl_core.schema import ConfigModel, DistinctList, Seed, flatten_mapping, get_schema_fields, validate_mapping

RESULTS_DIRECTORY = "results"  # under `reports`
METHODS_FILE = "methods.json"  # under RESULTS_DIRECTORY: a list of MethodSpec.to_metadata()
_JOB_KEYS = ("method", "seed", "preset", "stream.kind")  # the settings that a Job determines


def _check_method_kind(kind: MethodKind, name: str) -> str:
    if name not in list_method_names(kind):
        raise RclError(format_unknown_name_error("method", name, list_method_names(kind)))
    return name


MethodName = Annotated[str, AfterValidator(partial(_check_method_kind, "pretraining"))]
RecipeName = Annotated[str, AfterValidator(partial(_check_method_kind, "finetuning"))]
ScratchName = Annotated[str, AfterValidator(partial(_check_method_kind, "scratch"))]
MethodList = DistinctList[MethodName]
SeedList = DistinctList[Seed]


class StudyParams(ConfigModel):
    """The keys that are not training settings. A method may be followed by variants, as in `simclr+replay`."""

    root: str = Field(description="The project directory, relative to this file")
    params_file: str = Field("params.yaml", description="This file, relative to `root`, for `dvc.yaml`")
    work: str = Field(description="The directory of models and executed notebooks, relative to `root`")
    reports: str = Field(description="The directory of result files and the report, relative to `root`")
    data: DatasetConfig
    classifier: ClassifierConfig = ClassifierConfig.model_validate({})
    methods: DistinctList[str] = Field(min_length=1, description="Pre-trained on the long-tailed set")
    balanced_methods: DistinctList[str] = Field([], description="Also pre-trained on the balanced set")
    streams: DistinctList[StreamName] = Field([], description="Drifting streams of the training images")
    stream_methods: DistinctList[str] = Field([], description="Pre-trained on each of `streams`")
    recipes: DistinctList[RecipeName] = Field([], description="Supervised training of each method's backbone")
    from_scratch: DistinctList[ScratchName] = Field([], description="Supervised training from random weights")
    sizes: DistinctList[PresetName] = Field([], description="Additional presets for RCL, for Table 6")
    indicative: DistinctList[str] = Field([], description="The `params.yaml` of auxiliary studies in the report")
    seeds: SeedList = Field(min_length=1, description="Every run is repeated with each seed")


@dataclass(frozen=True)
class ParamsFile:
    """The parsed content of a `params.yaml`. All training settings are by dotted key.

    Attributes:
        file: The absolute path of the file.
        params: The keys that are not training settings.
        training: The training settings of all jobs.
        per_method: Additional settings, by method or recipe.
        variants: The settings that "+NAME" adds to a method, by NAME.
    """

    file: Path
    params: StudyParams
    training: Mapping[str, Any]
    per_method: Mapping[str, Mapping[str, Any]]
    variants: Mapping[str, Mapping[str, Any]]


def read_params_file(file: Path) -> ParamsFile:
    """Parse `file` and validate its keys, after registering the external methods that its results describe."""
    try:
        content = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError as error:
        raise RclError(f"{file} is not valid YAML: {error}") from error
    values = flatten_mapping(content) if isinstance(content, Mapping) else {}
    _register_stored_methods(file, values)
    per_method = _extract_layers(values, "per_method.")
    variants = _extract_layers(values, "variants.")
    try:
        _check_per_method_names(per_method)
        _check_variants(variants)
        _check_keys(values)
    except RclError as error:
        raise RclError(f"{file}: {error}") from None
    study_values = {key: values.pop(key) for key in get_schema_fields(StudyParams) if key in values}
    params = validate_mapping(StudyParams, study_values)
    return ParamsFile(file, params, PAPER_PREPROCESSING | values, per_method, variants)


def _register_stored_methods(file: Path, values: Mapping[str, Any]) -> None:
    # `root` and `reports` are not validated yet, because StudyParams needs these methods to validate its lists.
    report_directory = (file.parent / str(values.get("root"))).resolve() / str(values.get("reports"))
    methods_file = report_directory / RESULTS_DIRECTORY / METHODS_FILE
    if methods_file.exists():
        for spec_metadata in read_json(methods_file):
            register_stored_method(spec_metadata)


def _extract_layers(values: dict[str, Any], prefix: str) -> dict[str, dict[str, Any]]:
    """Remove each key PREFIX.NAME.SETTING from `values`, and return the removed values by NAME and SETTING."""
    layers: dict[str, dict[str, Any]] = {}
    for key in list(values):
        if key.startswith(prefix):
            name, _, setting = key.removeprefix(prefix).partition(".")
            layers.setdefault(name, {})[setting] = values.pop(key)
    return layers


def _check_per_method_names(per_method: Mapping[str, Any]) -> None:
    for method in per_method:
        if method not in list_method_names():
            raise RclError(f"per_method: {format_unknown_name_error('method', method, list_method_names())}")


def _check_variants(variants: Mapping[str, Mapping[str, Any]]) -> None:
    for name, layer in variants.items():
        if not re.fullmatch(r"\w+", name, re.ASCII):
            raise RclError(f"a variant's name must contain only letters, digits and underscores, got {name!r}.")
        for key in layer:
            if key in _JOB_KEYS:
                raise RclError(f"variants.{name} cannot set {key}, because the study's lists choose `{key}`.")


def _check_keys(values: Mapping[str, Any]) -> None:
    study_keys = get_schema_fields(StudyParams)
    for key in values:
        if key in ("method", "seed"):
            raise RclError(f"a study takes the list `{key}s` instead of `{key}`.")
        check_setting_key(key, study_keys)
