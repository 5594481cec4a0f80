"""Stateless samplers of the image indices in each window: shuffled epochs, or class-balanced sampling."""

from functools import lru_cache

import numpy as np

from rcl_core.data.rng import StepRng, create_bit_generator

_CONSECUTIVE_IMAGES_PER_CLASS = 4


@lru_cache(maxsize=2)
def _create_epoch_permutation(seed: int, epoch: int, length: int) -> np.ndarray:
    # Sorts raw bits, because NumPy does not keep `Generator.permutation` stable across releases.
    sort_keys = create_bit_generator(seed, "order", epoch).random_raw(length)
    return np.argsort(sort_keys, kind="stable")


def sample_shuffled_indices(seed: int, step: int, window: int, image_count: int) -> np.ndarray:
    """Return the `window` image indices of `step`. A window may span several epochs, so no image is dropped."""
    epoch, start = divmod(step * window, image_count)
    segments = []
    remaining_count = window
    while remaining_count > 0:
        permutation = _create_epoch_permutation(seed, epoch, image_count)
        segment = permutation[start : start + remaining_count]
        segments.append(segment)
        remaining_count -= len(segment)
        epoch += 1
        start = 0
    return np.concatenate(segments)


def sample_class_balanced_indices(seed: int, step: int, window: int, class_counts: np.ndarray) -> np.ndarray:
    """Return the `window` image indices of `step`, with every class equally frequent.

    Each cycle visits the classes in a new random order, and samples 4 images of each with replacement.

    Args:
        seed: The run's seed.
        step: The optimizer step, counted from 0.
        window: The number of indices to return.
        class_counts: The number of images in each class, of shape (classes,).

    Returns:
        Indices into the images sorted by class, of shape (window,).
    """
    class_count = len(class_counts)
    sample_indices = step * window + np.arange(window)  # counted from the start of the run
    cycles, offsets_in_cycle = np.divmod(sample_indices // _CONSECUTIVE_IMAGES_PER_CLASS, class_count)
    cycle_range = range(cycles[0], cycles[-1] + 1)
    permutations = np.array([_create_epoch_permutation(seed, cycle, class_count) for cycle in cycle_range])
    class_indices = permutations[cycles - cycles[0], offsets_in_cycle]  # (window,)

    uniform_samples = StepRng(seed, step, range(window)).sample_uniform("balanced", 1)[:, 0]
    offsets_in_class = (uniform_samples * class_counts[class_indices]).astype(int)
    class_starts = class_counts.cumsum() - class_counts
    return class_starts[class_indices] + offsets_in_class
