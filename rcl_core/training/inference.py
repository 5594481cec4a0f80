"""Feature extraction without augmentation or masking, on one process or many."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rcl_core.console import create_progress_bar
from rcl_core.data.device_transfer import convert_to_float_tensor
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.training.distributed import DistributedContext

_PIXELS_PER_BATCH = {"cpu": 2**18, "cuda": 2**23}  # on each process


@torch.no_grad()
def extract_features(
    encode: Callable[[Tensor], Tensor],
    images: ImageDataset,
    image_size: int,
    context: DistributedContext,
    show_progress: bool = False,
) -> Tensor:
    """Encode the center crop of each image. Every process of `context` must call this.

    Args:
        encode: Maps images (batch_size, 3, image_size, image_size) in [0, 1] to features (batch_size, feature_dim).
        images: The data set.
        image_size: The side of the crop, in pixels.
        context: The processes that divide each batch between them.
        show_progress: Whether to show_progress a progress bar.

    Returns:
        Float32 features (len(images), feature_dim) in the order of `images`, on the CPU of every process.
    """
    batch_size = max(1, _PIXELS_PER_BATCH[context.device.type] // image_size**2) * context.world_size
    features = torch.empty(0)
    with create_progress_bar(
        "Features", len(images), "images", show_progress=show_progress and context.is_main_process
    ) as progress_bar:
        for start in range(0, len(images), batch_size):
            row_count = min(batch_size, len(images) - start)
            shard = context.get_shard_range(row_count)
            # A process with an empty shard encodes one image and discards it, to obtain feature_dim.
            indices = start + np.array(shard or [0])
            crops = convert_to_float_tensor(images.get_center_crops(indices, image_size), context.device)
            shard_features = encode(crops)[: len(shard)].float()  # (len(shard), feature_dim)
            if start == 0:
                features = torch.empty(len(images), shard_features.shape[1])
            features[start : start + row_count] = context.all_gather_rows(shard_features, row_count)
            progress_bar.update(row_count)
    return features
