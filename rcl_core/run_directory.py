"""The files of one training run, and the checks that decide whether a command may resume it."""

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rcl_core.config import PAPER_PREPROCESSING, Settings, resolve_settings
from rcl_core.errors import RclError
from rcl_core.file_io import PARTIAL_SUFFIX, atomic_write, has_json_keys, read_json, write_json
from rcl_core.registry import get_method_spec, register_stored_method
from rcl_core.schema import list_differences
from rcl_core.versions import TRAINING_VERSION

FORMAT_VERSION = 1
WEIGHTS_FILE = "model.safetensors"
_LOCK_FILE = ".lock"
_RECORDED_PACKAGES = ("numpy", "pillow", "rcl-core", "timm", "torch")


def check_format(stored_format: object, path: Path) -> None:
    """Raise an RclError unless `stored_format`, read from `path`, is FORMAT."""
    if stored_format != FORMAT_VERSION:
        raise RclError(
            f"{path} has format {stored_format}, and this version reads format {FORMAT_VERSION}. Upgrade rcl-core."
        )


def _is_user_file(path: Path) -> bool:
    """Return whether writing to the directory of `path` might overwrite it. Hidden entries such as `.git` are safe."""
    if path.name == _LOCK_FILE:
        return path.stat().st_size > 0
    return not path.name.startswith(".") and path.suffix != PARTIAL_SUFFIX


@contextmanager
def lock_output_directory(directory: Path, is_owned: bool) -> Iterator[None]:
    """Create `directory`, and hold an exclusive lock on it.

    Args:
        directory: The output directory of a command.
        is_owned: Whether a file's content shows that the same command wrote it. If not, it must be new or empty.
    """
    if directory.exists() and not directory.is_dir():
        raise RclError(f"{directory} is a file. Choose a new output directory.")
    if directory.is_dir() and not is_owned:
        names = sorted(path.name for path in directory.iterdir() if _is_user_file(path))
        if names:
            raise RclError(f"{directory} already holds other files, such as {names[0]}. Choose a new output directory.")
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / _LOCK_FILE)
    try:
        lock.acquire(timeout=1)  # the workers of a killed launcher keep the lock until their watchdog ends them
    except Timeout:
        raise RclError(f"Another process has locked {directory}. Wait for it, or choose another directory.") from None
    try:
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class RunDirectory:
    """The paths in a run's directory, and the readers and writers of run.json and log.jsonl."""

    directory: Path

    @property
    def metadata_file(self) -> Path:
        return self.directory / "run.json"

    @property
    def log_file(self) -> Path:
        return self.directory / "log.jsonl"

    @property
    def image_hashes_file(self) -> Path:
        return self.directory / "image_hashes.npy"

    @property
    def stream_file(self) -> Path:
        return self.directory / "stream.json"

    @property
    def exists(self) -> bool:
        """Whether training has started in this directory."""
        return has_json_keys(self.metadata_file, "format", "settings", "data", "starts")

    @property
    def is_finished(self) -> bool:
        return (self.directory / WEIGHTS_FILE).exists()

    def get_snapshot_directory(self, step: int) -> Path:
        return self.directory / "snapshots" / f"step-{step:09d}"

    def list_snapshots(self) -> dict[int, Path]:
        """Return the directory of each complete snapshot, by step."""
        weight_files = sorted(self.directory.glob(f"snapshots/step-*/{WEIGHTS_FILE}"))
        return {int(path.parent.name.removeprefix("step-")): path.parent for path in weight_files}

    def read_stream(self) -> dict[str, Any]:
        stream = read_json(self.stream_file)
        check_format(stream.get("format"), self.stream_file)
        return stream

    def read_metadata(self) -> dict[str, Any]:
        metadata = read_json(self.metadata_file)
        check_format(metadata.get("format"), self.metadata_file)
        return metadata

    def read_settings(self) -> Settings:
        """Return the run's settings. An external method that is not registered is registered without its class."""
        metadata = self.read_metadata()
        if stored_spec := metadata.get("method"):
            register_stored_method(stored_spec)
            declared_names = get_method_spec(stored_spec["name"]).objective_settings.keys()
            for name in stored_spec["objective_settings"].keys() - declared_names:
                del metadata["settings"]["objective"][name]  # the registered version of the method has removed it
        return resolve_settings(PAPER_PREPROCESSING, metadata["settings"])

    def check_resume_compatibility(self, settings: Settings, data: dict[str, Any] | None = None) -> None:
        """Raise an RclError if the directory contains a run with other settings, versions or data.

        Args:
            settings: The requested settings. Those of `config.EXECUTION_KEYS` may differ.
            data: The requested data set's "images" (a count) and "sha256", or None to skip that comparison.
        """
        if not self.exists:
            return
        metadata = self.read_metadata()
        versions = _get_computation_versions(settings)
        stored_versions = {key: metadata.get(key, 1) for key in versions}
        differences = list_differences(self.read_settings().get_training_fields(), settings.get_training_fields())
        differences += list_differences(stored_versions, versions)
        if data and data["sha256"] != metadata["data"]["sha256"]:
            differences.append(f"data: was {_format_data(metadata['data'])}, now {_format_data(data)}")
        if differences:
            message = f"{self.directory} contains a different run, which is kept. Choose another output directory."
            raise RclError("\n  ".join([message, *differences]))

    def write_start_metadata(
        self, settings: Settings, data: dict[str, Any], step_count: int, runtime_info: dict[str, Any]
    ) -> None:
        """Write run.json, appending `runtime_info` and the package versions to its list of starts."""
        previous_starts = self.read_metadata()["starts"] if self.metadata_file.exists() else []
        start = runtime_info | {"versions": _get_package_versions()}
        metadata = {
            "format": FORMAT_VERSION,
            **_get_computation_versions(settings),
            "settings": settings.model_dump(mode="json"),
            "data": data,
            "steps": step_count,
            "starts": [*previous_starts, start],
        }
        if not settings.method_spec.is_builtin:
            metadata["method"] = settings.method_spec.to_metadata()
        write_json(self.metadata_file, metadata)

    def read_log(self) -> list[dict[str, Any]]:
        """Return one record for each logged step."""
        return [json.loads(line) for line in self._read_log_lines()]

    def count_logged_steps(self) -> int:
        return len(self._read_log_lines())

    def truncate_log(self, step: int) -> None:
        """Delete the lines after `step`, which a resumed run writes again."""
        lines = self._read_log_lines()[:step]
        with atomic_write(self.log_file) as file:
            file.writelines(line + b"\n" for line in lines)

    def _read_log_lines(self) -> list[bytes]:
        """Return the complete lines. A crash or a running job can leave an incomplete last line."""
        if not self.log_file.exists():
            return []
        return self.log_file.read_bytes().split(b"\n")[:-1]


def _get_computation_versions(settings: Settings) -> dict[str, int]:
    return {"training_version": TRAINING_VERSION, "method_version": settings.method_spec.version}


def _get_package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _RECORDED_PACKAGES:
        for package in distributions(name=name):  # none for rcl-core, if it runs from a source tree
            versions[package.name] = package.version
    return versions


def _format_data(data: dict[str, Any]) -> str:
    return f"{data['images']:,} images ({data['sha256'][:8]})"
