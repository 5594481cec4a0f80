"""Training in subprocesses that are killed, run on several nodes, or diverge."""

import signal
import socket
from unittest import mock

import psutil
import pytest
import torch

from rcl_core import RclError, pretrain
from rcl_core.config import resolve_settings
from rcl_core.methods.base import Method, create_method
from rcl_core.run_directory import WEIGHTS_FILE, RunDirectory
from rcl_core.training.checkpoints import load_latest_checkpoint
from rcl_core.training.distributed import DistributedContext
from rcl_core.training.hardware import choose_chunking
from rcl_core.training.launcher import launch_processes
from rcl_core.training.loop import run_training
from tests.helpers import (
    TINY_SETTINGS,
    format_overrides,
    have_all_exited,
    interrupt_at_step,
    start_process,
    wait_for_exit,
    wait_until,
)

LONG_SETTINGS = TINY_SETTINGS | {"train.steps": 150}
SAVE_EVERY_STEP = {"train.checkpoint_steps": 1}
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="exact only on CPUs; hide the GPU to run these")


def build_command(photos, directory, settings):
    return ["rcl_core", "pretrain", photos, "--out", directory, *format_overrides(settings)]


def read_losses(run):
    return [record["loss"] for record in run.read_log()]


def test_resume_after_sigkill_matches_uninterrupted(photos, tmp_path):
    killed = RunDirectory(tmp_path / "killed")
    # With a save at every step, the signal probably arrives during one.
    process = start_process(*build_command(photos, killed.directory, LONG_SETTINGS | SAVE_EVERY_STEP))
    wait_until(lambda: killed.count_logged_steps() >= 20, process)
    process.kill()
    wait_for_exit(process, -signal.SIGKILL)
    pretrain(photos, killed.directory, LONG_SETTINGS)
    expected = RunDirectory(pretrain(photos, tmp_path / "uninterrupted", LONG_SETTINGS))
    assert 19 <= killed.read_metadata()["starts"][1]["step"] < 150
    assert (killed.directory / WEIGHTS_FILE).read_bytes() == (expected.directory / WEIGHTS_FILE).read_bytes()
    assert read_losses(killed) == read_losses(expected)


def signal_launcher(photos, run, signal_number, expected_code):
    """Send a signal to a job of 2 workers. Return its output, and the launcher's descendant processes."""
    settings = TINY_SETTINGS | {"train.steps": 10**6, "train.processes": 2}
    launcher = start_process(*build_command(photos, run.directory, settings))
    wait_until(lambda: run.count_logged_steps() >= 3, launcher)
    descendants = psutil.Process(launcher.pid).children(recursive=True)
    assert len(descendants) >= 2
    launcher.send_signal(signal_number)
    return wait_for_exit(launcher, expected_code), descendants


def test_workers_save_on_sigterm(photos, tmp_path):
    run = RunDirectory(tmp_path)
    output, descendants = signal_launcher(photos, run, signal.SIGTERM, 143)
    wait_until(lambda: have_all_exited(descendants))
    assert f"Stopped after step {run.count_logged_steps()} and saved" in output
    assert load_latest_checkpoint(run)["step"] == run.count_logged_steps()


def test_workers_exit_when_launcher_is_killed(photos, tmp_path):
    _, descendants = signal_launcher(photos, RunDirectory(tmp_path), signal.SIGKILL, -signal.SIGKILL)
    wait_until(lambda: have_all_exited(descendants))


def test_two_nodes_resume_single_process_run(photos, finished_run, tmp_path):
    run = RunDirectory(tmp_path / "node0")
    interrupt_at_step(2, photos, run.directory)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        free_port = listener.getsockname()[1]
    torchrun = ["torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port}"]
    nodes = []
    for node_rank in (0, 1):
        command = build_command(photos, tmp_path / f"node{node_rank}", TINY_SETTINGS)
        nodes.append(start_process(*torchrun, f"--node-rank={node_rank}", "-m", *command))
    for node in nodes:
        wait_for_exit(node)
    assert [start["processes"] for start in run.read_metadata()["starts"]] == [1, 2]
    assert read_losses(run) == pytest.approx(read_losses(RunDirectory(finished_run)), rel=1e-3)
    assert not (tmp_path / "node1").exists()  # nodes need no shared disk


def train_with_nan_on_rank_1(context, images, run):
    original_forward = Method.forward_student

    def forward_with_nan(method, batch, rng):
        if context.rank == 1 and rng.step == 2:
            batch = {"views": batch["views"] * torch.nan}
        return original_forward(method, batch, rng)

    try:
        with mock.patch.object(Method, "forward_student", forward_with_nan):
            run_training(context, images, resolve_settings(LONG_SETTINGS, SAVE_EVERY_STEP), run)
    except RclError as error:
        context.check_consistency({"error": str(error)})
        raise


def test_nan_on_one_rank_stops_all_before_saving(images, tmp_path):
    run = RunDirectory(tmp_path)
    with pytest.raises(RclError, match="diverged at step 3"):
        launch_processes(train_with_nan_on_rank_1, 2, images, run)
    state = load_latest_checkpoint(run)
    assert state["step"] == 2
    assert all(tensor.isfinite().all() for tensor in state["model"].values())
    assert not run.is_finished


@pytest.fixture(scope="module")
def vit_s_method():
    return create_method(resolve_settings({"preset": "vit_s"}))


def choose_gpu_chunk_size(method, free_gigabytes):
    with mock.patch.multiple(
        torch.cuda,
        mem_get_info=lambda _: (free_gigabytes * 1e9, None),
        memory_reserved=lambda _: 0,
        memory_allocated=lambda _: 0,
    ):
        return choose_chunking(method, DistributedContext(torch.device("cuda")), True).size


def test_chunk_size_grows_with_free_gpu_memory(vit_s_method):
    assert 1 < choose_gpu_chunk_size(vit_s_method, 24) < choose_gpu_chunk_size(vit_s_method, 80) < 32_000


def test_window_too_large_for_gpu_is_rejected(vit_s_method):
    with pytest.raises(RclError, match=r"32,000 needs about .* 8\.0 GB is free"):
        choose_gpu_chunk_size(vit_s_method, 8)
