"""Creates the Backbone for a configuration or for a loaded timm model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from rcl_core.config import Settings, check_vit_shape_settings, get_default_value
from rcl_core.errors import RclError
from rcl_core.models.backbone import Backbone, TimmBackbone, TrainingBackbone
from rcl_core.models.batch_norm import DEFAULT_GROUP_SIZE, list_batch_norm_layers
from rcl_core.models.inputs import get_preprocessing
from rcl_core.models.timm_training import TimmTrainingBackbone
from rcl_core.models.vit import ViTBackbone
from rcl_core.models.weights import create_timm_model, is_plain_vit


@contextmanager
def seed_initialization(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator, which initializes parameters, and restore its state afterward."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def create_backbone(settings: Settings) -> TrainingBackbone:
    """Return the backbone to train. Unless `model.weights` is set, torch's global generator initializes it."""
    check_vit_shape_settings(settings)
    model = create_timm_model(settings.model)
    norm_group_size = _resolve_norm_group_size(settings, model)
    if is_plain_vit(model):
        return ViTBackbone(model, settings.augment.mask, settings.model.drop_path)

    reason = (
        f"{settings.model.backbone_name} is not a plain timm VisionTransformer, with square patches and absolute "
        "position embeddings"
    )
    if settings.method_spec.needs_patch_tokens:
        raise RclError(f"method={settings.method} needs patch tokens, but {reason}.")
    if settings.augment.mask:
        raise RclError(f"augment.mask={settings.augment.mask} drops patch tokens, but {reason}. Remove the setting.")
    backbone = TimmTrainingBackbone(model, norm_group_size, has_drop_path=settings.model.drop_path > 0)
    if not backbone.drop_paths and settings.model.drop_path not in (0, get_default_value(settings, "model.drop_path")):
        raise RclError(
            f"model.drop_path={settings.model.drop_path} has no effect, because {settings.model.backbone_name} has no "
            "stochastic depth. Remove it."
        )
    return backbone


def _resolve_norm_group_size(settings: Settings, model: nn.Module) -> int | None:
    """Return the size of a BatchNorm group, or None if `model` has no BatchNorm or its statistics are frozen."""
    config = settings.model
    if not list_batch_norm_layers(model):
        if config.norm_group_size or config.norm_statistics:
            raise RclError(
                "model.norm_group_size and model.norm_statistics have no effect, because "
                f"{config.backbone_name or settings.preset} has no BatchNorm. Remove them."
            )
        return None
    if config.norm_statistics != "frozen":
        return config.norm_group_size or DEFAULT_GROUP_SIZE
    if config.norm_group_size:
        raise RclError(
            f"model.norm_group_size={config.norm_group_size} has no effect, because the BatchNorm statistics of "
            f"{config.backbone_name} are frozen. Remove one of the settings."
        )
    return None


def create_initial_model(settings: Settings) -> nn.Module:
    """Return the timm model that training with `settings` starts from, with the same weights."""
    with seed_initialization(settings.seed):
        return create_backbone(settings).get_timm_model()


def wrap_timm_model(model: Any) -> Backbone:
    """Return a Backbone for evaluating `model`: the faster ViTBackbone where it applies, and otherwise TimmBackbone."""
    image_size = get_preprocessing(model).image_size
    if is_plain_vit(model) and model.patch_embed.img_size == (image_size, image_size):
        return ViTBackbone(model)
    return TimmBackbone(model)
