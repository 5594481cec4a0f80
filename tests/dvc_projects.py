"""Creates small copies of the project, and runs DVC in them."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import yaml

from rcl_core.schema import flatten_mapping
from rcl_core.study.pinned_data import require_pinned_data
from tests.helpers import ROOT, start_process, wait_for_exit

PROJECT_PATHS = (
    *("rcl_core", "notebooks", "dvc.yaml", "params.yaml", "data.dvc"),
    *(".dvc/remote", ".dvc/config", ".dvc/.gitignore", ".dvcignore", ".gitignore"),
)
IMAGES_PER_CLASS = 5


def copy_paths(project, relative_paths):
    """Copy files and directories from the repository into `project`."""
    for relative_path in relative_paths:
        source = ROOT / relative_path
        destination = project / relative_path
        destination.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, destination, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(source, destination, follow_symlinks=False)


def create_project(project, overrides):
    """Copy the default study into `project`, which is not a git repository, with `overrides` in its params.yaml."""
    copy_paths(project, PROJECT_PATHS)
    (project / ".dvc/config.local").write_text("[core]\nno_scm = true\n")
    write_params(project, overrides)
    return project


def write_params(project, overrides):
    params = flatten_mapping(yaml.safe_load((ROOT / "params.yaml").read_text()))
    (project / "params.yaml").write_text(yaml.safe_dump(params | overrides))


def shrink_data(project):
    """Keep IMAGES_PER_CLASS images of each class in each embedded set, and pin the result in data.dvc."""
    require_pinned_data(project / "data")
    for path in project.glob("data/*.npz"):
        with np.load(path) as archive:
            arrays = {name: archive[name] for name in ("images", "labels", "classes")}
        indices = np.concatenate([np.flatnonzero(arrays["labels"] == label)[:IMAGES_PER_CLASS] for label in range(10)])
        path.unlink()
        np.savez(path, images=arrays["images"][indices], labels=arrays["labels"][indices], classes=arrays["classes"])
    run_dvc(project, "commit", "--force", "data.dvc")


def start_module(project, *arguments):
    """Start `python -m ARGUMENTS` in `project`, with this interpreter first on the PATH and the example method."""
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": search_path, "NUMBA_DISABLE_JIT": "1", "JUPYTER_PREFER_ENV_PATH": "1"}
    environment["RCL_PLUGINS"] = str(ROOT / "examples/barlow_twins.py")
    return start_process(*arguments, cwd=project, env=environment)


def run_dvc(project, *arguments):
    """Run a DVC command that must succeed, and return its stdout and stderr."""
    return wait_for_exit(start_module(project, "dvc", *arguments))


def list_executed_stages(dvc_output):
    return re.findall(r"Running stage '(.+?)'", dvc_output)
