"""Each method as a user would build it from lightly and timm, with the same model, masking and views as ours."""

import copy
from collections.abc import Callable
from typing import Any

import timm
from lightly import loss as losses
from lightly import transforms
from lightly.models import modules, utils
from timm.data import Mixup
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.images import CLASS_COUNT
from rcl_core.config import Settings


def _create_vit(settings: Settings, num_classes: int = 0, **timm_options: object) -> nn.Module:
    return timm.create_model(
        "vit_small_patch16_224",
        img_size=settings.model.image_size,
        patch_size=settings.model.patch,
        embed_dim=settings.model.width,
        depth=settings.model.depth,
        num_heads=settings.model.heads,
        num_classes=num_classes,
        **timm_options,
    )


def _get_blur_sigma_range(image_size: int) -> tuple[float, float]:
    return 0.1 * image_size / 224, 2 * image_size / 224


def create_two_view_transform(settings: Settings) -> Callable:
    """Return lightly's BYOL transform, from a PIL image to a list of two views."""
    size = settings.model.image_size
    min_scale = settings.augment.crop_area
    sigmas = _get_blur_sigma_range(size)
    return transforms.BYOLTransform(
        transforms.BYOLView1Transform(input_size=size, min_scale=min_scale, sigmas=sigmas),
        transforms.BYOLView2Transform(input_size=size, min_scale=min_scale, sigmas=sigmas),
    )


class PatchDroppingViT(nn.Module):
    """Returns the class token of a ViT that drops the fraction augment.mask of the patches."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.vit = modules.MaskedVisionTransformerTIMM(_create_vit(settings))
        self.mask_ratio = settings.augment.mask

    def forward(self, images: Tensor) -> Tensor:
        token_shape = (len(images), self.vit.sequence_length)
        visible_indices, _ = utils.random_token_mask(token_shape, self.mask_ratio, device=images.device)
        return self.vit(images, idx_keep=visible_indices)


class BaselineMethod(nn.Module):
    """`forward(views, labels)` returns the loss of a batch. Each view has shape (n, 3, size, size)."""

    # Each is nn.Sequential(backbone, head), whose annotations would hide the methods of lightly's backbones.
    student: Any
    teacher: Any  # only if has_teacher
    has_teacher = False

    def __init__(self, settings: Settings, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.settings = settings
        self.student = nn.Sequential(backbone, head)
        if self.has_teacher:
            self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def compile_backbones(self) -> None:
        self.student[0].compile()
        if self.has_teacher:
            self.teacher[0].compile()

    def update_teacher(self) -> None:
        if self.has_teacher:
            utils.update_momentum(self.student, self.teacher, self.settings.objective.momentum)

    def create_transform(self) -> Callable:
        return create_two_view_transform(self.settings)


class SimClr(BaselineMethod):
    projector_layer_count = 3

    def __init__(self, settings: Settings) -> None:
        model = settings.model
        projector = modules.MoCoProjectionHead(
            model.width, model.head_hidden, model.head_out, self.projector_layer_count, batch_norm=True
        )
        super().__init__(settings, PatchDroppingViT(settings), projector)
        self.criterion = losses.NTXentLoss(settings.objective.temperature)

    def forward(self, views: list[Tensor], _labels: Tensor) -> Tensor:
        return self.criterion(self.student(views[0]), self.student(views[1]))


class MocoV3(SimClr):
    has_teacher = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        model = settings.model
        self.predictor = modules.MoCoProjectionHead(
            model.head_out, model.head_hidden, model.head_out, num_layers=2, batch_norm=True
        )

    def _compute_loss(self, query_view: Tensor, key_view: Tensor) -> Tensor:
        queries = self.predictor(self.student(query_view))
        return self.criterion(queries, self.teacher(key_view))

    def forward(self, views: list[Tensor], _labels: Tensor) -> Tensor:
        return self._compute_loss(views[0], views[1]) + self._compute_loss(views[1], views[0])


class Byol(MocoV3):
    projector_layer_count = 2

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.criterion = losses.NegativeCosineSimilarity()


class Dino(BaselineMethod):
    has_teacher = True

    def __init__(self, settings: Settings) -> None:
        model = settings.model
        prototype_count = settings.objective.prototypes
        head = modules.DINOProjectionHead(model.width, model.head_hidden, model.head_out, prototype_count)
        head.last_layer.weight = head.last_layer.weight.detach()  # deepcopy rejects weight_norm's non-leaf tensor
        backbone = modules.MaskedVisionTransformerTIMM(_create_vit(settings, dynamic_img_size=True))
        super().__init__(settings, backbone, head)
        self.criterion = losses.DINOLoss(prototype_count)

    def create_transform(self) -> Callable:
        model = self.settings.model
        return transforms.DINOTransform(
            global_crop_size=model.image_size,
            global_crop_scale=(self.settings.augment.crop_area, 1),
            local_crop_size=model.patch * round(model.image_size * 96 / 224 / model.patch),
            n_local_views=self.settings.objective.local_crops,
            sigmas=_get_blur_sigma_range(model.image_size),
        )

    def forward(self, views: list[Tensor], _labels: Tensor) -> Tensor:
        teacher_logits = [self.teacher(view) for view in views[:2]]
        student_logits = [self.student(view) for view in views]
        return self.criterion(teacher_logits, student_logits)


class DinoV2(Dino):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.patch_criterion = losses.IBOTPatchLoss(settings.objective.prototypes)
        self.koleo_criterion = losses.KoLeoLoss()

    def forward(self, views: list[Tensor], _labels: Tensor) -> Tensor:
        teacher_backbone, teacher_head = self.teacher
        student_backbone, student_head = self.student
        grid_size = teacher_backbone.vit.patch_embed.grid_size
        teacher_logits = []
        student_logits = []
        auxiliary_losses = []
        for view in views[:2]:
            patch_mask = utils.random_block_mask((len(view), *grid_size), device=view.device)  # (n, rows, columns)
            token_mask = F.pad(patch_mask.flatten(1), (1, 0))  # (n, tokens); the class token is never masked
            teacher_tokens = teacher_backbone.encode(view)  # (n, tokens, width)
            student_tokens = student_backbone.encode(view, mask=token_mask)
            teacher_logits.append(teacher_head(teacher_tokens[:, 0]))
            student_logits.append(student_head(student_tokens[:, 0]))
            teacher_patch_logits = teacher_head(teacher_tokens[token_mask])
            student_patch_logits = student_head(student_tokens[token_mask])
            auxiliary_losses.append(self.patch_criterion(teacher_patch_logits, student_patch_logits, patch_mask) / 2)
            auxiliary_losses.append(self.settings.objective.koleo * self.koleo_criterion(student_tokens[:, 0]))
        student_logits += [self.student(view) for view in views[2:]]
        return self.criterion(teacher_logits, student_logits) + sum(auxiliary_losses)


class Mae(BaselineMethod):
    def __init__(self, settings: Settings) -> None:
        model = settings.model
        encoder = modules.MaskedVisionTransformerTIMM(_create_vit(settings))
        patch_count = encoder.sequence_length - 1
        head_count = max(1, model.decoder_width // 32)
        decoder = modules.MaskedVisionTransformerDecoderTIMM(
            patch_count, model.decoder_width, model.decoder_depth, head_count
        )
        super().__init__(settings, encoder, decoder)
        self.decoder_embedding = nn.Linear(model.width, model.decoder_width)
        self.pixel_head = nn.Linear(model.decoder_width, 3 * model.patch**2)

    def create_transform(self) -> Callable:
        return transforms.MAETransform(self.settings.model.image_size, self.settings.augment.crop_area)

    def forward(self, views: list[Tensor], _labels: Tensor) -> Tensor:
        images = views[0]
        encoder, decoder = self.student
        token_shape = (len(images), encoder.sequence_length)
        mask_ratio = self.settings.augment.mask
        visible_indices, masked_indices = utils.random_token_mask(token_shape, mask_ratio, device=images.device)

        visible_tokens = self.decoder_embedding(encoder.encode(images, idx_keep=visible_indices))
        tokens = utils.repeat_token(decoder.mask_token, token_shape)  # (n, tokens, decoder_width)
        tokens = utils.set_at_index(tokens, visible_indices, visible_tokens.type_as(tokens))
        predictions = self.pixel_head(utils.get_at_index(decoder(tokens), masked_indices))

        patches = utils.patchify(images, self.settings.model.patch)  # (n, patches, 3 * patch**2)
        targets = utils.get_at_index(patches, masked_indices - 1)  # token 0 is the class token
        return F.mse_loss(predictions, utils.normalize_mean_var(targets))


class FineTune(BaselineMethod):
    def __init__(self, settings: Settings) -> None:
        vit = _create_vit(settings, CLASS_COUNT, global_pool="avg", drop_path_rate=settings.model.drop_path)
        super().__init__(settings, vit, nn.Identity())
        self.mixup = Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=CLASS_COUNT)

    def create_transform(self) -> Callable:
        return timm.data.create_transform(
            self.settings.model.image_size,
            is_training=True,
            scale=(self.settings.augment.crop_area, 1),
            auto_augment="rand-m9-mstd0.5-inc1",
            re_prob=0.25,
            re_mode="pixel",
        )

    def forward(self, views: list[Tensor], labels: Tensor) -> Tensor:
        images, targets = self.mixup(views[0], labels)
        return F.cross_entropy(self.student(images), targets)


BASELINE_METHODS: dict[str, Callable[[Settings], BaselineMethod]] = {
    "mocov3": MocoV3,
    "simclr": SimClr,
    "byol": Byol,
    "dino": Dino,
    "dinov2": DinoV2,
    "mae": Mae,
    "finetune": FineTune,
}
