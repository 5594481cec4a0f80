"""The decoupled loss of `rcl_plus`, and the replay buffer."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rcl_core import pretrain
from rcl_core.config import resolve_settings
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.replay_buffer import ReplayBuffer
from rcl_core.data.streams import create_stream
from rcl_core.methods.losses import MAX_TILE_ENTRIES
from rcl_core.methods.rcl_plus import compute_decoupled_loss
from rcl_core.run_directory import RunDirectory
from rcl_core.training import checkpoints
from rcl_core.training.trainer import Trainer
from tests.helpers import CPU_CONTEXT, TINY_SETTINGS


@given(image_count=st.integers(2, 7), tile_entries=st.integers(1, 200), temperature=st.floats(0.05, 1))
def test_tiled_decoupled_loss_matches_the_formula(image_count, tile_entries, temperature):
    view_count = 2 * image_count
    generator = torch.Generator().manual_seed(image_count)
    views = torch.randn(view_count, 5, generator=generator, dtype=torch.float64, requires_grad=True)
    all_logits = torch.cosine_similarity(views[:, None], views, dim=2) / temperature
    view_losses = []
    for row, logits in enumerate(all_logits):
        positive_column = (row + image_count) % view_count
        negative_columns = [column for column in range(view_count) if column not in (row, positive_column)]
        view_losses.append(logits[negative_columns].exp().sum().log() - logits[positive_column])
    expected = 2 * temperature * torch.stack(view_losses).mean()

    with mock.patch.dict(MAX_TILE_ENTRIES, cpu=tile_entries):
        loss = compute_decoupled_loss(*views.chunk(2), temperature)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, views), torch.autograd.grad(expected, views))


def create_buffer_and_stream(images, overrides):
    settings = resolve_settings(TINY_SETTINGS, {"method": "rcl_plus"}, overrides)
    return ReplayBuffer(settings), create_stream(images, settings)


def create_sudden_drift_buffer_and_stream(images, capacity, replay_fraction, seed):
    overrides = {"stream.kind": "sudden", "stream.phases": 3, "memory.size": capacity, "memory.replay": replay_fraction}
    return create_buffer_and_stream(images, overrides | {"seed": seed})


@given(capacity=st.integers(1, 60), replay_fraction=st.floats(0.1, 0.9), seed=st.integers(0, 99))
def test_window_is_full_and_has_no_future_images(images, capacity, replay_fraction, seed):
    buffer, stream = create_sudden_drift_buffer_and_stream(images, capacity, replay_fraction, seed)
    for step in range(6):
        window = buffer.sample_window_indices(step, stream)
        assert len(window) == 16
        assert stream.get_partition_indices(window).max() == stream.partition_schedule[step]
        buffer.add_indices(window, stream)


@given(capacity=st.integers(1, 60), replay_fraction=st.floats(0.1, 0.9), seed=st.integers(0, 99))
def test_buffer_stores_distinct_past_images_up_to_its_capacity(images, capacity, replay_fraction, seed):
    buffer, stream = create_sudden_drift_buffer_and_stream(images, capacity, replay_fraction, seed)
    past_indices = set()
    for step in range(6):
        window = buffer.sample_window_indices(step, stream)
        buffer.add_indices(window, stream)
        past_indices |= set(window)
        assert set(buffer.buffer_indices) <= past_indices
        assert len(set(buffer.buffer_indices)) == len(buffer.buffer_indices) == min(capacity, len(past_indices))


def test_default_capacity_is_a_fifth_of_the_images(images):
    buffer, stream = create_buffer_and_stream(images, {})
    buffer.add_indices(np.arange(48), stream)
    assert len(buffer.buffer_indices) == 10


def test_replay_fills_its_fraction_of_the_window_from_past_partitions(images):
    buffer, stream = create_buffer_and_stream(images, {"stream.kind": "domain", "stream.phases": 2})
    buffer.add_indices(np.arange(48), stream)
    window = buffer.sample_window_indices(5, stream)
    assert len(set(window)) == 16
    assert stream.get_partition_indices(window).tolist() == [1] * 12 + [0] * 4


def test_retention_probability_is_independent_of_frequency_and_recency(images):
    windows = [np.arange(4), np.arange(4, 8), *[np.arange(8, 12)] * 5]
    seed_count = 600
    retention_counts = np.zeros(12)
    for seed in range(seed_count):
        buffer, stream = create_buffer_and_stream(images, {"seed": seed, "memory.size": 3})
        for window in windows:
            buffer.add_indices(window, stream)
        retention_counts[buffer.buffer_indices] += 1
    np.testing.assert_allclose(retention_counts / seed_count, 3 / 12, atol=0.06)


@pytest.mark.parametrize("method", ["rcl_plus", "simclr"])
def test_training_with_replay_is_independent_of_labels(images, method):
    settings = resolve_settings(TINY_SETTINGS, {"method": method, "memory.replay": 0.5})

    def compute_losses(dataset):
        trainer = Trainer(dataset, settings, CPU_CONTEXT)
        return [trainer.step().scalars["loss"] for _ in range(4)]

    unlabelled = ImageDataset(images.pixel_file, images.entries, images.rows.assign(label=""), images.preprocessing)
    assert compute_losses(unlabelled) == compute_losses(images)


def test_replay_is_independent_of_the_process_count(photos, tmp_path):
    settings = TINY_SETTINGS | {"method": "rcl_plus", "stream.kind": "recurring", "stream.phases": 3}

    def train_and_read_results(process_count):
        run_directory = pretrain(photos, tmp_path / str(process_count), settings | {"train.processes": process_count})
        run = RunDirectory(run_directory)
        buffer_indices = checkpoints.load_latest_checkpoint(run)["model"]["memory._extra_state"].tolist()
        return buffer_indices, [line["loss"] for line in run.read_log()]

    expected_indices, expected_losses = train_and_read_results(1)
    buffer_indices, losses = train_and_read_results(2)
    assert len(expected_indices) == 10
    assert buffer_indices == expected_indices
    assert losses == pytest.approx(expected_losses, abs=1e-3)
