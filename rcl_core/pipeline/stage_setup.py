"""The setup call of each stage notebook. It validates the parameters before torch is imported, and loads no data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from rcl_core.pipeline.unused_settings import check_overrides
from rcl_core.study.spec import Job, StudyConfig

if TYPE_CHECKING:
    from rcl_core.study.runner import StudyRunner


def set_up_study(profile: str, outputs: str) -> StudyRunner:
    """Return the runner of the study `profile`. `outputs` is "scratch" or "pipeline"."""
    return _create_runner(StudyConfig.load(profile), outputs)


def set_up_job(
    profile: str, outputs: str, overrides: Mapping[str, Any], method: str, **job_arguments: Any
) -> tuple[StudyRunner, Job]:
    """Return the runner and the job of one method. The arguments are those of `set_up_jobs`."""
    runner, jobs = set_up_jobs(profile, outputs, overrides, [method], **job_arguments)
    return runner, jobs[0]


def set_up_jobs(
    profile: str, outputs: str, overrides: Mapping[str, Any], methods: Iterable[str], **job_arguments: Any
) -> tuple[StudyRunner, list[Job]]:
    """Return the runner of a study, and one job for each method.

    Args:
        profile: The name of a profile, or the path of a `params.yaml`.
        outputs: "scratch" or "pipeline".
        overrides: The result of `check_parameters`. Each setting must have an effect on at least one job.
        methods: The value of `Job.method` for each job. Surrounding whitespace is ignored.
        **job_arguments: The other arguments of `StudyConfig.create_job`.
    """
    study = StudyConfig.load(profile, **overrides)
    jobs = [study.create_job(method.strip(), **job_arguments) for method in methods]
    check_overrides(study, jobs)
    return _create_runner(study, outputs), jobs


def _create_runner(study: StudyConfig, outputs: str) -> StudyRunner:
    from rcl_core.study.runner import StudyRunner  # imports torch

    return StudyRunner(study, outputs)
