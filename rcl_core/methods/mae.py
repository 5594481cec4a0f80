"""MAE: the backbone encodes the visible patches, and a small decoder reconstructs the pixels of the masked ones."""

import numpy as np
import torch
from lightly.models.modules import MaskedVisionTransformerDecoderTIMM
from lightly.models.utils import normalize_mean_var, patchify
from torch import Tensor, nn

from rcl_core.config import Settings
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.rng import StepRng
from rcl_core.data.transforms.views import create_random_crop
from rcl_core.errors import RclError
from rcl_core.methods.base import ActivationSize, Batch, Features, Method
from rcl_core.models.vit import ViTBackbone

_DECODER_HEAD_DIM = 32


class Mae(Method):
    backbone: ViTBackbone

    has_separable_loss = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        backbone = self.backbone
        if backbone.visible_patch_count == backbone.patch_count:
            raise RclError(
                f"method={settings.method} requires at least 1 masked patch, but augment.mask={settings.augment.mask} "
                f"masks 0 of {backbone.patch_count} patches."
            )
        backbone.freeze_pooling()  # the loss reads only tokens, so those layers would receive no gradient
        decoder_dim = settings.model.decoder_width
        head_count = max(1, decoder_dim // _DECODER_HEAD_DIM)
        self.narrow = nn.Linear(backbone.embed_dim, decoder_dim)  # the decoder's input projection
        self.decoder = MaskedVisionTransformerDecoderTIMM(
            backbone.patch_count, decoder_dim, settings.model.decoder_depth, head_count, backbone.prefix_token_count
        )
        self.to_pixels = nn.Linear(decoder_dim, 3 * backbone.patch_size**2)

    def build_batch(self, images: ImageDataset, window: np.ndarray, rng: StepRng, device: torch.device) -> Batch:
        """Return {"view": (n, channels, image_size, image_size)}: one random crop per image."""
        indices = rng.select_rows(window)
        image_size = self.settings.model.image_size
        return {"view": create_random_crop(images, indices, image_size, self.settings.augment, rng, device)}

    def forward_student(self, batch: Batch, rng: StepRng) -> Features:
        view = batch["view"]
        backbone = self.backbone
        visible_indices = backbone.sample_visible_patch_indices(rng, "student", 1)  # (n, visible_patch_count)
        assert visible_indices is not None
        drop_path_scales = backbone.sample_drop_path_scales(rng, "student", 1)
        tokens = backbone.forward_tokens(view, visible_indices, drop_path_scales)
        predictions = self._decode_patches(tokens, visible_indices)
        targets = normalize_mean_var(patchify(backbone.normalize(view), backbone.patch_size))
        patch_losses = (predictions - targets).square().mean(dim=2)  # (n, patch_count)
        masked_patch_losses = patch_losses.scatter(1, visible_indices, 0)
        masked_patch_count = backbone.patch_count - backbone.visible_patch_count
        return {"loss": masked_patch_losses.sum(dim=1) / masked_patch_count}

    def _decode_patches(self, tokens: Tensor, visible_indices: Tensor) -> Tensor:
        """Predict the pixels of all patches, (n, patch_count, 3 * patch_size**2), from the backbone's tokens."""
        backbone = self.backbone
        tokens = self.narrow(tokens).float()
        prefix_tokens, visible_tokens = tokens.split([backbone.prefix_token_count, backbone.visible_patch_count], dim=1)
        mask_tokens = self.decoder.mask_token.expand(len(tokens), backbone.patch_count, -1)
        patch_tokens = mask_tokens.scatter(1, visible_indices[..., None].expand_as(visible_tokens), visible_tokens)
        decoded_tokens = self.decoder(torch.cat([prefix_tokens, patch_tokens], dim=1))
        return self.to_pixels(decoded_tokens[:, -backbone.patch_count :])

    def estimate_activation_size(self) -> ActivationSize:
        config = self.settings.model
        values_per_block = 20 * self.backbone.patch_count * config.decoder_width  # about 20 per token and dimension
        return ActivationSize(view_count=1, extra_value_count=values_per_block * config.decoder_depth)
