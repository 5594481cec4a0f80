"""The CUDA path. The other tests are for the CPU, and `make test` hides any GPU from them."""

import numpy as np
import pytest
import torch

from rcl_core import embed, pretrain
from rcl_core.config_sections import AugmentationConfig
from rcl_core.data.rng import StepRng
from rcl_core.data.transforms.views import create_view_pair
from rcl_core.evaluation import linear_probe
from rcl_core.metrics.knn import find_nearest_neighbors
from rcl_core.run_directory import RunDirectory
from rcl_core.training.distributed import DistributedContext
from tests.gradients import (
    DENSE_METHODS,
    OTHER_METHODS,
    assert_gradients_match,
    compute_dense_gradient,
    compute_gradient,
    create_trainer,
)
from tests.helpers import CPU_CONTEXT, TINY_SETTINGS, format_overrides, interrupt_at_step, start_process, wait_for_exit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU_CONTEXT = DistributedContext(torch.device("cuda"))


@pytest.fixture(autouse=True)
def disable_tf32_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # the dense reference embeds patches with one


@pytest.fixture
def random_features():
    return torch.randn(300, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("method", DENSE_METHODS)
@pytest.mark.parametrize("chunk_size", [5, None])
def test_chunked_gradient_matches_dense(images, method, chunk_size):
    actual = compute_gradient(create_trainer(GPU_CONTEXT, images, method, chunk_size))
    assert_gradients_match(actual, compute_dense_gradient(images, method, GPU_CONTEXT))


@pytest.mark.parametrize("method", ["byol", "dino", "dinov2", "mae", "finetune", "deit3", "linear"])
def test_gradient_matches_cpu(images, method):
    actual = compute_gradient(create_trainer(GPU_CONTEXT, images, method, 5)).gradient
    expected = compute_gradient(create_trainer(CPU_CONTEXT, images, method, 5)).gradient
    assert (actual - expected).norm() / expected.norm() < 1e-2


@pytest.mark.parametrize(("precision", "min_similarity"), [("fp32", 0.9999), ("bf16", 0.95)])
def test_compiled_gradient_approximates_eager_fp32(images, precision, min_similarity):
    train = {"compile": "always", "precision": precision}
    expected = compute_gradient(create_trainer(GPU_CONTEXT, images, "mocov3", 8)).gradient
    actual = compute_gradient(create_trainer(GPU_CONTEXT, images, "mocov3", 8, train=train)).gradient
    assert torch.cosine_similarity(actual, expected, dim=0) > min_similarity


@pytest.mark.parametrize("method", [*DENSE_METHODS, *OTHER_METHODS])
def test_bf16_losses_approximate_cpu_fp32(images, method):
    def compute_losses(context, precision):
        trainer = create_trainer(context, images, method, 5, train={"precision": precision})
        return [trainer.step().scalars["loss"] for _ in range(2)]

    assert compute_losses(GPU_CONTEXT, "bf16") == pytest.approx(compute_losses(CPU_CONTEXT, "fp32"), rel=0.1)


def test_views_match_cpu(images):
    arguments = (images, np.arange(48), 16, AugmentationConfig(), StepRng(0, 0, range(48)))
    actual = create_view_pair(*arguments, GPU_CONTEXT.device).cpu()
    expected = create_view_pair(*arguments, CPU_CONTEXT.device)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)


def test_step_does_not_synchronize(images):
    trainer = create_trainer(GPU_CONTEXT, images, "rcl", 5, train={"precision": "bf16"})
    trainer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.method.update_teacher(0.99)
        output = trainer.gradient(1)
        trainer.optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert output.scalars["loss"].isfinite()


def assert_same_features(photos, actual_run, expected_run):
    """Weights cannot be compared: GPU sums are nondeterministic, and Adam amplifies that in unused directions."""
    actual = embed(actual_run, photos)["features"]
    expected = embed(expected_run, photos)["features"]
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 1e-3


def test_resumed_run_matches_uninterrupted(photos, finished_run, tmp_path):
    interrupt_at_step(3, photos, tmp_path / "run")
    assert_same_features(photos, pretrain(photos, tmp_path / "run", TINY_SETTINGS), finished_run)


def test_nccl_run_matches_single_process(photos, finished_run, tmp_path):
    run = RunDirectory(tmp_path / "run")
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=1", "-m"]
    command = ["rcl_core", "pretrain", photos, "--out", run.directory, *format_overrides(TINY_SETTINGS)]
    wait_for_exit(start_process(*torchrun, *command))
    assert torch.cuda.get_device_name() in run.metadata_file.read_text()
    assert_same_features(photos, run.directory, finished_run)


def test_probe_matches_cpu(random_features, monkeypatch):
    labels = random_features[:, :3].argmax(dim=1)
    actual = next(linear_probe.fit_probe_grid(random_features, labels))
    monkeypatch.setattr(linear_probe, "get_default_device", lambda: CPU_CONTEXT.device)
    expected = next(linear_probe.fit_probe_grid(random_features, labels))
    torch.testing.assert_close(actual.weight, expected.weight, rtol=0, atol=1e-2)


def test_each_feature_is_its_own_nearest_neighbor(random_features):
    _, indices = find_nearest_neighbors(random_features, random_features, 1)
    assert indices.flatten().tolist() == list(range(300))
