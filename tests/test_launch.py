"""The workers of `launch_processes`: their sockets, their failures, and stop signals during a save."""

import ipaddress
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import psutil
import pytest
import torch

from rcl_core import RclError
from rcl_core.config import resolve_settings
from rcl_core.errors import TrainingInterrupted
from rcl_core.run_directory import RunDirectory
from rcl_core.training import checkpoints
from rcl_core.training.launcher import launch_processes
from rcl_core.training.loop import run_training
from tests.helpers import ROOT, TINY_SETTINGS, call_before_step, have_all_exited, wait_until

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two processes need two GPUs or none")


def list_listening_addresses(context, launcher_pid):
    context.all_reduce_tensors([torch.ones(1, device=context.device)])  # NCCL opens its sockets in the first collective

    def list_addresses():
        job_processes = psutil.Process(launcher_pid).children(recursive=True)
        connections = [connection for process in job_processes for connection in process.net_connections("tcp")]
        return [connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN]

    return context.run_on_main_process(list_addresses)


def test_workers_listen_only_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing0")  # a cluster's value for multi-node jobs is overridden
    addresses = launch_processes(list_listening_addresses, 2, os.getpid())
    assert addresses
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses


def kill_rank_1(context):
    if context.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)


def test_killed_worker_ends_job_with_its_rank():
    children_before = set(psutil.Process().children())
    with pytest.raises(RclError, match="rank 1 received SIGKILL"):
        launch_processes(kill_rank_1, 2)
    assert set(psutil.Process().children()) <= children_before


def train_with_signals(context, images, run, launcher_pid):
    """Interrupt the launcher before step 2, and again during the save."""
    original_save = checkpoints.save_checkpoint

    def interrupt_launcher(_trainer=None):
        if context.is_main_process:
            os.kill(launcher_pid, signal.SIGINT)
            time.sleep(0.5)

    def save_after_interrupt(*arguments):
        interrupt_launcher()
        print("Saving.")
        time.sleep(0.5)
        original_save(*arguments)

    with (
        call_before_step(2, interrupt_launcher),
        mock.patch.object(checkpoints, "save_checkpoint", save_after_interrupt),
    ):
        run_training(context, images, resolve_settings(TINY_SETTINGS | {"train.steps": 10**6}), run)


def test_workers_save_despite_second_sigint_with_closed_stdout(images, tmp_path):
    run = RunDirectory(tmp_path)

    def write_line(line):
        if line == "Saving.":
            raise BrokenPipeError

    with (
        mock.patch("rcl_core.training.launcher.logger.info", write_line),
        pytest.raises((TrainingInterrupted, KeyboardInterrupt)) as raised,
    ):
        launch_processes(train_with_signals, 2, images, run, os.getpid())
    assert raised.type is TrainingInterrupted
    assert checkpoints.load_latest_checkpoint(run)["step"] == run.count_logged_steps()


SAVING_SCRIPT = """
import os, pathlib, signal, sys, time
from rcl_core.signals import exit_when_processes_exit, handle_stop_signals

exit_when_processes_exit(int(sys.argv[1]))
with handle_stop_signals(lambda: print("signaled", flush=True)):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(1.5)
    pathlib.Path(sys.argv[2]).touch()
time.sleep(600)
"""


def test_save_completes_when_stop_signal_ends_parent(tmp_path):
    with subprocess.Popen(["sleep", "600"]) as parent:
        command = [sys.executable, "-c", SAVING_SCRIPT, str(parent.pid), tmp_path / "saved"]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            parent.terminate()
            wait_until(lambda: have_all_exited([psutil.Process(child.pid)]))
    assert (tmp_path / "saved").exists()


STAGE_CELL = """
import os, pathlib, signal, time
from rcl_core.signals import handle_stop_signals

signals = []
with handle_stop_signals(lambda: signals.append(True)):
    for signal_count in (1, 2):
        pathlib.Path(directory, f"ready-{signal_count}").touch()
        deadline = time.monotonic() + 10
        while len(signals) < signal_count and time.monotonic() < deadline:
            time.sleep(0.01)
    pathlib.Path(directory, "saved").write_text(str(len(signals)))
"""


def test_papermill_stage_saves_despite_second_sigint(tmp_path, monkeypatch):
    import nbformat

    from rcl_core.pipeline.notebooks import run_notebook

    monkeypatch.setattr("rcl_core.pipeline.notebooks.NOTEBOOK_DIRECTORY", tmp_path)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(STAGE_CELL)])
    notebook.metadata["kernelspec"] = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(notebook, tmp_path / "stage.ipynb")
    study = mock.Mock(work_directory=tmp_path, file=tmp_path / "params.yaml")

    def interrupt_twice():
        for signal_count in (1, 2):
            wait_until((tmp_path / f"ready-{signal_count}").exists)
            os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt_twice, daemon=True).start()
    with pytest.raises((TrainingInterrupted, KeyboardInterrupt)) as raised:
        run_notebook(study, "stage", tmp_path / "executed.ipynb", {"directory": str(tmp_path)})
    assert raised.type is TrainingInterrupted
    assert (tmp_path / "saved").read_text() == "2"
