"""Directories that a `.dvc` file pins: pulled from the DVC remote inside the repository, and verified."""

import subprocess
import sys
from pathlib import Path

from rcl_core.errors import RclError


def _run_dvc(working_directory: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "dvc", *arguments]
    return subprocess.run(
        command, cwd=working_directory, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )


def require_pinned_data(directory: Path) -> None:
    """Pull `directory` if it is missing, and raise an RclError unless it matches the `.dvc` file beside it."""
    dvc_file = f"{directory.name}.dvc"
    if not directory.exists():
        pull = _run_dvc(directory.parent, "pull", dvc_file)
        if pull.returncode != 0:
            raise RclError(f"Could not pull {directory}: {pull.stderr.strip()}")
    # `dvc commit` asks to confirm a change. Without stdin, it succeeds only if there is none.
    commit = _run_dvc(directory.parent, "commit", dvc_file)
    if commit.returncode != 0:
        raise RclError(
            f"{directory} does not match {dvc_file}. To restore the pinned data, move the directory and run again. "
            f"To keep your change, run `dvc commit {dvc_file}`.\n{commit.stderr.strip()}"
        )
