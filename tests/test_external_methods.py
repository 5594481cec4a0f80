"""A method and a callback that workers cannot import, as in a notebook: training, resuming and reading the run."""

import os
import shutil
import signal
import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rcl_core import Method, MethodSpec, RclError, evaluate, pretrain, register_method, registry
from rcl_core.errors import TrainingInterrupted
from rcl_core.run_directory import RunDirectory
from rcl_core.training.callbacks import Callback
from tests.helpers import TINY_SETTINGS, write_photos

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two processes need two GPUs or none")
SETTINGS = TINY_SETTINGS | {"method": "alignment", "objective.scale": 3.0}
TWO_PROCESSES = {"train.processes": 2}


def create_local_spec():
    class Alignment(Method):
        def compute_window_loss(self, features):
            first, second = features["student"].unbind(1)
            return self.settings.objective.scale * (first - second).square().mean(), {}

    return MethodSpec("alignment", Alignment, label="Alignment", version=2, objective_settings={"scale": 1.0})


def create_local_callback():
    class ImageCounter(Callback):
        """Counts the rows of the features, and interrupts the run after step 3."""

        image_count = 0

        def on_step_end(self, output):
            if output.step == 2:
                os.kill(os.getpid(), signal.SIGTERM)
            self.image_count += len(output.features["student"])
            return {"image_count": self.image_count}

        def state_dict(self):
            return {"image_count": self.image_count}

        def load_state_dict(self, state):
            self.image_count = state["image_count"]

    return ImageCounter()


@pytest.fixture(autouse=True)
def isolate_registry():
    with mock.patch.dict(registry._external_specs):
        yield


@pytest.fixture(scope="module")
def external_run(photos, tmp_path_factory):
    """A run on 2 processes that was interrupted once. Its method is no longer registered."""
    directory = tmp_path_factory.mktemp("external")
    with mock.patch.dict(registry._external_specs):
        register_method(create_local_spec())
        with pytest.raises(TrainingInterrupted, match="after step 3"):
            pretrain(photos, directory, SETTINGS | TWO_PROCESSES, callbacks=[create_local_callback()])
        pretrain(photos, directory, SETTINGS | TWO_PROCESSES, callbacks=[create_local_callback()])
    return RunDirectory(directory)


def test_local_method_on_two_processes_matches_one(photos, external_run, tmp_path):
    register_method(create_local_spec())
    expected_log = RunDirectory(pretrain(photos, tmp_path, SETTINGS)).read_log()
    assert [(start["step"], start["processes"]) for start in external_run.read_metadata()["starts"]] == [(0, 2), (3, 2)]
    losses = [record["loss"] for record in external_run.read_log()]
    assert losses == pytest.approx([record["loss"] for record in expected_log], rel=1e-3)


def test_local_callback_logs_whole_windows_across_resume(external_run):
    expected = [16, 32, 48, 64, 80, 96]
    assert [record["image_count"] for record in external_run.read_log()] == expected
    events = EventAccumulator(str(external_run.directory / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("image_count")] == expected


def test_settings_are_readable_without_plugin(external_run):
    settings = external_run.read_settings()
    assert settings.objective.scale == 3
    assert settings.method_spec.label == "Alignment"


def test_evaluate_needs_no_plugin(photos, external_run, tmp_path):
    test_photos = write_photos(tmp_path / "test", {"ant": 2, "bee": 2, "cat": 2}, first=100)
    results = evaluate(external_run.directory, photos, test_photos, tmp_path / "evaluation")
    assert set(results["method"]) == {"alignment"}


def test_resume_without_plugin_is_rejected(photos, external_run, tmp_path):
    directory = shutil.copytree(external_run.directory, tmp_path / "run", ignore=shutil.ignore_patterns("model.*"))
    with pytest.raises(RclError, match="method=alignment is not registered"):
        pretrain(photos, directory, SETTINGS)


def test_other_method_version_is_rejected(photos, external_run):
    register_method(replace(create_local_spec(), version=3, objective_settings={}))
    with pytest.raises(RclError, match="method_version: was 2, now 3"):
        pretrain(photos, external_run.directory, TINY_SETTINGS, method="alignment")


def test_unpicklable_callback_is_rejected(photos, tmp_path):
    callback = Callback()
    callback.lock = threading.Lock()
    with pytest.raises(RclError, match=r"Could not send a callback .* cannot pickle"):
        pretrain(photos, tmp_path, TINY_SETTINGS | TWO_PROCESSES, callbacks=[callback])
