"""The commands that `dvc.yaml` and the Makefile call. Each imports what it needs, so that a stage starts quickly."""

import os
from pathlib import Path
from typing import Any

import click

from rcl_core.cli import CommandGroup, settings_argument
from rcl_core.errors import RclError
from rcl_core.signals import exit_when_processes_exit
from rcl_core.study.spec import StudyConfig


@click.group(cls=CommandGroup)
def main() -> None:
    if "DVC_STAGE" in os.environ:
        exit_when_processes_exit(os.getppid())  # the notebook's kernel in turn exits with this process


@main.command("prepare")
@click.argument("profile")
def prepare_study(profile: str) -> None:
    """Check the settings and the data, and write the fingerprints that the other stages depend on."""
    study = StudyConfig.load(profile)  # before the slow imports, so that an invalid setting fails at once

    from rcl_core.study.datasets import load_study_datasets
    from rcl_core.study.fingerprints import write_fingerprints

    write_fingerprints(study, load_study_datasets(study))


@main.command("notebook")
@click.argument("profile")
@click.argument("name")
@click.argument("executed", type=Path)
@settings_argument
def execute_notebook(profile: str, name: str, executed: Path, settings: dict[str, Any]) -> None:
    """Execute the notebook NAME into EXECUTED. For a report, also write its HTML, Markdown and metrics.json."""
    from rcl_core.pipeline.notebooks import run_notebook, run_report

    study = StudyConfig.load(profile)
    if not name.endswith("report"):
        run_notebook(study, name, executed, settings)
        return

    from rcl_core.pipeline.dvc_metrics import write_study_metrics

    html_path = run_report(study, executed)
    write_study_metrics(study)
    click.echo(f"The report is in {html_path}")


@main.command("profiles")
def generate_profiles() -> None:
    """Generate the dvc.yaml beside each params.yaml under profiles/, replacing any file or link of that name."""
    from rcl_core.pipeline.dvc_files import write_profile_pipelines

    write_profile_pipelines(StudyConfig.load("quick").root)


@main.command("trial")
@click.argument("profile")
@settings_argument
def record_trial(profile: str, settings: dict[str, Any]) -> None:
    """Train once with other settings, evaluate without the test set, and add a row to results/search.csv."""
    from rcl_core.study import search

    row = search.run_trial(profile, settings)
    click.echo(", ".join(f"{column}: {value}" for column, value in row.items()))


@main.command("report")
def render_reports() -> None:
    """Render the report of every finished study, and update the tables in the docs."""
    from rcl_core.pipeline.reports import render_all_reports

    render_all_reports(StudyConfig.load("quick").root)


@main.command("seed")
@click.argument("profile")
@click.argument("seed", type=click.IntRange(0))
def record_seed(profile: str, seed: int) -> None:
    """Run the study with SEED, and add its results to seeds.csv, from which `verify` computes its tolerances."""
    from rcl_core.study.verify import add_seed

    add_seed(StudyConfig.load(profile), seed)


@main.command("verify")
@click.argument("profile")
def verify_results(profile: str) -> None:
    """Rerun the study's first seed, and fail if a metric is outside the tolerance of the committed value."""
    from rcl_core.study import verify

    table = verify.verify_study(StudyConfig.load(profile))
    click.echo(table.to_markdown(index=False, floatfmt=".2f"))
    failure_count = (~table["agrees"]).sum()
    if failure_count:
        raise RclError(f"{failure_count} of {len(table)} figures are missing or outside their tolerance.")
    click.echo(f"All {len(table)} figures agree with the committed results.")


@main.command("pack")
def pack_backbones() -> None:
    """Copy the backbones of the study `quick` to pretrained/, for the notebook 08_tour."""
    from rcl_core.pipeline import tour

    output_directory = tour.pack_runs(StudyConfig.load("quick"))
    click.echo(f"Now `dvc add` and `dvc push` {output_directory}.")


if __name__ == "__main__":
    main()
