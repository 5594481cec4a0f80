"""The training methods by name: the built-in ones, and those of other packages. This module never imports torch."""

import os
import pkgutil
import re
import runpy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, Literal

import yaml

from rcl_core.errors import RclError, format_unknown_name_error

ENTRY_POINT_GROUP = "rcl_core.methods"
PLUGINS_VARIABLE = "RCL_PLUGINS"
REFERENCE_NAMES = ("random", "start", "pixels")  # the untrained baselines in result files

# "finetuning" starts from a pre-trained backbone, "scratch" from random weights, and "second_stage" from a classifier.
MethodKind = Literal["pretraining", "finetuning", "scratch", "second_stage"]


@dataclass(frozen=True)
class MethodSpec:
    """Everything that the package needs to know about a method, apart from its computation.

    Attributes:
        name: The value of the setting `method`: lowercase letters, digits and underscores.
        method_class: A subclass of `Method`, or its path as "package.module:Class", which is imported on first use.
        label: The name in reports. The default is `name`.
        color: The color in figures.
        version: Increment it when the method's numbers change, so that stored runs are not mistaken for current ones.
        objective_settings: New settings with their defaults. `{"margin": 1.0}` declares `objective.margin`.
        defaults: Values of dotted settings that replace the preset's.
        preset_defaults: More such values, by preset name or by preset scale ("small" or "full").
        optional_settings: Those of `config.OPTIONAL_SETTINGS` that the method reads. None means all.
        kind: What the method starts from. Every kind but "pretraining" receives labels.
        follow_up_methods: Second-stage methods that a study trains after this one.
        accuracy_metric: The name of a supervised method's test accuracy in result files.
        corrects_long_tail: Whether a supervised method is reported as a correction of another classifier.
        extra_ood_scores: OOD scores that apply only to backbones pre-trained by this method.
        needs_patch_tokens: Whether the method requires a `ViTBackbone`. Any other backbone is then rejected.
    """

    name: str
    method_class: type | str | None
    label: str = ""
    color: str = "#b8860b"
    version: int = 1
    objective_settings: Mapping[str, float | int | str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    preset_defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    optional_settings: list[str] | None = None
    kind: MethodKind = "pretraining"
    follow_up_methods: list[str] = field(default_factory=list)
    accuracy_metric: str = "finetune_top1"
    corrects_long_tail: bool = False
    extra_ood_scores: list[str] = field(default_factory=list)
    needs_patch_tokens: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", self.name):
            raise RclError(f"MethodSpec.name must be lowercase letters, digits and underscores, got {self.name!r}.")
        object.__setattr__(self, "label", self.label or self.name)

    @property
    def is_supervised(self) -> bool:
        return self.kind != "pretraining"

    @property
    def is_builtin(self) -> bool:
        return self.name in _BUILTIN_SPECS

    def load_class(self) -> Any:
        """Return the subclass of `Method`, importing it if necessary."""
        if self.method_class is None:
            raise RclError(
                f"method={self.name} is not registered in this process. Install its package, name its module in "
                f"{PLUGINS_VARIABLE}, or call rcl_core.register_method."
            )
        return pkgutil.resolve_name(self.method_class) if isinstance(self.method_class, str) else self.method_class

    def to_metadata(self) -> dict[str, Any]:
        """Return the fields without the class, as JSON values for `register_stored_method`."""
        return {item.name: getattr(self, item.name) for item in fields(self) if item.name != "method_class"}


def _load_builtin_specs() -> dict[str, MethodSpec]:
    content = yaml.safe_load(Path(__file__).with_name("builtin_methods.yaml").read_bytes())
    return {name: MethodSpec(name, **spec_fields) for name, spec_fields in content.items()}


_BUILTIN_SPECS = _load_builtin_specs()
_external_specs: dict[str, MethodSpec] = {}
_are_plugins_loaded = False


def register_method(spec: MethodSpec) -> MethodSpec:
    """Make `spec.name` a valid `method` in this process and its workers, and return `spec`.

    Registering a name again replaces it, so a notebook cell can be rerun. A built-in name cannot be replaced.
    """
    if spec.is_builtin or spec.name in REFERENCE_NAMES:
        raise RclError(f"MethodSpec.name={spec.name!r} is built in. Choose another name.")
    _external_specs[spec.name] = spec
    return spec


def register_stored_method(spec_metadata: Mapping[str, Any]) -> None:
    """Register a method from a run's or a study's files, unless it is known. It can be reported on, but not trained."""
    if spec_metadata["name"] not in _get_specs():
        register_method(MethodSpec(method_class=None, **spec_metadata))


def get_method_spec(name: str) -> MethodSpec:
    """Return the spec of the method `name`, or raise an RclError with the nearest valid name."""
    if name in _BUILTIN_SPECS:
        return _BUILTIN_SPECS[name]
    specs = _get_specs()
    if name not in specs:
        message = format_unknown_name_error("method", name, specs)
        raise RclError(f"{message} A method of your own needs register_method, {PLUGINS_VARIABLE} or an entry point.")
    return specs[name]


def list_method_names(*kinds: MethodKind) -> list[str]:
    """Return the names of the methods of `kinds`, or of all methods."""
    return [name for name, spec in _get_specs().items() if not kinds or spec.kind in kinds]


def list_external_specs() -> list[MethodSpec]:
    """Return the methods that were registered in this process so far. It loads no plugin."""
    return list(_external_specs.values())


def _get_specs() -> dict[str, MethodSpec]:
    global _are_plugins_loaded
    if not _are_plugins_loaded:
        _are_plugins_loaded = True
        try:
            _load_plugins(metadata.entry_points(group=ENTRY_POINT_GROUP), os.environ.get(PLUGINS_VARIABLE, ""))
        except BaseException:
            _are_plugins_loaded = False
            raise
    return _BUILTIN_SPECS | _external_specs


def _load_plugins(entry_points: Iterable[metadata.EntryPoint], plugins: str) -> None:
    """Import each entry point, and each module name or .py path in the comma-separated `plugins`."""
    for entry_point in entry_points:
        loaded = entry_point.load()
        if isinstance(loaded, MethodSpec):
            register_method(loaded)
    for plugin in filter(None, plugins.split(",")):
        try:
            if plugin.endswith(".py"):
                runpy.run_path(plugin)
            else:
                import_module(plugin)
        except (OSError, ImportError) as error:
            raise RclError(f"Could not load {plugin!r}, which {PLUGINS_VARIABLE} names: {error}") from error
