"""Small studies, and an external method, for the tests of `rcl_core.study`."""

import yaml

from rcl_core import MethodSpec, register_method, registry
from rcl_core.methods.simclr import SimClr
from rcl_core.study.spec import StudyConfig
from tests.helpers import TINY_SETTINGS, get_tiny_supervised_params


class ScaledSimClr(SimClr):
    def compute_window_loss(self, features):
        loss, metrics = super().compute_window_loss(features)
        return self.settings.objective.loss_scale * loss, metrics


def clear_external_methods(monkeypatch):
    """Empty the registry of external methods until the test ends."""
    monkeypatch.setattr(registry, "_external_specs", {})


def register_external_method(monkeypatch, **spec_fields):
    """Register ScaledSimClr as "scaled" until the test ends, and return its spec."""
    clear_external_methods(monkeypatch)
    spec = MethodSpec("scaled", ScaledSimClr, "Scaled SimCLR", objective_settings={"loss_scale": 1.0}, **spec_fields)
    return register_method(spec)


def create_study(directory, source, changes=None):
    """Write `directory/params.yaml` for a tiny study of the images in `source`, and load it."""
    params = {
        "root": ".",
        "work": "work",
        "reports": "reports",
        "data.kind": "own",
        "data.name": "Synthetic",
        "data.path": str(source),
        "methods": ["simclr"],
        "seeds": [0],
    }
    params |= TINY_SETTINGS | get_tiny_supervised_params() | (changes or {})
    (directory / "params.yaml").write_text(yaml.safe_dump(params))
    return StudyConfig.load(directory / "params.yaml")
