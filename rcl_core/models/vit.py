"""A timm VisionTransformer with patch dropping, seeded stochastic depth and access to its tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor
from torch.nn import functional as F

from rcl_core.data.device_transfer import copy_to_device
from rcl_core.data.rng import StepRng
from rcl_core.models.backbone import BackboneCost, TrainingBackbone, group_by_image
from rcl_core.models.inputs import InputNormalization
from rcl_core.models.vit_blocks import list_attention_head_counts, run_block

# What autograd retains in one block, per token and embedding dimension.
_BLOCK_ACTIVATION_BYTES_BF16 = 44
_BLOCK_ACTIVATION_BYTES_FP32 = 72
_FLOPS_PER_PARAMETER_AND_TOKEN = 6  # 2 in the forward pass and 4 in the backward pass


class TokenMask(NamedTuple):
    """Patches whose embedding is replaced, as in iBOT. Unlike dropped patches, they stay in the sequence."""

    is_masked: Tensor  # (n, patch_count), boolean
    mask_token: Tensor  # (embed_dim,)


class ViTBackbone(TrainingBackbone):
    """Computes the same function as `vit`, and skips the operations that its output does not depend on.

    Args:
        vit: A model that `weights.is_plain_vit` accepts.
        mask_ratio: The fraction of patches that `encode_views` drops from each full-size view.
        drop_path_rate: The stochastic depth rate of the last block. It rises linearly from 0 in the first.
    """

    def __init__(self, vit: VisionTransformer, mask_ratio: float = 0.0, drop_path_rate: float = 0.0) -> None:
        super().__init__()
        self.vit = vit
        self.normalize = InputNormalization(vit)
        self.patch_size: int = vit.patch_embed.patch_size[0]
        self.patch_count: int = vit.patch_embed.num_patches
        self.visible_patch_count = max(1, int(self.patch_count * (1 - mask_ratio)))
        self.drop_path_rates = np.linspace(0, drop_path_rate, len(vit.blocks))
        self._run_block: Callable[..., Tensor] = run_block

    def get_timm_model(self) -> VisionTransformer:
        return self.vit

    @property
    def feature_dim(self) -> int:
        return self.vit.head_hidden_size

    @property
    def embed_dim(self) -> int:
        """The width of a token."""
        return self.vit.embed_dim

    @property
    def prefix_token_count(self) -> int:
        """The number of class and register tokens, which precede the patch tokens."""
        return self.vit.num_prefix_tokens

    @property
    def has_class_token(self) -> bool:
        """Whether the first token is a class token."""
        return self.vit.cls_token is not None

    def get_local_view_size(self, target_size: float) -> int:
        patches_per_side = max(1, round(target_size / self.patch_size))
        return self.patch_size * patches_per_side

    def encode_views(self, views: Tensor, rng: StepRng, role: str) -> Tensor:
        view_count = len(views)
        is_full_size = views.shape[-1] == self.vit.patch_embed.img_size[0]
        visible_indices = self.sample_visible_patch_indices(rng, role, view_count) if is_full_size else None
        drop_path_scales = self.sample_drop_path_scales(rng, role, view_count)
        features = self(views.flatten(0, 1), visible_indices, drop_path_scales)  # (view_count * n, feature_dim)
        return group_by_image(features, view_count)

    def sample_visible_patch_indices(self, rng: StepRng, role: str, view_count: int) -> Tensor | None:
        """Return (view_count * n, visible_patch_count), or None if no patch is dropped."""
        if self.visible_patch_count == self.patch_count:
            return None
        permutations = rng.sample_per_view(f"{role} mask", view_count, self.patch_count).argsort()
        return copy_to_device(permutations[:, : self.visible_patch_count], self.normalize.mean.device)

    def sample_drop_path_scales(self, rng: StepRng, role: str, view_count: int) -> Tensor | None:
        """Return each residual branch's multiplier as (view_count * n, depth, 2), or None without stochastic depth."""
        if role == "teacher" or not self.drop_path_rates.any():
            return None
        rates = self.drop_path_rates[:, None]  # (depth, 1)
        is_kept = rng.sample_per_view(f"{role} drop path", view_count, len(rates), 2) >= rates
        scales = is_kept / (1 - rates)
        return copy_to_device(scales, self.normalize.mean.device, self.normalize.mean.dtype)

    def forward(
        self, images: Tensor, visible_indices: Tensor | None = None, drop_path_scales: Tensor | None = None
    ) -> Tensor:
        """Return the pooled features, (n, feature_dim). The arguments are those of `forward_tokens`."""
        tokens = self._embed_images(images, visible_indices)
        tokens = self._run_blocks(tokens, drop_path_scales, class_token_only=self.vit.global_pool == "token")
        return self.vit.forward_head(tokens, pre_logits=True)

    def forward_tokens(
        self,
        images: Tensor,
        visible_indices: Tensor | None = None,
        drop_path_scales: Tensor | None = None,
        token_mask: TokenMask | None = None,
    ) -> Tensor:
        """Return the output tokens: the prefix tokens, then one per visible patch.

        Args:
            images: (n, 1 or 3, size, size), in [0, 1].
            visible_indices: From `sample_visible_patch_indices`. None keeps every patch.
            drop_path_scales: From `sample_drop_path_scales`. None disables stochastic depth.
            token_mask: The patches to replace with a mask token.

        Returns:
            (n, token_count, embed_dim).
        """
        tokens = self._embed_images(images, visible_indices, token_mask)
        return self._run_blocks(tokens, drop_path_scales, class_token_only=False)

    def freeze_pooling(self) -> None:
        """Exclude from training the layers that `forward` applies after `forward_tokens`, if the model has any."""
        self.vit.fc_norm.requires_grad_(False)
        if self.vit.attn_pool is not None:
            self.vit.attn_pool.requires_grad_(False)

    def estimate_cost(
        self, view_count: int, local_view_sizes: Sequence[int], device: torch.device, bf16: bool
    ) -> BackboneCost:
        token_count = view_count * (self.visible_patch_count + self.prefix_token_count)
        token_count += sum((size // self.patch_size) ** 2 + 1 for size in local_view_sizes)
        head_counts = list_attention_head_counts(self.vit)
        block_bytes = _BLOCK_ACTIVATION_BYTES_BF16 if bf16 else _BLOCK_ACTIVATION_BYTES_FP32
        bytes_per_token = len(head_counts) * self.embed_dim * block_bytes
        if device.type != "cuda":  # CUDA's fused kernels do not retain the attention weights
            element_size = 2 if bf16 else 4
            bytes_per_token += sum(head_counts) * (self.visible_patch_count + 1) * element_size
        parameter_count = sum(parameter.numel() for parameter in self.parameters())
        return BackboneCost(
            activation_bytes=token_count * bytes_per_token,
            layer_value_count=token_count * self.embed_dim,
            flop_count=_FLOPS_PER_PARAMETER_AND_TOKEN * parameter_count * token_count,
        )

    def compile_layers(self) -> None:
        """Compile one block's function, which all blocks share."""
        self._run_block = torch.compile(run_block, dynamic=True)

    def _embed_images(
        self, images: Tensor, visible_indices: Tensor | None, token_mask: TokenMask | None = None
    ) -> Tensor:
        """Return the input of the first block, (n, token_count, embed_dim)."""
        size = self.patch_size
        patches = self.normalize(images).unfold(2, size, size).unfold(3, size, size)  # (n, 3, rows, columns, p, p)
        grid_size = list(patches.shape[2:4])
        patches = patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)  # (n, rows * columns, 3 * p * p)

        # Resampling applies to local views. At the model's own input size it returns its argument.
        position_embedding = self.vit.pos_embed[:, -self.patch_count :]
        position_embedding = resample_abs_pos_embed(position_embedding, grid_size, num_prefix_tokens=0)[0]
        if visible_indices is not None:  # before the projection, so that dropped patches cost nothing
            image_offsets = self.patch_count * torch.arange(len(images), device=images.device)[:, None]
            patches = F.embedding(visible_indices + image_offsets, patches.flatten(0, 1))
            position_embedding = F.embedding(visible_indices, position_embedding)

        patch_embed = self.vit.patch_embed
        tokens = F.linear(patches, patch_embed.proj.weight.flatten(1), patch_embed.proj.bias)
        tokens = patch_embed.norm(tokens)
        if token_mask is not None:
            tokens = torch.where(token_mask.is_masked[..., None], token_mask.mask_token, tokens)
        return self._prepend_prefix_tokens(tokens + position_embedding)

    def _prepend_prefix_tokens(self, patch_tokens: Tensor) -> Tensor:
        vit = self.vit
        parameters = [token for token in (vit.cls_token, vit.reg_token) if token is not None]
        if not parameters:
            return patch_tokens
        prefix_tokens = torch.cat(parameters, dim=1)  # (1, prefix_token_count, embed_dim)
        if not vit.no_embed_class:
            prefix_tokens = prefix_tokens + vit.pos_embed[0, : -self.patch_count]
        return torch.cat([prefix_tokens.expand(len(patch_tokens), -1, -1), patch_tokens], dim=1)

    def _run_blocks(self, tokens: Tensor, drop_path_scales: Tensor | None, class_token_only: bool) -> Tensor:
        blocks = self.vit.blocks
        tokens = self.vit.norm_pre(tokens)
        for index, block in enumerate(blocks):
            block_scales = None if drop_path_scales is None else drop_path_scales[:, index].contiguous()
            if class_token_only and index == len(blocks) - 1:
                tokens = run_block(block, tokens, block_scales, class_token_only=True)  # too small to be compiled
            else:
                tokens = self._run_block(block, tokens, block_scales)
        return self.vit.norm(tokens)
