"""`python -m benchmarks.headline` writes the main README's table of speeds from the recorded results."""

from tabulate import tabulate

from benchmarks.harness import RESULTS_DIRECTORY
from rcl_core.file_io import read_json

HEADLINE_FILE = RESULTS_DIRECTORY / "headline.md"


def table() -> str:
    """Return the Markdown table, followed by the hardware of the `training` section."""
    training_results = read_json(RESULTS_DIRECTORY / "training.json")
    rows = []
    for row in training_results["rows"]:
        if "ours" in row["trainer"]:
            precision = row["trainer"].rpartition(", ")[2]
            task = f"Training {row['model, window']} images per step, {precision}"
            result = f"{row['speedup']} times as fast as lightly, at {row['FLOPS utilization']} of the matmul FLOPS"
            rows.append((task, result))

    for row in read_json(RESULTS_DIRECTORY / "views.json")["rows"]:
        rows.append((f"Augmentation on one core: {row['images']}", f"{row['speedup']} times as fast as lightly"))

    largest_window_row = read_json(RESULTS_DIRECTORY / "windows.json")["rows"][-1]
    task = f"An exact step on `vit_mini` with a window of {largest_window_row['window']}"
    rows.append((task, f"{largest_window_row['peak memory (GB)']} GB of peak memory"))

    markdown = tabulate(rows, ["task", "result"], "pipe")
    return f"{markdown}\n\n*Measured on {training_results['machine']}.*\n"


if __name__ == "__main__":
    HEADLINE_FILE.write_text(table())
