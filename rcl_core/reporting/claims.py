"""The paper's claims, each as pairs of job groups and the measures in which the first group should be higher."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import pandas as pd

from rcl_core.reporting.labels import format_method_title
from rcl_core.reporting.measures import JobGroup, Measure, PerImageAccuracy, PerRunMetric, compute_metric_mean
from rcl_core.reporting.published import load_published_rows
from rcl_core.reporting.study_results import StudyResults
from rcl_core.reporting.tables import filter_rows
from rcl_core.study.spec import Job

Quantifier = Callable[[Iterable[bool]], bool]  # `any` or `all`

_CONTRASTIVE_BASELINES = ("mocov3", "byol", "dino", "dinov2")


@dataclass(frozen=True)
class Contrast:
    """Two job groups to compare. A group is empty if the study does not run it."""

    name: str
    first: JobGroup
    second: JobGroup
    published_rows: tuple[pd.DataFrame, pd.DataFrame] | None = None  # the paper's values for each group


@dataclass(frozen=True)
class Claim:
    """A statement of the paper: in each of `contrasts`, the difference in each of `measures` is above 0.

    Attributes:
        text: The statement.
        source: Where the paper makes it.
        contrasts: The comparisons that test it.
        measures: The quantities that are compared.
        contradicted_by: Whether `any` or `all` of a contrast's differences must be below 0 to contradict it.
    """

    text: str
    source: str
    contrasts: list[Contrast]
    measures: tuple[Measure, ...]
    contradicted_by: Quantifier = any


def _get_job_group(
    results: StudyResults, method: str, pretrain_data: str = "long_tailed", recipe: str = "", preset: str = ""
) -> JobGroup:
    study = results.study
    preset = preset or study.resolve_settings().preset
    jobs = [Job(method, pretrain_data, preset, seed, recipe) for seed in study.params.seeds]
    study_jobs = study.list_supervised_jobs() if recipe else study.list_frozen_evaluation_jobs()
    return jobs if jobs[0] in study_jobs else []


def _load_imagenet_rows(table_number: int, **row_filter: str) -> pd.DataFrame:
    """Return the paper's rows for models that were trained on ImageNet-LT, without its means over data sets."""
    rows = load_published_rows(table_number).query("dataset not in ('iNaturalist2018', 'Mean')")
    return filter_rows(rows, row_filter)


def _list_rcl_contrasts(
    results: StudyResults, baselines: tuple[str, ...], table_number: int | None = None, recipe: str = ""
) -> list[Contrast]:
    rcl_jobs = _get_job_group(results, "rcl", recipe=recipe)
    contrasts = []
    for baseline in baselines:
        title = format_method_title(baseline)
        baseline_jobs = _get_job_group(results, baseline, recipe=recipe)
        published_rows = None
        if table_number is not None:
            rcl_rows = _load_imagenet_rows(table_number, method="RCL")
            published_rows = (rcl_rows, _load_imagenet_rows(table_number, method=title))
        contrasts.append(Contrast(f"RCL against {title}", rcl_jobs, baseline_jobs, published_rows))
    return contrasts


def _list_balance_contrasts(results: StudyResults) -> list[Contrast]:
    name = "MoCo v3 pre-trained on the balanced set against the long-tailed one"
    return [Contrast(name, _get_job_group(results, "mocov3", "balanced"), _get_job_group(results, "mocov3"))]


def _list_size_contrasts(results: StudyResults) -> list[Contrast]:
    jobs_by_width = {}
    for preset in ("", *results.study.params.sizes):
        if jobs := _get_job_group(results, "rcl", recipe="finetune", preset=preset):
            model = results.study.resolve_settings(jobs[0]).model
            if not model.architecture:  # otherwise model.width does not describe it
                jobs_by_width[model.width] = jobs
    if len(jobs_by_width) < 2:
        return []
    min_width, *_, max_width = sorted(jobs_by_width)
    name = f"RCL of width {max_width} against {min_width} (the paper: ViT-L against ViT-S)"
    published_rows = (_load_imagenet_rows(6, backbone="ViT-L/16"), _load_imagenet_rows(6, backbone="ViT-S/16"))
    return [Contrast(name, jobs_by_width[max_width], jobs_by_width[min_width], published_rows)]


def _list_setting_contrasts(
    results: StudyResults, base_method: str, key: str, setting_label: str, is_higher_better: bool
) -> list[Contrast]:
    """Contrast the extreme values of `key` among `base_method` and its variants that change no other setting."""
    study = results.study
    base_fields = study.resolve_settings(study.create_job(base_method)).get_training_fields()
    jobs_by_value = {}
    for method in study.params.methods:
        fields = study.resolve_settings(study.create_job(method)).get_training_fields()
        if fields | {key: None} == base_fields | {key: None}:
            jobs_by_value[fields[key]] = _get_job_group(results, method)
    if len(jobs_by_value) < 2:
        return []
    first, *_, second = sorted(jobs_by_value, reverse=is_higher_better)
    name = f"{format_method_title(base_method)} with a {setting_label} of {first:,g} against {second:,g}"
    return [Contrast(name, jobs_by_value[first], jobs_by_value[second])]


def _create_tail_measures(accuracy: PerImageAccuracy) -> tuple[PerImageAccuracy, PerImageAccuracy]:
    """Return the accuracy on Few, and that minus the overall accuracy: a uniform gain is not specific to the tail."""
    few_accuracy = replace(accuracy, name=f"{accuracy.name} on Few", group="few")
    return few_accuracy, replace(few_accuracy, name="that gain less the overall one", subtracts_overall=True)


def _compute_relative_compactness(rows: pd.DataFrame) -> float:
    return 100 * compute_metric_mean(rows, "compactness_deg") / compute_metric_mean(rows, "separability_deg")


_PROBE = PerImageAccuracy("probe top-1", "probe_top1")
_BALANCED_PROBE = PerImageAccuracy("balanced probe top-1", "balanced_probe_top1")
_FINETUNED = PerImageAccuracy("fine-tuned top-1", "finetune_top1")
_SHIFT = PerRunMetric(
    "mean top-1 of the shifted sets",
    compute_value=lambda rows: compute_metric_mean(rows, "shift_top1"),
    get_chance_level=lambda results: results.chance_level,
    is_percentage=True,
)
_OOD = PerRunMetric(
    "mean AUROC of all sets and scores",
    compute_value=lambda rows: compute_metric_mean(rows, "ood_auroc"),
    get_chance_level=lambda _: 50,
    is_percentage=True,
)
# Collapsed features are compact too, so the angle must also decrease relative to the angle between classes.
_COMPACTNESS = (
    PerRunMetric("degrees nearer the class centre", lambda rows: -compute_metric_mean(rows, "compactness_deg")),
    PerRunMetric("that as a share (%) of the angle between centres", lambda rows: -_compute_relative_compactness(rows)),
)


def list_claims(results: StudyResults) -> list[Claim]:
    """Return every claim of the paper, with the job groups of `results` that would test it."""
    feature_probe = _BALANCED_PROBE if results.has_balanced_set else _PROBE
    tail_feature_probe = _create_tail_measures(feature_probe)

    def list_baseline_contrasts(table_number: int, recipe: str = "") -> list[Contrast]:
        return _list_rcl_contrasts(results, _CONTRASTIVE_BASELINES, table_number, recipe)

    balance = _list_balance_contrasts(results)
    window = _list_setting_contrasts(results, "rcl", "train.window", "window", is_higher_better=True)
    momentum = _list_setting_contrasts(
        results, "mocov3", "objective.momentum", "first momentum", is_higher_better=False
    )
    control = _list_rcl_contrasts(results, ("simclr",))
    return [
        Claim("Long tails distort MoCo v3's feature space", "Figure 1, a picture", balance, tail_feature_probe),
        Claim("RCL fine-tunes better", "Table 1", list_baseline_contrasts(1, "finetune"), (_FINETUNED,)),
        Claim("RCL probes better", "Table 2", list_baseline_contrasts(2), (_PROBE,)),
        Claim("RCL gains most on the tail", "Table 2", list_baseline_contrasts(2), _create_tail_measures(_PROBE)),
        Claim("RCL is better under shift", "Table 3", list_baseline_contrasts(3, "finetune"), (_SHIFT,)),
        Claim("RCL detects outliers better", "Table 4", list_baseline_contrasts(4, "finetune"), (_OOD,)),
        Claim(
            "RCL's classes are more compact", "Table 5", list_baseline_contrasts(5), _COMPACTNESS, contradicted_by=all
        ),
        Claim("RCL scales with the model", "Table 6", _list_size_contrasts(results), (_FINETUNED,)),
        Claim("A wider window helps", "Argued only", window, (feature_probe,)),
        Claim("Momentum accumulates the bias", "Argued only", momentum, tail_feature_probe),
        Claim("The intervention itself helps", "Argued only", control, (feature_probe,)),
    ]
