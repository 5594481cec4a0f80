"""Generates each profile's `dvc.yaml` from the one in the project's root.

They are regular files because DVC cannot read a symbolic link from a git commit, which breaks `dvc metrics diff`,
`dvc plots diff` and `dvc exp show` for the whole repository.
"""

from pathlib import Path
from typing import Any

import yaml

from rcl_core.file_io import atomic_write
from rcl_core.study.spec import list_profiles

_HEADER = "# Generated from the dvc.yaml in the project's root by `make profiles`. Do not edit.\n"
_UNCOMMITTED_OUTPUTS = ("${reports}/report.html",)  # git ignores a profile's


def generate_profile_pipeline(root: Path) -> str:
    """Return the text of a profile's `dvc.yaml`: the stages of `root/dvc.yaml`, without DVC metrics and plots.

    DVC merges the metrics and plots of all pipelines in a repository, and warns about each file that is missing. A
    profile writes the same files as ordinary outputs, so those commands show them only when they are named.
    """
    stages = yaml.safe_load((root / "dvc.yaml").read_bytes())["stages"]
    profile_stages = {name: _convert_stage(stage) for name, stage in stages.items()}
    return _HEADER + yaml.safe_dump({"stages": profile_stages}, sort_keys=False, width=120, default_flow_style=None)


def _convert_stage(stage: dict[str, Any]) -> dict[str, Any]:
    converted = dict(stage)
    outputs = [output for output in stage["outs"] if _get_output_path(output) not in _UNCOMMITTED_OUTPUTS]
    for output in (*converted.pop("metrics", ()), *converted.pop("plots", ())):
        outputs.append({_get_output_path(output): {"cache": False}})
    return converted | {"outs": outputs}


def _get_output_path(output: str | dict[str, Any]) -> str:
    """An output is a path, or a mapping from one path to its options."""
    return output if isinstance(output, str) else next(iter(output))


def list_profile_pipelines(root: Path) -> list[Path]:
    """Return the path of the `dvc.yaml` for each `params.yaml` under `root/profiles`, whether or not it exists."""
    return [path.with_name("dvc.yaml") for path in list_profiles(root).values() if path.parent != root]


def write_profile_pipelines(root: Path) -> None:
    """Write every profile's `dvc.yaml`. A symbolic link is replaced, and its target is not modified."""
    text = generate_profile_pipeline(root)
    for path in list_profile_pipelines(root):
        with atomic_write(path) as file:
            file.write(text.encode())
