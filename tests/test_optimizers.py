"""train.optimizer: validation, schedules, checkpoints, and Muon's parameter routing, scale and precision."""

import io
from unittest import mock

import pytest
import timm
import torch
from torch.nn.utils import parameters_to_vector
from torch.overrides import TorchFunctionMode

from rcl_core import RclError, pretrain
from rcl_core.config import resolve_settings
from rcl_core.models.backbone import TimmBackbone
from rcl_core.run_directory import WEIGHTS_FILE
from rcl_core.training.launcher import launch_processes
from rcl_core.training.muon import list_hidden_weights
from rcl_core.training.optimizers import check_optimizer_name, list_optimizer_names
from rcl_core.training.trainer import Trainer
from tests.helpers import CPU_CONTEXT, TINY_SETTINGS, interrupt_at_step

MUON_NAMES = ("muon", "nmuon", "adamuon", "nadamuon")


def create_trainer(images, optimizer, overrides=None, context=CPU_CONTEXT):
    base_overrides = {"method": "simclr", "train.optimizer": optimizer, "train.lr": 0.02}
    return Trainer(images, resolve_settings(TINY_SETTINGS, base_overrides, overrides or {}), context)


def take_steps(trainer, step_count):
    """Return the flattened parameters after `step_count` more steps."""
    for _ in range(step_count):
        trainer.step()
    return parameters_to_vector(trainer.method.parameters()).detach()


def test_common_optimizers_are_valid():
    assert {"adamw", "sgd", "lamb", "lars", "lion", *MUON_NAMES} <= set(list_optimizer_names())


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("moun", "Unknown train.optimizer 'moun'. Did you mean 'muon'"),
        ("lookahead_adamw", "Unknown train.optimizer"),
        ("", "Unknown train.optimizer"),
        ("adahessian", "second-order gradients"),
        ("kronw", "global generator"),
        ("fusedlamb", "the package apex"),
        ("bnbadam8bit", "the package bitsandbytes"),
    ],
)
def test_invalid_optimizer_is_rejected_with_the_cause(name, expected_message):
    with (
        mock.patch.dict("sys.modules", apex=None, bitsandbytes=None),
        pytest.raises(RclError, match=expected_message),
    ):
        check_optimizer_name(name)


def test_trainer_rejects_invalid_optimizer(images):
    with pytest.raises(RclError, match="second-order gradients"):
        create_trainer(images, "adahessian")


def test_learning_rate_that_the_optimizer_rejects_is_named(images):
    with pytest.raises(RclError, match=r"train\.optimizer=adamc with train\.lr=0"):
        create_trainer(images, "adamc", {"train.lr": 0})


@pytest.mark.parametrize("name", list_optimizer_names())
def test_optimizer_takes_finite_steps_and_resumes_exactly(images, name):
    overrides = {"model.depth": 1, "train.window": 4, "train.lr": 0.1}
    trainer = create_trainer(images, name, overrides)
    initial_parameters = take_steps(trainer, 0)
    take_steps(trainer, 2)
    checkpoint = io.BytesIO()
    torch.save(trainer.state_dict(), checkpoint)
    checkpoint.seek(0)
    resumed_trainer = create_trainer(images, name, overrides)
    resumed_trainer.load_state_dict(torch.load(checkpoint, weights_only=True))

    expected = take_steps(trainer, 2)
    assert expected.isfinite().all()
    assert not torch.equal(expected, initial_parameters)
    assert torch.equal(take_steps(resumed_trainer, 2), expected)


@pytest.mark.parametrize("method", ["rcl", "finetune"])
def test_adamw_equals_the_default_optimizer(images, method):
    expected = take_steps(create_trainer(images, None, {"method": method}), 3)
    assert torch.equal(take_steps(create_trainer(images, "adamw", {"method": method}), 3), expected)


def get_scheduled_values(trainer):
    """Return the learning rate and the weight decay of the second step, by parameter name."""
    take_steps(trainer, 2)
    names = {parameter: name for name, parameter in trainer.method.named_parameters()}
    groups = trainer.optimizer.param_groups
    return {names[parameter]: (group["lr"], group["weight_decay"]) for group in groups for parameter in group["params"]}


@pytest.mark.parametrize("name", ["muon", "sgd", "lamb", "lars"])
def test_layer_decay_and_weight_decay_follow_their_schedules(images, name):
    overrides = {"method": "finetune", "train.weight_decay": 0, "train.last_weight_decay": 0.4}
    expected = get_scheduled_values(create_trainer(images, None, overrides))
    assert len(set(expected.values())) > 4
    assert get_scheduled_values(create_trainer(images, name, overrides)) == expected


@pytest.mark.parametrize("method", ["rcl", "dinov2", "mae", "finetune", "linear"])
def test_muon_updates_only_the_matrices_of_the_backbone_blocks(images, method):
    trainer = create_trainer(images, "muon", {"method": method})
    take_steps(trainer, 2)
    state = trainer.optimizer.state
    parameters = {name: parameter for name, parameter in trainer.method.named_parameters() if parameter.requires_grad}
    muon_names = {name for name, parameter in parameters.items() if state[parameter]["use_muon"]}
    block_names = {name for name in parameters if name.startswith("backbone.vit.blocks.")}
    assert muon_names == {name for name in block_names if parameters[name].ndim == 2}


def test_hidden_weights_exclude_first_convolution_and_classifier():
    model = timm.create_model("resnet10t", num_classes=5)
    hidden_weights = set(list_hidden_weights(TimmBackbone(model)))
    matrices = {name: parameter for name, parameter in model.named_parameters() if parameter.ndim > 1}
    assert [name for name in matrices if matrices[name] not in hidden_weights] == ["conv1.0.weight", "fc.weight"]


def test_muon_update_has_the_typical_size_of_adamw(images):
    trainer = create_trainer(images, "muon", {"train.weight_decay": 0})
    weights = list_hidden_weights(trainer.method.backbone)
    initial_weights = [weight.detach().clone() for weight in weights]
    learning_rate = trainer.step().scalars["lr"]
    for weight, initial_weight in zip(weights, initial_weights, strict=True):
        update = (weight.detach() - initial_weight) / learning_rate
        assert 0.15 < update.square().mean().sqrt() < 0.22


class DtypeRecorder(TorchFunctionMode):
    """Records the dtype of every tensor that a torch function returns."""

    def __init__(self):
        self.dtypes = set()

    def __torch_function__(self, function, _types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor):
            self.dtypes.add(result.dtype)
        return result


@pytest.mark.parametrize("name", MUON_NAMES)
def test_muon_uses_only_float32_on_a_cpu(images, name):
    trainer = create_trainer(images, name, {"train.precision": "bf16"})
    trainer.gradient(0)
    with DtypeRecorder() as recorder:
        trainer.optimizer.step()
    assert recorder.dtypes == {torch.float32}


@pytest.mark.skipif(torch.cuda.is_available(), reason="exact only on CPUs; hide the GPU to run this")
def test_resumed_muon_run_matches_uninterrupted(photos, tmp_path):
    settings = TINY_SETTINGS | {"train.optimizer": "muon"}
    interrupt_at_step(3, photos, tmp_path / "resumed", settings)
    resumed_run = pretrain(photos, tmp_path / "resumed", settings)
    expected_run = pretrain(photos, tmp_path / "uninterrupted", settings)
    assert (resumed_run / WEIGHTS_FILE).read_bytes() == (expected_run / WEIGHTS_FILE).read_bytes()


def compute_muon_updates(context, images):
    """Return each rank's change of the hidden weights over 3 steps, as (world_size, value_count)."""
    trainer = create_trainer(images, "muon", context=context)
    weights = list_hidden_weights(trainer.method.backbone)
    initial_values = parameters_to_vector(weights).detach()
    take_steps(trainer, 3)
    update = parameters_to_vector(weights).detach() - initial_values
    return context.all_gather_rows(update[None], context.world_size)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU per process; hide the GPU to run this")
def test_muon_on_two_processes_matches_one(images):
    (expected,) = compute_muon_updates(CPU_CONTEXT, images)
    rank_0_update, rank_1_update = launch_processes(compute_muon_updates, 2, images)
    assert torch.equal(rank_0_update, rank_1_update)
    assert (rank_0_update - expected).norm() / expected.norm() < 1e-3
