"""The settings of one training run. A value comes from the defaults here, then the preset, the method and the user.

Two terms are used throughout: the *window* is the batch of one optimizer step over all processes, and a *chunk* is a
micro-batch, the part of the window that passes through the backbone at once.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import AfterValidator, Field, TypeAdapter, ValidationError, model_validator
from tabulate import tabulate

from rcl_core.config_sections import (
    AugmentationConfig,
    ModelConfig,
    ObjectiveConfig,
    ReplayConfig,
    StreamConfig,
    TrainingConfig,
)
from rcl_core.errors import RclError, format_unknown_name_error
from rcl_core.registry import MethodSpec, get_method_spec, list_method_names
from rcl_core.schema import (
    ConfigModel,
    Seed,
    check_key,
    flatten_mapping,
    get_schema_fields,
    validate_mapping,
)

PRESETS: dict[str, dict[str, Any]] = yaml.safe_load(Path(__file__).with_name("presets.yaml").read_bytes())

# The paper's protocol. It applies to a study or a stored run that does not set these keys.
PAPER_PREPROCESSING = {
    "model.crop_mode": "center",
    "model.intensity_range": "dtype",
    "model.color_management": "ignore",
}
WEIGHT_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".tar", ".ckpt", ".bin")
# The shape of a preset's ViT. `model.architecture` replaces it.
VIT_SHAPE_KEYS = ("model.patch", "model.width", "model.depth", "model.heads", "model.layer_scale")

# These change speed, memory or rounding but not what is learned, so a run may resume with other values.
EXECUTION_KEYS = ("train.chunk", "train.compile", "train.processes", "train.checkpoint_steps", "train.check_steps")

# At these values, which are their defaults, these settings are left out of a fingerprint. Results that were
# recorded without them therefore stay valid.
_NEUTRAL_VALUES = {"augment.grayscale": 0.2, "augment.rotation": 0.0, "augment.vertical_flip": 0.0}


def _check_preset_name(name: str) -> str:
    if name not in PRESETS:
        raise RclError(format_unknown_name_error("preset", name, PRESETS))
    return name


PresetName = Annotated[str, AfterValidator(_check_preset_name)]


# The settings that only some methods read: see MethodSpec.optional_settings.
OPTIONAL_SETTINGS = (
    *get_schema_fields(ObjectiveConfig, "objective."),
    *("model.head_hidden", "model.head_out", "model.decoder_width", "model.decoder_depth", "train.layer_decay"),
    *(
        "augment.jitter",
        "augment.solarise",
        "augment.grayscale",
        "augment.rand_augment",
        "augment.erase",
        "augment.mix",
    ),
)


class Settings(ConfigModel):
    method: str = Field("rcl", description="The training method")
    preset: PresetName = Field("vit_mini", description="The model and its training defaults")
    seed: Seed = Field(0, description="Determines initial weights, data order, augmentation and masks")
    model: ModelConfig = ModelConfig.model_validate({})
    augment: AugmentationConfig = AugmentationConfig.model_validate({})
    objective: ObjectiveConfig = ObjectiveConfig.model_validate({})
    stream: StreamConfig = StreamConfig.model_validate({})
    memory: ReplayConfig = ReplayConfig.model_validate({})
    train: TrainingConfig = TrainingConfig.model_validate({})

    @model_validator(mode="after")
    def _check_stream(self) -> Self:
        if self.is_supervised and (self.stream.has_drift or self.memory.replay):
            raise ValueError(f"streams and replay are for pre-training, and {self.method} is supervised")
        return self

    @property
    def method_spec(self) -> MethodSpec:
        return get_method_spec(self.method)

    @property
    def is_supervised(self) -> bool:
        return self.method_spec.is_supervised

    @property
    def new_image_count(self) -> int:
        """The number of images in each window that come from the stream, and not from the replay buffer."""
        return self.train.window - int(self.train.window * self.memory.replay)

    def get_training_fields(self) -> dict[str, Any]:
        """Return every setting but EXECUTION_KEYS, as JSON values by dotted key."""
        values = flatten_mapping(self.model_dump(mode="json"))
        return {key: value for key, value in values.items() if key not in EXECUTION_KEYS}

    def get_fingerprint_fields(self) -> dict[str, Any]:
        """Return the training fields that are set and that the method reads: those that its result depends on."""
        values = self.get_training_fields()
        return {
            key: value
            for key, value in values.items()
            if value not in (None, _NEUTRAL_VALUES.get(key)) and reads_setting(self.method_spec, key)
        }

    def get_step_count(self, image_count: int) -> int:
        """Return the number of optimizer steps of a run on `image_count` images."""
        return self.train.steps or max(1, round(self.train.epochs * image_count / self.train.window))

    def check_window(self, image_count: int) -> None:
        """Raise an RclError if train.window exceeds `image_count`."""
        if self.train.window > image_count:
            advice = f"Set train.window={image_count} or less." if image_count > 1 else "At least 2 are needed."
            raise RclError(
                f"train.window is {self.train.window:,}, but there are only {image_count:,} images. {advice}"
            )


def resolve_settings(*layers: Mapping[str, Any]) -> Settings:
    """Merge the preset, the method's defaults and `layers`, nested or dotted. Later layers take precedence."""
    overrides: dict[str, Any] = {}
    for layer in map(flatten_mapping, layers):
        if "train.epochs" in layer:  # an earlier layer's train.steps would otherwise replace it
            overrides.pop("train.steps", None)
        overrides |= layer
    spec = get_method_spec(str(overrides.get("method", Settings.model_fields["method"].default)))
    preset = _check_preset_name(str(overrides.get("preset", Settings.model_fields["preset"].default)))
    values = _get_defaults(spec, preset) | overrides
    if values.get("model.architecture") and not spec.needs_patch_tokens:  # most architectures cannot drop patches
        values["augment.mask"] = overrides.get("augment.mask", 0.0)
    objective_values = _extract_objective_settings(values, spec)
    settings = validate_mapping(Settings, values)
    objective = ObjectiveConfig(**settings.objective.model_dump(), **objective_values)
    return settings.model_copy(update={"objective": objective})


def _get_defaults(spec: MethodSpec, preset: str) -> dict[str, Any]:
    defaults = dict(PRESETS[preset])
    scale = defaults.pop("scale")
    for layer in (spec.defaults, spec.preset_defaults.get(scale, {}), spec.preset_defaults.get(preset, {})):
        defaults |= flatten_mapping(layer)
    return defaults


def _extract_objective_settings(values: dict[str, Any], spec: MethodSpec) -> dict[str, Any]:
    """Remove the settings that any method declares from `values`, and return those of `spec`, validated."""
    objective_values = {}
    for name, default in spec.objective_settings.items():
        if name in ObjectiveConfig.model_fields:
            raise RclError(f"{spec.name} declares objective.{name}, which exists. Set it in MethodSpec.defaults.")
        value = values.pop(f"objective.{name}", default)
        try:
            objective_values[name] = TypeAdapter(type(default)).validate_python(value)
        except ValidationError:
            raise RclError(f"Invalid setting objective.{name}={value!r}: expected {type(default).__name__}.") from None
    for key in values.keys() - get_schema_fields(Settings).keys():
        check_setting_key(key)
        del values[key]  # another method's, in settings that a study's methods share
    return objective_values


def check_setting_key(key: str, other_keys: Iterable[str] = ()) -> None:
    """Raise an RclError unless `key` is a training setting of some method or one of `other_keys`."""
    valid_keys = [*other_keys, *get_schema_fields(Settings)]
    if key not in valid_keys:  # only now are plugins imported
        for spec in map(get_method_spec, list_method_names()):
            valid_keys += [f"objective.{name}" for name in spec.objective_settings]
    check_key(key, valid_keys)


def reads_setting(spec: MethodSpec, key: str) -> bool:
    """Return whether the method of `spec` may depend on the setting `key`."""
    if key in OPTIONAL_SETTINGS:
        return spec.optional_settings is None or key in spec.optional_settings
    section, _, name = key.partition(".")
    return section != "objective" or name in spec.objective_settings


def check_objective_overrides(overrides: Mapping[str, Any], methods: Iterable[str]) -> None:
    """Raise an RclError if `overrides`, by dotted key, change an `objective.*` setting that none of `methods` reads."""
    specs = list(map(get_method_spec, methods))
    for key, value in overrides.items():
        if not key.startswith("objective.") or any(reads_setting(spec, key) for spec in specs):
            continue
        base = {"method": specs[0].name, "preset": overrides.get("preset", Settings.model_fields["preset"].default)}
        if key not in OPTIONAL_SETTINGS or resolve_settings(base, {key: value}) != resolve_settings(base):
            raise RclError(
                f"{key}={value} has no effect on method {', '.join(spec.name for spec in specs)}. Remove it."
            )


def get_default_value(settings: Settings, key: str) -> Any:
    """Return the value that the method and the preset of `settings` give to the dotted `key`."""
    return resolve_settings({"method": settings.method, "preset": settings.preset}).get_training_fields()[key]


def check_vit_shape_settings(settings: Settings) -> None:
    """Raise an RclError if `settings` change the shape of the preset's ViT, which `model.architecture` replaces."""
    if not settings.model.architecture:
        return
    values = settings.get_training_fields()
    for key in VIT_SHAPE_KEYS:
        if values[key] != get_default_value(settings, key):
            raise RclError(
                f"{key}={values[key]} has no effect, because model.architecture={settings.model.architecture} "
                "determines the shape. Remove it."
            )


def check_bare_weights(overrides: Mapping[str, Any]) -> None:
    """Reject a bare weights file without `model.heads`: every head count has the same tensor shapes."""
    weights = str(overrides.get("model.weights"))
    if weights.endswith(WEIGHT_FILE_SUFFIXES) and overrides.keys().isdisjoint({"model.heads", "model.architecture"}):
        raise RclError(
            f"model.weights={weights} is a bare state dict, which does not record its number of attention heads. "
            "Set model.heads: MoCo v3's ViT-S has 12, and timm's has 6."
        )


def format_settings_table(overrides: Mapping[str, Any]) -> str:
    """Return a Markdown table of every setting with its value after `overrides`."""
    settings = resolve_settings(overrides)
    descriptions = {key: field.description for key, field in get_schema_fields(Settings).items()}
    rows = [
        (key, value, descriptions.get(key, f"Declared by {settings.method}"))
        for key, value in flatten_mapping(settings.model_dump()).items()
    ]
    return tabulate(rows, ["setting", "value", "meaning"], "github", missingval="null", disable_numparse=True)
