"""The result files of one training run."""

from pathlib import Path

from rcl_core.file_io import write_json
from rcl_core.results import downsample_log, write_csv
from rcl_core.run_directory import RunDirectory


def write_training_summary(run: RunDirectory, directory: Path) -> None:
    """Write `curves.csv`, `metrics.json` and `run.json` to `directory`, for DVC's plots and metrics and the report."""
    curves = downsample_log(run).interpolate()  # `dvc plots` cannot skip missing values
    rounded_curves = curves.map(lambda value: float(f"{value:.5g}"))
    write_csv(rounded_curves.assign(step=curves["step"]), directory / "curves.csv")

    log = run.read_log()
    metadata = run.read_metadata()
    window = metadata["settings"]["train"]["window"]
    total_seconds = sum(window / record["images_per_s"] for record in log)
    throughput = len(log) * window / total_seconds
    metrics = {name: value for name, value in log[-1].items() if name != "warning"}
    metrics |= {"images_per_s": round(throughput, 1), "seconds": round(total_seconds, 1)}
    write_json(directory / "metrics.json", metrics)

    warnings = [f"step {record['step']:,}: {record['warning']}" for record in log if "warning" in record]
    write_json(directory / "run.json", metadata | {"warnings": warnings})
