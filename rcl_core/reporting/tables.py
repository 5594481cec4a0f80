"""Tables of result rows, measured or published. Measured values are averaged over seeds.

Every function takes rows with the columns of `results.csv` and a column `title`, as from `names.add_titles`.
"""

from collections.abc import Mapping

import pandas as pd

from rcl_core.registry import get_method_spec, list_method_names
from rcl_core.reporting.blocks import Block, CellIndex, ReportSection, Table
from rcl_core.reporting.labels import SHOT_GROUP_LABELS

RowFilter = Mapping[str, str]  # the required value of each column

_LABEL_SETS = {"": "Long-tailed labels", "balanced_": "Balanced labels"}  # by metric prefix
_FROZEN_PROTOCOLS = {"probe": "Linear probe on cached features", "knn": "k-NN"}
_SUPERVISED_PROTOCOLS = {
    "finetune_top1": "Fine-tuning",
    "lars_probe_top1": "Linear probe with LARS, BatchNorm and crops",
    "probe_top1": "Linear probe with LARS, BatchNorm and crops",  # the paper's name for lars_probe_top1
}
_ANGLE_LABELS = {
    "compactness_deg": "Compactness",
    "separability_deg": "Separability",
    "ood_separability_deg": "To outliers",
}
_OOD_LABELS = {"ood_auroc": "AUROC", "ood_fpr95": "FPR95"}
_LOWER_IS_BETTER = ("ood_fpr95", "compactness_deg", "forgetting", "dip", "recovery_steps", "teacher_gap_deg")


def filter_rows(rows: pd.DataFrame, row_filter: RowFilter) -> pd.DataFrame:
    """Return the `rows` that have every value of `row_filter`."""
    matches = rows[list(row_filter)] == pd.Series(row_filter)
    return rows[matches.all(axis=1)]


def create_shot_group_columns(span: str, **row_filter: str) -> dict[str, RowFilter]:
    """Return the `columns` of `build_pivot_table` for Many, Medium, Few and All, under the header `span`."""
    prefix = f"{span}: " if span else ""
    return {prefix + label: {**row_filter, "group": group} for group, label in SHOT_GROUP_LABELS.items()}


def _list_datasets(rows: pd.DataFrame, metric: str) -> list[str]:
    return list(rows["dataset"][rows["metric"] == metric].unique())


def _append_seed_note(caption: str, rows: pd.DataFrame) -> str:
    if "seed" not in rows:  # published values
        return caption
    seed_count = rows["seed"].nunique()
    if seed_count == 1:
        return f"{caption} One seed, so only indicative."
    return f"{caption} Mean ± standard deviation over {seed_count} seeds."


def _format_mean_and_std(mean: float, std: float) -> str:
    if pd.isna(mean):
        return "n/a"
    if pd.isna(std):
        return f"{mean:.1f}"
    return f"{mean:.1f} ± {std:.1f}"


def build_pivot_table(
    name: str, caption: str, rows: pd.DataFrame, columns: Mapping[str, RowFilter], title_header: str = "Features"
) -> Table:
    """Return a table with one row per `title`, and with the best mean of each column in bold.

    Args:
        name: The stem of the table's file names.
        caption: The caption, to which the number of seeds is appended.
        rows: Result rows, whose order gives the order of the titles.
        columns: For each column header, the rows whose values it averages.
        title_header: The header of the first column.
    """
    rows_by_column = {header: filter_rows(rows, row_filter) for header, row_filter in columns.items()}
    used_index = pd.concat(rows_by_column.values()).index.sort_values()
    titles = rows.loc[used_index, "title"].unique()
    cells = {title_header: list(titles)}
    bold_cells: set[CellIndex] = set()
    for column_index, (header, column_rows) in enumerate(rows_by_column.items(), start=1):
        statistics = column_rows.groupby("title")["value"].agg(["mean", "std"]).reindex(titles)
        cells[header] = [_format_mean_and_std(mean, std) for mean, std in statistics.to_numpy()]
        means = statistics["mean"].round(1)
        best_mean = means.min() if columns[header].get("metric") in _LOWER_IS_BETTER else means.max()
        if len(titles) > 1:
            bold_cells.update((row_index, column_index) for row_index, mean in enumerate(means) if mean == best_mean)
    return Table(name, _append_seed_note(caption, rows), pd.DataFrame(cells), frozenset(bold_cells))


def build_frozen_table(rows: pd.DataFrame, protocol: str) -> Table:
    """Return the accuracy of frozen features by label set and shot group. `protocol` is "probe" or "knn"."""
    columns: dict[str, RowFilter] = {}
    for prefix, span in _LABEL_SETS.items():
        metric = f"{prefix}{protocol}_top1"
        if _list_datasets(rows, metric):
            columns |= create_shot_group_columns(span, metric=metric)
    caption = f"{_FROZEN_PROTOCOLS[protocol]}: test top-1 (%), averaged over the classes of each group."
    return build_pivot_table(protocol, caption, rows, columns)


def build_top1_table(rows: pd.DataFrame, metric: str) -> Table:
    """Return the accuracy `metric` of supervised training, by data set and shot group."""
    columns: dict[str, RowFilter] = {}
    for dataset in _list_datasets(rows, metric):
        columns |= create_shot_group_columns(dataset, metric=metric, dataset=dataset)
    protocol = _SUPERVISED_PROTOCOLS.get(metric, metric)
    caption = f"{protocol} on long-tailed labels: top-1 (%)."
    return build_pivot_table(metric.removesuffix("_top1"), caption, rows, columns, "Model")


def build_size_table(rows: pd.DataFrame) -> Table:
    """Return the fine-tuned accuracy with one row per `backbone`, for the `rows` of one method."""
    columns = create_shot_group_columns(rows["dataset"].iloc[0], metric="finetune_top1")
    rows = rows.assign(title=rows["backbone"])
    return build_pivot_table("sizes", "Fine-tuning by size: top-1 (%).", rows, columns, "Backbone")


def build_shift_table(rows: pd.DataFrame) -> Table:
    """Return the accuracy under domain shift, with one row per shifted test set and model."""
    columns = create_shot_group_columns("Top-1", metric="shift_top1")
    columns["Top-5: All"] = {"metric": "shift_top5"}
    tables = {
        dataset: build_pivot_table("", "", filter_rows(rows, {"dataset": dataset}), columns, "Model")
        for dataset in _list_datasets(rows, "shift_top1")
    }
    caption = _append_seed_note("Fine-tuned classifiers under shift: accuracy (%), by image.", rows)
    return Table.concatenate("shift", caption, "Test set", tables)


def build_ood_table(rows: pd.DataFrame) -> Table:
    """Return AUROC and FPR95 with one row per OOD score and model, or per model if `rows` has no column `score`."""
    datasets = _list_datasets(rows, "ood_auroc")
    rows = rows[rows["metric"].isin(list(_OOD_LABELS))]
    if len(datasets) > 1 and "Mean" not in datasets:
        means = rows.groupby(["title", "score", "seed", "metric"], sort=False)["value"].mean().reset_index()
        rows = pd.concat([rows, means.assign(dataset="Mean")], ignore_index=True)
        datasets.append("Mean")
    columns = {
        f"{dataset}: {label}": {"dataset": dataset, "metric": metric}
        for dataset in datasets
        for metric, label in _OOD_LABELS.items()
    }
    caption = "Outlier detection (%). In-distribution is the positive class; a lower FPR95 is better."
    if "score" not in rows:
        return build_pivot_table("ood", caption, rows, columns, "Method")
    tables = {
        score: build_pivot_table("", "", score_rows, columns, "Model")
        for score, score_rows in rows.groupby("score", sort=False)
    }
    return Table.concatenate("ood", _append_seed_note(caption, rows), "Score", tables)


def build_angle_table(rows: pd.DataFrame) -> Table:
    """Return the mean angles within classes, between classes and to outliers, by shot group."""
    columns: dict[str, RowFilter] = {}
    for metric, span in _ANGLE_LABELS.items():
        if _list_datasets(rows, metric):
            columns |= create_shot_group_columns(span, metric=metric)
    caption = "Mean angles in degrees, on pre-trained features. Lower is better for compactness, higher for the rest."
    return build_pivot_table("angles", caption, rows, columns)


def build_classifier_tables(rows: pd.DataFrame) -> ReportSection:
    """Return each of the accuracy, shift and OOD tables for which the `rows` of a supervised job have values."""
    measured_metrics = set(rows["metric"])
    accuracy_metrics = {get_method_spec(name).accuracy_metric for name in list_method_names()}
    tables: list[Block] = [build_top1_table(rows, metric) for metric in sorted(accuracy_metrics & measured_metrics)]
    if "shift_top1" in measured_metrics:
        tables.append(build_shift_table(rows))
    if "ood_auroc" in measured_metrics:
        tables.append(build_ood_table(rows))
    return ReportSection(tables)
