"""The learning rate, the weight decay and the teacher's momentum at each step, counted from 0."""

import math

from rcl_core.config_sections import TrainingConfig

_INITIAL_LEARNING_RATE = 2e-5
_FINAL_LEARNING_RATE = 1e-7


def _interpolate_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def get_learning_rate(train: TrainingConfig, step: int, total_steps: int) -> float:
    """Return the learning rate: a linear warm-up to `train.peak_learning_rate`, then a cosine decay."""
    peak = train.peak_learning_rate
    warmup_steps = round(train.warmup * total_steps)
    if step < warmup_steps:
        initial = min(_INITIAL_LEARNING_RATE, peak)
        return initial + (peak - initial) * step / warmup_steps
    progress = (step - warmup_steps) / (total_steps - warmup_steps)
    return _interpolate_cosine(peak, min(_FINAL_LEARNING_RATE, peak), progress)


def get_weight_decay(train: TrainingConfig, step: int, total_steps: int) -> float:
    """Return the weight decay: a cosine from `train.weight_decay` to `train.last_weight_decay`, if that is set."""
    final = train.weight_decay if train.last_weight_decay is None else train.last_weight_decay
    return _interpolate_cosine(train.weight_decay, final, step / total_steps)


def get_teacher_momentum(initial_momentum: float, step: int, total_steps: int) -> float:
    """Return the teacher's EMA momentum: a cosine from `initial_momentum` to 1."""
    return _interpolate_cosine(initial_momentum, 1, step / total_steps)
