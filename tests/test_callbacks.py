"""A user's callbacks in one process. tests/test_external_methods.py runs one in worker processes."""

import os
import signal
import weakref

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rcl_core import RclError, pretrain
from rcl_core.errors import TrainingInterrupted
from rcl_core.run_directory import WEIGHTS_FILE, RunDirectory
from rcl_core.training.callbacks import Callback, call_on_step_end, collect_callback_states
from rcl_core.training.trainer import StepOutput
from tests.helpers import TINY_SETTINGS, call_before_step, interrupt_at_step


class RunningSum(Callback):
    """Logs `increment` times the number of steps that it has seen."""

    def __init__(self, name, increment=1):
        self.name = name
        self.increment = increment
        self.total = 0

    def on_step_end(self, output):
        self.total += self.increment
        return {self.name: torch.tensor(self.total)}

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Recorder(Callback):
    """Records its calls, and returns `metrics` at every step."""

    def __init__(self, metrics=None):
        self.metrics = metrics
        self.calls = []
        self.outputs = []

    def on_train_start(self, trainer):
        self.calls.append("start")

    def on_step_end(self, output):
        self.calls.append(output.step)
        self.outputs.append(output)
        return self.metrics

    def on_train_end(self, trainer):
        self.calls.append("end")

    def close(self):
        self.calls.append("close")


def pretrain_until_step(step, photos, directory, callbacks):
    with call_before_step(step, lambda _: os.kill(os.getpid(), signal.SIGTERM)), pytest.raises(TrainingInterrupted):
        pretrain(photos, directory, TINY_SETTINGS, callbacks=callbacks)


@pytest.fixture(scope="module")
def recorded_run(photos, tmp_path_factory):
    recorder = Recorder()
    directory = pretrain(photos, tmp_path_factory.mktemp("run"), TINY_SETTINGS, callbacks=[RunningSum("sum"), recorder])
    return RunDirectory(directory), recorder


def test_hooks_are_called_in_order(recorded_run):
    _, recorder = recorded_run
    assert recorder.calls == ["start", 1, 2, 3, 4, 5, 6, "end", "close"]


def test_interrupted_run_skips_on_train_end(photos, tmp_path):
    recorder = Recorder()
    pretrain_until_step(2, photos, tmp_path, [recorder])
    assert recorder.calls == ["start", 1, 2, "close"]


def test_metrics_reach_log(recorded_run):
    run, _ = recorded_run
    assert [record["sum"] for record in run.read_log()] == [1, 2, 3, 4, 5, 6]


def test_metrics_reach_tensorboard(recorded_run):
    run, _ = recorded_run
    events = EventAccumulator(str(run.directory / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("sum")] == [1, 2, 3, 4, 5, 6]


def test_output_includes_earlier_metrics(recorded_run):
    _, recorder = recorded_run
    assert recorder.outputs[0].scalars.keys() >= {"loss", "lr", "feature_spread", "sum"}


def test_callbacks_do_not_change_weights(recorded_run, finished_run):
    run, _ = recorded_run
    assert (run.directory / WEIGHTS_FILE).read_bytes() == (finished_run / WEIGHTS_FILE).read_bytes()


def test_features_retain_only_their_own_values(recorded_run):
    _, recorder = recorded_run
    features = recorder.outputs[0].features
    assert features.keys() == {"student", "teacher"}
    for tensor in features.values():
        assert tensor.shape == (16, 2, 16)
        assert not tensor.requires_grad
        assert tensor.grad is None
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


def test_features_are_freed_before_next_step(photos, tmp_path):
    references = []

    class WeakObserver(Callback):
        def on_step_end(self, output):
            references.extend(map(weakref.ref, output.features.values()))

    def check_references(_trainer):
        assert [reference() for reference in references] == [None, None]

    with call_before_step(2, check_references):
        pretrain(photos, tmp_path, TINY_SETTINGS | {"train.steps": 2}, callbacks=[WeakObserver()])


def test_supervised_method_exposes_no_labels(photos, tmp_path):
    recorder = Recorder()
    pretrain(photos, tmp_path, TINY_SETTINGS | {"method": "linear", "train.steps": 1}, callbacks=[recorder])
    assert recorder.outputs[0].features == {}


def test_each_instance_resumes_with_its_own_state(photos, tmp_path):
    pretrain_until_step(2, photos, tmp_path, [RunningSum("ones"), RunningSum("tens", 10)])
    pretrain(photos, tmp_path, TINY_SETTINGS, callbacks=[RunningSum("ones"), RunningSum("tens", 10)])
    last_record = RunDirectory(tmp_path).read_log()[-1]
    assert (last_record["ones"], last_record["tens"]) == (6, 60)


def test_callback_added_at_resume_starts_with_initial_state(photos, tmp_path):
    interrupt_at_step(4, photos, tmp_path)
    pretrain(photos, tmp_path, TINY_SETTINGS, callbacks=[RunningSum("sum")])
    assert [record.get("sum") for record in RunDirectory(tmp_path).read_log()] == [None, None, None, None, 1, 2]


def test_resume_without_stateful_callback_warns(photos, tmp_path, capsys):
    pretrain_until_step(5, photos, tmp_path, [RunningSum("sum")])
    pretrain(photos, tmp_path, TINY_SETTINGS)
    assert "saved with the callback RunningSum" in capsys.readouterr().out


def test_warnings_accumulate():
    last = Recorder()
    call_on_step_end([Recorder({"warning": "a"}), Recorder({"warning": "b"}), last], StepOutput({}, {}, 1))
    assert last.outputs[0].warnings == ("a", "b")


@pytest.mark.parametrize(
    ("metrics", "expected_message"),
    [
        ({"loss": 1}, "'loss', which is already logged"),
        ({"step": 1}, "'step', which is already logged"),
        ({"norms": torch.ones(2)}, "'norms', which must be one number"),
        ({"status": "ok"}, "'status', which must be one number"),
    ],
)
def test_invalid_metric_is_rejected(metrics, expected_message):
    with pytest.raises(RclError, match=f"Recorder.on_step_end returned the metric {expected_message}"):
        call_on_step_end([Recorder(metrics)], StepOutput({"loss": 0.0}, {}, 1))


@pytest.mark.parametrize("total", [np.zeros(2), np.float32(1), lambda: 0])
def test_unloadable_state_is_rejected(total):
    callback = RunningSum("sum")
    callback.total = total
    with pytest.raises(RclError, match=r"RunningSum\.state_dict must return only tensors"):
        collect_callback_states([callback])


@pytest.mark.parametrize("callbacks", [[Recorder], Recorder(), [print]])
def test_callbacks_must_be_list_of_instances(callbacks, photos, tmp_path):
    with pytest.raises(RclError, match="callbacks must be a list of instances"):
        pretrain(photos, tmp_path, TINY_SETTINGS, callbacks=callbacks)
