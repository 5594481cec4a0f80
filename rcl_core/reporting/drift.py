"""The captioned figures and the table of the runs on one drifting stream."""

from pathlib import Path

import pandas as pd

from rcl_core.file_io import read_json
from rcl_core.reporting.blocks import ReportFigure, Table, Text
from rcl_core.reporting.drift_figures import plot_accuracy_over_time, plot_snapshot_projections, plot_stream_composition
from rcl_core.reporting.labels import format_method_title
from rcl_core.reporting.study_results import StudyResults
from rcl_core.reporting.tables import build_pivot_table, create_shot_group_columns

STREAM_DESCRIPTIONS = {
    "sudden": "Groups of classes arrive one after another, and none returns.",
    "recurring": "Groups of classes arrive one after another, and the sequence repeats.",
    "gradual": "The head of a long tail moves from the first class to the last.",
    "domain": "The same images arrive under one corruption after another.",
    "noise": "In bursts, some of the images are noisy.",
    "junk": "In bursts, some of the images are blank frames or static.",
    "time": "The images arrive by period, from the earliest to the latest.",
}
_METRIC_HEADERS = {
    "forgetting": "Forgetting",
    "dip": "After a change: Dip",
    "recovery_steps": "After a change: Steps",
    "recovered": "After a change: Recovered",
    "teacher_gap_deg": "Teacher gap",
}


class StreamReport:
    """The results of the runs on one stream.

    Args:
        rows: The result rows of those runs. It is empty if the study has no evaluation labels.
        projection_file: The JSON file with the stream's metadata and the UMAP projections of its snapshots.
    """

    def __init__(self, rows: pd.DataFrame, projection_file: Path) -> None:
        content = read_json(projection_file)
        self._rows = rows
        self._stream = content["stream"]
        self._projections = content["layouts"]
        self._labels = content["labels"]
        self._seed = content["seed"]
        self._kind = self._stream["kind"]

    def create_heading(self) -> Text:
        """Return a heading that names the stream."""
        return Text(f"Drift: the {self._kind} stream", "h3")

    def create_composition_figure(self) -> ReportFigure:
        """Return the figure of the stream's composition by step."""
        row_unit = "class" if self._stream["class_parts"] else "partition"
        caption = f"{STREAM_DESCRIPTIONS[self._kind]} A row is a {row_unit}, in the stream of seed {self._seed}."
        return ReportFigure.from_figure(plot_stream_composition(self._stream), f"{self._kind}_arrivals", caption)

    def create_accuracy_figure(self) -> ReportFigure:
        """Return the figure of each method's accuracy by step."""
        figure = plot_accuracy_over_time(self._rows, self._stream)
        caption = (
            "Test top-1 of a closed-form linear probe (LDA), refitted to each snapshot on a sample of labelled "
            "images from every class. Gray marks the phases in which a partition arrives, and thin lines the change "
            "points. With several seeds, a band spans them."
        )
        return ReportFigure.from_figure(figure, f"{self._kind}_course", caption)

    def create_projection_figure(self) -> ReportFigure:
        """Return the figure of the UMAP projections of each method's snapshots."""
        figure = plot_snapshot_projections(self._projections, self._labels, self._stream)
        caption = (
            f"UMAP of the same {len(self._labels):,} uncorrupted images at successive snapshots, seed {self._seed}. "
            "Each panel is fitted separately."
        )
        return ReportFigure.from_figure(figure, f"{self._kind}_moments", caption)

    def build_table(self) -> Table:
        """Return the table of final accuracy, forgetting, recovery and teacher gap."""
        keys = ["method", "seed", "metric", "group"]
        rows = self._rows.groupby(keys, sort=False)["value"].mean().reset_index()  # the mean over steps
        rows["title"] = rows["method"].map(format_method_title)
        metrics = set(rows["metric"])
        has_balanced_probe = "balanced_probe_top1" in metrics
        probe_metric = "balanced_probe_top1" if has_balanced_probe else "probe_top1"
        probe_labels = "balanced" if has_balanced_probe else "long-tailed"
        columns = create_shot_group_columns("Probe at the end", metric=probe_metric)
        for metric, header in _METRIC_HEADERS.items():
            if metric in metrics:
                columns[header] = {"metric": metric, "group": "all"}
        caption = (
            f"The {self._kind} stream. The probe is fitted to {probe_labels} labels: test top-1 (%). Forgetting is "
            "the points that a partition loses after its last phase, so below 0 it kept improving. Dip is the points "
            "lost after a change point, Steps is how long that lasts, and Recovered is the percentage of change "
            "points after which it ends before the next one. Noise alone causes small dips. The teacher gap is the "
            "mean angle in degrees between the student's and the teacher's features."
        )
        return build_pivot_table(f"{self._kind}_stream", caption, rows, columns)


def load_stream_reports(results: StudyResults) -> list[StreamReport]:
    """Return a `StreamReport` for each kind of stream in the study."""
    reports = []
    for kind, jobs in results.study.group_stream_jobs().items():
        rows = pd.DataFrame()
        if results.has_evaluation_labels:
            rows = pd.concat(map(results.read_job_rows, jobs), ignore_index=True)
        reports.append(StreamReport(rows, results.get_path("feature_space", f"{kind}.json")))
    return reports
