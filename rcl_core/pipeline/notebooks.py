"""Executes a notebook with papermill, as one stage of a study."""

import os
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import papermill
import psutil
from traitlets.config import Config

from rcl_core.errors import RclError, TrainingInterrupted
from rcl_core.signals import handle_stop_signals
from rcl_core.study.spec import StudyConfig

# A wheel has its notebooks inside the package, and a source tree beside it.
_PACKAGED_NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
NOTEBOOK_DIRECTORY = _PACKAGED_NOTEBOOKS if _PACKAGED_NOTEBOOKS.exists() else Path(__file__).parents[2] / "notebooks"

# The kernel's exceptions, by class name, that are raised again in this process without the notebook's traceback.
_FORWARDED_ERRORS = {"RclError": RclError, "ParameterError": RclError, "TrainingInterrupted": TrainingInterrupted}


def run_report(study: StudyConfig, executed: Path) -> Path:
    """Execute the report notebook of `study` into the file `executed`, render it, and return the HTML file's path."""
    from rcl_core.reporting.render import render_report

    name = "11_comparison_report" if study.params.data.kind == "own" else "09_report"
    run_notebook(study, name, executed, {})
    return render_report(executed, study.report_directory)


def run_notebook(study: StudyConfig, name: str, executed: Path, parameters: dict[str, Any]) -> None:
    """Execute a notebook with `outputs="pipeline"`, so that it writes the results of `study`.

    Args:
        study: Its `params.yaml` becomes the notebook's parameter `profile`.
        name: The notebook's file name without the suffix.
        executed: The path of the executed copy. The notebook itself is not modified.
        parameters: Further papermill parameters.

    Raises:
        RclError: The notebook raised one.
        TrainingInterrupted: This process or the kernel received SIGINT or SIGTERM.
    """
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # otherwise another environment's python3 kernel may take precedence
    executed.parent.mkdir(parents=True, exist_ok=True)
    signal_received = threading.Event()

    def forward_signal() -> None:
        signal_received.set()
        for kernel in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                kernel.terminate()

    # In the main thread, papermill would install signal handlers that kill the kernel while it saves a checkpoint.
    with (
        tempfile.TemporaryDirectory() as socket_directory,
        ThreadPoolExecutor(1) as executor,
        handle_stop_signals(forward_signal),
    ):
        future = executor.submit(
            papermill.execute_notebook,
            NOTEBOOK_DIRECTORY / f"{name}.ipynb",
            executed,
            {"profile": os.path.relpath(study.file), "outputs": "pipeline", **parameters},
            kernel_name="python3",
            progress_bar=False,
            shutdown_kernel="immediate",
            stdout_file=sys.stdout,
            config=Config({"KernelManager": {"transport": "ipc", "ip": f"{socket_directory}/kernel"}}),
        )
        error = future.exception()
    if isinstance(error, papermill.PapermillExecutionError) and error.ename in _FORWARDED_ERRORS:
        raise _FORWARDED_ERRORS[error.ename](error.evalue)
    if signal_received.is_set():
        raise TrainingInterrupted("Stopped by a signal. The same command continues.")
    future.result()
