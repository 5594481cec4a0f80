"""The training loop, which every process of a job runs.

Only the main process reads and writes the run directory, so the nodes of a job need no shared disk.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from rcl_core.config import Settings
from rcl_core.console import logger
from rcl_core.data.duplicates.seen_images import record_training_images
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.streams import create_stream
from rcl_core.errors import TrainingInterrupted
from rcl_core.run_directory import RunDirectory, lock_output_directory
from rcl_core.signals import handle_stop_signals
from rcl_core.training.callbacks import Callback, call_on_step_end, restore_callback_states, warn_of_unused_states
from rcl_core.training.checkpoints import CheckpointCallback, load_latest_checkpoint
from rcl_core.training.distributed import DistributedContext
from rcl_core.training.loggers import ConsoleLogger, MetricsLogger
from rcl_core.training.monitors import CollapseMonitor
from rcl_core.training.snapshots import SnapshotCallback
from rcl_core.training.trainer import Trainer


def run_training(
    context: DistributedContext,
    images: ImageDataset,
    settings: Settings,
    run: RunDirectory,
    user_callbacks: Sequence[Callback] = (),
) -> None:
    """Train on `images` from the latest checkpoint in `run`, if any, to the last step. A finished run is kept.

    Raises:
        TrainingInterrupted: A process received SIGINT or SIGTERM. The current step was completed and saved.
    """
    content_hash = create_stream(images, settings).compute_content_hash(with_labels=settings.is_supervised)
    data = {"images": len(images), "sha256": content_hash}
    context.check_consistency(data | settings.get_training_fields())
    with ExitStack() as stack:
        is_finished = context.run_on_main_process(lambda: _open_run(run, settings, data, stack))
        if is_finished:
            return
        trainer = Trainer(images, settings, context)
        callbacks = _create_callbacks(context, images, run, user_callbacks)
        _restore_checkpoint(run, trainer, callbacks)

        stop_requests: list[bool] = []  # not a threading.Event: a nested signal handler would deadlock on its lock
        stack.enter_context(handle_stop_signals(lambda: stop_requests.append(True)))
        if context.is_main_process:
            _record_start(run, trainer, data)
            record_training_images(run, images)
        for callback in callbacks:
            callback.on_train_start(trainer)
            stack.callback(callback.close)

        should_stop = False
        while trainer.steps_done < trainer.total_steps and not should_stop:
            output = trainer.step(lambda: bool(stop_requests))
            call_on_step_end(callbacks, output)
            should_stop = output.should_stop
            del output  # or its features would add to the next step's peak memory

        if trainer.steps_done == trainer.total_steps:
            for callback in callbacks:
                callback.on_train_end(trainer)
        # Also a barrier: if another process exited first, the launcher would kill the main process while it saves.
        context.run_on_main_process(lambda: _raise_if_interrupted(trainer, should_stop or bool(stop_requests)))


def _create_callbacks(
    context: DistributedContext, images: ImageDataset, run: RunDirectory, user_callbacks: Sequence[Callback]
) -> list[Callback]:
    """Return this process's callbacks, in the order in which they must be called."""
    monitors = [CollapseMonitor(images), *user_callbacks]
    metrics_logger = MetricsLogger(run)
    callbacks = [
        *monitors,  # first, because they add metrics and update their state
        SnapshotCallback(run),
        metrics_logger,
        # After the snapshot and the log, because a resumed run does not repeat the checkpoint's step.
        CheckpointCallback(run, monitors, metrics_logger.flush),
        # After the checkpoint, because Ctrl-C also ends a `| tee`, and printing then raises BrokenPipeError.
        ConsoleLogger(),
    ]
    return [callback for callback in callbacks if context.is_main_process or callback.runs_on_all_processes]


def _open_run(run: RunDirectory, settings: Settings, data: dict[str, Any], stack: ExitStack) -> bool:
    """Lock the directory until `stack` exits, and reject a different run in it. Return whether it is finished."""
    stack.enter_context(lock_output_directory(run.directory, run.exists))
    run.check_resume_compatibility(settings, data)
    if run.is_finished:
        logger.info(
            f"{run.directory} is already finished. To train again, also with edited code, use another directory."
        )
    return run.is_finished


def _restore_checkpoint(run: RunDirectory, trainer: Trainer, callbacks: Sequence[Callback]) -> None:
    state = trainer.context.run_on_main_process(lambda: load_latest_checkpoint(run))
    if state is None:
        return
    trainer.load_state_dict(state)
    callback_states = state.get("callbacks", {})
    restore_callback_states(callbacks, callback_states)
    if trainer.context.is_main_process:
        warn_of_unused_states(callbacks, callback_states)


def _record_start(run: RunDirectory, trainer: Trainer, data: dict[str, Any]) -> None:
    """Add this start to run.json, and print a summary of it."""
    settings = trainer.settings
    runtime_info = trainer.get_runtime_info()
    backbone_name = settings.model.architecture or settings.preset
    message = (
        f"{settings.method} on {data['images']:,} images: {backbone_name}, {trainer.total_steps:,} steps of "
        f"{settings.train.window:,}; {runtime_info['precision']} on "
        f"{trainer.context.world_size} x {runtime_info['device']}."
    )
    if run.metadata_file.exists():
        repeated_step_count = max(0, run.count_logged_steps() - trainer.steps_done)
        reason = "" if trainer.steps_done else ", because there is no checkpoint"
        message += f" Continuing from step {trainer.steps_done:,}{reason}."
        message += f" Logged steps that are repeated: {repeated_step_count:,}."
    run.write_start_metadata(settings, data, trainer.total_steps, {"step": trainer.steps_done, **runtime_info})
    logger.info(message)


def _raise_if_interrupted(trainer: Trainer, is_stop_requested: bool) -> None:
    step = trainer.steps_done
    if step < trainer.total_steps:
        raise TrainingInterrupted(f"Stopped after step {step:,} and saved. The same command continues.")
    if is_stop_requested:  # or the caller would start its next run
        raise TrainingInterrupted(f"Stopped after step {step:,}, the last. The run is finished and saved.")
