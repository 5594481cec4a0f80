"""The overhead of each interface: startup, small jobs and an up-to-date pipeline. Run `make reproduce` first."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import BENCHMARK_DIRECTORY, Row, measure_seconds, record_table
from benchmarks.images import CIFAR_PNG, write_images

PROJECT_DIRECTORY = BENCHMARK_DIRECTORY.parent

NOTEBOOKS = {
    "`papermill`: `02_pretrain` on a finished run": "notebooks/02_pretrain.ipynb",
    "`papermill`: `03_evaluate`": "notebooks/03_evaluate.ipynb",
    "`papermill`: `09_report`, all figures and tables": "notebooks/09_report.ipynb",
}

# Run in order, in a temporary directory that contains `images` and `test`.
_PRETRAIN_SCRIPT = "import rcl_core; rcl_core.pretrain('images', 'other', {'train.steps': 2})"
STANDALONE_COMMANDS = {
    "`rcl --help`": ["rcl", "--help"],
    "`rcl index`": ["rcl", "index", "images"],
    "`rcl pretrain`, 2 steps": ["rcl", "pretrain", "images", "--out", "run", "train.steps=2"],
    "`rcl_core.pretrain`, 2 steps": ["python", "-c", _PRETRAIN_SCRIPT],
    "`rcl embed`": ["rcl", "embed", "run", "images", "--out", "features.npz"],
    "`rcl evaluate`": ["rcl", "evaluate", "run", "--train", "images", "--test", "test", "--out", "scores"],
    "`rcl predict`": ["rcl", "predict", "scores", "images"],
    "`python -c 'import timm'`, for comparison": ["python", "-c", "import timm"],
}


def _measure_row(title: str, command: list[str], working_directory: Path, environment: dict[str, str]) -> Row:
    program, *arguments = command
    executable = Path(sys.executable).with_name(program)  # from this interpreter's environment

    def run_command() -> None:
        subprocess.run(
            [executable, *arguments], cwd=working_directory, env=environment, check=True, capture_output=True
        )

    return {"command": title, "seconds": f"{measure_seconds(run_command):.2f}"}


def measure_rows(train_count: int, test_count: int) -> list[Row]:
    environment = os.environ | {"JUPYTER_PREFER_ENV_PATH": "1"}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_images(directory / "images", train_count, CIFAR_PNG)
        write_images(directory / "test", test_count, CIFAR_PNG)

        rows = [_measure_row("`dvc repro`, all stages up to date", ["dvc", "repro"], PROJECT_DIRECTORY, environment)]
        for title, notebook in NOTEBOOKS.items():
            command = ["papermill", notebook, str(directory / "out.ipynb"), "-k", "python3"]
            rows.append(_measure_row(title, command, PROJECT_DIRECTORY, environment))

        environment["RCL_CACHE"] = str(directory / "cache")
        for title, command in STANDALONE_COMMANDS.items():
            rows.append(_measure_row(title, command, directory, environment))
    return rows


def main() -> None:
    status = subprocess.run([sys.executable, "-m", "dvc", "status", "-q", "report"], cwd=PROJECT_DIRECTORY)
    if status.returncode != 0:
        sys.exit("The `commands` benchmark requires an up-to-date `quick` study. Run `make reproduce` first.")
    record_table("commands", measure_rows(train_count=1000, test_count=200))
