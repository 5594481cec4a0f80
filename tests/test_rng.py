"""The counter-based RNG and the shuffled sampler."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rcl_core.data.rng import StepRng
from rcl_core.data.samplers import sample_shuffled_indices

SEEDS = st.integers(0, 2**62)
STEPS = st.integers(0, 10**6)


@given(seed=SEEDS, step=STEPS, start=st.integers(0, 30), samples_per_row=st.integers(1, 9))
def test_row_samples_independent_of_chunk_start(seed, step, start, samples_per_row):
    window_samples = StepRng(seed, step, range(40)).sample_uniform("mask", samples_per_row)
    chunk_samples = StepRng(seed, step, range(start, 40)).sample_uniform("mask", samples_per_row)
    assert np.array_equal(chunk_samples, window_samples[start:])


@given(seed=SEEDS, step=STEPS, samples_per_row=st.integers(1, 9))
def test_samples_differ_between_steps(seed, step, samples_per_row):
    samples = StepRng(seed, step, range(40)).sample_uniform("mask", samples_per_row)
    next_samples = StepRng(seed, step + 1, range(40)).sample_uniform("mask", samples_per_row)
    assert not np.array_equal(next_samples, samples)


@given(seed=st.integers(0, 99), window=st.integers(2, 30), image_count=st.integers(1, 60))
def test_each_epoch_contains_each_image_once(seed, window, image_count):
    windows = [sample_shuffled_indices(seed, step, window, image_count) for step in range(image_count)]
    epochs = np.concatenate(windows).reshape(window, image_count)  # image_count steps make `window` epochs
    assert (np.sort(epochs) == np.arange(image_count)).all()
