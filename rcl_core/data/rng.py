"""Counter-based random numbers: each value is a function of the seed, an RNG key, the step and the row of the window.

No generator state exists between calls, so results do not depend on the chunk size, the process count or resuming.

An RNG key is the string that names one use of random numbers, such as "erase" or "view 0". Every string passed to a
`StepRng` method or to `create_bit_generator` is hashed into the seed. RNG keys are therefore data, not identifiers:
editing one, even its spelling, changes the results of every run that uses it. Give each new use its own key.
"""

import math
import zlib
from dataclasses import dataclass

import numpy as np

_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # (right shift, multiplier)


def create_bit_generator(seed: int, rng_key: str, counter: int) -> np.random.PCG64:
    """Return a generator seeded with `seed`, the CRC-32 of `rng_key`, and `counter` (a step or an epoch)."""
    return np.random.PCG64([zlib.crc32(rng_key.encode()), counter, seed])


@dataclass(frozen=True)
class StepRng:
    """The random numbers of one chunk of one step. A row gets the same values in any chunk that contains it.

    Attributes:
        seed: The run's seed.
        step: The optimizer step, counted from 0.
        rows: The consecutive rows of the window that make up the chunk.
    """

    seed: int
    step: int
    rows: range

    def sample_uniform(self, rng_key: str, samples_per_row: int) -> np.ndarray:
        """Return float64 samples in [0, 1), of shape (len(rows), samples_per_row)."""
        bit_generator = create_bit_generator(self.seed, rng_key, self.step)
        bit_generator.advance(self.rows.start * samples_per_row)  # each float64 consumes exactly one output
        return np.random.Generator(bit_generator).random((len(self.rows), samples_per_row))

    def sample_per_view(self, rng_key: str, view_count: int, *shape: int) -> np.ndarray:
        """Return samples in [0, 1), of shape (view_count * len(rows), *shape): all rows of view 0, then of view 1."""
        samples = self.sample_uniform(rng_key, view_count * math.prod(shape))
        samples = samples.reshape(-1, view_count, *shape)  # (rows, views, *shape)
        return samples.swapaxes(0, 1).reshape(-1, *shape)

    def create_generator(self, rng_key: str) -> np.random.Generator:
        """Return a generator that does not depend on `rows`, for values that the whole window shares."""
        return np.random.Generator(create_bit_generator(self.seed, rng_key, self.step))

    def select_rows(self, window_values: np.ndarray) -> np.ndarray:
        """Return this chunk's slice of `window_values`, which has one entry per row of the window."""
        return window_values[self.rows.start : self.rows.stop]


def hash_to_unit_interval(seed: int, indices: np.ndarray) -> np.ndarray:
    """Map each integer in `indices` to a fixed pseudorandom value in [0, 1), with SplitMix64's mixing rounds."""
    offset = create_bit_generator(seed, "scatter", 0).random_raw(1)
    hashes = indices.astype(np.uint64) * _SPLITMIX_INCREMENT + offset
    for shift, multiplier in _SPLITMIX_ROUNDS:
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(multiplier)
    return (hashes >> np.uint64(11)) / 2**53  # the top 53 bits, a float64's precision
