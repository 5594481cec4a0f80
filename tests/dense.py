"""Reference implementations of three objectives: timm's own layers, full N x N matrices, and one autograd graph."""

import numpy as np
import torch
from torch.nn import functional as F

from rcl_core.data.rng import StepRng
from rcl_core.data.samplers import sample_shuffled_indices
from rcl_core.data.transforms.views import create_view_pair


def compute_info_nce(queries, keys, temperature):
    logits = F.normalize(queries, dim=1) @ F.normalize(keys, dim=1).T / temperature  # (N, N)
    return 2 * temperature * F.cross_entropy(logits, torch.arange(len(queries), device=queries.device))


def compute_intervention_loss(v1, v2, q1, q2, k1, k2, temperature, block_size=None):
    """Equations 8 and 9. Each input is (N, d)."""
    block_indices = torch.arange(len(v1), device=v1.device) // (block_size or len(v1))
    attention_mask = torch.where(block_indices[:, None] == block_indices, 0, -torch.inf)  # (N, N)
    scale = v1.shape[1] ** 0.5
    c1 = (q2 @ k1.T / scale + attention_mask).softmax(dim=1) @ v1
    c2 = (q1 @ k2.T / scale + attention_mask).softmax(dim=1) @ v2
    return compute_info_nce(c2, c1, temperature)


def compute_class_tokens(backbone, views, view_index, rng, role, settings):
    """Encode one of `views` (2, N, 3, H, W) with patch dropping and stochastic depth. Return (N, feature_dim)."""
    vit = backbone.vit
    image_count = views.shape[1]
    tokens = vit._pos_embed(vit.patch_embed(backbone.normalize(views[view_index])))  # (N, 1 + patch_count, D)

    patch_count = tokens.shape[1] - 1
    visible_count = int(patch_count * (1 - settings.augment.mask))
    mask_samples = rng.sample_uniform(f"{role} mask", 2 * patch_count).reshape(image_count, 2, patch_count)
    visible_patches = mask_samples[:, view_index].argsort()[:, :visible_count]
    token_indices = np.c_[np.zeros(image_count, int), 1 + visible_patches]
    tokens = tokens[np.arange(image_count)[:, None], token_indices]  # (N, 1 + visible_count, D)

    depth = len(vit.blocks)
    drop_samples = rng.sample_uniform(f"{role} drop path", 4 * depth).reshape(image_count, 2, depth, 2)[:, view_index]
    for block_index, block in enumerate(vit.blocks):
        drop_probability = settings.model.drop_path * block_index / (depth - 1) if role == "student" else 0
        is_kept = drop_samples[:, block_index] >= drop_probability  # (N, 2 branches)
        scales = tokens.new_tensor(is_kept / (1 - drop_probability))[:, :, None, None]
        tokens = tokens + scales[:, 0] * block.attn(block.norm1(tokens))
        tokens = tokens + scales[:, 1] * block.mlp(block.norm2(tokens))
    return vit.norm(tokens)[:, 0]


def compute_window_loss(method, images, settings, step, device):
    """Return the loss of "rcl", "mocov3" or "simclr" on the window of `step`."""
    window = settings.train.window
    temperature = settings.objective.temperature
    rng = StepRng(settings.seed, step, range(window))
    indices = sample_shuffled_indices(settings.seed, step, window, len(images))
    views = create_view_pair(images, indices, settings.model.image_size, settings.augment, rng, device)

    def project_views(backbone, projector, role):
        return [projector(compute_class_tokens(backbone, views, index, rng, role, settings)) for index in (0, 1)]

    v1, v2 = project_views(method.backbone, method.projector, "student")
    if settings.method == "simclr":
        return compute_info_nce(v2, v1, temperature)
    q1 = method.predictor(v1)
    q2 = method.predictor(v2)
    with torch.no_grad():
        k1, k2 = project_views(method.teacher_backbone, method.teacher_projector, "teacher")
    if settings.method == "mocov3":
        return compute_info_nce(q1, k2, temperature) + compute_info_nce(q2, k1, temperature)
    return compute_intervention_loss(v1, v2, q1, q2, k1, k2, temperature, settings.objective.attention_block)
