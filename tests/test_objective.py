"""`intervention_loss`, which is Equation 9, and the tiled operations that it is built on."""

import json
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from rcl_core import intervention_loss
from rcl_core.methods.losses import MAX_TILE_ENTRIES
from rcl_core.methods.rcl import compute_attention_statistics
from tests import dense


def make_loss_inputs(row_count, feature_dim, seed=0):
    """Return v1, v2, q1, q2, k1 and k2."""
    generator = torch.Generator().manual_seed(seed)
    shape = (row_count, feature_dim)
    return [torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True) for _ in range(6)]


def test_loss_and_gradients_match_the_authors_release():
    example = json.loads(Path(__file__).with_name("objective_example.json").read_text())
    inputs = {
        name: torch.tensor(values, dtype=torch.float64, requires_grad=True)
        for name, values in example["inputs"].items()
    }
    loss = intervention_loss(**inputs, temperature=example["temperature"])
    loss.backward()
    assert loss.item() == pytest.approx(example["loss"], rel=1e-12)
    for name, expected in example["gradients"].items():
        torch.testing.assert_close(inputs[name].grad, torch.tensor(expected, dtype=torch.float64), rtol=0, atol=1e-12)


def test_keys_receive_no_gradient():
    *student_inputs, k1, k2 = make_loss_inputs(9, 4)
    intervention_loss(*student_inputs, k1, k2).backward()
    assert k1.grad is None
    assert k2.grad is None


@given(
    row_count=st.integers(2, 40),
    feature_dim=st.integers(2, 8),
    tile_entries=st.integers(1, 300),
    block=st.none() | st.integers(1, 50),
    seed=st.integers(0, 99),
)
def test_tiled_loss_matches_dense_loss(row_count, feature_dim, tile_entries, block, seed):
    inputs = make_loss_inputs(row_count, feature_dim, seed)
    student_inputs = inputs[:4]
    with mock.patch.dict(MAX_TILE_ENTRIES, cpu=tile_entries):
        loss = intervention_loss(*inputs, 0.3, block)
        gradients = torch.autograd.grad(loss, student_inputs)
    expected = dense.compute_intervention_loss(*inputs, 0.3, block)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, student_inputs))


def test_block_of_one_row_gives_the_simclr_loss():
    v1, v2, *other_inputs = make_loss_inputs(9, 4)
    torch.testing.assert_close(intervention_loss(v1, v2, *other_inputs, block=1), dense.compute_info_nce(v2, v1, 0.2))


@pytest.mark.parametrize("row_count", [8, 3000], ids=["one tile", "several tiles"])
def test_loss_runs_on_a_device_other_than_cpu_and_cuda(row_count):
    inputs = [torch.empty(row_count, 4, device="meta", requires_grad=True) for _ in range(6)]
    loss = intervention_loss(*inputs)
    loss.backward()
    assert loss.is_meta
    assert inputs[0].grad.shape == (row_count, 4)


def test_largest_allocation_is_one_tile():
    output_sizes = []

    class OutputSizeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, arguments=(), keywords=None):
            output = function(*arguments, **(keywords or {}))
            if isinstance(output, torch.Tensor):
                output_sizes.append(output.numel())
            return output

    inputs = make_loss_inputs(600, 2)
    with mock.patch.dict(MAX_TILE_ENTRIES, cpu=30_000), OutputSizeRecorder():
        intervention_loss(*inputs).backward()
    assert max(output_sizes) == 30_000


def test_tiles_are_not_saved_for_the_backward_pass():
    saved_sizes = []

    def record_size(tensor):
        saved_sizes.append(tensor.numel())
        return tensor

    with (
        mock.patch.dict(MAX_TILE_ENTRIES, cpu=30_000),
        torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor),
    ):
        intervention_loss(*make_loss_inputs(600, 2))
    assert 0 < sum(saved_sizes) < 600 * 600 / 10


def test_statistics_of_uniform_attention():
    statistics = compute_attention_statistics(torch.zeros(8, 8), torch.eye(8))
    assert statistics["attention_entropy"].item() == pytest.approx(math.log(8))
    assert statistics["attention_diagonal"].item() == pytest.approx(1 / 8)


def test_statistics_of_identity_attention():
    statistics = compute_attention_statistics(1000 * torch.eye(8), torch.eye(8))
    assert statistics["attention_entropy"].item() == 0
    assert statistics["attention_diagonal"].item() == 1
