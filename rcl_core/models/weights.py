"""Creates, loads and exports timm models. Weights that cannot be loaded completely raise an RclError."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import PatchEmbed, build_sincos2d_pos_embed
from timm.models import parse_model_name, split_model_name_tag
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from rcl_core.config import WEIGHT_FILE_SUFFIXES
from rcl_core.config_sections import ModelConfig
from rcl_core.errors import RclError, format_unknown_name_error
from rcl_core.file_io import atomic_write, read_json, write_json
from rcl_core.models import plain_cnn  # noqa: F401 (it registers its models with timm)
from rcl_core.models.inputs import (
    DECODING_KEY,
    check_patch_size,
    get_preprocessing,
    read_decoding_options,
    set_preprocessing,
)
from rcl_core.models.vit_blocks import list_attention_head_counts
from rcl_core.models.weights_file import load_weights_file
from rcl_core.run_directory import WEIGHTS_FILE


def create_timm_model(config: ModelConfig) -> Any:
    """Return the model that training starts from. A plain ViT's position embeddings are frozen, unless random."""
    is_bare_file = config.weights is not None and config.weights.endswith(WEIGHT_FILE_SUFFIXES)
    if is_bare_file and config.architecture:
        raise RclError(
            f"model.weights={config.weights} is a bare state dict, which only a preset's ViT can load. With "
            f"model.architecture={config.architecture}, give a run, a timm model's directory or a timm name."
        )
    if is_bare_file or not config.backbone_name:
        model = _create_random_vit(config)
        if config.weights:
            load_weights_file(model, Path(config.weights).expanduser())
    else:
        model = _create_named_model(config)
        if config.drop_path and not is_plain_vit(model):  # ViTBackbone has its own stochastic depth
            with suppress(RclError):  # architectures without stochastic depth reject the argument
                model = _create_named_model(config, drop_path_rate=config.drop_path)
    set_preprocessing(model, config.preprocessing)
    if is_plain_vit(model) and (config.weights or not config.architecture):
        model.pos_embed.requires_grad_(False)
    return model


def _create_named_model(config: ModelConfig, **model_args: Any) -> Any:
    """Load `config.weights`, or else initialize `config.architecture`, in eval mode and without a classifier."""
    if not config.weights:
        return _create_random_model(str(config.architecture), config.image_size, **model_args)
    model: Any = load_model(config.weights, **model_args)
    architecture = model.pretrained_cfg["architecture"]
    if config.architecture != architecture and (config.architecture or not is_plain_vit(model)):
        raise RclError(
            f"model.weights={config.weights} requires model.architecture={architecture}, got {config.architecture}."
        )
    return model


def _create_random_model(architecture: str, image_size: int, **model_args: Any) -> Any:
    if "." in architecture or ":" in architecture:
        raise RclError(f"model.architecture={architecture} names weights. Set model.weights={architecture} instead.")
    if not timm.is_model(architecture):
        raise RclError(format_unknown_name_error("model.architecture", architecture, timm.list_models()))
    if getattr(timm.get_pretrained_cfg(architecture), "fixed_input_size", False):
        model_args["img_size"] = image_size
    overlay = {"input_size": (3, image_size, image_size), "test_input_size": None}
    try:
        model: Any = timm.create_model(architecture, num_classes=0, pretrained_cfg_overlay=overlay, **model_args)
    except Exception as error:  # the architectures share no exception class
        raise RclError(f"Could not create {architecture} with model.image_size={image_size}: {error}") from error
    if is_plain_vit(model):
        check_patch_size(model, image_size)
    return model.eval()


def _create_random_vit(config: ModelConfig) -> VisionTransformer:
    """Return a ViT with Xavier-uniform weights and 2D sine-cosine position embeddings."""
    vit = timm.create_model(
        "vit_small_patch16_224",  # selects only the class: the arguments replace every dimension
        img_size=config.image_size,
        patch_size=config.patch,
        embed_dim=config.width,
        depth=config.depth,
        num_heads=config.heads,
        num_classes=0,
        init_values=config.layer_scale,
    )
    vit.pretrained_cfg = {
        "architecture": vit.pretrained_cfg["architecture"],
        "first_conv": "patch_embed.proj",
        "classifier": "head",
        "input_size": (3, config.image_size, config.image_size),
        "fixed_input_size": True,
        "mean": IMAGENET_DEFAULT_MEAN,
        "std": IMAGENET_DEFAULT_STD,
    }
    with torch.no_grad():
        for name, layer in vit.named_modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                matrix_count = 3 if name.endswith("qkv") else 1  # q, k and v are initialized as separate matrices
                for matrix in layer.weight.flatten(1).chunk(matrix_count):
                    nn.init.xavier_uniform_(matrix)
                nn.init.zeros_(layer.get_parameter("bias"))
        vit.pos_embed.zero_()
        vit.pos_embed[0, 1:] = build_sincos2d_pos_embed(vit.patch_embed.grid_size, config.width)
    return vit


def is_plain_vit(model: Any) -> bool:
    """Return whether ViTBackbone can run `model`. Subclasses are excluded: they may embed or pool differently."""
    if type(model) is not VisionTransformer or type(model.patch_embed) is not PatchEmbed:
        return False
    patch_height, patch_width = model.patch_embed.patch_size
    return model.pos_embed is not None and patch_height == patch_width


def infer_model_settings(weights: str, max_image_size: int = 224, names_architecture: bool = False) -> dict[str, Any]:
    """Return the preset and the `model.*` settings that `weights`, a run or a timm model, determine.

    A bare weights file records no configuration, so its result is empty. A plain ViT is described by its shape,
    unless `names_architecture`, and any other model by `model.architecture`.
    """
    if weights.endswith(WEIGHT_FILE_SUFFIXES):
        return {}
    model: Any = load_model(weights)
    model_settings: dict[str, Any] = {"image_size": _infer_image_size(model, max_image_size)}
    if names_architecture or not is_plain_vit(model):
        model_settings["architecture"] = model.pretrained_cfg["architecture"]
    else:
        model_settings |= {
            "patch": model.patch_embed.patch_size[0],
            "width": model.embed_dim,
            "depth": len(model.blocks),
            "heads": list_attention_head_counts(model)[0],
        }
    return {"preset": "continued", "model": model_settings}


def _infer_image_size(model: Any, max_image_size: int) -> int:
    """Return the model's input size, reduced to `max_image_size` if it is a plain ViT or accepts any size."""
    if is_plain_vit(model):
        patch_size = model.patch_embed.patch_size[0]
        patches_per_side = min(model.patch_embed.img_size[0], max_image_size) // patch_size
        return patches_per_side * patch_size
    image_size = get_preprocessing(model).image_size
    return image_size if model.pretrained_cfg.get("fixed_input_size") else min(image_size, max_image_size)


def load_model(name: str | Path, **model_args: Any) -> nn.Module:
    """Return the model of `load_classifier` without its classifier."""
    model: Any = load_classifier(name, **model_args)
    model.reset_classifier(0)
    return model


def load_classifier(name: str | Path, **model_args: Any) -> nn.Module:
    """Return a timm model with its weights, in eval mode. `name` is a directory, a timm name or "hf-hub:REPOSITORY"."""
    directory = Path(str(name).removeprefix("local-dir:")).expanduser()
    if directory.is_dir():
        if not (directory / "config.json").exists():
            raise RclError(f"{directory} has no config.json: it is not a finished run or a timm model.")
        model = _create_pretrained_model(f"local-dir:{directory}", **model_args)
        setattr(model, DECODING_KEY, read_decoding_options(directory))
        return model
    if not str(name).startswith(("hf-hub:", "hf_hub:")):
        if isinstance(name, Path) or "/" in name:
            raise RclError(f"There is no run in {directory}.")
        _check_timm_model_name(name)
    return _create_pretrained_model(str(name), **model_args)


def _check_timm_model_name(name: str) -> None:
    _, tagged_name = parse_model_name(name)
    architecture, _ = split_model_name_tag(tagged_name)
    if not timm.is_model(architecture):
        raise RclError(format_unknown_name_error("run or timm model", name, timm.list_models()))


def _create_pretrained_model(name: str, **model_args: Any) -> nn.Module:
    try:
        return timm.create_model(name, pretrained=True, **model_args).eval()
    except Exception as error:  # timm, the hub client and the file formats share no exception class
        raise RclError(f"Could not load the weights of {name}: {error}") from error


def export_timm_model(model: nn.Module, directory: Path) -> None:
    """Write the files that `timm.create_model("local-dir:DIRECTORY", pretrained=True)` reads.

    The weights are written last, so their presence marks a complete export.
    """
    config = _get_timm_config(model) | {DECODING_KEY: getattr(model, DECODING_KEY, {})}
    write_json(directory / "config.json", config)
    tensors = {key: tensor.cpu().contiguous() for key, tensor in model.state_dict().items()}
    with atomic_write(directory / WEIGHTS_FILE) as weights_file:
        weights_file.write(safetensors.torch.save(tensors))


def _get_timm_config(model: nn.Module) -> dict[str, Any]:
    """Return the content of timm's config.json. Its public writer, `push_to_hf_hub`, also uploads the model."""
    from timm.models._hub import save_config_for_hf  # private API

    with tempfile.NamedTemporaryFile() as config_file:
        save_config_for_hf(model, config_file.name)
        return read_json(Path(config_file.name))
