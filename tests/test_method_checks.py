"""The mistakes that the author of a method or a callback makes are named before training."""

import pytest
import torch
from torch.nn import functional as F

from rcl_core import Callback, MethodSpec, RclError, pretrain, register_method, registry
from rcl_core.config import resolve_settings
from rcl_core.methods.simclr import SimClr
from rcl_core.training.method_checks import check_method
from rcl_core.training.trainer import Trainer
from tests.helpers import CPU_CONTEXT, TINY_SETTINGS


def transform_student(transform):
    def forward_student(self, batch, rng):
        return transform(SimClr.forward_student(self, batch, rng)["student"], rng)

    return {"forward_student": forward_student}


def transform_loss(transform):
    def compute_window_loss(self, features):
        return transform(SimClr.compute_window_loss(self, features)[0])

    return {"compute_window_loss": compute_window_loss}


MISTAKES = {
    "dropout": (transform_student(lambda x, _: {"student": F.dropout(x)}), "depends on the chunk"),
    "batch statistics": (transform_student(lambda x, _: {"student": x - x.mean(dim=0)}), "depends on the chunk"),
    "bare tensor": (transform_student(lambda x, _: x), "forward_student must return a dict"),
    "random loss": (transform_loss(lambda loss: (loss * torch.rand(()), {})), "global generator"),
    "no scalars": (transform_loss(lambda loss: loss), r"got a tensor of shape \(\)"),
    "vector loss": (transform_loss(lambda loss: (loss.expand(3), {})), r"shape \(3,\)"),
    "float scalar": (transform_loss(lambda loss: (loss, {"value": 1.5})), r"'value': 1\.5"),
    "no teacher scalars": ({"update_teacher": lambda self, momentum: None}, "update_teacher must return a dict"),
    "misspelled hook": ({"foward_student": lambda self: None}, "Did you mean 'forward_student'"),
}


@pytest.mark.parametrize(("hooks", "message"), MISTAKES.values(), ids=MISTAKES)
def test_mistake_in_a_method_is_named(images, monkeypatch, hooks, message):
    monkeypatch.setattr(registry, "_external_specs", {})
    register_method(MethodSpec("mistaken", type("Mistaken", (SimClr,), hooks)))
    with pytest.raises(RclError, match=message):
        Trainer(images, resolve_settings(TINY_SETTINGS, {"method": "mistaken"}), CPU_CONTEXT)


@pytest.mark.parametrize("method", [*registry.list_method_names("pretraining", "finetuning", "scratch"), "crt"])
def test_builtin_method_passes_the_check(images, method):
    trainer = Trainer(images, resolve_settings(TINY_SETTINGS, {"method": method}), CPU_CONTEXT)
    expected = {name: tensor.clone() for name, tensor in trainer.method.state_dict().items()}
    check_method(trainer.method, trainer.gradient.stream, CPU_CONTEXT.device)
    torch.testing.assert_close(trainer.method.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"on_batch_end": lambda self, output: None}, "Unknown hook of Mistaken 'on_batch_end'"),
        ({"on_step_end": lambda self, output: torch.ones(())}, "must return a dict"),
    ],
)
def test_mistake_in_a_callback_is_named(photos, tmp_path, hooks, message):
    with pytest.raises(RclError, match=message):
        pretrain(photos, tmp_path, TINY_SETTINGS, callbacks=[type("Mistaken", (Callback,), hooks)()])
