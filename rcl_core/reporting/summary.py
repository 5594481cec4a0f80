"""The paragraph that summarizes a study, for its report and for the terminal."""

from rcl_core.reporting.blocks import Text
from rcl_core.reporting.comparison import Comparison
from rcl_core.reporting.study_results import StudyResults
from rcl_core.study.spec import StudyConfig


def summarize_results(results: StudyResults) -> Text:
    """Return the ranking of the methods, the exported backbone if there is one, and each run's last warning."""
    if results.has_evaluation_labels:
        sentences = ["Linear probe on the long-tailed labels.", Comparison.from_results(results).describe_verdict()]
    else:
        sentences = [
            "There is no verdict: ranking the methods takes labelled images of two classes or more.",
            "Each run under work/models is ready to load.",
        ]
    if selected_job := results.selected_job:
        title = results.format_job_title(selected_job)
        sentences.append(f"The directory backbone holds the best on validation: {title}, seed {selected_job.seed}.")
    for job, metadata in results.pretraining_runs.items():
        if warnings := metadata["warnings"]:
            sentences.append(f"Warning for {results.format_job_title(job)}, seed {job.seed}, at {warnings[-1]}")
    return Text(" ".join(sentences), "blockquote")


def describe_outcome(study: StudyConfig) -> str:
    """Return the summary in the report of `study` as plain text."""
    return summarize_results(StudyResults(study)).text
