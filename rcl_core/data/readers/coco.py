"""COCO-style annotation files: COCO Camera Traps and iNaturalist."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rcl_core.console import logger
from rcl_core.data.manifest import Manifest
from rcl_core.data.readers.labels import MISSING_VALUE_MARKERS, normalize_labels, normalize_names
from rcl_core.data.readers.listed_files import create_manifest
from rcl_core.data.readers.timestamps import normalize_times
from rcl_core.errors import RclError, format_truncated_list
from rcl_core.file_io import read_json

_CAMERA_TRAP_KEYS = frozenset({"seq_id", "location", "datetime"})
_MISSING_SEQUENCE_IDS = MISSING_VALUE_MARKERS | {"unknown", "-1"}
_MIN_LOCATION_COUNT = 5  # each held-out split is a fifth of the images
_SPLIT_COUNT = 3


def read_coco(file: Path) -> Manifest:
    """Read the images that the JSON `file` lists. Only camera-trap files give class names, times and groups."""
    try:
        content = read_json(file)
        is_camera_trap = _is_camera_trap(content)
        read_records = _read_camera_trap_records if is_camera_trap else _read_inaturalist_records
        records = read_records(file, content)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RclError(
            f"{file} is not iNaturalist JSON or COCO Camera Traps JSON, with `images` (id, file_name) and "
            f"`annotations` (image_id, category_id): {error!r}."
        ) from None
    rows = pd.DataFrame(records, pd.RangeIndex(1, len(records) + 1, name="image"), dtype=str)
    if rows.empty:
        raise RclError(f"Found 0 images in {file}.")
    has_empty_path = rows["path"].fillna("") == ""
    if has_empty_path.any():
        raise RclError(f"{file}, image {has_empty_path.idxmax()}: `file_name` is empty.")
    if is_camera_trap:
        rows = _normalize_camera_trap_rows(file, rows)
    return create_manifest(file, rows)


def _is_camera_trap(content: Any) -> bool:
    keys = set().union(*(image.keys() for image in content["images"]))
    if keys & _CAMERA_TRAP_KEYS:
        return True
    # Generic COCO files have a `supercategory`, and their `date_captured` is the time of a download or an export.
    return "date_captured" in keys and not any("supercategory" in item for item in content.get("categories") or ())


def _read_inaturalist_records(file: Path, content: Any) -> list[dict[str, str]]:
    """A label is the category's id, since the 2018 files obfuscate the names."""
    labels: dict[str, str] = {}
    for annotation in content.get("annotations", ()):
        image_id = _format_value(annotation["image_id"])
        label = _format_value(annotation["category_id"])
        if labels.setdefault(image_id, label) != label:
            raise RclError(f"{file} gives image {image_id} two categories, {labels[image_id]} and {label}.")
    return [
        {"path": image["file_name"], "label": labels.get(_format_value(image["id"]), "")} for image in content["images"]
    ]


def _read_camera_trap_records(file: Path, content: Any) -> list[dict[str, str]]:
    labels = _read_category_names(file, content)
    records = []
    multi_label_paths = []
    for image in content["images"]:
        names = labels.get(_format_value(image["id"]), set())
        if len(names) > 1:
            multi_label_paths.append(image["file_name"])
        records.append(
            {
                "path": image["file_name"],
                "label": min(names) if len(names) == 1 else "",
                "time": _format_value(image.get("datetime")) or _format_value(image.get("date_captured")),
                "sequence": _format_value(image.get("seq_id")),
                "location": _format_value(image.get("location")),
            }
        )
    if multi_label_paths:
        logger.info(
            f"{len(multi_label_paths):,} images in {file} have more than one category and are read as unlabelled: "
            f"{format_truncated_list(multi_label_paths)}."
        )
    if unknown_ids := sorted(labels.keys() - {_format_value(image["id"]) for image in content["images"]}):
        logger.info(
            f"Ignoring annotations of {file} whose `image_id` is not in `images`: "
            f"{format_truncated_list(map(repr, unknown_ids))}."
        )
    return records


def _read_category_names(file: Path, content: Any) -> dict[str, set[str]]:
    """Map each image id to the names of its categories. A category without a name is named by its id."""
    names = {_format_value(item["id"]): _format_value(item.get("name")) for item in content.get("categories") or ()}
    labels = defaultdict(set)
    for annotation in content.get("annotations") or ():
        if category_id := _format_value(annotation["category_id"]):
            if names and category_id not in names and category_id != "-1":
                raise RclError(f"{file} has an annotation whose `category_id`, {category_id}, is not in `categories`.")
            labels[_format_value(annotation["image_id"])].add(names.get(category_id) or category_id)
    return labels


def _format_value(value: object) -> str:
    """Format a JSON scalar so that 7, 7.0 and "7" are equal. null and NaN become ""."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(value).strip().removesuffix(".0")


def _normalize_camera_trap_rows(file: Path, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the manifest's columns. `group` is the location if enough can be held out, and otherwise the sequence."""
    labels = normalize_labels(file, rows["label"])
    locations = normalize_names(rows["location"])
    sequences = normalize_names(rows["sequence"])
    sequences = sequences.mask(sequences.str.casefold().isin(_MISSING_SEQUENCE_IDS), "")
    locations = ("location " + locations).where(locations != "", "")
    sequences = ("sequence " + sequences).where(sequences != "", "")
    merged_locations = _merge_locations(locations, sequences)
    groups = merged_locations.where(merged_locations != "", sequences)
    location_count = merged_locations[merged_locations != ""].nunique()
    if location_count and _can_hold_out_locations(merged_locations, labels):
        logger.info(
            f"The images of {file} are grouped by `location`: splits that are held out of it share none of its "
            f"{location_count:,} locations."
        )
    elif location_count:
        groups = sequences
        logger.info(
            f"The images of {file} are grouped by `seq_id`, so splits that are held out of it share locations, and "
            f"accuracy at a new location may be lower. Grouping by `location` needs {_MIN_LOCATION_COUNT} locations "
            f"that each have at most 1/{_SPLIT_COUNT} of any class; the file has {location_count:,} independent "
            "locations in total."
        )
    times = normalize_times(file, rows["time"], skip_invalid=True)
    # `camera` prevents simultaneous triggers at different locations from forming one burst.
    return rows[["path"]].assign(
        label=labels, time=times, group=groups, camera=merged_locations, location=locations, sequence=sequences
    )


def _merge_locations(locations: pd.Series, sequences: pd.Series) -> pd.Series:
    """Give all frames of a sequence one location. Locations that share a sequence take the smallest of their names."""
    # Each image is an edge from its location to its sequence, or a self-loop if it lacks one of them.
    source_names = locations.where(locations != "", sequences)
    target_names = sequences.where(sequences != "", locations)
    nodes, names = pd.factorize(pd.concat([source_names, target_names]), sort=True)
    sources, targets = nodes.reshape(2, -1)
    graph = coo_array((np.ones(len(sources)), (sources, targets)), shape=(len(names), len(names)))
    _, components = connected_components(graph, directed=False)
    _, first_nodes = np.unique(components, return_index=True)  # "location ..." sorts before "sequence ..."
    component_names = pd.Series(names[first_nodes[components[sources]]], locations.index, dtype=str)
    return component_names.where(component_names.str.startswith("location "), "")


def _can_hold_out_locations(locations: pd.Series, labels: pd.Series) -> bool:
    """Whether enough locations can be held out without removing most of any class from the training set."""
    rows = pd.DataFrame({"location": locations, "label": labels})[labels != ""]
    if rows.empty:
        return True
    class_sizes = rows.groupby("label")["label"].transform("size")
    counts_at_location = rows.groupby(["location", "label"])["label"].transform("size")
    is_small = _SPLIT_COUNT * counts_at_location <= class_sizes
    is_eligible = is_small.groupby(rows["location"]).all().drop("", errors="ignore")
    return bool(is_eligible.sum() >= _MIN_LOCATION_COUNT)
