"""The supervised methods, with their augmentations and their sampler."""

import random

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from timm.data import auto_augment

from rcl_core import RclError, pretrain
from rcl_core.config import resolve_settings
from rcl_core.data.device_transfer import convert_to_float_tensor
from rcl_core.data.rng import StepRng
from rcl_core.data.samplers import sample_class_balanced_indices
from rcl_core.data.transforms.mixup import apply_random_erasing, mix_pairs
from rcl_core.data.transforms.rand_augment import OPERATIONS
from rcl_core.methods.base import create_method
from tests.helpers import CPU_CONTEXT, TINY_SETTINGS, make_image


def test_rand_augment_has_timms_operations():
    assert list(OPERATIONS) == auto_augment.rand_augment_choices("")


@pytest.mark.parametrize("level", [0.9, -0.45])
@pytest.mark.parametrize("name", OPERATIONS)
def test_rand_augment_operation_matches_timm(name, level, monkeypatch):
    image = make_image("a", 0, (48, 48))
    monkeypatch.setattr(random, "random", lambda: float(level < 0))  # timm samples the sign with it
    options = {"img_mean": (128, 128, 128), "interpolation": Image.Resampling.BILINEAR}
    expected = np.asarray(auto_augment.AugmentOp(name, 1, 10 * abs(level), options)(image))
    batch = convert_to_float_tensor(np.array(image)[None], CPU_CONTEXT.device)
    augmented = OPERATIONS[name](batch, torch.tensor(level).view(1, 1, 1, 1))
    pixels = 255 * augmented[0].permute(1, 2, 0).numpy()
    assert np.abs(pixels - expected).mean() < 1


@given(seed=st.integers(0, 10**6), image_count=st.integers(2, 7))
def test_mixed_targets_equal_the_pixel_fractions(seed, image_count):
    targets = torch.eye(image_count)
    one_hot_images = targets[:, :, None, None].repeat(1, 1, 12, 12)  # image i is 1 in channel i and 0 elsewhere
    mixed_images, mixed_targets = mix_pairs(one_hot_images, targets, 1, StepRng(seed, 0, range(image_count)))
    torch.testing.assert_close(mixed_images.mean(dim=(2, 3)), mixed_targets)


@pytest.fixture(scope="module")
def erased_fractions():
    """The erased fraction of each of 800 images, with augment.erase=0.25."""
    black_images = torch.zeros(800, 1, 32, 32)
    erased = apply_random_erasing(black_images, 0.25, torch.tensor(0.5), torch.tensor(0.2), StepRng(0, 0, range(800)))
    return (erased != 0).float().mean(dim=(1, 2, 3))


def test_erasing_applies_with_its_probability(erased_fractions):
    assert 160 < (erased_fractions > 0).sum() < 240


def test_erasing_covers_up_to_a_third_of_an_image(erased_fractions):
    assert 0.3 < erased_fractions.max() < 0.36


def test_balanced_sampler_gives_each_class_the_same_count():
    class_counts = np.array([100, 10, 1])
    class_indices = np.repeat(range(3), class_counts)
    indices = np.concatenate([sample_class_balanced_indices(0, step, 10, class_counts) for step in range(120)])
    assert np.bincount(class_indices[indices]).tolist() == [400, 400, 400]
    assert len(set(indices)) > 100


@pytest.fixture(scope="module")
def bal_bce(images):
    return create_method(resolve_settings(TINY_SETTINGS, {"method": "bal_bce"}), images)


def test_layer_decay_scales_the_learning_rate_by_depth(bal_bce):
    assert {group["lr_scale"] for group in bal_bce.build_optimizer().param_groups} >= {1, 0.75, 0.75**2}


def test_bal_bce_adds_the_prior_log_odds(bal_bce):
    logits = torch.tensor([[1.0, -1, 0]])
    prior = torch.tensor([24, 16, 8]) / 48
    probabilities = (logits + prior.log() - (1 - prior).log()).sigmoid()[0]
    expected = -((1 - probabilities[0]).log() + probabilities[1].log() + (1 - probabilities[2]).log())
    loss = bal_bce.compute_image_losses(logits, torch.tensor([[0.0, 1, 0]]))
    assert loss.item() == pytest.approx(expected.item())


@pytest.fixture(scope="module")
def run_directories(photos, finished_run, tmp_path_factory):
    """The runs of linear and finetune from a pre-trained backbone, and of crt and lws from the fine-tuned one."""
    root_directory = tmp_path_factory.mktemp("classifiers")

    def train_classifier(method, weights, overrides):
        settings = TINY_SETTINGS | {"method": method, "train.steps": 40, "model.weights": str(weights)} | overrides
        return pretrain(photos, root_directory / method, settings)

    finetune_overrides = {"train.lr": 0.3, "train.max_lr": 1, "augment.rand_augment": 0}
    finetuned_run = train_classifier("finetune", finished_run, finetune_overrides)
    return {
        "finetune": finetuned_run,
        "linear": train_classifier("linear", finished_run, {"train.lr": 300}),
        "crt": train_classifier("crt", finetuned_run, {"train.lr": 1}),
        "lws": train_classifier("lws", finetuned_run, {"train.lr": 1}),
    }


def read_weights(run_directory):
    return safetensors.torch.load_file(run_directory / "model.safetensors")


@pytest.mark.parametrize("method", ["linear", "finetune", "crt", "lws"])
def test_exported_classifier_predicts_the_labels_in_timm(run_directories, images, method):
    model = timm.create_model(f"local-dir:{run_directories[method]}", pretrained=True).eval()
    config = model.pretrained_cfg
    mean, std = (torch.tensor(config[name]).view(3, 1, 1) for name in ("mean", "std"))
    pixels = convert_to_float_tensor(images.get_center_crops(np.arange(48), 16), CPU_CONTEXT.device)
    logits = model((pixels - mean) / std)
    predictions = np.array(config["label_names"])[logits.argmax(dim=1)]
    assert (predictions == images.labels).mean() > 0.8


@pytest.mark.parametrize("method", ["crt", "lws"])
def test_second_stage_changes_only_the_classifier(run_directories, method):
    initial_weights = read_weights(run_directories["finetune"])
    weights = read_weights(run_directories[method])
    changed_keys = {key for key in initial_weights if not torch.equal(weights[key], initial_weights[key])}
    assert changed_keys == {"head.weight", "head.bias"}


def test_lws_applies_one_scale_per_class(run_directories):
    initial_weights = read_weights(run_directories["finetune"])
    weights = read_weights(run_directories["lws"])
    scales = weights["head.bias"] / initial_weights["head.bias"]
    torch.testing.assert_close(weights["head.weight"], initial_weights["head.weight"] * scales[:, None])


def test_lws_requires_a_finetuned_run(photos, finished_run, tmp_path):
    with pytest.raises(RclError, match="fine-tuned on these same labels"):
        pretrain(photos, tmp_path / "run", TINY_SETTINGS | {"model.weights": str(finished_run)}, method="lws")
