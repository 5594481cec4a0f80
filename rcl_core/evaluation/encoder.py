"""Feature extractors: any timm model, or the pixels themselves as a baseline."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rcl_core.data.image_dataset import ImageDataset
from rcl_core.models.factory import wrap_timm_model
from rcl_core.models.inputs import get_preprocessing
from rcl_core.preprocessing import Preprocessing
from rcl_core.training.distributed import DistributedContext
from rcl_core.training.hardware import configure_malloc
from rcl_core.training.inference import extract_features
from rcl_core.training.launcher import launch_processes

_MAX_PIXEL_FEATURE_SIZE = 32


@dataclass(frozen=True)
class Encoder:
    """A feature extractor with the preprocessing that it expects.

    Attributes:
        module: Maps images in [0, 1], shape (batch_size, 1 or 3, size, size), to (batch_size, feature_dim).
        preprocessing: How image files are decoded, resized and cropped for `module`.
    """

    module: nn.Module
    preprocessing: Preprocessing

    @property
    def image_size(self) -> int:
        return self.preprocessing.image_size

    def extract_features(self, datasets: Mapping[str, ImageDataset], processes: int = 1) -> dict[str, Tensor]:
        """Return a CPU tensor of shape (image_count, feature_dim) for each key of `datasets`.

        The features are always computed in fp32, so that metrics do not depend on the hardware.
        """
        return launch_processes(_extract_in_process, processes, self, datasets)


def _extract_in_process(
    context: DistributedContext, encoder: Encoder, datasets: Mapping[str, ImageDataset]
) -> dict[str, Tensor]:
    configure_malloc()
    module = encoder.module.to(context.device).eval()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # cuDNN convolutions use TF32 by default
        return {
            name: extract_features(module, images, encoder.image_size, context, show_progress=True)
            for name, images in datasets.items()
        }


def create_encoder(model: nn.Module) -> Encoder:
    """Return the Encoder of a timm `model` without a classifier, with the preprocessing that the model stores."""
    return Encoder(wrap_timm_model(model), get_preprocessing(model))


class PixelFeatures(nn.Module):
    """The baseline with no parameters: it downsamples an image to at most 32 x 32 and flattens it."""

    def forward(self, images: Tensor) -> Tensor:
        output_size = min(_MAX_PIXEL_FEATURE_SIZE, images.shape[-1])
        return F.adaptive_avg_pool2d(images, output_size).flatten(1)
