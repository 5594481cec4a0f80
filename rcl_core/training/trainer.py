"""A method with its optimizer, and the optimizer step."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rcl_core.config import Settings
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.streams import create_stream
from rcl_core.errors import RclError
from rcl_core.methods.base import Features, create_method
from rcl_core.training import hardware
from rcl_core.training.distributed import DistributedContext
from rcl_core.training.method_checks import check_method
from rcl_core.training.optimizers import create_optimizer
from rcl_core.training.schedules import get_learning_rate, get_teacher_momentum, get_weight_decay
from rcl_core.training.step import WindowGradient


class StepOutput(NamedTuple):
    """The result of one optimizer step. It contains no labels.

    Attributes:
        scalars: "loss", "grad_norm", "lr", the method's own scalars, and the metrics of earlier callbacks.
        features: The outputs of `forward_student` and `forward_teacher` for the window, over all processes: detached,
            on the training device, each of shape (train.window, ...). For RCL, "student" and "teacher" are
            (train.window, 2 views, feature_dim). Empty for a supervised method, whose features can contain labels.
        step: The number of completed steps, so 1 after the first.
        should_stop: Whether a process has received a stop signal, which makes this step the last before a resume.
        warnings: The warnings of earlier callbacks.
    """

    scalars: dict[str, float]
    features: Features
    step: int
    should_stop: bool = False
    warnings: tuple[str, ...] = ()


class Trainer:
    """The state of a run: the method, its optimizer and the step counter. Every process has an identical copy."""

    def __init__(self, images: ImageDataset, settings: Settings, context: DistributedContext) -> None:
        if settings.train.window < context.world_size:
            raise RclError(
                f"train.window must be at least the process count ({context.world_size}), got {settings.train.window}."
            )
        hardware.configure_malloc()
        self.settings = settings
        self.context = context
        self.steps_done = 0
        self.total_steps = settings.get_step_count(len(images))
        self.method = create_method(settings, images).to(context.device)
        _check_group_count(self.method.backbone.norm_group_size, settings.train.window, context.world_size)

        bf16 = hardware.should_use_bf16(settings.train.precision, context.device)
        chunking = hardware.choose_chunking(self.method, context, bf16)
        self.gradient = WindowGradient(self.method, create_stream(images, settings), settings, context, chunking, bf16)
        if not settings.method_spec.is_builtin:
            check_method(self.method, self.gradient.stream, context.device)
        self.is_compiled = hardware.should_compile(self.method, context, self.total_steps)
        if self.is_compiled:
            hardware.compile_backbones(self.method)

        self.optimizer = create_optimizer(self.method)
        # Not stored in the groups, which optimizer.load_state_dict replaces.
        self._group_has_weight_decay = [bool(group.get("weight_decay")) for group in self.optimizer.param_groups]

    def step(self, is_stop_requested: Callable[[], bool] = lambda: False) -> StepOutput:
        """Take one optimizer step. If `is_stop_requested()` on any process, the output has `should_stop` on all."""
        train = self.settings.train
        self.method.progress = self.steps_done / self.total_steps
        learning_rate = self._apply_optimizer_schedules()
        momentum = get_teacher_momentum(self.settings.objective.momentum, self.steps_done, self.total_steps)
        teacher_scalars = self.method.update_teacher(momentum)

        device_scalars, features, stop_request_count = self.gradient(self.steps_done, is_stop_requested)
        if train.clip:
            torch.nn.utils.clip_grads_with_norm_(self.method.parameters(), train.clip, device_scalars["grad_norm"])
        for parameter in self.method.get_frozen_parameters():
            parameter.grad = None
        self.optimizer.step()
        self.steps_done += 1

        # The step's only synchronization with the device.
        *values, stop_count = torch.stack([*device_scalars.values(), stop_request_count]).tolist()
        scalars = dict(zip(device_scalars, values, strict=True))
        # Both values are equal on all processes, so all raise together, before a checkpoint is saved.
        if not math.isfinite(scalars["loss"] + scalars["grad_norm"]):
            symptom = f"the loss is {scalars['loss']:.4g}, the gradient norm {scalars['grad_norm']:.4g}"
            raise create_divergence_error(self.steps_done, symptom)
        return StepOutput(
            scalars={**scalars, "lr": learning_rate, **teacher_scalars},
            features={} if self.settings.is_supervised else features,
            step=self.steps_done,
            should_stop=stop_count > 0,
        )

    def _apply_optimizer_schedules(self) -> float:
        """Set each parameter group's learning rate and weight decay for this step. Return the base learning rate."""
        learning_rate = get_learning_rate(self.settings.train, self.steps_done, self.total_steps)
        weight_decay = get_weight_decay(self.settings.train, self.steps_done, self.total_steps)
        for group, has_weight_decay in zip(self.optimizer.param_groups, self._group_has_weight_decay, strict=True):
            group["lr"] = learning_rate * group.get("lr_scale", 1)
            if has_weight_decay:
                group["weight_decay"] = weight_decay
        return learning_rate

    def get_runtime_info(self) -> dict[str, Any]:
        """Return the device and the execution options, for run.json."""
        return {
            "device": hardware.get_device_name(self.context.device),
            "processes": self.context.world_size,
            "precision": "bf16" if self.gradient.bf16 else "fp32",
            "compiled": self.is_compiled,
            "chunk": self.gradient.chunking.size,
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the state for a checkpoint. It has no RNG state: random numbers depend on the seed and the step."""
        return {
            "step": self.steps_done,
            "model": self.method.state_dict(),
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["step"]
        self.method.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def _check_group_count(group_size: int, window: int, process_count: int) -> None:
    group_count = max(1, window // group_size)
    if group_count < process_count:
        raise RclError(
            f"{process_count} processes need a BatchNorm group each, but train.window={window} has {group_count} with "
            f"model.norm_group_size={group_size}. Lower model.norm_group_size or the process count."
        )


def create_divergence_error(step: int, symptom: str) -> RclError:
    """Return the error for non-finite values at `step`, which `symptom` describes."""
    return RclError(
        f"Training diverged at step {step}: {symptom}. Saved checkpoints are unchanged. Try a lower train.lr."
    )
