"""Counts of the near-duplicates in a user's split, for reports."""

import pandas as pd

from rcl_core.data.datasets.study_datasets import StudyDatasets


def summarize_duplicates(datasets: StudyDatasets) -> dict[str, int | None]:
    """Count near-duplicates, from the columns that `split_images` adds.

    Returns:
        `near_duplicate_images` and `near_duplicate_groups`, among the images in use;
        `test_images_with_training_duplicate`, in the source as it was declared;
        `test_images_leaked`, whose near-duplicate is still in the training set.
    """
    group_ids = pd.concat([images.rows["duplicate_group"] for images in datasets.values()])
    group_sizes = group_ids[group_ids >= 0].value_counts()
    group_sizes = group_sizes[group_sizes > 1]
    test_rows = datasets.long_tailed.rows[:0] if datasets.test is None else datasets.test.rows
    training_group_ids = set(datasets.long_tailed.rows["duplicate_group"]) - {-1}
    return {
        "near_duplicate_images": int(group_sizes.sum()),
        "near_duplicate_groups": len(group_sizes),
        "test_images_with_training_duplicate": int(test_rows["overlaps_training"].sum()),
        "test_images_leaked": int(test_rows["duplicate_group"].isin(training_group_ids).sum()),
    }
