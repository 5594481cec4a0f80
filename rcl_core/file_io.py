"""Atomic writes and JSON files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from rcl_core.errors import RclError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary binary file, and rename it to `path` when the block succeeds.

    A crash or a full disk leaves an existing `path` unchanged. Missing parent directories are created.
    """
    partial_path = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        raise RclError(f"Could not write {path}: {error.strerror}. Existing files are unchanged.") from error
    finally:
        if partial_path.exists():
            partial_path.unlink()


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    """Write `content` to `path` atomically."""
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=indent).encode() + b"\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def has_json_keys(path: Path, *keys: str) -> bool:
    """Return whether `path` is a JSON object with all of `keys`."""
    try:
        content = read_json(path)
    except (OSError, ValueError):
        return False
    return isinstance(content, dict) and content.keys() >= set(keys)
