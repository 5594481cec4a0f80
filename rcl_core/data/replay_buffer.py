"""The replay buffer: a bounded sample of earlier images that supplies the fraction memory.replay of each window."""

import numpy as np
import torch
from torch import Tensor, nn

from rcl_core.config import Settings
from rcl_core.data.rng import StepRng, hash_to_unit_interval
from rcl_core.data.streams import Stream

# Of the training set. With a fixed capacity, each buffered image would be replayed too often in a large data set.
_DEFAULT_CAPACITY_FRACTION = 0.2


class ReplayBuffer(nn.Module):
    """A reservoir sample of the distinct images seen so far, regardless of how often or how recently each was seen.

    It stores image indices, not pixels, and is an nn.Module so that checkpoints include it.

    Attributes:
        buffer_indices: The buffered indices into `stream.images`, sorted.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.buffer_indices = np.array([], np.int64)

    def sample_window_indices(self, step: int, stream: Stream) -> np.ndarray:
        """Return the train.window image indices of `step`: new images from `stream`, then replayed images.

        Replayed images replace new ones, so replay adds no computation. While the buffer has too few images, the
        remainder comes from `stream`.
        """
        window = self.settings.train.window
        new_indices = stream.sample_indices(step, self.settings.new_image_count)
        replay_candidates = np.setdiff1d(self.buffer_indices, new_indices)
        rng = StepRng(self.settings.seed, step, range(len(replay_candidates)))
        permutation = rng.sample_uniform("recall", 1)[:, 0].argsort()
        indices = np.concatenate([new_indices, replay_candidates[permutation]])
        if len(indices) < window:
            padding_indices = stream.sample_indices(step, window)
            is_duplicate = np.isin(padding_indices, indices)
            padding_indices = padding_indices[is_duplicate.argsort(stable=True)]  # duplicates last
            indices = np.concatenate([indices, padding_indices])
        return indices[:window]

    def add_indices(self, window_indices: np.ndarray, stream: Stream) -> None:
        """Add `window_indices` to the reservoir, keeping the memory.size indices with the smallest seeded hash."""
        default_capacity = max(1, round(_DEFAULT_CAPACITY_FRACTION * len(stream.images)))
        capacity = self.settings.memory.size or default_capacity
        candidates = np.union1d(self.buffer_indices, window_indices)
        hash_order = hash_to_unit_interval(self.settings.seed, candidates).argsort(stable=True)
        self.buffer_indices = np.sort(candidates[hash_order[:capacity]])

    def get_extra_state(self) -> Tensor:
        return torch.from_numpy(self.buffer_indices)

    def set_extra_state(self, state: Tensor) -> None:
        self.buffer_indices = state.numpy()
