"""Forgetting and recovery, computed from the accuracy of a run's snapshots."""

import numpy as np
import pandas as pd

from rcl_core.results import get_partition_group


def compute_forgetting(accuracies: pd.DataFrame, phases: list[list[int]]) -> dict[str, float]:
    """Return the accuracy that each partition lost between the end of its last phase and the end of the run.

    The usual definition starts from a partition's maximum accuracy, which would count noise as forgetting.

    Args:
        accuracies: Percentages, indexed by step, with a column per partition ("part-1", "part-2", ...).
        phases: The stream's [start step, end step, partition index] triples, in order.

    Returns:
        Percentage points by column name, and their mean as "all". A partition that is active at the end is omitted.
    """
    last_end_steps = {partition_index: end_step for _, end_step, partition_index in phases}
    forgetting = {}
    for partition_index, end_step in last_end_steps.items():
        group = get_partition_group(partition_index)
        if group in accuracies and end_step < accuracies.index[-1]:
            phase_end_accuracy = np.interp(end_step, accuracies.index, accuracies[group])
            forgetting[group] = float(phase_end_accuracy - accuracies[group].iloc[-1])
    if forgetting:
        forgetting["all"] = float(np.mean(list(forgetting.values())))
    return forgetting


def compute_recovery(accuracies: pd.Series, change_steps: list[int]) -> dict[str, dict[str, float]]:
    """Measure the drop in accuracy after each change point, up to the next change point at most.

    Args:
        accuracies: Percentages, indexed by step.
        change_steps: The steps at which the stream's distribution changes, in order.

    Returns:
        {metric: {"all": mean over the change points}}, or {} if no snapshot follows a change point. "dip" is the
        maximum drop in percentage points, "recovery_steps" is the number of steps until accuracy regains its value
        at the change point, and "recovered" is the percentage of change points after which it does.
    """
    end_steps = [*change_steps[1:], accuracies.index[-1]]
    rows = []
    for change_step, end_step in zip(change_steps, end_steps, strict=False):
        initial_accuracy = np.interp(change_step, accuracies.index, accuracies)
        drops = initial_accuracy - accuracies.loc[change_step + 1 : end_step]
        if drops.empty:
            continue
        drops_before_recovery = drops[(drops > 0).cummin()]
        has_recovered = len(drops_before_recovery) < len(drops)
        if drops_before_recovery.empty:
            recovery_step = change_step
        elif has_recovered:
            recovery_step = drops.index[len(drops_before_recovery)]
        else:
            recovery_step = end_step
        max_drop = max(drops_before_recovery, default=0)
        rows.append((max_drop, recovery_step - change_step, 100 if has_recovered else 0))
    means = pd.DataFrame(rows, columns=["dip", "recovery_steps", "recovered"]).mean().dropna()
    return {str(metric): {"all": float(value)} for metric, value in means.items()}
