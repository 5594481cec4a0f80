"""The extension point of the training loop: the `Callback` base class, and the functions that call a list of them."""

import io
import pickle
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from rcl_core.console import logger
from rcl_core.errors import RclError, format_unknown_name_error
from rcl_core.training.trainer import StepOutput, Trainer

_RESERVED_METRICS = ("step", "images_per_s")  # MetricsLogger writes these


class Callback:
    """Observes training. Override any of the methods, and pass an instance to `pretrain(..., callbacks=[...])`.

    With `train.processes` above 1, each process receives a pickled copy, and the caller's instance does not change.

    Example:
        class FeatureNorm(Callback):
            def on_step_end(self, output):
                return {"feature_norm": output.features["student"].norm(dim=-1).mean()}

    Attributes:
        runs_on_all_processes: By default only the main process calls a callback. Set this if it uses a collective
            operation. The metrics and the state that are saved are always those of the main process.
    """

    runs_on_all_processes = False

    def on_train_start(self, trainer: Trainer) -> None:
        """Called before the first step of every start. A resumed run calls `load_state_dict` first."""

    def on_step_end(self, output: StepOutput) -> Mapping[str, Any] | None:
        """Called after each optimizer step, before it is logged or saved.

        Returns:
            Metrics for log.jsonl and TensorBoard, or None. Each value is a number or a one-element tensor, except that
            of the key "warning": a string, which is also printed.
        """
        return None

    def on_train_end(self, trainer: Trainer) -> None:
        """Called after the run's last step, before the model is exported. An interrupted run does not call it."""

    def close(self) -> None:
        """Release resources. Called after `on_train_start` has returned, however training ends."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save in each checkpoint: tensors, numbers, strings, and lists and dicts of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`, with tensors on the CPU. Not called if the checkpoint has none."""


def check_callbacks(callbacks: object) -> None:
    """Raise an RclError unless `callbacks` is a list or a tuple of `Callback` instances."""
    if not isinstance(callbacks, list | tuple) or not all(isinstance(item, Callback) for item in callbacks):
        raise RclError(f"callbacks must be a list of instances of rcl_core.Callback, got {callbacks!r}.")
    for callback in callbacks:
        unknown_hooks = [name for name in dir(callback) if name.startswith("on_") and not hasattr(Callback, name)]
        if unknown_hooks:
            hooks = [name for name in dir(Callback) if name.startswith("on_")]
            raise RclError(format_unknown_name_error(f"hook of {type(callback).__name__}", unknown_hooks[0], hooks))


def call_on_step_end(callbacks: Iterable[Callback], output: StepOutput) -> None:
    """Call each callback in order. Its `output` includes the metrics and warnings of those before it."""
    for callback in callbacks:
        result = callback.on_step_end(output)
        if not isinstance(result, Mapping | None):
            raise RclError(
                f"{type(callback).__name__}.on_step_end must return a dict of metrics or None, got {result!r}."
            )
        metrics = dict(result or {})
        if "warning" in metrics:
            warning = str(metrics.pop("warning"))
            output = output._replace(warnings=(*output.warnings, warning))
        if metrics:
            scalars = _convert_metrics(callback, metrics, used_names=[*_RESERVED_METRICS, *output.scalars])
            output = output._replace(scalars=output.scalars | scalars)


def _convert_metrics(callback: Callback, metrics: dict[str, Any], used_names: list[str]) -> dict[str, float]:
    scalars = {}
    for name, value in metrics.items():
        origin = f"{type(callback).__name__}.on_step_end returned the metric {name!r}"
        if name in used_names:
            raise RclError(f"{origin}, which is already logged. Choose another name.")
        try:
            scalars[name] = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise RclError(f"{origin}, which must be one number, got {value!r}.") from None
    return scalars


def collect_callback_states(callbacks: Iterable[Callback]) -> dict[str, dict[str, Any]]:
    """Return the state of each callback that has one, for a checkpoint."""
    states = {}
    for key, callback in _assign_state_keys(callbacks).items():
        if state := callback.state_dict():
            _check_state_is_loadable(key, state)
            states[key] = state
    return states


def restore_callback_states(callbacks: Iterable[Callback], states: Mapping[str, dict[str, Any]]) -> None:
    """Load the result of `collect_callback_states`. A callback without a stored state keeps its initial state."""
    for key, callback in _assign_state_keys(callbacks).items():
        if key in states:
            callback.load_state_dict(states[key])


def warn_of_unused_states(callbacks: Iterable[Callback], states: Mapping[str, dict[str, Any]]) -> None:
    """Log a warning for each of `states` that none of `callbacks` restores."""
    for key in sorted(states.keys() - _assign_state_keys(callbacks).keys()):
        logger.warning(f"The run was saved with the callback {key}, which is not in `callbacks`. Its state is dropped.")


def _assign_state_keys(callbacks: Iterable[Callback]) -> dict[str, Callback]:
    """Key each callback by its class name: "Name" for the first instance, then "Name.2" and so on."""
    instance_counts: Counter[str] = Counter()
    callbacks_by_key = {}
    for callback in callbacks:
        name = type(callback).__name__
        instance_counts[name] += 1
        key = name if instance_counts[name] == 1 else f"{name}.{instance_counts[name]}"
        callbacks_by_key[key] = callback
    return callbacks_by_key


def _check_state_is_loadable(key: str, state: dict[str, Any]) -> None:
    """Checkpoints are loaded with `weights_only=True`, so any other object would make the run impossible to resume."""
    buffer = io.BytesIO()
    try:
        torch.save(state, buffer)
        buffer.seek(0)
        torch.load(buffer, map_location="cpu", weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise RclError(
            f"{key}.state_dict must return only tensors, Python numbers, strings, and lists and dicts of them. "
            "Convert NumPy values with torch.as_tensor."
        ) from error
