"""Maps a function over a manifest's images on all cores, in order and in bounded memory."""

from collections.abc import Callable, Iterator
from typing import Any

import joblib
import numpy as np

from rcl_core.data.decoding import map_batch
from rcl_core.data.manifest import Manifest

_BATCH_SIZE = 64
_MIN_FILE_COUNT_FOR_PROCESSES = 2000  # threads finish fewer files before worker processes would have started


def map_images[Result](function: Callable[..., Result], manifest: Manifest, *arguments: Any) -> Iterator[Result]:
    """Yield `function(image, *arguments)` for each row, where `image` is a file path or a uint8 array."""
    arrays = manifest.read_arrays() if manifest.read_arrays else None
    uses_processes = arrays is None and len(manifest) >= _MIN_FILE_COUNT_FOR_PROCESSES
    worker_type = "processes" if uses_processes else "threads"
    tasks = (joblib.delayed(map_batch)(function, batch, *arguments) for batch in _iterate_batches(manifest, arrays))
    with joblib.Parallel(n_jobs=-1, prefer=worker_type, return_as="generator", batch_size=1) as parallel:
        for results in parallel(tasks):
            yield from results


def _iterate_batches(manifest: Manifest, arrays: np.ndarray | None) -> Iterator[list[str] | np.ndarray]:
    for start in range(0, len(manifest), _BATCH_SIZE):
        row_slice = slice(start, start + _BATCH_SIZE)
        if arrays is None:
            yield list(manifest.iterate_paths(row_slice))
        else:
            yield arrays[manifest.rows.index[row_slice]]
