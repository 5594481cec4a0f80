"""Stop signals during a save, and the message of a restarted run."""

import os
import signal
from unittest import mock

import pytest

from rcl_core import pretrain
from rcl_core.errors import TrainingInterrupted
from rcl_core.run_directory import RunDirectory
from rcl_core.training import checkpoints, loggers
from tests.helpers import TINY_SETTINGS, call_before_step, interrupt_at_step


def interrupt_twice_before(function_name):
    """Return a patch that sends two SIGINTs before each call of a function in `checkpoints`."""
    function = getattr(checkpoints, function_name)

    def call_after_interrupts(*arguments):
        os.kill(os.getpid(), signal.SIGINT)
        os.kill(os.getpid(), signal.SIGINT)
        return function(*arguments)

    return mock.patch.object(checkpoints, function_name, call_after_interrupts)


def pretrain_until_interrupted(photos, run, settings):
    with pytest.raises((TrainingInterrupted, KeyboardInterrupt)) as raised:  # a KeyboardInterrupt would end pytest
        pretrain(photos, run.directory, settings)
    assert raised.type is TrainingInterrupted


def test_second_sigint_does_not_abort_checkpoint(photos, tmp_path):
    run = RunDirectory(tmp_path)
    with interrupt_twice_before("save_checkpoint"):
        pretrain_until_interrupted(photos, run, TINY_SETTINGS | {"train.checkpoint_steps": 2})
    assert checkpoints.load_latest_checkpoint(run)["step"] == run.count_logged_steps() == 3


@pytest.mark.parametrize("function_name", ["save_checkpoint", "export_timm_model"])
def test_sigint_during_final_save_finishes_run(function_name, photos, tmp_path):
    run = RunDirectory(tmp_path)
    with interrupt_twice_before(function_name):
        pretrain_until_interrupted(photos, run, TINY_SETTINGS)
    assert run.is_finished


def test_closed_stdout_does_not_prevent_save(photos, tmp_path):
    progress_bar = mock.Mock()

    def interrupt_pipeline(_trainer):
        os.kill(os.getpid(), signal.SIGINT)
        progress_bar.update.side_effect = BrokenPipeError

    with (
        mock.patch.object(loggers, "create_progress_bar", return_value=progress_bar),
        call_before_step(2, interrupt_pipeline),
        pytest.raises(BrokenPipeError),
    ):
        pretrain(photos, tmp_path, TINY_SETTINGS)
    assert checkpoints.load_latest_checkpoint(RunDirectory(tmp_path))["step"] == 2


def test_checkpoint_follows_snapshot_and_log(photos, tmp_path):
    run = RunDirectory(tmp_path)
    with mock.patch.object(checkpoints, "save_checkpoint", side_effect=MemoryError), pytest.raises(MemoryError):
        pretrain(photos, tmp_path, TINY_SETTINGS | {"train.checkpoint_steps": 2, "stream.snapshots": 3})
    assert run.count_logged_steps() == 2
    assert list(run.list_snapshots()) == [0, 2]


@pytest.mark.parametrize(
    ("checkpoint_steps", "expected_message"),
    [
        (None, "Continuing from step 0, because there is no checkpoint. Logged steps that are repeated: 3."),
        (2, "Continuing from step 2. Logged steps that are repeated: 1."),
    ],
)
def test_restart_after_crash_reports_repeated_steps(checkpoint_steps, expected_message, photos, tmp_path, capsys):
    with call_before_step(4, mock.Mock(side_effect=MemoryError)), pytest.raises(MemoryError):
        pretrain(photos, tmp_path, TINY_SETTINGS | {"train.checkpoint_steps": checkpoint_steps})
    assert "Continuing" not in capsys.readouterr().out
    pretrain(photos, tmp_path, TINY_SETTINGS)
    assert expected_message in capsys.readouterr().out


def test_restart_after_stop_signal_repeats_no_step(photos, tmp_path, capsys):
    interrupt_at_step(2, photos, tmp_path)
    pretrain(photos, tmp_path, TINY_SETTINGS)
    assert "Continuing from step 2. Logged steps that are repeated: 0." in capsys.readouterr().out
