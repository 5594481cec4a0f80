"""Tables that compare RCL+ with the other methods, variants with their base methods, and model sizes."""

import pandas as pd

from rcl_core.reporting.blocks import Table
from rcl_core.reporting.comparison import describe_interval_coverage
from rcl_core.reporting.labels import SHOT_GROUP_LABELS, format_method_title
from rcl_core.reporting.measures import JobGroup, PerImageAccuracy
from rcl_core.reporting.study_results import StudyResults
from rcl_core.reporting.tables import build_pivot_table, build_size_table, filter_rows

_PROPOSED_METHOD = "rcl_plus"  # this project's own method, which is compared with every other


def _list_pairs(methods: list[str]) -> list[tuple[str, str]]:
    other_methods = [method for method in methods if method != _PROPOSED_METHOD]
    pairs = []
    if _PROPOSED_METHOD in methods:
        pairs += [(_PROPOSED_METHOD, method) for method in other_methods]
    for method in methods:
        base_method, _, _ = method.rpartition("+")
        if base_method in other_methods:
            pairs.append((method, base_method))
    return pairs


def _describe_pretraining_data(results: StudyResults, pretrain_data: str) -> str:
    stream_kind = pretrain_data
    if pretrain_data == "long_tailed":  # the study's `stream.kind` can turn this set into a stream
        stream_kind = results.study.resolve_settings().stream.kind
    return "shuffled set" if stream_kind == "shuffled" else f"{stream_kind} stream"


def _describe_probe_labels(results: StudyResults) -> str:
    return "balanced labels" if results.has_balanced_set else "long-tailed labels"


def _build_gain_table(results: StudyResults, pretrain_data: str, jobs_by_method: dict[str, JobGroup]) -> Table:
    pairs = _list_pairs(list(jobs_by_method))
    metric = results.feature_probe_metric
    measures = [PerImageAccuracy(SHOT_GROUP_LABELS[group], metric, group) for group in ("all", "few")]
    rows = []
    for first, second in pairs:
        row = {"Pair": f"{format_method_title(first)} against {format_method_title(second)}"}
        first_jobs = jobs_by_method[first]
        for measure in measures:
            if measure.is_measured(results, first_jobs):
                difference = measure.compute_difference(results, first_jobs, jobs_by_method[second], len(pairs))
                row[f"{measure.name}: Points"] = f"{difference.value:+z.1f}"
                row[f"{measure.name}: 95% interval"] = difference.format_limits("+")
        rows.append(row)
    coverage = describe_interval_coverage(len(results.study.params.seeds))
    caption = (
        f"Pre-trained on the {_describe_pretraining_data(results, pretrain_data)}: paired differences in the linear "
        f"probe on {_describe_probe_labels(results)}. A column's intervals hold simultaneously and cover {coverage}."
    )
    return Table(f"gains_{pretrain_data}", caption, pd.DataFrame(rows))


def build_gain_tables(results: StudyResults) -> list[Table]:
    """Return a table of paired differences for each pre-training set or stream that has RCL+ or a variant."""
    if not results.has_evaluation_labels:
        return []
    jobs_by_data: dict[str, dict[str, JobGroup]] = {}
    for job in results.study.list_frozen_evaluation_jobs():
        if job.is_trained and job.pretrain_data != "balanced":
            jobs_by_method = jobs_by_data.setdefault(job.pretrain_data, {})
            jobs_by_method.setdefault(job.method, []).append(job)
    return [
        _build_gain_table(results, pretrain_data, jobs_by_method)
        for pretrain_data, jobs_by_method in jobs_by_data.items()
        if _list_pairs(list(jobs_by_method))
    ]


def build_overview_table(results: StudyResults) -> Table:
    """Return every method's probe accuracy on Few and on all classes, for each pre-training set or stream."""
    rows = results.rows.query("pretrain_data != 'balanced'")
    rows = rows.assign(
        title=rows["method"].map(format_method_title),
        pretrain_data=rows["pretrain_data"].replace("", "long_tailed"),  # references have no pre-training data
    )
    columns = {}
    for pretrain_data in rows["pretrain_data"].unique():
        span = _describe_pretraining_data(results, pretrain_data).capitalize()
        for group in ("few", "all"):
            row_filter = {"pretrain_data": pretrain_data, "metric": results.feature_probe_metric, "group": group}
            columns[f"{span}: {SHOT_GROUP_LABELS[group]}"] = row_filter
    caption = (
        f"{results.study.params.data.name}: test top-1 (%) of a linear probe on {_describe_probe_labels(results)}, "
        "at the end of pre-training. Few is the classes with under 20 training images."
    )
    return build_pivot_table("overview", caption, rows, columns)


def build_scaling_table(results: StudyResults) -> Table:
    """Return the accuracy of fine-tuned RCL at each model size, from the narrowest."""
    study = results.study
    models = {job.preset: study.resolve_settings(job).model for job in study.list_supervised_jobs()}
    widths = {preset: model.width for preset, model in models.items()}
    titles = {
        preset: model.architecture or f"{preset} (width {model.width}, depth {model.depth})"
        for preset, model in models.items()
    }
    rows = filter_rows(results.rows, {"method": "rcl", "metric": "finetune_top1", "variant": ""})
    rows = rows.sort_values("backbone", key=lambda presets: presets.map(widths), ignore_index=True)
    return build_size_table(rows.assign(backbone=rows["backbone"].map(titles)))
