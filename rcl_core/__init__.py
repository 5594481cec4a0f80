"""Resilient contrastive pre-training. Public names are imported on first use, so `rcl --help` never imports torch."""

from importlib import import_module
from typing import Any

_MODULES_BY_NAME = {
    "Callback": "training.callbacks",
    "Method": "methods.base",
    "MethodSpec": "registry",
    "RclError": "errors",
    "StepOutput": "training.trainer",
    "compare": "pipeline.compare",
    "embed": "api",
    "evaluate": "api",
    "index": "data.readers.source",
    "intervention_loss": "methods.rcl",
    "predict": "api",
    "pretrain": "training.pretrain",
    "register_method": "registry",
}
__all__ = list(_MODULES_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_MODULES_BY_NAME[name]}")
    return getattr(module, name)
