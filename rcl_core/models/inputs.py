"""The preprocessing of a timm model.

Geometry and normalization are stored in timm's `pretrained_cfg`, and the decoding options under DECODING_KEY.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from timm.data import resolve_model_data_config
from torch import Tensor, nn

from rcl_core.config import PAPER_PREPROCESSING
from rcl_core.errors import RclError
from rcl_core.file_io import read_json
from rcl_core.preprocessing import Preprocessing

DECODING_KEY = "rcl_decoding"  # a key of config.json, which timm ignores, and an attribute of the loaded model
_DECODING_FIELDS = ("intensity_range", "color_management")


class InputNormalization(nn.Module):
    """Normalizes (n, 1 or 3, height, width) in [0, 1] with a timm model's mean and std. The result has 3 channels."""

    mean: Tensor  # (3, 1, 1)
    std: Tensor  # (3, 1, 1)

    def __init__(self, model: Any) -> None:
        super().__init__()
        for name in ("mean", "std"):
            values = torch.tensor(model.pretrained_cfg[name]).view(-1, 1, 1)
            self.register_buffer(name, values, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean).div_(self.std)


def get_preprocessing(model: nn.Module) -> Preprocessing:
    """Return the preprocessing that is stored with `model`."""
    config = resolve_model_data_config(model)
    preprocessing = Preprocessing(
        image_size=config["input_size"][-1],
        crop_mode=config["crop_mode"],
        crop_pct=config["crop_pct"],
        border_color=tuple(round(255 * value) for value in config["mean"]),
        interpolation=config["interpolation"],
    )
    return replace(preprocessing, **getattr(model, DECODING_KEY, {}))


def set_preprocessing(model: Any, preprocessing: Preprocessing) -> None:
    """Store `preprocessing` with `model`, and resize the position embeddings if the input size changes."""
    image_size = preprocessing.image_size
    if model.pretrained_cfg.get("fixed_input_size") and get_preprocessing(model).image_size != image_size:
        _resize_input(model, image_size)
    model.pretrained_cfg = model.pretrained_cfg | {
        "input_size": (3, image_size, image_size),
        "test_input_size": None,
        "crop_pct": preprocessing.crop_pct,
        "test_crop_pct": None,
        "crop_mode": preprocessing.crop_mode,
        "interpolation": preprocessing.interpolation,
    }
    setattr(model, DECODING_KEY, {name: getattr(preprocessing, name) for name in _DECODING_FIELDS})


def override_preprocessing(model: nn.Module, overrides: dict[str, Any]) -> None:
    """Replace fields of the model's preprocessing. An explicit "squash" or "border" crops nothing."""
    if overrides.get("crop_mode") in ("squash", "border"):
        overrides = overrides | {"crop_pct": 1.0}
    set_preprocessing(model, replace(get_preprocessing(model), **overrides))


def _resize_input(model: Any, image_size: int) -> None:
    name = model.pretrained_cfg["architecture"]
    if not hasattr(model, "set_input_size"):
        fixed_size = get_preprocessing(model).image_size
        raise RclError(f"{name} accepts only model.image_size={fixed_size}, got {image_size}.")
    check_patch_size(model, image_size)
    model.set_input_size(img_size=(image_size, image_size))


def check_patch_size(model: Any, image_size: int) -> None:
    """Raise an RclError if `model` has patches that do not tile `image_size` pixels."""
    name = model.pretrained_cfg["architecture"]
    patch_embed = getattr(model, "patch_embed", None)
    patch_size = getattr(patch_embed, "patch_size", (1,))[0]
    if image_size % patch_size:
        raise RclError(f"model.image_size {image_size} is not a multiple of {name}'s patch size, {patch_size}.")


def read_decoding_options(directory: Path) -> dict[str, Any]:
    """Return the fields of Preprocessing that `directory/config.json` stores outside timm's `pretrained_cfg`."""
    options = read_json(directory / "config.json").get(DECODING_KEY)
    if options:
        return {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
    # Runs and classifiers of format 1 may lack the key. They were bicubic, whatever their timm config says.
    is_run = (directory / "run.json").exists()
    is_classifier_backbone = (directory.resolve().parent / "classifier.safetensors").exists()
    if is_run or is_classifier_backbone:
        return {name: PAPER_PREPROCESSING[f"model.{name}"] for name in _DECODING_FIELDS} | {"interpolation": "bicubic"}
    return {}
