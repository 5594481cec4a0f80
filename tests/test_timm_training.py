"""Training with `model.architecture`, and from weights that are not a plain ViT's."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

import rcl_core
from rcl_core import RclError, pretrain
from rcl_core.config import resolve_settings
from rcl_core.data.rng import StepRng
from rcl_core.methods.base import create_method
from rcl_core.models.batch_norm import GhostBatchNorm, record_statistics, split_rows
from rcl_core.models.factory import create_backbone
from rcl_core.models.timm_training import TimmTrainingBackbone
from rcl_core.models.weights import export_timm_model, load_classifier, load_model
from rcl_core.run_directory import RunDirectory
from rcl_core.study.fingerprints import compute_job_fingerprint
from rcl_core.study.runner import StudyRunner
from rcl_core.training.distributed import DistributedContext
from tests.helpers import TINY_SETTINGS, TINY_TIMM_SETTINGS
from tests.studies import create_study, register_external_method

SETTINGS = TINY_TIMM_SETTINGS | {"model.image_size": 32, "train.steps": 2}
RESNET_SETTINGS = SETTINGS | {"model.architecture": "test_resnet"}
DEFAULT_SHAPE = {key: value for key, value in resolve_settings().get_training_fields().items() if key in TINY_SETTINGS}


@pytest.fixture(scope="module")
def resnet_run(photos, tmp_path_factory):
    return pretrain(photos, tmp_path_factory.mktemp("resnet") / "run", RESNET_SETTINGS)


@pytest.fixture
def forbid_decoding():
    with mock.patch("rcl_core.data.store._get_store_directory", side_effect=AssertionError("images were loaded")):
        yield


@given(st.integers(2, 200), st.integers(1, 20), st.integers(1, 4), st.integers(1, 5))
def test_shards_and_chunks_keep_the_groups_of_the_window(window, group_size, groups_per_chunk, process_count):
    expected = split_rows(range(window), group_size, group_size)
    context = DistributedContext(torch.device("cpu"), world_size=min(process_count, len(expected)))
    shards = [context.get_shard_range(window, rank, group_size) for rank in range(context.world_size)]
    chunks = [chunk for shard in shards for chunk in split_rows(shard, groups_per_chunk * group_size, group_size)]
    assert [group for chunk in chunks for group in split_rows(chunk, group_size, group_size)] == expected
    assert [row for group in expected for row in group] == list(range(window))
    assert all(min(group_size, window) <= len(group) < 2 * group_size for group in expected)


def test_running_statistics_are_an_average_and_then_follow_the_momentum():
    layer = torch.nn.BatchNorm1d(1, momentum=0.4)
    ghost_norm = GhostBatchNorm(layer)
    running_means = []
    for mean in (10.0, 20.0, 30.0):
        with record_statistics([ghost_norm]), ghost_norm.normalize_group(2):
            layer(torch.tensor([[mean - 1], [mean + 1]]))
        ghost_norm.update_running_statistics()
        running_means.append(layer.running_mean.item())
    assert running_means == pytest.approx([10, 15, 21])


def test_running_statistics_move_once_per_step(resnet_run):
    assert load_model(resnet_run).bn1.num_batches_tracked == SETTINGS["train.steps"]


def test_forward_is_in_eval_mode_even_if_the_method_is_not():
    backbone = create_method(resolve_settings(RESNET_SETTINGS)).train().backbone
    images = torch.rand(4, 3, 32, 32)
    backbone.encode_views(images[None], StepRng(0, 0, range(4)), "student")
    torch.testing.assert_close(backbone(images)[:1], backbone(images[:1]))


def test_dropout_is_disabled():
    model = timm.create_model("test_resnet", num_classes=0, drop_rate=0.5)
    backbone = TimmTrainingBackbone(model, norm_group_size=None, has_drop_path=False)
    images = torch.rand(4, 3, 32, 32)
    features = backbone.encode_views(images[None], StepRng(0, 0, range(4)), "student")
    torch.testing.assert_close(features[:, 0], backbone(images))


@pytest.mark.parametrize(
    ("name", "model_args"),
    [("test_resnet", {"drop_block_rate": 0.1}), ("test_efficientnet", {"norm_layer": "evonormb0"})],
)
def test_other_random_or_stateful_layers_are_rejected(name, model_args):
    model = timm.create_model(name, num_classes=0, **model_args)
    with pytest.raises(RclError, match="random or stateful layers"):
        TimmTrainingBackbone(model, norm_group_size=None, has_drop_path=False)


def test_external_method_trains_a_batch_norm_backbone(photos, tmp_path, monkeypatch):
    register_external_method(monkeypatch)
    pretrain(photos, tmp_path, RESNET_SETTINGS | {"method": "scaled", "model.norm_group_size": 5})
    assert load_model(tmp_path).bn1.num_batches_tracked == SETTINGS["train.steps"]


def test_run_loads_in_plain_timm(resnet_run):
    code = f"import timm; print(type(timm.create_model('local-dir:{resnet_run}', pretrained=True)).__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "ResNet"


@pytest.mark.parametrize(("preset", "feature_dim"), [("plain16", 256), ("plain32", 512), ("plain64", 1024)])
def test_plain_preset_trains_and_embeds(photos, tmp_path, preset, feature_dim):
    run_directory = pretrain(photos, tmp_path, TINY_TIMM_SETTINGS | {"preset": preset, "train.steps": 1})
    assert rcl_core.embed(run_directory, photos / "cat")["features"].shape == (8, feature_dim)


def test_named_vit_supports_patch_tokens_and_learns_its_position_embedding():
    backbone = create_method(resolve_settings(SETTINGS, {"model.architecture": "test_vit", "method": "mae"})).backbone
    assert backbone.visible_patch_count == 1
    assert backbone.get_timm_model().pos_embed.requires_grad


def test_architecture_with_a_fixed_input_size_is_created_at_the_image_size():
    settings = resolve_settings({"model.architecture": "eva02_tiny_patch14_224", "model.image_size": 28})
    assert create_backbone(settings)(torch.rand(1, 3, 28, 28)).shape == (1, 192)


@pytest.mark.parametrize("method", ["rcl", "rcl_plus"])
def test_frozen_statistics_keep_the_features_at_a_learning_rate_of_0(resnet_run, photos, tmp_path, method):
    settings = SETTINGS | {"model.weights": str(resnet_run), "model.norm_statistics": "frozen", "train.lr": 0}
    pretrain(photos, tmp_path, settings, method=method)
    expected = rcl_core.embed(resnet_run, photos)["features"]
    np.testing.assert_array_equal(rcl_core.embed(tmp_path, photos)["features"], expected)


@pytest.mark.parametrize(
    ("overrides", "update_count"),
    [({"model.norm_statistics": "batch"}, 2), ({"method": "finetune"}, 2), ({"method": "linear"}, 0)],
)
def test_loaded_statistics_move_only_with_batch_statistics(resnet_run, photos, tmp_path, overrides, update_count):
    pretrain(photos, tmp_path, SETTINGS | {"model.weights": str(resnet_run)} | overrides)
    assert load_model(tmp_path).bn1.num_batches_tracked == SETTINGS["train.steps"] + update_count


@pytest.mark.parametrize("architecture", ["rcl_plain16", "test_resnet", "test_convnext"])
def test_lws_rescales_the_classifier_of_a_finetuned_cnn(photos, tmp_path, architecture):
    pretrain(photos, tmp_path / "finetune", SETTINGS | {"model.architecture": architecture, "method": "finetune"})
    pretrain(photos, tmp_path / "lws", SETTINGS | {"model.weights": str(tmp_path / "finetune"), "method": "lws"})
    images = torch.rand(4, 3, 32, 32)
    logits, scaled_logits = (load_classifier(tmp_path / name)(images) for name in ("finetune", "lws"))
    scales = scaled_logits / logits
    torch.testing.assert_close(scales, scales[:1].expand(4, 3), rtol=1e-2, atol=0)


def test_layer_decay_lowers_the_learning_rate_of_early_layers(images):
    method = create_method(resolve_settings(SETTINGS, {"preset": "plain16", "method": "finetune"}), images)
    scales = sorted({group["lr_scale"] for group in method.get_parameter_groups()})
    assert scales == pytest.approx([0.65**exponent for exponent in (4, 3, 2, 1, 0)])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"method": "mae"}, "method=mae needs patch tokens, but test_resnet is not"),
        ({"method": "dinov2"}, "method=dinov2 needs patch tokens"),
        ({"augment.mask": 0.25}, r"augment\.mask=0\.25 drops patch tokens"),
        ({"model.width": 64}, r"model\.width=64 has no effect"),
        ({"model.architecture": "resnet81"}, "Did you mean"),
        ({"model.architecture": "resnet18.a1_in1k"}, r"Set model\.weights=resnet18\.a1_in1k"),
        ({"model.architecture": "rcl_plain16", "model.drop_path": 0.2}, "no stochastic depth"),
        ({"model.architecture": "rcl_plain16", "model.image_size": 4}, "cannot encode views of 4 px"),
        ({"model.architecture": "test_vit", "model.image_size": 40}, "not a multiple"),
        ({"model.architecture": "test_convnext", "model.norm_group_size": 4}, "has no BatchNorm"),
        ({"model.norm_statistics": "frozen", "model.norm_group_size": 4}, "are frozen"),
        ({"model.architecture": "deit_tiny_distilled_patch16_224", "method": "finetune"}, r"one nn\.Linear"),
        ({"model.architecture": "deit_tiny_distilled_patch16_224", "method": "dino"}, "cannot encode views of 14 px"),
        ({"model.weights": "weights.pt"}, "bare state dict"),
    ],
)
@pytest.mark.usefixtures("forbid_decoding")
def test_unsupported_settings_are_rejected_before_decoding(photos, tmp_path, overrides, message):
    with pytest.raises(RclError, match=message):
        pretrain(photos, tmp_path, RESNET_SETTINGS | overrides)


@pytest.mark.usefixtures("forbid_decoding")
def test_dinov2_rejects_a_vit_without_a_class_token(photos, tmp_path):
    export_timm_model(timm.create_model("test_vit", class_token=False, global_pool="avg"), tmp_path / "vit")
    with pytest.raises(RclError, match="distills the class token"):
        pretrain(photos, tmp_path / "run", SETTINGS | {"method": "dinov2", "model.weights": str(tmp_path / "vit")})


@pytest.mark.usefixtures("forbid_decoding")
def test_pretraining_from_batch_norm_weights_requires_a_choice_of_statistics(resnet_run, photos, tmp_path):
    with pytest.raises(RclError, match=r"set model\.norm_statistics=frozen"):
        pretrain(photos, tmp_path, SETTINGS | {"model.weights": str(resnet_run)})


def test_weights_without_batch_norm_continue_with_the_defaults(photos, tmp_path):
    export_timm_model(timm.create_model("test_convnext"), tmp_path / "initial")
    run_directory = pretrain(photos, tmp_path / "run", SETTINGS | {"model.weights": str(tmp_path / "initial")})
    initial_weight, trained_weight = (load_model(path).stem[0].weight for path in (tmp_path / "initial", run_directory))
    assert 0 < (trained_weight - initial_weight).abs().max() < 1e-4


def test_weights_of_another_architecture_are_rejected(resnet_run):
    settings = resolve_settings({"model.weights": str(resnet_run), "model.architecture": "test_convnext"})
    with pytest.raises(RclError, match=r"requires model\.architecture=test_resnet, got test_convnext"):
        create_backbone(settings)


@pytest.mark.usefixtures("forbid_decoding")
def test_compare_rejects_a_method_before_decoding(photos, tmp_path):
    with pytest.raises(RclError, match="needs patch tokens"):
        rcl_core.compare(photos, tmp_path, RESNET_SETTINGS, methods="rcl,mae")


@pytest.mark.usefixtures("skip_umap")
def test_compare_continues_from_a_cnn_and_describes_it(resnet_run, photos, tmp_path):
    settings = SETTINGS | {"model.weights": str(resnet_run), "model.norm_statistics": "frozen"}
    report = rcl_core.compare(photos, tmp_path, settings, methods="simclr")
    assert "The backbone is run: 32 px." in report.read_text()
    assert " 0% of patches dropped" in report.read_text()


def create_cnn_study(directory, photos, changes):
    return create_study(directory, photos, DEFAULT_SHAPE | RESNET_SETTINGS | changes)


@pytest.mark.usefixtures("forbid_decoding")
def test_study_rejects_a_method_before_decoding(photos, tmp_path):
    study = create_cnn_study(tmp_path, photos, {"methods": ["simclr", "mae"]})
    with pytest.raises(RclError, match="needs patch tokens"):
        _ = StudyRunner(study).datasets


def test_study_finetunes_a_cnn(photos, tmp_path):
    study = create_cnn_study(tmp_path, photos, {"recipes": ["finetune"]})
    runner = StudyRunner(study)
    job = study.create_job("simclr", recipe="finetune")
    runner.train_missing_jobs([job])
    assert all(RunDirectory(runner.get_training_directory(job) / stage).is_finished for stage in job.stages)


def test_fingerprint_depends_on_the_group_size(photos, tmp_path):
    studies = [create_cnn_study(tmp_path, photos, {"model.norm_group_size": size}) for size in (4, 8)]
    datasets = StudyRunner(studies[0]).datasets
    first, second = (compute_job_fingerprint(study, datasets, study.create_job("simclr")) for study in studies)
    assert first != second
