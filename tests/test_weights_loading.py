"""The sources that `model.weights` accepts, and those that it rejects."""

import pytest
import safetensors.torch
import torch

from rcl_core import RclError
from rcl_core.config import resolve_settings
from rcl_core.models.weights import create_timm_model
from tests.helpers import TINY_SETTINGS


def load_initial_state_dict(weights):
    settings = resolve_settings(TINY_SETTINGS, {"model.weights": str(weights)})
    return create_timm_model(settings.model).state_dict()


@pytest.fixture
def state_dict(finished_run):
    return safetensors.torch.load_file(finished_run / "model.safetensors")


def test_run_directory_weights_file_and_checkpoint_give_the_same_weights(finished_run, state_dict):
    checkpoint_paths = list(finished_run.glob("checkpoints/*.pt"))
    assert checkpoint_paths
    for weights in (finished_run, finished_run / "model.safetensors", *checkpoint_paths):
        torch.testing.assert_close(load_initial_state_dict(weights), state_dict, rtol=0, atol=0)


def test_moco_checkpoint_loads_the_student(state_dict, tmp_path):
    tensors = {f"module.momentum_encoder.{key}": torch.zeros_like(value) for key, value in state_dict.items()}
    tensors |= {f"module.base_encoder.{key}": value for key, value in state_dict.items()}
    tensors |= {"module.base_encoder.head.0.weight": torch.ones(2), "module.predictor.0.weight": torch.ones(2)}
    torch.save({"epoch": 3, "state_dict": tensors}, tmp_path / "moco.pth.tar")
    torch.testing.assert_close(load_initial_state_dict(tmp_path / "moco.pth.tar"), state_dict, rtol=0, atol=0)


def test_missing_tensors_are_rejected(state_dict, tmp_path):
    torch.save({key: value for key, value in state_dict.items() if "blocks.1." not in key}, tmp_path / "weights.pt")
    with pytest.raises(RclError, match=r"missing: blocks\.1\."):
        load_initial_state_dict(tmp_path / "weights.pt")


def test_unexpected_tensors_are_rejected(state_dict, tmp_path):
    torch.save(state_dict | {"blocks.2.norm1.bias": torch.ones(16)}, tmp_path / "weights.pt")
    with pytest.raises(RclError, match=r"unexpected: blocks\.2\."):
        load_initial_state_dict(tmp_path / "weights.pt")


@pytest.mark.parametrize(
    ("name", "message"), [("absent.pt", "no weights file"), ("absent", "no run in"), ("", "not a finished run")]
)
def test_path_without_weights_is_rejected(tmp_path, name, message):
    with pytest.raises(RclError, match=message):
        load_initial_state_dict(tmp_path / name)


def test_misspelled_timm_name_gets_a_suggestion():
    with pytest.raises(RclError, match="Did you mean 'vit_small_patch16_224'"):
        load_initial_state_dict("vit_smal_patch16_224")


def test_pickled_objects_are_not_executed(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    torch.save({"model": FileCreator()}, tmp_path / "object.pt")
    with pytest.raises(RclError, match="never executed"):
        load_initial_state_dict(tmp_path / "object.pt")
    assert not (tmp_path / "marker").exists()
