"""Checkpoint files, which are atomic, versioned and loadable with `weights_only`, and the callback that saves them."""

import io
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from rcl_core.errors import RclError
from rcl_core.file_io import atomic_write
from rcl_core.models.weights import export_timm_model
from rcl_core.run_directory import FORMAT_VERSION, RunDirectory, check_format
from rcl_core.training.callbacks import Callback, collect_callback_states
from rcl_core.training.trainer import StepOutput, Trainer

# Without train.checkpoint_steps, the interval is the shortest that satisfies both limits.
_MIN_SAVE_INTERVAL_SECONDS = 60
_MAX_SAVE_TIME_FRACTION = 0.03


def list_checkpoints(run: RunDirectory) -> list[Path]:
    """Return the run's checkpoint files, oldest first."""
    return sorted((run.directory / "checkpoints").glob("step-*.pt"))


def save_checkpoint(run: RunDirectory, state: dict[str, Any], keep: int = 2) -> None:
    """Save `state` as the checkpoint of `state["step"]`, and delete all but the latest `keep` checkpoints."""
    buffer = io.BytesIO()  # torch.save to a file would report a full disk as a zip error
    torch.save({"format": FORMAT_VERSION, **state}, buffer)
    with atomic_write(run.directory / "checkpoints" / f"step-{state['step']:09d}.pt") as file:
        file.write(buffer.getbuffer())
    for path in list_checkpoints(run)[:-keep]:
        path.unlink()


def load_latest_checkpoint(run: RunDirectory) -> dict[str, Any] | None:
    """Return the latest checkpoint's state on the CPU, or None if there is no checkpoint."""
    paths = list_checkpoints(run)
    if not paths:
        return None
    try:
        state = torch.load(paths[-1], map_location="cpu", weights_only=True)
    except Exception as error:  # a corrupt archive raises many exception types
        raise RclError(f"{paths[-1]} is damaged. Delete it to resume from the previous checkpoint.") from error
    check_format(state.get("format"), paths[-1])
    return state


class CheckpointCallback(Callback):
    """Saves a checkpoint periodically and after a stop signal. After the last step it also exports the model.

    Args:
        run: The directory to save in.
        stateful_callbacks: The callbacks whose `state_dict` is saved, under the checkpoint's key "callbacks".
        flush_log: Called before each save, so that a checkpoint is never ahead of the log on the disk.
    """

    def __init__(
        self, run: RunDirectory, stateful_callbacks: Sequence[Callback], flush_log: Callable[[], None]
    ) -> None:
        self.run = run
        self.stateful_callbacks = stateful_callbacks
        self.flush_log = flush_log

    def on_train_start(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.next_save_time = time.perf_counter() + _MIN_SAVE_INTERVAL_SECONDS

    def on_step_end(self, output: StepOutput) -> None:
        if output.step == self.trainer.total_steps:  # on_train_end saves it
            return
        if output.should_stop or self._is_save_due(output.step):
            self._save_state(keep=2)

    def on_train_end(self, trainer: Trainer) -> None:
        self._save_state(keep=1)
        export_timm_model(trainer.method.get_export_model(), self.run.directory)  # this marks the run as finished

    def _is_save_due(self, step: int) -> bool:
        step_interval = self.trainer.settings.train.checkpoint_steps
        if step_interval:
            return step % step_interval == 0
        return time.perf_counter() >= self.next_save_time

    def _save_state(self, keep: int) -> None:
        start_time = time.perf_counter()
        self.flush_log()
        state = self.trainer.state_dict() | {"callbacks": collect_callback_states(self.stateful_callbacks)}
        save_checkpoint(self.run, state, keep)
        end_time = time.perf_counter()
        interval = max(_MIN_SAVE_INTERVAL_SECONDS, (end_time - start_time) / _MAX_SAVE_TIME_FRACTION)
        self.next_save_time = end_time + interval
