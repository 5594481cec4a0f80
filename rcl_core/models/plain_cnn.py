"""A four-layer CNN for small images on a CPU. Importing this module registers its three widths with timm."""

from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import ClassifierHead
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn


class PlainCnn(nn.Module):
    """3 x 3 convolutions of 1, 2, 4 and 16 times `width` channels, with BatchNorm and ReLU, and then global pooling.

    The first three are max-pooled before BatchNorm, which therefore processes a quarter of the values. The methods
    are those that timm expects of a model.
    """

    def __init__(self, width: int, in_chans: int = 3, num_classes: int = 0, global_pool: str = "avg") -> None:
        super().__init__()
        self.in_chans = in_chans
        self.num_classes = num_classes
        self.num_features = self.head_hidden_size = 16 * width
        self.stages = nn.Sequential(
            _create_stage(in_chans, width, nn.MaxPool2d(2)),
            _create_stage(width, 2 * width, nn.MaxPool2d(2)),
            _create_stage(2 * width, 4 * width, nn.MaxPool2d(2)),
            _create_stage(4 * width, self.num_features, nn.Identity()),
        )
        self.head = ClassifierHead(self.num_features, num_classes, pool_type=global_pool)

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        """Return the pattern of the layers for layer-wise learning-rate decay."""
        return {"blocks": r"^stages\.(\d+)"}

    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        self.head.reset(num_classes, global_pool)

    def forward_features(self, images: Tensor) -> Tensor:
        """Map (n, in_chans, height, width) to (n, num_features, height / 8, width / 8)."""
        return self.stages(images)

    def forward_head(self, feature_maps: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(feature_maps, pre_logits=pre_logits)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


def _create_stage(input_channels: int, output_channels: int, pooling: nn.Module) -> nn.Module:
    convolution = nn.Conv2d(input_channels, output_channels, 3, padding=1, bias=False)
    return nn.Sequential(convolution, pooling, nn.BatchNorm2d(output_channels), nn.ReLU(inplace=True))


_DEFAULT_CONFIG = {
    "input_size": (3, 32, 32),
    "crop_pct": 1.0,
    "mean": IMAGENET_DEFAULT_MEAN,
    "std": IMAGENET_DEFAULT_STD,
    "first_conv": "stages.0.0",
    "classifier": "head.fc",
}
default_cfgs = generate_default_cfgs({f"rcl_plain{width}": _DEFAULT_CONFIG for width in (16, 32, 64)})  # timm reads it


@register_model
def rcl_plain16(pretrained: bool = False, **model_args: Any) -> nn.Module:
    return build_model_with_cfg(PlainCnn, "rcl_plain16", pretrained, width=16, **model_args)


@register_model
def rcl_plain32(pretrained: bool = False, **model_args: Any) -> nn.Module:
    return build_model_with_cfg(PlainCnn, "rcl_plain32", pretrained, width=32, **model_args)


@register_model
def rcl_plain64(pretrained: bool = False, **model_args: Any) -> nn.Module:
    return build_model_with_cfg(PlainCnn, "rcl_plain64", pretrained, width=64, **model_args)
