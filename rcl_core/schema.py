"""Dotted keys over nested pydantic models, with error messages that name the key."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic.fields import FieldInfo

from rcl_core.errors import RclError, format_unknown_name_error

PositiveInt = Annotated[int, Field(ge=1)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


def _check_distinct(entries: list[Any]) -> list[Any]:
    if len(set(entries)) < len(entries):
        raise ValueError("an entry is repeated")
    return entries


Entry = TypeVar("Entry")
DistinctList = Annotated[list[Entry], AfterValidator(_check_distinct)]


class ConfigModel(BaseModel):
    """The base class of all settings: immutable, with no unknown keys and no infinite or boolean values."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_booleans(cls, value: Any) -> Any:
        # YAML reads `yes` as True, which pydantic would accept as the number 1.
        if isinstance(value, bool):
            raise ValueError("no setting is true or false")
        return value


def flatten_mapping(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert {"a": {"b": 1}} to {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= flatten_mapping(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def get_schema_fields(schema: type[ConfigModel], prefix: str = "") -> dict[str, FieldInfo]:
    """Return each field of `schema` and of its nested models, by dotted key."""
    schema_fields: dict[str, FieldInfo] = {}
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, ConfigModel):
            schema_fields |= get_schema_fields(field.annotation, f"{prefix}{name}.")
        else:
            schema_fields[prefix + name] = field
    return schema_fields


def check_key(key: str, valid_keys: Collection[str]) -> None:
    """Raise an RclError unless `key` is in `valid_keys`. It suggests the same name in another section, if any."""
    if key not in valid_keys:
        name = key.rpartition(".")[2]
        keys_with_same_name = [valid_key for valid_key in valid_keys if valid_key.endswith(f".{name}")]
        raise RclError(format_unknown_name_error("setting", key, keys_with_same_name or valid_keys))


def validate_mapping[Schema: ConfigModel](schema: type[Schema], values: Mapping[str, Any]) -> Schema:
    """Build `schema` from `values` by dotted key. Raise an RclError for an unknown key or an invalid value."""
    valid_keys = get_schema_fields(schema)
    nested: dict[str, Any] = {}
    for key, value in values.items():
        check_key(key, valid_keys)
        section, _, name = key.rpartition(".")
        parent = nested.setdefault(section, {}) if section else nested
        parent[name] = value
    try:
        return schema.model_validate(nested)
    except ValidationError as error:
        raise RclError("\n".join(map(_format_validation_error, error.errors()))) from None


def _format_validation_error(error: Mapping[str, Any]) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "literal_error":
        valid_values = re.findall("'(.+?)'", error["ctx"]["expected"])
        return format_unknown_name_error(key, error["input"], valid_values)
    reason = error["msg"].removeprefix("Value error, ")
    value = "" if isinstance(error["input"], dict) else f"={error['input']!r}"
    return f"Invalid setting {key}{value}: {reason[0].lower()}{reason[1:]}."


def list_differences(stored: Mapping[str, Any], requested: Mapping[str, Any]) -> list[str]:
    """Describe each dotted key whose requested value is not the stored one."""
    return [
        f"{key}: was {stored.get(key)}, now {value}" for key, value in requested.items() if stored.get(key) != value
    ]


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format dotted settings as command-line arguments."""
    return " ".join(f"{key}={value}" for key, value in settings.items())
