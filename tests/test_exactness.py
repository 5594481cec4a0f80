"""The gradient is independent of chunks and processes. Tests compare gradients, because Adam hides a wrong scale."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rcl_core import RclError, pretrain
from rcl_core.methods import losses
from rcl_core.training.distributed import DistributedContext
from rcl_core.training.hardware import Chunking
from rcl_core.training.inference import extract_features
from rcl_core.training.launcher import launch_processes
from tests import dense_timm
from tests.gradients import (
    DENSE_METHODS,
    OTHER_METHODS,
    assert_gradients_match,
    compute_dense_gradient,
    compute_gradient,
    create_trainer,
)
from tests.helpers import CPU_CONTEXT, TINY_SETTINGS, TINY_TIMM_SETTINGS, interrupt_at_step

WINDOW = TINY_SETTINGS["train.window"]
CHUNK_SIZES = (WINDOW, 4, 5, None)
SUBSET_SIZES = (7, 2)  # uneven shards, and an empty shard with 3 processes

# A window of 23 has BatchNorm groups of 5, 5, 5 and 8 rows.
CNN_SETTINGS = {"model.image_size": 48, "train.window": 23}
BATCH_NORM_SETTINGS = CNN_SETTINGS | {"model.norm_group_size": 5}
CNNS = {
    "plain": BATCH_NORM_SETTINGS | {"model.architecture": "rcl_plain16", "model.drop_path": 0},
    "resnet": BATCH_NORM_SETTINGS | {"model.architecture": "test_resnet"},
    "frozen resnet": CNN_SETTINGS | {"model.architecture": "test_resnet", "model.norm_statistics": "frozen"},
    "BatchNormAct2d": BATCH_NORM_SETTINGS | {"model.architecture": "test_efficientnet"},
    "convnext": CNN_SETTINGS | {"model.architecture": "test_convnext"},
}
OTHER_CNN_METHODS = ("rcl_plus", "byol", "dino", "finetune", "linear")


@pytest.fixture(scope="module")
def get_reference(images):
    """Return a function from a method to its dense gradient, or else to its gradient in a single chunk."""

    @cache
    def compute_reference(method):
        if method in DENSE_METHODS:
            return compute_dense_gradient(images, method)
        return compute_gradient(create_trainer(CPU_CONTEXT, images, method, WINDOW))

    return compute_reference


@pytest.mark.parametrize("method", DENSE_METHODS)
@pytest.mark.parametrize("chunk_size", [*CHUNK_SIZES, 1])
def test_chunked_gradient_matches_dense(images, get_reference, method, chunk_size):
    actual = compute_gradient(create_trainer(CPU_CONTEXT, images, method, chunk_size))
    assert_gradients_match(actual, get_reference(method))


@pytest.mark.parametrize("method", OTHER_METHODS)
@pytest.mark.parametrize("chunk_size", [5, 1])
def test_chunked_gradient_matches_single_chunk(images, get_reference, method, chunk_size):
    actual = compute_gradient(create_trainer(CPU_CONTEXT, images, method, chunk_size))
    assert_gradients_match(actual, get_reference(method))


def test_attention_blocks_independent_of_chunks(images):
    objective = {"attention_block": 6}
    actual = compute_gradient(create_trainer(CPU_CONTEXT, images, "rcl", 5, objective=objective))
    assert_gradients_match(actual, compute_dense_gradient(images, "rcl", objective=objective))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gradient_independent_of_cached_chunk_count(images, precision):
    trainer = create_trainer(CPU_CONTEXT, images, "rcl", 5, train={"precision": precision})
    expected = compute_gradient(trainer).gradient
    trainer.gradient = replace(trainer.gradient, chunking=Chunking(5, 3))
    assert torch.equal(compute_gradient(trainer).gradient, expected)


def test_bf16_gradient_approximates_fp32(images):
    fp32 = compute_gradient(create_trainer(CPU_CONTEXT, images, "mocov3", 5))
    bf16 = compute_gradient(create_trainer(CPU_CONTEXT, images, "mocov3", 5, train={"precision": "bf16"}))
    assert 0.95 < torch.cosine_similarity(fp32.gradient, bf16.gradient, dim=0) < 1


@pytest.fixture(scope="module")
def compiled_step(images):
    """Return the gradient with compiled blocks, and the number of graphs that were compiled."""
    graphs = []

    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph

    with mock.patch.object(torch, "compile", partial(torch.compile, backend=record_graph, fullgraph=True)):
        trainer = create_trainer(CPU_CONTEXT, images, "rcl", 5, train={"compile": "always"}, model={"depth": 3})
    return compute_gradient(trainer), len(graphs)


def test_compiled_gradient_matches_dense(images, compiled_step):
    actual, _ = compiled_step
    assert_gradients_match(actual, compute_dense_gradient(images, "rcl", model={"depth": 3}))


def test_chunk_size_causes_no_recompilation(compiled_step):
    _, graph_count = compiled_step
    assert 1 <= graph_count <= 3  # the teacher, and the student with and without gradients


# lightly's iBOT loss, which DINOv2 uses, does read values.
@pytest.mark.parametrize("method", [method for method in (*DENSE_METHODS, *OTHER_METHODS) if method != "dinov2"])
def test_gradient_reads_no_device_values(images, method):
    """Reading a meta tensor's values raises, and so does mixing it with a CPU tensor."""
    with (
        mock.patch.dict(losses.MAX_TILE_ENTRIES, meta=50),
        mock.patch.object(torch, "autocast", lambda *_, **__: nullcontext()),
    ):
        output = create_trainer(DistributedContext(torch.device("meta")), images, method, 5).gradient(0)
    assert all(tensor.is_meta for tensor in (*output.scalars.values(), output.stop_request_count))


def compute_cnn_step(context, images, cnn, chunk_size, method="mocov3"):
    """Return the gradient, and the buffers of the student's and any teacher's timm model after it."""
    trainer = create_trainer(context, images, method, chunk_size, **CNNS[cnn])
    gradient = compute_gradient(trainer)
    return gradient, {key: buffer for key, buffer in trainer.method.named_buffers() if "backbone.model." in key}


@pytest.fixture(scope="module")
def assert_cnn_step_is_exact(images):
    """Return a function that compares a result of `compute_cnn_step` with the dense step, or else a single chunk."""

    @cache
    def compute_reference(cnn, method):
        if method != "mocov3":
            return compute_cnn_step(CPU_CONTEXT, images, cnn, 25, method)
        return dense_timm.compute_mocov3_step(create_trainer(CPU_CONTEXT, images, method, None, **CNNS[cnn]), images)

    def assert_step_matches(actual, cnn, method="mocov3"):
        gradient, buffers = actual
        expected_gradient, expected_buffers = compute_reference(cnn, method)
        assert_gradients_match(gradient, expected_gradient)
        torch.testing.assert_close(buffers, expected_buffers)

    return assert_step_matches


@pytest.mark.parametrize("cnn", CNNS)
@pytest.mark.parametrize("chunk_size", [3, 17, None])
def test_cnn_gradient_and_statistics_match_dense(images, assert_cnn_step_is_exact, cnn, chunk_size):
    assert_cnn_step_is_exact(compute_cnn_step(CPU_CONTEXT, images, cnn, chunk_size), cnn)


@pytest.mark.parametrize("method", OTHER_CNN_METHODS)
def test_cnn_gradient_and_statistics_match_single_chunk(images, assert_cnn_step_is_exact, method):
    assert_cnn_step_is_exact(compute_cnn_step(CPU_CONTEXT, images, "resnet", 5, method), "resnet", method)


def test_compiled_cnn_matches_dense(images, assert_cnn_step_is_exact):
    with (
        mock.patch.object(torch, "compile", partial(torch.compile, backend="eager")),
        mock.patch.dict(CNNS["plain"], {"train.compile": "always"}),
    ):
        actual = compute_cnn_step(CPU_CONTEXT, images, "plain", 10)
    assert_cnn_step_is_exact(actual, "plain")


def test_batch_norm_reads_no_device_values(images):
    with (
        mock.patch.dict(losses.MAX_TILE_ENTRIES, meta=50),
        mock.patch.object(torch, "autocast", lambda *_, **__: nullcontext()),
    ):
        trainer = create_trainer(DistributedContext(torch.device("meta")), images, "rcl", 10, **CNNS["resnet"])
        assert trainer.gradient(0).scalars["loss"].is_meta


def test_more_processes_than_groups_are_rejected(images):
    with pytest.raises(RclError, match=r"5 processes need a BatchNorm group each, but train\.window=23 has 4"):
        create_trainer(replace(CPU_CONTEXT, world_size=5), images, "rcl", None, **CNNS["plain"])


def test_resumed_batch_norm_run_is_bit_exact(photos, tmp_path):
    settings = TINY_TIMM_SETTINGS | CNNS["resnet"] | {"model.drop_path": 0.2, "train.chunk": 10, "train.steps": 4}
    pretrain(photos, tmp_path / "whole", settings)
    interrupt_at_step(2, photos, tmp_path / "resumed", settings)
    pretrain(photos, tmp_path / "resumed", settings)
    assert (tmp_path / "resumed/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


def extract_subset_features(context, images):
    backbone = create_trainer(context, images, "rcl", None).method.backbone
    return [extract_features(backbone, images.select_subset(range(size)), 16, context) for size in SUBSET_SIZES]


def compute_distributed_results(context, images):
    cases = [(method, chunk_size) for method in DENSE_METHODS for chunk_size in CHUNK_SIZES]
    cases += [(method, 3) for method in OTHER_METHODS]
    gradients = {case: compute_gradient(create_trainer(context, images, *case)) for case in cases}

    trainer = create_trainer(context, images, "rcl", 2)
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
        mock.patch.object(trainer.method, "update_teacher", wraps=trainer.method.update_teacher) as update_teacher,
    ):
        trainer.step()
    parameters = torch.nn.utils.parameters_to_vector(trainer.method.parameters()).detach()
    return {
        "gradients": gradients,
        "cnn_steps": {(cnn, "mocov3"): compute_cnn_step(context, images, cnn, 5) for cnn in CNNS}
        | {("resnet", method): compute_cnn_step(context, images, "resnet", 10, method) for method in OTHER_CNN_METHODS},
        "all_reduce_count": all_reduce.call_count,
        "teacher_update_count": update_teacher.call_count,
        "parameters_by_rank": context.all_gather_rows(parameters[None], context.world_size),
        "features": extract_subset_features(context, images),
    }


@pytest.fixture(scope="module", params=[2, 3])
def process_count(request):
    return request.param


@pytest.fixture(scope="module")
def distributed_results(images, process_count):
    return launch_processes(compute_distributed_results, process_count, images)


def test_distributed_gradient_matches_reference(distributed_results, get_reference):
    for (method, _), actual in distributed_results["gradients"].items():
        assert_gradients_match(actual, get_reference(method))


def test_distributed_cnn_gradient_and_statistics_match_reference(distributed_results, assert_cnn_step_is_exact):
    for (cnn, method), actual in distributed_results["cnn_steps"].items():
        assert_cnn_step_is_exact(actual, cnn, method)


def test_step_calls_all_reduce_once(distributed_results):
    assert distributed_results["all_reduce_count"] == 1


def test_step_updates_teacher_once(distributed_results):
    assert distributed_results["teacher_update_count"] == 1


def test_parameters_are_identical_on_all_ranks(distributed_results, process_count):
    parameters_by_rank = distributed_results["parameters_by_rank"]
    assert len(parameters_by_rank) == process_count
    assert (parameters_by_rank == parameters_by_rank[0]).all()


def test_distributed_features_match_single_process(images, distributed_results):
    torch.testing.assert_close(distributed_results["features"], extract_subset_features(CPU_CONTEXT, images))
