"""The step's contract with a method, and the weight-decay schedule."""

import copy

import pytest
import torch

from rcl_core import RclError
from rcl_core.config import resolve_settings
from rcl_core.training.trainer import Trainer
from tests.helpers import CPU_CONTEXT, TINY_SETTINGS

RISING_WEIGHT_DECAY = {"train.weight_decay": 0, "train.last_weight_decay": 0.4}


def create_trainer(images, method="simclr", overrides=None):
    settings = resolve_settings(TINY_SETTINGS, {"method": method, "train.chunk": 5}, overrides or {})
    return Trainer(images, settings, CPU_CONTEXT)


def add_student_feature(method, key, compute_feature):
    """Make `forward_student` also return `compute_feature(student_features, rng)` under `key`."""
    original_forward = method.forward_student

    def forward_with_feature(batch, rng):
        features = original_forward(batch, rng)
        return features | {key: compute_feature(features["student"], rng)}

    method.forward_student = forward_with_feature


def test_integer_features_keep_their_dtype(images):
    trainer = create_trainer(images)
    offset = 2**40  # float32 cannot represent consecutive integers of this size
    add_student_feature(trainer.method, "row", lambda _, rng: offset + torch.tensor(rng.rows))
    torch.testing.assert_close(trainer.step().features["row"], offset + torch.arange(16))


def test_bf16_features_are_converted_to_float32(images):
    trainer = create_trainer(images)
    add_student_feature(trainer.method, "rounded", lambda student, _: student.detach().bfloat16())
    assert trainer.step().features["rounded"].dtype == torch.float32


def test_feature_with_wrong_row_count_is_named(images):
    trainer = create_trainer(images)
    add_student_feature(trainer.method, "mean", lambda student, _: student.mean(dim=0))
    with pytest.raises(RclError, match=r"'mean' must have one row for each of the chunk's 5 images, got shape \(2, 16"):
        trainer.step()


def test_unused_feature_is_named(images):
    trainer = create_trainer(images)
    add_student_feature(trainer.method, "unused", lambda student, _: 2 * student)
    with pytest.raises(RclError, match=r"features of method=simclr received no gradient: unused\."):
        trainer.step()


def test_detached_loss_names_its_features(images):
    trainer = create_trainer(images)
    trainer.method.compute_window_loss = lambda features: (features["student"].detach().mean(), {})
    with pytest.raises(RclError, match=r"received no gradient: student\."):
        trainer.step()


@pytest.mark.parametrize("method", ["simclr", "finetune"])
def test_unused_parameter_is_named(images, method):
    trainer = create_trainer(images, method)
    trainer.method.unused = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(RclError, match=rf"parameters of method={method} received no gradient: unused\."):
        trainer.step()


def get_weight_decays(trainer):
    return [group["weight_decay"] for group in trainer.optimizer.param_groups]


@pytest.mark.parametrize("method", ["simclr", "finetune", "linear"])
def test_weight_decay_schedule_can_start_at_zero(images, method):
    trainer = create_trainer(images, method, RISING_WEIGHT_DECAY)
    trainer.step()
    assert not any(get_weight_decays(trainer))

    resumed = create_trainer(images, method, RISING_WEIGHT_DECAY)
    resumed.load_state_dict(copy.deepcopy(trainer.state_dict()))  # every stored group has weight_decay=0
    for _ in range(3):
        resumed.step()  # the last is at the midpoint of the schedule
    expected = get_weight_decays(create_trainer(images, method, {"train.weight_decay": 0.2}))
    assert set(expected) == {0, 0.2}
    assert get_weight_decays(resumed) == pytest.approx(expected)
