"""The split that a comparison recorded in `splits.csv`."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from rcl_core.data.datasets.study_datasets import SET_NAMES, StudyDatasets
from rcl_core.data.duplicates.search import find_duplicate_groups
from rcl_core.data.manifest import Manifest
from rcl_core.data.readers.source import index
from rcl_core.data.store import load_images
from rcl_core.preprocessing import Preprocessing
from rcl_core.results import unescape_formulas


def load_stored_split(manifest: Manifest, preprocessing: Preprocessing, splits_file: Path) -> StudyDatasets:
    """Return the images of `manifest` that `splits_file` lists, with the labels, groups and splits that it records."""
    stored_rows = pd.read_csv(splits_file, dtype=str, keep_default_na=False)
    stored_rows = stored_rows.apply(unescape_formulas).set_index("path")
    manifest = index(manifest)
    is_listed = manifest.rows["path"].isin(stored_rows.index)
    images = load_images(manifest.select_rows(is_listed), preprocessing)

    rows = images.rows.drop(columns=stored_rows.columns).join(stored_rows, on="path")
    digests = pd.Series([digest.hex() for digest in images.digests], rows.index)
    rows["group"] = digests.groupby(rows["group"]).transform("min")  # the name that split_images gives a group
    rows["duplicate_group"] = find_duplicate_groups(images.signatures)
    rows["overlaps_training"] = False
    images = replace(images, rows=rows)

    datasets = {}
    for split, name in SET_NAMES.items():
        is_in_split = rows["split"] == split
        if is_in_split.any():
            datasets[name] = images.select_subset(is_in_split)
    return StudyDatasets.from_mapping(datasets)
