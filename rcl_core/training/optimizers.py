"""Creates a run's optimizer: the method's own, or the timm optimizer that `train.optimizer` names."""

import torch
from timm.optim import Muon, create_optimizer_v2, get_optimizer_class, get_optimizer_info, list_optimizers
from timm.optim.kron import Kron

from rcl_core.errors import RclError, format_unknown_name_error
from rcl_core.methods.base import Method
from rcl_core.training.muon import create_muon


def list_optimizer_names() -> list[str]:
    """Return the valid values of `train.optimizer` on this machine."""
    return [name for name in map(str, list_optimizers()) if _find_incompatibility(name) is None]


def check_optimizer_name(name: str) -> None:
    """Raise an RclError unless `name` is a valid value of `train.optimizer`."""
    if name not in list_optimizers():
        raise RclError(format_unknown_name_error("train.optimizer", name, list_optimizer_names()))
    incompatibility = _find_incompatibility(name)
    if incompatibility:
        raise RclError(f"train.optimizer={name} is not supported: {incompatibility}.")


def _find_incompatibility(name: str) -> str | None:
    """Return the reason why the trainer cannot use timm's optimizer `name`, or None if it can."""
    info = get_optimizer_info(name)
    if info.second_order:
        return "it requires second-order gradients, which the chunked backward pass does not compute"
    if info.opt_class is Kron:
        return "it samples from torch's global generator, so processes and resumed runs would differ"
    try:
        get_optimizer_class(name)
    except (ImportError, AssertionError):  # timm asserts that CUDA is available
        package = str(info.opt_class).partition(".")[0]
        return f"it requires a CUDA GPU and the package {package}"
    return None


def create_optimizer(method: Method) -> torch.optim.Optimizer:
    """Build the run's optimizer so that the groups that follow the weight-decay schedule have a nonzero value.

    A method gives those groups `train.weight_decay`, and all others 0. If the schedule starts at 0, the two kinds
    would be indistinguishable, so the method sees the schedule's final value while it builds the groups.
    """
    settings = method.settings
    train = settings.train
    if train.weight_decay == 0 and train.last_weight_decay:
        final_train = train.model_copy(update={"weight_decay": train.last_weight_decay})
        method.settings = settings.model_copy(update={"train": final_train})
    optimizer = method.build_optimizer() if train.optimizer is None else _create_timm_optimizer(method, train.optimizer)
    method.settings = settings
    return optimizer


def _create_timm_optimizer(method: Method, name: str) -> torch.optim.Optimizer:
    """Return timm's optimizer `name` with timm's hyperparameters, except that AdamW has `method.adam_betas`."""
    check_optimizer_name(name)
    info = get_optimizer_info(name)
    train = method.settings.train
    # The trainer sets "lr" in each step, but corrected weight decay is relative to the constructor's value.
    options: dict = {"lr": train.peak_learning_rate, "weight_decay": train.weight_decay}
    if info.opt_class is Muon:
        return create_muon(method, **options, **(info.defaults or {}))
    if info.opt_class is torch.optim.AdamW:
        options |= {"betas": method.adam_betas, "fused": True}
    groups = method.get_parameter_groups()
    try:
        return create_optimizer_v2(groups, name, **options)
    except ValueError as error:  # some require a positive learning rate
        raise RclError(f"Cannot create train.optimizer={name} with train.lr={train.lr}: {error}") from error
