"""Selects the reader for a source by its file type."""

from pathlib import Path

from rcl_core.data.manifest import Manifest
from rcl_core.data.readers.coco import read_coco
from rcl_core.data.readers.directory import IMAGE_SUFFIXES, read_directory
from rcl_core.data.readers.npz import read_npz
from rcl_core.data.readers.table import read_table
from rcl_core.data.readers.timestamps import add_exif_times
from rcl_core.errors import RclError

Source = str | Path | Manifest
_READERS = {".csv": read_table, ".tsv": read_table, ".txt": read_table, ".json": read_coco, ".npz": read_npz}


def index(source: Source) -> Manifest:
    """List the images of a source, with capture times from EXIF where the source gives none.

    Args:
        source: A directory, an image, a `.csv` or `.tsv` table, a `.txt` list, a COCO-style `.json` file, an `.npz`
            file, or a manifest.

    Returns:
        A manifest, whose `rows` have each image's `path`, `label`, `time`, `group` and `split`.
    """
    return add_exif_times(read_source(source))


def read_source(source: Source) -> Manifest:
    """List the images of `source` as `index` does, but without opening them to read EXIF times."""
    if isinstance(source, Manifest):
        return source
    path = Path(source).expanduser().absolute()
    if path.is_dir():
        return read_directory(path)
    if not path.exists():
        raise RclError(f"There is no file or directory {path}.")
    suffix = path.suffix.lower()
    if suffix.removeprefix(".") in IMAGE_SUFFIXES:
        return Manifest.from_rows(path, path.parent, {"path": [path.name]})
    if suffix not in _READERS:
        raise RclError(
            f"Cannot read images from {path}. A source must be a directory, an image or one of: {', '.join(_READERS)}."
        )
    return _READERS[suffix](path)
