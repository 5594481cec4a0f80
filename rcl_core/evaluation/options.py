"""The settings of `embed`, `evaluate` and `predict`."""

from collections.abc import Mapping
from typing import Any

from rcl_core.config_sections import IntensityRangeSetting
from rcl_core.data_config import ClassifierConfig, SplitConfig
from rcl_core.preprocessing import ColorManagement, CropMode
from rcl_core.schema import ConfigModel, PositiveInt, flatten_mapping, validate_mapping


class InputConfig(ConfigModel):
    """The `model.*` settings that apply to a trained model. An unset field keeps the model's value."""

    image_size: PositiveInt | None = None
    crop_mode: CropMode | None = None
    intensity_range: IntensityRangeSetting | None = None
    color_management: ColorManagement | None = None


class InferenceConfig(ConfigModel):
    """The settings of `embed` and `predict`."""

    model: InputConfig = InputConfig()


class EvaluationConfig(InferenceConfig):
    """The settings of `evaluate`."""

    data: SplitConfig = SplitConfig.model_validate({})
    classifier: ClassifierConfig = ClassifierConfig.model_validate({})


def parse_input_overrides(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the settings of `embed` or `predict`, and return the fields of Preprocessing that they set."""
    config = validate_mapping(InferenceConfig, flatten_mapping(settings))
    return config.model.model_dump(exclude_none=True)


def parse_evaluation_overrides(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the settings of `evaluate`, and return them by dotted key."""
    overrides = flatten_mapping(settings)
    validate_mapping(EvaluationConfig, overrides)
    return overrides
