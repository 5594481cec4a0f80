"""Loads a ViT from a bare state dict: timm's, MoCo v3's, MAE's or a checkpoint of this package."""

import pickle
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from rcl_core.errors import RclError, format_truncated_list

_STATE_DICT_KEYS = ("state_dict", "model")  # where a training checkpoint nests its state dict
_STUDENT_PREFIXES = ("base_encoder.", "backbone.vit.")
_IGNORED_PREFIXES = ("head.", "decoder", "mask_token")


def load_weights_file(vit: nn.Module, path: Path) -> None:
    """Load every tensor of `vit` from `path`. Raise an RclError if any is missing, unexpected or of another shape."""
    state_dict = _extract_vit_state_dict(_read_state_dict(path), path)
    expected = vit.state_dict()
    shared_keys = [key for key in expected if key in state_dict]
    mismatches = {
        "missing": [key for key in expected if key not in state_dict],
        "unexpected": [key for key in state_dict if key not in expected],
        "of another shape": [key for key in shared_keys if state_dict[key].shape != expected[key].shape],
    }
    details = [f"{kind}: {format_truncated_list(keys, 3)}" for kind, keys in mismatches.items() if keys]
    if details:
        raise RclError(
            f"model.weights={path} does not match the model that `preset` and `model.*` describe. "
            f"Tensors {'; '.join(details)}."
        )
    vit.load_state_dict(state_dict)


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise RclError(f"There is no weights file {path}.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, OSError) as error:
        raise RclError(
            f"model.weights={path} is corrupt or contains pickled objects, which are never executed. "
            "Save only the state dict, as safetensors."
        ) from error
    if not isinstance(content, dict):
        raise RclError(f"model.weights={path} must contain a state dict, got {type(content).__name__}.")
    for key in _STATE_DICT_KEYS:
        if key in content:
            return content[key]
    return content


def _extract_vit_state_dict(state_dict: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Return the tensors of the only ViT, or of the student, by timm's keys and without heads or decoder."""
    vit_prefixes = [key.removesuffix("cls_token") for key in state_dict if str(key).endswith("cls_token")]
    student_prefixes = [prefix for prefix in vit_prefixes if prefix.removeprefix("module.") in _STUDENT_PREFIXES]
    prefixes = student_prefixes or vit_prefixes
    if len(prefixes) != 1:
        raise RclError(
            f"model.weights={path} must contain exactly 1 ViT with a cls_token, got {len(prefixes)}: "
            f"{format_truncated_list(prefixes)}"
        )
    prefix = prefixes[0]
    tensors = {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}
    return {key: tensor for key, tensor in tensors.items() if not key.startswith(_IGNORED_PREFIXES)}
