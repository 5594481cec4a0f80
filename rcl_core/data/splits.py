"""Training, validation and test splits that share no duplicate, no declared group and no burst.

Images are *linked* if they have identical pixels, or the same declared group, sequence or burst. Each connected
component of those links is one group, and is assigned to a split as a whole.
"""

from collections import Counter, defaultdict

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rcl_core.console import logger
from rcl_core.data.duplicates.search import find_duplicate_groups, number_groups
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.readers.timestamps import assign_burst_ids
from rcl_core.data_config import NearDuplicatePolicy
from rcl_core.errors import RclError, format_truncated_list

_HOLDOUT_FRACTION = 0.2  # of each class, for each split that the source does not declare
_MIN_HOLDOUT_CLASS_SIZE = 3
_MAX_MERGED_FRACTION = _HOLDOUT_FRACTION / 2  # of the distinct images, in a group that near-duplicates join
_EXCLUDED = ""  # the `split` of an image that is not used


def split_images(*datasets: ImageDataset, near_duplicates: NearDuplicatePolicy = "group") -> pd.DataFrame:
    """Assign every image to a split. Declared splits are kept, and missing ones are held out of training.

    Args:
        datasets: The images, whose rows are concatenated.
        near_duplicates: "group" keeps near-duplicates on one side of each split; "ignore" only counts them.

    Returns:
        The rows, with these columns set:
        `split`: "train", "val", "test", or "" for an image that is excluded because it is linked to a held-out one.
        `group`: The smallest pixel digest among the linked images, which does not depend on their order.
        `duplicate_group`: An index shared by copies and near-duplicates; -1 for an image that has none.
        `overlaps_training`: Whether a declared val or test image has a duplicate among the declared training images.
    """
    rows = pd.concat([dataset.rows for dataset in datasets], ignore_index=True)
    digests = np.array([digest.hex() for dataset in datasets for digest in dataset.digests])
    signatures = np.concatenate([dataset.signatures for dataset in datasets])
    rows["split"] = rows["split"].replace("", "train")
    rows["duplicate_group"] = _find_duplicates(signatures, digests)
    rows["overlaps_training"] = _find_training_overlap(rows)

    declared_groups = rows["group"]
    if "location" in rows and (rows["split"] == "test").any():
        declared_groups = _allow_shared_test_locations(rows, digests, near_duplicates)
    rows["group"] = _find_connected_groups(rows, declared_groups, digests, near_duplicates)
    _exclude_linked_images(rows, near_duplicates)
    if not (rows["split"] == "train").any():
        raise RclError(
            "No training image remains: each is a copy of a held-out image, or shares its group or burst."
            + _describe_duplicate_policy(rows, near_duplicates)
        )

    class_sizes = Counter(_select_labelled_rows(rows, "train")["label"])
    for split in ("test", "val"):
        if len(class_sizes) > 1 and _select_labelled_rows(rows, split).empty:
            _hold_out_split(rows, split, class_sizes, near_duplicates)
            _exclude_linked_images(rows, near_duplicates)
    _report_duplicates(rows, near_duplicates)
    return rows


def _select_labelled_rows(rows: pd.DataFrame, split: str) -> pd.DataFrame:
    return rows[(rows["split"] == split) & (rows["label"] != "")]


def _allow_shared_test_locations(
    rows: pd.DataFrame, digests: np.ndarray, near_duplicates: NearDuplicatePolicy
) -> pd.Series:
    """Exclude the images that are linked to the declared test set by anything other than a camera-trap location.

    A "cis" test set shares its locations with the training set on purpose.

    Returns:
        The declared groups, with camera-trap groups renamed so that they link images within one split only.
    """
    declared_groups = rows["group"]
    is_camera_trap = rows["location"].notna()
    locations = rows["location"].replace("", None)
    test_locations = set(locations[rows["split"] == "test"].dropna())
    if shared_locations := test_locations & set(locations[rows["split"] == "train"]):
        logger.info(
            f"{len(shared_locations):,} of {len(test_locations):,} test locations are also training locations, so "
            "accuracy at a new location may be lower. Only a shared sequence, burst or duplicate excludes a training "
            "image."
        )
    table_groups = declared_groups.mask(is_camera_trap, "")
    rows["group"] = _find_connected_groups(rows, table_groups, digests, near_duplicates)
    _exclude_linked_images(rows, near_duplicates)
    keeps_group = is_camera_trap & (declared_groups != "") & (rows["split"] != _EXCLUDED)
    return table_groups.mask(keeps_group, rows["split"] + " " + declared_groups)


def _find_connected_groups(
    rows: pd.DataFrame, declared_groups: pd.Series, digests: np.ndarray, near_duplicates: NearDuplicatePolicy
) -> np.ndarray:
    """Return the `group` column: the smallest of `digests` in each image's connected component."""
    link_ids = [_factorize_names(declared_groups), assign_burst_ids(rows)]
    if "sequence" in rows:
        link_ids.append(_factorize_names(rows["sequence"]))
    groups = _name_components(digests, link_ids)
    if near_duplicates == "group":
        return _merge_duplicate_groups(groups, rows["duplicate_group"])
    return groups


def _factorize_names(names: pd.Series) -> np.ndarray:
    """Return an integer id for each of `names`, and -1 for an empty or missing one."""
    return pd.factorize(names.where(names != ""))[0]


def _name_components(names: np.ndarray, link_ids: list[np.ndarray]) -> np.ndarray:
    """Return the smallest name in each image's connected component.

    Args:
        names: Strings of shape (n,). Images with equal names are connected.
        link_ids: Integer arrays of shape (n,). Images with equal non-negative ids in any one array are connected.
    """
    sorted_names, nodes = np.unique(names, return_inverse=True)
    targets = []
    for ids in link_ids:
        smallest_linked_nodes = pd.Series(nodes).groupby(ids).transform("min")
        targets.append(np.where(ids < 0, nodes, smallest_linked_nodes))
    sources = np.tile(nodes, len(link_ids))
    node_count = len(sorted_names)
    graph = coo_array((np.ones(len(sources)), (sources, np.concatenate(targets))), shape=(node_count, node_count))
    _, components = connected_components(graph, directed=False)
    _, first_nodes = np.unique(components, return_index=True)
    return sorted_names[first_nodes[components[nodes]]]


def _merge_duplicate_groups(groups: np.ndarray, duplicate_groups: pd.Series) -> np.ndarray:
    """Join the `groups` that share a near-duplicate.

    A few near-duplicates can connect all sites or bursts. Groups stay separate where the result would be too large to
    hold out, and `_exclude_linked_images` then excludes the near-duplicates that cross a split.
    """
    merged_groups = _name_components(groups, [duplicate_groups.to_numpy()])
    is_distinct = (duplicate_groups < 0) | ~duplicate_groups.duplicated()
    distinct_counts = is_distinct.groupby(merged_groups).transform("sum")
    max_count = max(1, _MAX_MERGED_FRACTION * is_distinct.sum())
    return np.where(distinct_counts <= max_count, merged_groups, groups)


def _find_duplicates(signatures: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Return the `duplicate_group` column. `digests` add the exact copies of blank images."""
    groups = find_duplicate_groups(signatures)
    copy_groups = len(groups) + pd.factorize(digests, sort=True)[0]
    return number_groups(np.where(groups >= 0, groups, copy_groups))


def _has_duplicate_in(rows: pd.DataFrame, split: str) -> pd.Series:
    groups = rows["duplicate_group"]
    return (groups >= 0) & groups.isin(groups[rows["split"] == split])


def _find_training_overlap(rows: pd.DataFrame) -> pd.Series:
    return rows["split"].isin(["val", "test"]) & _has_duplicate_in(rows, "train")


def _exclude_linked_images(rows: pd.DataFrame, near_duplicates: NearDuplicatePolicy) -> None:
    """Exclude train and val images that are linked to a test image, then train images that are linked to val."""
    for holdout_split, other_splits in (("test", ["train", "val"]), ("val", ["train"])):
        holdout_groups = rows["group"][rows["split"] == holdout_split]
        is_linked = rows["group"].isin(holdout_groups)
        if near_duplicates == "group":
            is_linked |= _has_duplicate_in(rows, holdout_split)
        is_linked &= rows["split"].isin(other_splits)
        if is_linked.any():
            relation = "copies or near-duplicates" if near_duplicates == "group" else "copies"
            logger.info(
                f"Excluding {is_linked.sum():,} images that are {relation} of {holdout_split} images or share their "
                f"group or burst: {format_truncated_list(rows['path'][is_linked])}."
            )
            rows.loc[is_linked, "split"] = _EXCLUDED


def _hold_out_split(
    rows: pd.DataFrame, split: str, class_sizes: Counter[str], near_duplicates: NearDuplicatePolicy
) -> None:
    """Move whole groups from training to `split`. `class_sizes` counts each class before anything is held out."""
    training_rows = _select_labelled_rows(rows, "train")
    holdout_groups = _select_holdout_groups(training_rows, class_sizes)
    if not holdout_groups:
        raise RclError(
            f"No {split} set can be held out: that requires a class with at least {_MIN_HOLDOUT_CLASS_SIZE} labelled "
            "images that are not copies and share no group or burst."
            + _describe_duplicate_policy(rows, near_duplicates)
        )
    rows.loc[(rows["split"] == "train") & rows["group"].isin(holdout_groups), "split"] = split
    if missing_classes := sorted(set(class_sizes) - set(rows["label"][rows["split"] == split])):
        logger.info(
            f"These classes have too few independent images to be in the {split} set: "
            f"{format_truncated_list(missing_classes)}."
        )


def _select_holdout_groups(training_rows: pd.DataFrame, class_sizes: Counter[str]) -> set[str]:
    """Greedily select groups, in the order of their names, until each class reaches its quota.

    A second pass lets a class that has no held-out image exceed its quota. No group may contain more than half of a
    class's remaining training images.
    """
    quotas = {label: _compute_holdout_quota(class_size) for label, class_size in class_sizes.items()}
    label_counts_by_group: dict[str, Counter[str]] = defaultdict(Counter)
    for group, label in sorted(zip(training_rows["group"], training_rows["label"], strict=True)):
        label_counts_by_group[group][label] += 1

    remaining_counts = Counter(training_rows["label"])
    holdout_counts = Counter[str]()
    holdout_groups = set()
    for may_exceed_quota in (False, True):
        for group, label_counts in label_counts_by_group.items():
            if group in holdout_groups:
                continue
            is_eligible = all(holdout_counts[label] + count <= quotas[label] for label, count in label_counts.items())
            if may_exceed_quota:
                is_eligible |= any(quotas[label] > 0 and holdout_counts[label] == 0 for label in label_counts)
            if is_eligible and all(2 * count <= remaining_counts[label] for label, count in label_counts.items()):
                holdout_groups.add(group)
                holdout_counts.update(label_counts)
                remaining_counts.subtract(label_counts)
    return holdout_groups


def _compute_holdout_quota(class_size: int) -> int:
    if class_size < _MIN_HOLDOUT_CLASS_SIZE:
        return 0
    return max(1, int(_HOLDOUT_FRACTION * class_size))


def _describe_duplicate_policy(rows: pd.DataFrame, near_duplicates: NearDuplicatePolicy) -> str:
    """Return a sentence to append to an error that near-duplicates may have caused, or ""."""
    duplicate_count = (rows["duplicate_group"] >= 0).sum()
    if near_duplicates == "ignore" or not duplicate_count:
        return ""
    return (
        f" {duplicate_count:,} images are copies or near-duplicates; "
        "data.near_duplicates=ignore lets near-duplicates cross a split."
    )


def _report_duplicates(rows: pd.DataFrame, near_duplicates: NearDuplicatePolicy) -> None:
    groups = rows["duplicate_group"][rows["duplicate_group"] >= 0]
    if groups.empty:
        return
    group_sizes = groups.value_counts()
    message = (
        f"{len(groups):,} of {len(rows):,} images are copies or near-duplicates, in {len(group_sizes):,} groups of at "
        f"most {group_sizes.max():,}."
    )
    if near_duplicates == "ignore":
        overlap_count = _find_training_overlap(rows).sum()
        holdout_count = rows["split"].isin(["val", "test"]).sum()
        message += (
            f" With data.near_duplicates=ignore, {overlap_count:,} of {holdout_count:,} held-out images have a "
            "near-duplicate in training."
        )
    else:
        message += " No group crosses a split."
        if overlap_count := rows["overlaps_training"].sum():
            message += f" {overlap_count:,} declared val or test images had one among the declared training images."
    logger.info(message)
