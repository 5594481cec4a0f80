"""The forward pass of a timm transformer block, with seeded stochastic depth and the device's fastest attention."""

from typing import Any

import torch
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

_MAX_FUSED_CPU_TOKENS = 100  # in fp32; explicit matrix products are faster for longer sequences
_BF16_KEY_MULTIPLE = 16  # keys are padded to a multiple of this, to fill the CPU's vector registers


def list_attention_head_counts(vit: VisionTransformer) -> list[int]:
    """Return the number of heads of each attention layer. A parallel block has several layers, or is one itself."""
    return [module.num_heads for module in vit.blocks.modules() if hasattr(module, "num_heads")]


def run_block(block: Any, tokens: Tensor, drop_path_scales: Tensor | None, class_token_only: bool = False) -> Tensor:
    """Apply a transformer block.

    Args:
        block: timm's standard Block has an optimized path. Any other block runs its own `forward`.
        tokens: (n, token_count, embed_dim).
        drop_path_scales: (n, 2), the multipliers of the attention branch and of the MLP branch. Any other block counts
            as a single residual branch, with the first multiplier.
        class_token_only: Whether the caller reads only the first token, so that the result may omit the others.

    Returns:
        (n, token_count, embed_dim), or possibly (n, 1, embed_dim) with `class_token_only`.
    """
    if not _is_standard_block(block):
        if drop_path_scales is None:
            return block(tokens)
        return _add_residual(tokens, block(tokens) - tokens, drop_path_scales, branch_index=0)

    attention = block.attn
    normalized_tokens = block.norm1(tokens)
    if class_token_only and isinstance(attention.k_norm, nn.Identity):
        attended = _compute_class_token_attention(attention, normalized_tokens)
        tokens = tokens[:, :1]
    else:
        attended = _compute_self_attention(attention, normalized_tokens)
    attention_output = block.ls1(attention.proj(attention.norm(attended)))
    tokens = _add_residual(tokens, attention_output, drop_path_scales, branch_index=0)
    mlp_output = block.ls2(block.mlp(block.norm2(tokens)))
    return _add_residual(tokens, mlp_output, drop_path_scales, branch_index=1)


def _is_standard_block(block: Any) -> bool:
    return type(block) is Block and type(block.attn) is Attention and getattr(block.attn, "gate", None) is None


def _add_residual(tokens: Tensor, residual: Tensor, drop_path_scales: Tensor | None, branch_index: int) -> Tensor:
    if drop_path_scales is not None:
        residual = residual * drop_path_scales[:, branch_index, None, None]
    return tokens + residual


def _compute_self_attention(attention: Attention, tokens: Tensor) -> Tensor:
    """Return the concatenated heads before the output projection, (n, token_count, embed_dim)."""
    token_count = tokens.shape[1]
    qkv = attention.qkv(tokens).unflatten(2, (3, attention.num_heads, attention.head_dim))
    q, k, v = (tensor.transpose(1, 2) for tensor in qkv.unbind(2))  # each (n, heads, token_count, head_dim)
    q = attention.q_norm(q)
    k = attention.k_norm(k)
    if tokens.is_cpu and v.dtype == torch.bfloat16:  # the fused kernel is several times slower
        padding = (0, 0, 0, -token_count % _BF16_KEY_MULTIPLE)
        k = F.pad(k, padding)
        v = F.pad(v, padding)
        scores = (q * attention.scale) @ k.mT
        scores.detach()[..., token_count:] = -torch.inf  # padded keys get zero weight, and therefore zero gradient
        attended = scores.softmax(dim=-1) @ v
    elif tokens.is_cpu and token_count > _MAX_FUSED_CPU_TOKENS:
        scores = (q * attention.scale) @ k.mT
        attended = scores.softmax(dim=-1) @ v
    else:
        attended = F.scaled_dot_product_attention(q, k, v)
    return attended.transpose(1, 2).flatten(2)


def _compute_class_token_attention(attention: Attention, tokens: Tensor) -> Tensor:
    """Return the first row of `_compute_self_attention`, (n, 1, embed_dim), without computing keys or values.

    For a single query q, the score of token x is q . (W_k x) = (q W_k) . x, and the weighted mean of W_v x is W_v
    times the weighted mean of x. The key bias adds a constant to all scores, which the softmax cancels.
    """
    head_count = attention.num_heads
    # Each (heads, head_dim, embed_dim).
    q_weight, k_weight, v_weight = attention.qkv.weight.view(3, head_count, attention.head_dim, -1)
    if attention.qkv.bias is None:
        q_bias = v_bias = 0
    else:
        q_bias, _, v_bias = attention.qkv.bias.view(3, head_count, 1, -1)
    q = tokens[:, 0].expand(head_count, -1, -1) @ q_weight.mT + q_bias  # (heads, n, head_dim)
    projected_q = ((q * attention.scale) @ k_weight).transpose(0, 1)  # (n, heads, embed_dim)
    attention_weights = (projected_q @ tokens.mT).softmax(dim=-1)  # (n, heads, token_count)
    mean_tokens = (attention_weights @ tokens).transpose(0, 1)  # (heads, n, embed_dim)
    attended = mean_tokens @ v_weight.mT + v_bias  # (heads, n, head_dim)
    return attended.transpose(0, 1).flatten(1)[:, None]
