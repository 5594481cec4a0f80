"""evaluation.json: the inputs and settings of an `evaluate` call, and the overlap between its data sets."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from torch import nn

from rcl_core.config import PAPER_PREPROCESSING
from rcl_core.console import logger
from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.data.duplicates.counts import summarize_duplicates
from rcl_core.data.duplicates.seen_images import count_seen_images
from rcl_core.data.manifest import Manifest
from rcl_core.data_config import FORMAT_1_EVALUATION
from rcl_core.errors import RclError
from rcl_core.evaluation.classifier import CLASSIFIER_FILE
from rcl_core.evaluation.options import EvaluationConfig
from rcl_core.file_io import has_json_keys, read_json, write_json
from rcl_core.models.inputs import get_preprocessing
from rcl_core.run_directory import FORMAT_VERSION, RunDirectory, check_format
from rcl_core.schema import flatten_mapping, format_settings, list_differences, validate_mapping

METADATA_FILE = "evaluation.json"


@dataclass(frozen=True)
class EvaluationInputs:
    """What an evaluation reads. The field names are keys of METADATA_FILE.

    Attributes:
        model: The absolute path of a model's directory, or the name of a timm model.
        train: The path of the training source.
        test: The path of the test source.
    """

    model: str
    train: str
    test: str

    @classmethod
    def from_arguments(cls, model: str | Path, train: Manifest, test: Manifest) -> Self:
        model_directory = Path(model).expanduser()
        model_name = model_directory.resolve() if model_directory.is_dir() else model
        return cls(str(model_name), str(train.source), str(test.source))


def is_evaluation_directory(directory: Path) -> bool:
    """Return whether the content of METADATA_FILE shows that `evaluate` wrote `directory`."""
    input_keys = [field.name for field in fields(EvaluationInputs)]
    return has_json_keys(directory / METADATA_FILE, "format", *input_keys)


def resolve_evaluation_config(
    directory: Path, inputs: EvaluationInputs, overrides: dict[str, Any], backbone: nn.Module
) -> EvaluationConfig:
    """Return the defaults for `backbone` with `overrides`, or the stored settings if `directory` has a classifier.

    Raises:
        RclError: If `directory` holds a finished evaluation that `inputs` or `overrides` contradict.
    """
    default_settings = _get_default_settings(backbone)
    if not (directory / CLASSIFIER_FILE).exists():
        return validate_mapping(EvaluationConfig, default_settings | overrides)

    metadata = read_json(directory / METADATA_FILE)
    check_format(metadata["format"], directory / METADATA_FILE)
    stored_settings = metadata.get("settings") or (default_settings | PAPER_PREPROCESSING | FORMAT_1_EVALUATION)
    stored_config = validate_mapping(EvaluationConfig, stored_settings)
    requested_config = validate_mapping(EvaluationConfig, stored_settings | overrides)
    differences = list_differences(metadata, asdict(inputs))
    differences += list_differences(_flatten_config(stored_config), _flatten_config(requested_config))
    if differences:
        raise RclError(
            f"{directory} holds another evaluation, which is kept. Choose another output directory. "
            f"Differences: {'; '.join(differences)}."
        )
    logger.info(f"Repeating the evaluation in {directory} with its settings: {format_settings(stored_settings)}.")
    return stored_config


def _get_default_settings(backbone: nn.Module) -> dict[str, Any]:
    """Return `model.*` settings that keep the whole image, at the input size of `backbone`."""
    preprocessing = get_preprocessing(backbone)
    return {
        "model.image_size": preprocessing.image_size,
        "model.crop_mode": "border" if preprocessing.crop_mode == "border" else "squash",
        "model.intensity_range": "auto",
        "model.color_management": "apply",
    }


def _flatten_config(config: EvaluationConfig) -> dict[str, Any]:
    return flatten_mapping(config.model_dump())


def get_result_columns(inputs: EvaluationInputs, run: RunDirectory) -> dict[str, object]:
    """Return the columns of results.csv that identify the model and the test set. `run` need not exist."""
    columns: dict[str, object] = {"method": Path(inputs.model).name, "dataset": Path(inputs.test).name}
    if run.exists:
        settings = run.read_settings()
        columns["method"] = settings.method
        columns["backbone"] = settings.model.architecture or settings.preset
        columns["seed"] = settings.seed
        columns["step"] = run.read_metadata()["steps"]
    return columns


def count_overlap(datasets: StudyDatasets, run: RunDirectory) -> dict[str, int | None]:
    """Count the near-duplicates in `datasets` and, for a local model, the test images in its pre-training set."""
    overlap = summarize_duplicates(datasets)
    if run.directory.is_dir():
        overlap["test_images_in_pretraining"] = count_seen_images(run, datasets["test"])
    return overlap


def write_evaluation_metadata(
    directory: Path, inputs: EvaluationInputs, config: EvaluationConfig, overlap: dict[str, int | None]
) -> None:
    """Write METADATA_FILE into `directory`."""
    metadata = {"format": FORMAT_VERSION, **asdict(inputs), "settings": _flatten_config(config), "overlap": overlap}
    write_json(directory / METADATA_FILE, metadata)
