"""The table of images that every reader returns, whatever the format of the source."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from rcl_core.errors import RclError

COLUMNS = ["path", "label", "time", "group", "split"]
_OPTIONAL_COLUMNS = ["camera", "location", "sequence"]
# The split that each accepted directory name or table value stands for.
SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


@dataclass(frozen=True)
class Manifest:
    """The images of one source, before they are decoded.

    Attributes:
        source: The file or directory that was read.
        root: The directory that relative paths start from.
        rows: One row of strings per image, with "" for an unknown value. The columns are COLUMNS, and optionally
            `camera`, which separates simultaneous bursts, and a camera trap's `location` and `sequence`.
        read_arrays: If the source is one file of arrays, returns them as uint8, (n, height, width, channels).
            The index of `rows` is then the index into the first axis.
    """

    source: Path
    root: Path
    rows: pd.DataFrame
    read_arrays: Callable[[], np.ndarray] | None = None

    @classmethod
    def from_rows(
        cls, source: Path, root: Path, data: Any, read_arrays: Callable[[], np.ndarray] | None = None
    ) -> Self:
        """Create a manifest from any `data` that `pd.DataFrame` accepts. Missing COLUMNS are filled with ""."""
        rows = pd.DataFrame(data, dtype=str)
        optional_columns = [name for name in _OPTIONAL_COLUMNS if name in rows]
        rows = rows.reindex(columns=COLUMNS + optional_columns, fill_value="")
        if rows.empty:
            raise RclError(f"Found 0 images in {source}.")
        return cls(source, root, rows.reset_index(drop=True), read_arrays)

    def __len__(self) -> int:
        return len(self.rows)

    def iterate_paths(self, row_slice: slice = slice(None)) -> Iterator[str]:
        """Yield the absolute path of each image in `row_slice`."""
        prefix = f"{self.root}/"
        return (path if path.startswith("/") else prefix + path for path in self.rows["path"].iloc[row_slice])

    def to_table(self) -> pd.DataFrame:
        """Return COLUMNS with absolute paths, so that the table is a valid source in any directory."""
        return self.rows[COLUMNS].assign(path=list(self.iterate_paths()))

    def select_rows(self, mask: ArrayLike) -> Self:
        """Return the rows for which the boolean `mask` is true, with their original index."""
        return replace(self, rows=self.rows[np.asarray(mask)])

    def select_split(self, split: str) -> Self:
        """Return the rows that the source declares as `split`: "train", "val" or "test"."""
        return self.select_rows(self.rows["split"] == split)

    def select_training_rows(self) -> Self:
        """Return all rows except the validation and test splits."""
        return self.select_rows(~self.rows["split"].isin(["val", "test"]))

    def select_test_rows(self) -> Self:
        """Return the test split, or all rows if the source declares none."""
        test_manifest = self.select_split("test")
        return test_manifest if len(test_manifest) else self
