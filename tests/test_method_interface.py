"""`create_method`, the defaults of `Method`, and what the built-in methods declare about themselves."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from rcl_core import Method, RclError, pretrain
from rcl_core.config import OPTIONAL_SETTINGS, Settings, resolve_settings
from rcl_core.methods.base import MomentumMethod, create_method
from rcl_core.registry import get_method_spec, list_method_names
from rcl_core.schema import ConfigModel
from rcl_core.training.hardware import choose_chunking
from rcl_core.training.trainer import Trainer
from tests.helpers import CPU_CONTEXT, TINY_SETTINGS

BUILTIN_METHODS = [name for name in list_method_names() if get_method_spec(name).is_builtin]


def create_tiny_method(name):
    return create_method(resolve_settings(TINY_SETTINGS, {"method": name}))


def test_methods_have_the_same_initial_weights():
    rcl, mocov3, simclr = (create_tiny_method(name).state_dict() for name in ("rcl", "mocov3", "simclr"))
    torch.testing.assert_close(mocov3, rcl, rtol=0, atol=0)
    torch.testing.assert_close(simclr, {key: rcl[key] for key in simclr}, rtol=0, atol=0)


def test_create_method_preserves_the_global_rng_state():
    rng_state = torch.get_rng_state()
    create_tiny_method("rcl")
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("method_class", [torch.nn.Linear, "math:sqrt"])
def test_method_class_must_subclass_method(method_class):
    settings = resolve_settings(TINY_SETTINGS)
    spec = replace(settings.method_spec, method_class=method_class)
    with (
        mock.patch.object(Settings, "method_spec", spec),
        pytest.raises(RclError, match=r"method=rcl must be a subclass of rcl_core\.Method, got .*(Linear|sqrt)"),
    ):
        create_method(settings)


def test_method_without_a_loss_names_the_hook_to_override():
    method = Method(resolve_settings(TINY_SETTINGS))
    with pytest.raises(RclError, match="Override compute_window_loss"):
        method.compute_window_loss({"student": torch.zeros(16, 2, 16)})


def test_teacher_moves_toward_the_student():
    method = create_tiny_method("rcl")
    method.backbone.get_timm_model().norm.weight.data += 1
    method.update_teacher(0.9)
    torch.testing.assert_close(method.teacher_backbone.get_timm_model().norm.weight, torch.full((16,), 1.1))


@pytest.fixture(scope="module")
def finetuned_run(photos, tmp_path_factory):
    settings = TINY_SETTINGS | {"method": "finetune", "train.steps": 1}
    return pretrain(photos, tmp_path_factory.mktemp("finetuned") / "run", settings)


@pytest.mark.parametrize("name", BUILTIN_METHODS)
def test_optional_settings_are_those_that_the_method_reads(name, images, finetuned_run):
    # train.chunk is set because the memory estimate reads the heads' dimensions for every method.
    overrides = {"method": name, "train.chunk": 16}
    if get_method_spec(name).kind == "second_stage":
        overrides["model.weights"] = str(finetuned_run)
    settings = resolve_settings(TINY_SETTINGS, overrides)
    section_names = {type(value): section for section, value in settings if isinstance(value, ConfigModel)}
    accessed_keys = set()

    def record_access(config, attribute):
        accessed_keys.add(f"{section_names.get(type(config))}.{attribute}")
        return object.__getattribute__(config, attribute)

    with mock.patch.object(ConfigModel, "__getattribute__", record_access):
        trainer = Trainer(images, settings, CPU_CONTEXT)
        trainer.step()
    if not isinstance(trainer.method, MomentumMethod):  # the trainer passes it to every method's update_teacher
        accessed_keys.discard("objective.momentum")
    assert accessed_keys & set(OPTIONAL_SETTINGS) == set(settings.method_spec.optional_settings)


@pytest.mark.parametrize(("name", "expected"), [("rcl", 63), ("dinov2", 36), ("mae", 334)])
def test_automatic_cpu_chunk_size_is_stable(name, expected):
    """The chunk size affects rounding, so stored results depend on it."""
    method = create_method(resolve_settings({"method": name, "train.window": 1000}))
    assert choose_chunking(method, CPU_CONTEXT, bf16=False).size == expected
