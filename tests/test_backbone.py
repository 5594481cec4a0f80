"""ViTBackbone and TimmBackbone against timm's own forward pass, and training with non-standard ViT blocks."""

import pytest
import timm
import torch
from timm.models.vision_transformer import Block

from rcl_core import pretrain
from rcl_core.config import resolve_settings
from rcl_core.data.rng import StepRng
from rcl_core.models.backbone import TimmBackbone
from rcl_core.models.factory import create_backbone, wrap_timm_model
from rcl_core.models.vit import ViTBackbone
from rcl_core.models.vit_blocks import run_block
from rcl_core.models.weights import export_timm_model, infer_model_settings, load_model
from tests.helpers import TINY_SETTINGS

STANDARD_VIT = "vit_tiny_patch16_224"
POST_NORM_VIT = "vit_base_patch16_rpn_224"
DIFFERENTIAL_ATTENTION_VIT = "vit_dwee_patch16_reg1_gap_256"
PARALLEL_VITS = ["vit_small_patch16_18x2_224", "vit_base_patch16_xp_224"]
NONSTANDARD_VITS = [POST_NORM_VIT, DIFFERENTIAL_ATTENTION_VIT, *PARALLEL_VITS]


def create_tiny_vit(name, **options):
    """Return a ViT whose parameters are perturbed, so that no bias is 0 and no LayerScale hides a branch."""
    torch.manual_seed(0)
    options = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 2, "num_heads": 2, "num_classes": 0} | options
    input_size = (3, options["img_size"], options["img_size"])
    vit = timm.create_model(name, pretrained_cfg_overlay={"input_size": input_size}, **options)
    for parameter in vit.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return vit


def create_tiny_cnn(name, **options):
    return timm.create_model(name, pretrained_cfg_overlay={"input_size": (3, 32, 32)}, **options).eval()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (STANDARD_VIT, {}),
        (STANDARD_VIT, {"init_values": 0.5, "reg_tokens": 2, "no_embed_class": True}),
        (STANDARD_VIT, {"pre_norm": True, "qk_norm": True, "qkv_bias": False}),
        (STANDARD_VIT, {"qkv_bias": False}),
        (STANDARD_VIT, {"img_size": 44}),  # too many tokens for the fused kernel
        (STANDARD_VIT, {"global_pool": "avg"}),
        (STANDARD_VIT, {"global_pool": "map", "class_token": False}),
        *[(name, {}) for name in NONSTANDARD_VITS],
    ],
)
def test_vit_features_and_gradients_match_timm(name, options):
    vit = create_tiny_vit(name, **options).double()
    backbone = ViTBackbone(vit)
    images = torch.rand(3, 3, *vit.patch_embed.img_size, dtype=torch.float64)
    features = backbone(images)
    expected = vit(backbone.normalize(images))
    torch.testing.assert_close(features, expected)
    assert backbone.feature_dim == expected.shape[1]
    parameters = list(vit.parameters())
    gradients = torch.autograd.grad(features.sin().sum(), parameters)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.sin().sum(), parameters))


def test_padded_keys_do_not_affect_bf16_attention():
    torch.manual_seed(0)
    block = Block(24, 2)
    tokens = torch.randn(4, 5, 24)
    with torch.autocast("cpu", torch.bfloat16):
        output = run_block(block, tokens, None)
    torch.testing.assert_close(output, block(tokens), rtol=0, atol=0.02)


def test_masks_differ_by_view_and_role():
    backbone = create_backbone(resolve_settings(TINY_SETTINGS))
    rng = StepRng(0, 0, range(4))
    identical_views = torch.rand(4, 3, 16, 16).expand(2, -1, -1, -1, -1)
    student_features = backbone.encode_views(identical_views, rng, "student")
    teacher_features = backbone.encode_views(identical_views, rng, "teacher")
    assert backbone.visible_patch_count == 12
    assert not torch.allclose(student_features[:, 0], student_features[:, 1])
    assert not torch.allclose(student_features, teacher_features)


@pytest.mark.parametrize("name", NONSTANDARD_VITS)
def test_drop_path_skips_or_rescales_a_nonstandard_block(name):
    vit = create_tiny_vit(name)
    backbone = ViTBackbone(vit, drop_path_rate=0.5)  # 0 in the first block and 0.5 in the second
    rng = StepRng(0, 0, range(16))
    images = torch.rand(16, 3, 16, 16)
    is_kept = rng.sample_per_view("student drop path", 1, 2, 2)[:, 1, 0] >= 0.5
    assert 0 < is_kept.sum() < 16

    def apply_drop_path(_module, inputs, output):
        return torch.where(torch.from_numpy(is_kept)[:, None, None], 2 * output - inputs[0], inputs[0])

    with vit.blocks[1].register_forward_hook(apply_drop_path):
        expected = vit(backbone.normalize(images))
    torch.testing.assert_close(backbone.encode_views(images[None], rng, "student")[:, 0], expected)


@pytest.mark.parametrize("name", PARALLEL_VITS)
def test_settings_are_inferred_from_parallel_blocks(name, tmp_path):
    export_timm_model(create_tiny_vit(name), tmp_path)
    expected = {"image_size": 16, "patch": 4, "width": 24, "depth": 2, "heads": 2}
    assert infer_model_settings(str(tmp_path))["model"] == expected


@pytest.mark.parametrize("name", NONSTANDARD_VITS)
def test_vit_with_nonstandard_blocks_trains(name, photos, tmp_path):
    vit = create_tiny_vit(name)
    export_timm_model(vit, tmp_path / "initial")
    settings = {"model.weights": str(tmp_path / "initial"), "model.drop_path": 0.1, "model.head_hidden": 32}
    run_directory = pretrain(photos, tmp_path / "run", settings, train={"window": 8, "steps": 2})
    trained_parameters = dict(load_model(run_directory).blocks.named_parameters())
    for key, initial_parameter in vit.blocks.named_parameters():
        assert initial_parameter.ndim == 1 or not torch.equal(trained_parameters[key], initial_parameter), key


@pytest.mark.parametrize("options", [{"global_pool": "avg"}, {"global_pool": "map", "class_token": False}])
def test_mae_trains_a_vit_whose_pooling_has_parameters(options, photos, tmp_path):
    vit = create_tiny_vit(STANDARD_VIT, **options)
    export_timm_model(vit, tmp_path / "initial")
    settings = {"method": "mae", "model.weights": str(tmp_path / "initial"), "train.window": 8, "train.steps": 2}
    trained_vit = load_model(pretrain(photos, tmp_path / "run", settings))
    assert not torch.equal(trained_vit.patch_embed.proj.weight, vit.patch_embed.proj.weight)


def test_cost_counts_each_branch_of_a_parallel_block():
    standard_cost, parallel_cost = (
        ViTBackbone(create_tiny_vit(name)).estimate_cost(2, (), torch.device("cpu"), bf16=False)
        for name in (STANDARD_VIT, "vit_small_patch16_18x2_224")
    )
    assert parallel_cost.activation_bytes == 2 * standard_cost.activation_bytes


def test_only_a_plain_vit_is_wrapped_in_vit_backbone():
    assert isinstance(wrap_timm_model(create_tiny_vit(STANDARD_VIT)), ViTBackbone)
    assert isinstance(wrap_timm_model(create_tiny_vit("deit_tiny_distilled_patch16_224")), TimmBackbone)


def test_timm_backbone_matches_timm_on_gray_images():
    model = create_tiny_cnn("test_resnet", num_classes=0)
    images = torch.rand(2, 1, 32, 32)
    mean, std = (torch.tensor(model.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    assert torch.equal(TimmBackbone(model)(images), model((images - mean) / std))


def test_feature_dim_includes_the_hidden_layer_of_the_head():
    model = create_tiny_cnn("mobilenetv3_small_050", num_classes=0)
    assert model.num_features == 288
    assert TimmBackbone(model).feature_dim == 1024


def test_feature_dim_leaves_batch_norm_statistics_and_mode_unchanged():
    model = create_tiny_cnn("test_resnet", num_classes=0).train()
    assert TimmBackbone(model).feature_dim == model.num_features
    assert model.training
    assert model.bn1.num_batches_tracked == 0


@pytest.mark.parametrize("architecture", ["cnn", "vit"])
def test_classifier_of_the_features_gives_the_models_logits(architecture):
    model = create_tiny_cnn("test_resnet", num_classes=0) if architecture == "cnn" else create_tiny_vit(STANDARD_VIT)
    backbone = wrap_timm_model(model)
    backbone.reset_classifier(["ant", "bee", "cat"], pooling="avg")
    images = torch.rand(2, *model.pretrained_cfg["input_size"])
    classifier = backbone.get_classifier()
    torch.testing.assert_close(classifier(backbone(images)), model(backbone.normalize(images)))
    assert classifier.out_features == 3
    assert model.pretrained_cfg["label_names"] == ["ant", "bee", "cat"]


def test_encode_views_groups_features_by_image():
    backbone = TimmBackbone(create_tiny_cnn("test_resnet", num_classes=0))
    views = torch.rand(2, 3, 3, 32, 32)
    features = backbone.encode_views(views, StepRng(0, 0, range(3)), "student")
    torch.testing.assert_close(features, torch.stack([backbone(view) for view in views], dim=1))
