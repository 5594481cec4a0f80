"""Directories of images: flat, one directory per class, nested, or divided into train/, val/ and test/."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rcl_core.console import logger
from rcl_core.data.manifest import SPLIT_ALIASES, Manifest
from rcl_core.errors import RclError, format_truncated_list

IMAGE_SUFFIXES = {"jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif", "ppm", "pgm"}
_UNLABELLED_DIRECTORIES = {"unlabelled", "unlabeled"}
_SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}


def read_directory(directory: Path) -> Manifest:
    """List the images below `directory`.

    A top-level directory named after a split sets `split`. The remaining directory of each image is its `label`, or
    its `group` if any such directory is nested, as in site/date.
    """
    paths = list_image_paths(directory)
    parents = [path.rpartition("/")[0] for path in paths]
    top_level_names = {parent.partition("/")[0] for parent in parents}
    splits_by_name = _find_split_directories(directory, top_level_names)

    splits = []
    subdirectories = []  # relative to the split's directory, if there is one
    for parent in parents:
        top_level_name, _, remainder = parent.partition("/")
        splits.append(splits_by_name.get(top_level_name, ""))
        subdirectories.append(remainder if top_level_name in splits_by_name else parent)

    columns = {"path": paths, "split": splits}
    class_directories = {
        name for name in subdirectories if name.partition("/")[0].lower() not in _UNLABELLED_DIRECTORIES
    }
    if nested_directories := [name for name in class_directories if "/" in name]:
        logger.info(
            f"{directory} has nested directories, such as {min(nested_directories)}, so directories are read as groups "
            "and not as classes."
        )
        columns["group"] = subdirectories
    else:
        labels_by_directory = {name: unicodedata.normalize("NFC", name) for name in class_directories}
        columns["label"] = [labels_by_directory.get(name, "") for name in subdirectories]
    return Manifest.from_rows(directory, directory, columns)


def list_image_paths(directory: Path) -> list[str]:
    """Return the sorted relative paths of the images below `directory`, without hidden and system files."""
    image_paths = []
    ignored_counts = Counter[str]()
    for path in _walk_files(directory, prefix="", ancestors=frozenset()):
        file_name = path.rpartition("/")[2]
        suffix = file_name.rpartition(".")[2].lower()
        if suffix in IMAGE_SUFFIXES:
            image_paths.append(path)
        else:
            ignored_counts[suffix] += 1
    if ignored_counts:
        summary = format_truncated_list(f"{count:,} {suffix}" for suffix, count in ignored_counts.most_common())
        logger.info(f"Ignoring files in {directory} that are not of a supported image type: {summary}.")
    return sorted(image_paths)


def _walk_files(directory: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    """Yield `prefix` plus each file's relative path. Symbolic links are followed, unless they form a cycle."""
    resolved_directory = directory.resolve()
    if resolved_directory in ancestors:
        return
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _SYSTEM_DIRECTORIES:
                continue
            if entry.is_dir():
                yield from _walk_files(Path(entry.path), f"{prefix}{entry.name}/", ancestors | {resolved_directory})
            else:
                yield prefix + entry.name


def _find_split_directories(directory: Path, top_level_names: set[str]) -> dict[str, str]:
    """Map each split directory's name to its split. "" in `top_level_names` stands for images in `directory` itself."""
    splits_by_name = {name: SPLIT_ALIASES[name.lower()] for name in top_level_names if name.lower() in SPLIT_ALIASES}
    other_names = {
        name for name in top_level_names - set(splits_by_name) if name.lower() not in _UNLABELLED_DIRECTORIES
    }
    if not other_names:
        return splits_by_name
    if set(splits_by_name.values()) <= {"train"}:  # beside other directories, "train" is a class: the vehicle
        return {}
    descriptions = sorted(name or "top-level images" for name in other_names)
    raise RclError(
        f"{directory} has split directories ({format_truncated_list(sorted(splits_by_name))}) beside "
        f"{format_truncated_list(descriptions)}, whose split is ambiguous. Move those into a split directory, or list "
        "the images in a table."
    )
