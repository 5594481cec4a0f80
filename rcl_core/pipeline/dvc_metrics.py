"""A study's `metrics.json`: the few accuracies that `dvc metrics` and `dvc exp show` display."""

from collections import defaultdict
from pathlib import Path
from statistics import mean

from rcl_core.file_io import write_json
from rcl_core.registry import get_method_spec
from rcl_core.results import read_results
from rcl_core.study.spec import Job, StudyConfig


def compute_study_metrics(study: StudyConfig) -> dict[str, dict[str, float]]:
    """Return the overall top-1 test accuracy of each of `methods`, averaged over the seeds.

    The outer key is "probe" or a recipe, and the inner key a method: `{"probe": {"rcl": 68.22}, "finetune": ...}`.
    """
    preset = study.resolve_settings().preset
    metrics: dict[str, dict[str, float]] = defaultdict(dict)
    for recipe in ("", *study.params.recipes):
        for method in study.params.methods:
            jobs = [Job(method, "long_tailed", preset, seed, recipe) for seed in study.params.seeds]
            accuracies = [accuracy for job in jobs for accuracy in _read_accuracies(study, job)]
            if accuracies:
                metrics[recipe or "probe"][method] = round(mean(accuracies), 2)
    return dict(metrics)


def _read_accuracies(study: StudyConfig, job: Job) -> list[float]:
    """Return the accuracy of `job` without its follow-up stages. The list is empty if the job has none."""
    if job.recipe:
        spec = get_method_spec(job.recipe)
        path = study.get_result_path("classifiers", job.name, "results.csv")
        metric = spec.accuracy_metric
        excluded_variants = spec.follow_up_methods
    else:
        path = study.get_result_path("frozen", job.name, "results.csv")
        metric = "probe_top1"
        excluded_variants = []
    if not path.exists():  # data without labels is not evaluated
        return []
    results = read_results(path)
    is_overall_accuracy = (results["metric"] == metric) & (results["group"] == "all")
    is_follow_up = results["variant"].isin(excluded_variants)
    return list(results.loc[is_overall_accuracy & ~is_follow_up, "value"])


def write_study_metrics(study: StudyConfig) -> Path:
    """Write `metrics.json` beside the report of `study`, and return its path."""
    path = study.report_directory / "metrics.json"
    write_json(path, compute_study_metrics(study))
    return path
