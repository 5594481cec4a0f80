"""Checks a method that is defined outside rcl_core against the rules of `Method`, before its first step."""

import copy
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor

from rcl_core.data.rng import StepRng
from rcl_core.data.streams import Stream
from rcl_core.errors import RclError
from rcl_core.methods.base import Features, Method, PredictorMethod
from rcl_core.models.batch_norm import split_rows

_MIN_TYPO_SIMILARITY = 0.9
_TOLERANCE = 1e-2  # relative to a tensor's norm: far above rounding, also in a GPU's TF32 convolutions


def check_method(method: Method, stream: Stream, device: torch.device, chunk_size: int = 2) -> None:
    """Run the hooks of a copy of `method` on two chunks of `chunk_size` images. Raise an RclError for a broken rule."""
    _check_hook_names(type(method))
    method = copy.deepcopy(method)
    teacher_scalars = method.update_teacher(method.settings.objective.momentum)
    if not isinstance(teacher_scalars, dict):
        raise _create_result_error(method, "update_teacher", "a dict of values to log, such as {}", teacher_scalars)

    group_size = method.backbone.norm_group_size
    chunk_size = max(chunk_size, group_size)  # a chunk must not divide a BatchNorm group
    rows = range(min(2 * chunk_size, method.settings.train.window))
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        features = _encode_rows(method, stream, device, rows)
        chunk_features = [
            _encode_rows(method, stream, device, chunk) for chunk in split_rows(rows, chunk_size, group_size)
        ]
        _check_chunk_invariance(method, features, chunk_features)
        _check_window_loss(method, features)


def _check_hook_names(method_class: type[Method]) -> None:
    """A misspelled hook would never be called."""
    hook_names = [name for name in dir(PredictorMethod) if not name.startswith("_")]
    for name, value in vars(method_class).items():
        similar_names = get_close_matches(name, hook_names, n=1, cutoff=_MIN_TYPO_SIMILARITY)
        if (
            callable(value)
            and not name.startswith("_")
            and similar_names
            and not any(hasattr(base, name) for base in method_class.__bases__)
        ):
            raise RclError(f"{method_class.__name__}.{name} overrides nothing. Did you mean {similar_names[0]!r}?")


def _encode_rows(method: Method, stream: Stream, device: torch.device, rows: range) -> Features:
    rng = StepRng(method.settings.seed, 0, rows)
    batch = method.build_batch(stream.images, method.sample_window_indices(0, stream), rng, device)
    features: Features = {}
    for hook in (method.forward_teacher, method.forward_student):
        output = hook(batch, rng)
        if not isinstance(output, dict) or not all(_has_rows(value, len(rows)) for value in output.values()):
            raise _create_result_error(
                method, hook.__name__, f"a dict of tensors with one row per image ({len(rows)})", output
            )
        features |= output
    return features


def _has_rows(value: Any, row_count: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (row_count,)


def _check_chunk_invariance(method: Method, features: Features, chunk_features: list[Features]) -> None:
    for key, expected in features.items():
        actual = torch.cat([chunk[key] for chunk in chunk_features])
        if key == "loss":  # a method may give each row its chunk's mean
            actual = actual.sum()
            expected = expected.sum()
        if (actual.double() - expected.double()).norm() > _TOLERANCE * expected.double().norm():
            raise RclError(
                f"The feature {key!r} of method={method.settings.method} depends on the chunk that an image is in, so "
                "its gradient would be wrong. In build_batch, forward_student and forward_teacher, take random "
                "numbers from rng.sample_uniform, and move BatchNorm and other operations across images to "
                "compute_window_loss."
            )


def _check_window_loss(method: Method, features: Features) -> None:
    rng_state = _get_global_rng_state(next(method.parameters()).device)
    output: Any = method.compute_window_loss(features)
    is_pair = isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], dict)
    if not is_pair or not all(_is_scalar(value) for value in (output[0], *output[1].values())):
        expected = "(loss, {name: value}), where the loss and each value are tensors of shape ()"
        raise _create_result_error(method, "compute_window_loss", expected, output)
    if not torch.equal(rng_state, _get_global_rng_state(output[0].device)):
        raise RclError(
            f"{type(method).__name__}.compute_window_loss uses torch's global generator, so processes and resumed runs "
            "would disagree. Draw with rng.sample_uniform in forward_teacher, and return the samples as a feature."
        )


def _get_global_rng_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0


def _describe_value(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, tuple):
        return f"({', '.join(map(_describe_value, value))})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_describe_value(item)}" for key, item in value.items()) + "}"
    return repr(value)


def _create_result_error(method: Method, hook_name: str, expected: str, result: Any) -> RclError:
    return RclError(f"{type(method).__name__}.{hook_name} must return {expected}, got {_describe_value(result)}.")
