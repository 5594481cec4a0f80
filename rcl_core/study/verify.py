"""Reruns a study from scratch, and compares its metrics with the committed results."""

import tempfile
from dataclasses import replace

import pandas as pd
from filelock import FileLock

from rcl_core.errors import RclError
from rcl_core.results import read_results, write_csv
from rcl_core.study.runner import StudyRunner
from rcl_core.study.spec import StudyConfig

TOLERANCE_IN_STDS = 3
SEEDS_FILE = "seeds.csv"  # not the output of a stage, so `dvc repro` cannot change the expected values
_METRIC_COLUMNS = ["method", "variant", "backbone", "pretrain_data", "metric"]


def compute_overall_metrics(results: pd.DataFrame) -> pd.DataFrame:
    """Return one value per model, metric and seed: over all classes, and averaged over sets, scores and steps."""
    overall_rows = results.query("group == 'all'")
    means = overall_rows.groupby([*_METRIC_COLUMNS, "seed"], sort=False)["value"].mean()
    return means.round(3).reset_index().astype({"seed": str})


def rerun_study(study: StudyConfig, seed: int) -> pd.DataFrame:
    """Train and evaluate all jobs with `seed` in a temporary directory, and return their overall metrics."""
    with tempfile.TemporaryDirectory() as work_directory:
        params = study.params.model_copy(update={"work": work_directory, "seeds": [seed]})
        runner = StudyRunner(replace(study, params=params))
        jobs = runner.config.list_evaluated_jobs()
        runner.train_missing_jobs(jobs)
        return compute_overall_metrics(pd.concat([runner.evaluate_job(job) for job in jobs]))


def add_seed(study: StudyConfig, seed: int) -> None:
    """Add the metrics of `seed` to SEEDS_FILE, and update those of the study's own seeds from its `results.csv`."""
    metrics = compute_overall_metrics(read_results(study.report_directory / "results.csv"))
    if seed not in study.params.seeds:
        metrics = pd.concat([metrics, rerun_study(study, seed)])
    seeds_file = study.report_directory / SEEDS_FILE
    study.work_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(study.work_directory / "seeds.lock"):
        if seeds_file.exists():
            stored_metrics = read_results(seeds_file)
            is_replaced = stored_metrics["seed"].isin(metrics["seed"])
            metrics = pd.concat([metrics, stored_metrics[~is_replaced]])
        write_csv(metrics.sort_values("seed", kind="stable"), seeds_file)


def compare_metrics(rerun_metrics: pd.DataFrame, committed_metrics: pd.DataFrame) -> pd.DataFrame:
    """Compare the overall metrics of one seed with the committed metrics of that seed.

    Args:
        rerun_metrics: The result of `rerun_study`.
        committed_metrics: The content of SEEDS_FILE. Each model has few seeds, so the standard deviation of a metric
            is pooled over all models.

    Returns:
        One row per model and metric, with the columns "committed", "rerun", "tolerance" and "agrees".
    """
    variances = committed_metrics.groupby(_METRIC_COLUMNS)["value"].var()
    pooled_stds = variances[variances > 0].groupby("metric").mean() ** 0.5
    same_seed_metrics = committed_metrics[committed_metrics["seed"].isin(rerun_metrics["seed"])]
    expected = same_seed_metrics.drop(columns="seed").rename(columns={"value": "committed"})
    actual = rerun_metrics.drop(columns="seed").rename(columns={"value": "rerun"})
    table = expected.merge(actual, how="outer", on=_METRIC_COLUMNS)
    table["tolerance"] = TOLERANCE_IN_STDS * table["metric"].map(pooled_stds).fillna(0)
    table["agrees"] = (table["rerun"] - table["committed"]).abs() <= table["tolerance"]
    return table


def verify_study(study: StudyConfig) -> pd.DataFrame:
    """Rerun the study's first seed, and return the table of `compare_metrics`."""
    seeds_file = study.report_directory / SEEDS_FILE
    seed = study.params.seeds[0]
    committed_metrics = read_results(seeds_file) if seeds_file.exists() else pd.DataFrame({"seed": []})
    committed_seeds = set(committed_metrics["seed"])
    if len(committed_seeds) < 2 or str(seed) not in committed_seeds:
        raise RclError(
            f"{seeds_file} needs seed {seed} and at least one other. `python -m rcl_core.pipeline seed` adds one."
        )
    return compare_metrics(rerun_study(study, seed), committed_metrics)
