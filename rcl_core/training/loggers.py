"""The callbacks that report each step: to log.jsonl and TensorBoard, and to the console."""

import json
import os
import time

from torch.utils.tensorboard import SummaryWriter

from rcl_core.console import create_progress_bar, logger
from rcl_core.run_directory import RunDirectory
from rcl_core.training.callbacks import Callback
from rcl_core.training.trainer import StepOutput, Trainer


class MetricsLogger(Callback):
    """Writes each step's scalars and throughput to log.jsonl and TensorBoard."""

    def __init__(self, run: RunDirectory) -> None:
        self.run = run

    def on_train_start(self, trainer: Trainer) -> None:
        self.window = trainer.settings.train.window
        self.run.truncate_log(trainer.steps_done)
        self.tensorboard = SummaryWriter(self.run.directory / "tensorboard", purge_step=trainer.steps_done + 1)
        self.log_file = self.run.log_file.open("a", buffering=1)
        self.previous_step_time = time.perf_counter()

    def on_step_end(self, output: StepOutput) -> None:
        step_time = time.perf_counter()
        scalars = output.scalars | {"images_per_s": self.window / (step_time - self.previous_step_time)}
        self.previous_step_time = step_time
        record: dict[str, object] = {"step": output.step, **scalars}
        if output.warnings:
            record["warning"] = " ".join(output.warnings)
        self.log_file.write(json.dumps(record) + "\n")
        for name, value in scalars.items():
            self.tensorboard.add_scalar(name, value, output.step)

    def flush(self) -> None:
        """Write everything that was logged to the disk."""
        os.fsync(self.log_file.fileno())
        self.tensorboard.flush()

    def close(self) -> None:
        self.tensorboard.close()
        self.log_file.close()


class ConsoleLogger(Callback):
    """Prints the callbacks' warnings, and shows a progress bar with the loss."""

    def on_train_start(self, trainer: Trainer) -> None:
        method = trainer.settings.method
        self.progress_bar = create_progress_bar(method, trainer.total_steps, "steps", initial=trainer.steps_done)

    def on_step_end(self, output: StepOutput) -> None:
        for warning in output.warnings:
            logger.warning(f"Warning at step {output.step:,}: {warning}")
        self.progress_bar.set_postfix_str(f"loss {output.scalars['loss']:.3f}", refresh=False)
        self.progress_bar.update()

    def close(self) -> None:
        self.progress_bar.close()
