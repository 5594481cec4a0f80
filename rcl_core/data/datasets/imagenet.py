"""ImageNet-LT with its shifted and out-of-distribution test sets. Labels are WordNet ids, never class indices."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from rcl_core.data.datasets.study_datasets import StudyDatasets
from rcl_core.data.manifest import Manifest
from rcl_core.data.readers.directory import list_image_paths, read_directory
from rcl_core.data.readers.listed_files import check_files_exist
from rcl_core.data.readers.table import parse_text_file
from rcl_core.data.store import load_images
from rcl_core.errors import RclError, format_truncated_list
from rcl_core.preprocessing import Preprocessing

_WORDNET_DIRECTORY_PATTERN = r"(n\d{8})/"
# The ViM benchmark excludes these DTD classes because they overlap ImageNet's.
_EXCLUDED_TEXTURES = ("bubbly", "cobwebbed", "honeycombed", "spiralled")


def load_imagenet_lt(paths: dict[str, Path], shifted_names: list[str], preprocessing: Preprocessing) -> StudyDatasets:
    """Load the three splits and the shifted test sets `shifted_names`. `paths` is from `find_dataset_paths`."""
    wordnet_ids = _read_wordnet_ids(paths["imagenet-lt train"])
    image_root = paths["imagenet"].parent
    # Decoding takes hours, so every list is validated first.
    train_manifest = _read_split_list(paths["imagenet-lt train"], image_root, wordnet_ids)
    validation_manifest = _read_split_list(paths["imagenet-lt val"], image_root, wordnet_ids)
    test_manifest = _read_split_list(paths["imagenet-lt test"], image_root, wordnet_ids)
    shifted_manifests = {name: _read_shifted_set(paths[name], wordnet_ids) for name in shifted_names}
    return StudyDatasets(
        long_tailed=load_images(train_manifest, preprocessing),
        validation=load_images(validation_manifest, preprocessing),
        test=load_images(test_manifest, preprocessing),
        shifted={name: load_images(manifest, preprocessing) for name, manifest in shifted_manifests.items()},
    )


def _read_wordnet_ids(train_list: Path) -> dict[str, str]:
    """Map each class index, as a string, to the WordNet id in the paths of the training list."""
    rows = parse_text_file(train_list)
    pairs = pd.DataFrame({"class_index": rows["label"], "wordnet_id": _extract_wordnet_ids(rows["path"])})
    pairs = pairs.drop_duplicates()
    is_one_to_one = pairs["class_index"].is_unique and pairs["wordnet_id"].is_unique
    if pairs["wordnet_id"].isna().any() or not is_one_to_one:
        raise RclError(
            f"{train_list} must have lines like `train/n01440764/x.JPEG 0`, with one class index per directory."
        )
    return dict(zip(pairs["class_index"], pairs["wordnet_id"], strict=True))


def _extract_wordnet_ids(paths: pd.Series) -> pd.Series:
    """Return the WordNet id among each path's directories, or NaN."""
    return paths.str.extract(_WORDNET_DIRECTORY_PATTERN)[0]


def _read_split_list(file: Path, image_root: Path, wordnet_ids: dict[str, str]) -> Manifest:
    """Read one of the three lists. Both the list and the files on disk may have or omit class directories."""
    rows = parse_text_file(file)
    labels = _convert_to_wordnet_ids(file, rows["label"], wordnet_ids)
    directory_ids = _extract_wordnet_ids(rows["path"])
    is_inconsistent = directory_ids.notna() & (directory_ids != labels)
    if is_inconsistent.any():
        line_number = is_inconsistent.idxmax()
        raise RclError(
            f"{file}, line {line_number}: class {rows['label'][line_number]} is {labels[line_number]} in the training "
            f"list, but the path is in {directory_ids[line_number]}."
        )
    split_directories = rows["path"].str.replace("/.*", "", regex=True)
    file_names = rows["path"].str.replace(".*/", "", regex=True)
    flat_paths = split_directories + "/" + file_names
    is_flat = not flat_paths.empty and (image_root / flat_paths.iloc[0]).exists()
    paths = flat_paths if is_flat else split_directories + "/" + labels + "/" + file_names
    manifest = Manifest.from_rows(file, image_root, {"path": paths, "label": labels})
    check_files_exist(manifest)
    return manifest


def _convert_to_wordnet_ids(source: Path, labels: pd.Series, wordnet_ids: dict[str, str]) -> pd.Series:
    """Convert `labels`, which may be class indices or WordNet ids already."""
    identity_mapping = {wordnet_id: wordnet_id for wordnet_id in wordnet_ids.values()}
    converted_labels = labels.map(wordnet_ids | identity_mapping)
    unknown_labels = labels[converted_labels.isna()].unique()
    if len(unknown_labels):
        raise RclError(f"{source} has classes that the training list lacks: {format_truncated_list(unknown_labels)}.")
    return converted_labels


def _read_shifted_set(directory: Path, wordnet_ids: dict[str, str]) -> Manifest:
    """Read class directories named by WordNet id or class index. A nested copy, as in Kaggle's version, is ignored."""
    paths = pd.Series([path for path in list_image_paths(directory) if path.count("/") == 1], dtype=str)
    directory_names = paths.str.replace("/.*", "", regex=True)
    unpadded_names = directory_names.str.replace(r"^0+(?=\d)", "", regex=True)
    labels = _convert_to_wordnet_ids(directory, unpadded_names, wordnet_ids)
    return Manifest.from_rows(directory, directory, {"path": paths, "label": labels})


def read_textures(directory: Path) -> Manifest:
    """List the images of the Texture OOD set, a subset of DTD."""
    manifest = read_directory(directory)
    manifest = manifest.select_rows(~manifest.rows["label"].isin(_EXCLUDED_TEXTURES))
    # The split is part of a store's key, so this subset does not replace the store of the complete DTD.
    return replace(manifest, rows=manifest.rows.assign(split="test"))


def read_open_images(list_file: Path, directory: Path) -> Manifest:
    """List the images of OpenImage-O, whose paths in `list_file` are relative to `directory`."""
    manifest = Manifest.from_rows(list_file, directory, {"path": parse_text_file(list_file)["path"]})
    check_files_exist(manifest)
    return manifest
