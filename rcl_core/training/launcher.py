"""Runs a function on several processes of one machine, from a script, a notebook or the command line.

The workers rendezvous through a file in a private directory, and their sockets are bound to loopback.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import cloudpickle
import psutil
import torch

from rcl_core.console import logger
from rcl_core.errors import RclError, TrainingInterrupted
from rcl_core.registry import list_external_specs
from rcl_core.signals import handle_stop_signals, is_distributed_worker
from rcl_core.training.distributed import check_gpu_count, init_distributed
from rcl_core.training.worker import CALL_FILE, ERROR_SUFFIX, RESULT_FILE, SPECS_FILE


def launch_processes[Result](function: Callable[..., Result], process_count: int, *arguments: Any) -> Result:
    """Call `function(context, *arguments)` on `process_count` processes, and return the result of rank 0.

    The call and the registered methods are sent with cloudpickle, so they may use classes that were defined in a
    notebook or in `__main__`. Under torchrun the processes exist already, and `process_count` is ignored.
    """
    if process_count == 1 or is_distributed_worker():
        with init_distributed() as context:
            return function(context, *arguments)
    check_gpu_count(process_count)
    # Only this user can write to the directory, so its pickles are trusted.
    with tempfile.TemporaryDirectory(prefix="rcl-job-") as directory_name:
        job_directory = Path(directory_name)
        _write_pickle(job_directory / SPECS_FILE, list_external_specs(), "a registered method")
        _write_pickle(job_directory / CALL_FILE, (function, arguments), "a callback or another argument")
        workers = _WorkerGroup(job_directory, process_count)
        workers.run()
        if error_files := sorted(job_directory.glob(f"*{ERROR_SUFFIX}")):
            raise pickle.loads(error_files[0].read_bytes())
        if workers.is_stop_requested:
            raise TrainingInterrupted("Stopped by a signal. The same command continues.")
        if not (job_directory / RESULT_FILE).exists():
            raise RclError(workers.describe_failure())
        return pickle.loads((job_directory / RESULT_FILE).read_bytes())


def _write_pickle(path: Path, content: object, description: str) -> None:
    try:
        path.write_bytes(cloudpickle.dumps(content))
    except (pickle.PicklingError, TypeError) as error:
        raise RclError(f"Could not send {description} to the worker processes: {error}.") from error


class _WorkerGroup:
    """The worker processes of one job. If one fails, all are killed; after a stop signal, they have no timeout."""

    def __init__(self, job_directory: Path, world_size: int) -> None:
        self.job_directory = job_directory
        self.world_size = world_size
        self.workers: list[subprocess.Popen] = []
        self.failed_ranks: list[int] = []
        self.is_stop_requested = False

    def run(self) -> None:
        """Start the workers, and relay their stdout until all have exited."""
        read_descriptor, write_descriptor = os.pipe()
        with ExitStack() as stack:
            output = stack.enter_context(os.fdopen(read_descriptor, errors="replace"))
            with os.fdopen(write_descriptor, "w") as stdout, (self.job_directory / "stderr").open("a") as stderr:
                for rank in range(self.world_size):
                    worker = stack.enter_context(self._start_worker(rank, stdout, stderr))
                    stack.callback(worker.kill)
                    self.workers.append(worker)
            monitors = [threading.Thread(target=self._monitor_worker, args=[rank]) for rank in range(self.world_size)]
            for monitor in monitors:
                monitor.start()
            with handle_stop_signals(self._request_stop):
                for line in output:
                    self._relay_line(line)
                for monitor in monitors:
                    monitor.join()

    def describe_failure(self) -> str:
        """Return the first failed worker's rank and exit status, and the stderr of all workers."""
        rank = self.failed_ranks[0] if self.failed_ranks else 0
        exit_code = self.workers[rank].returncode
        cause = f"exited with status {exit_code}"
        if exit_code == -signal.SIGKILL:
            cause = "received SIGKILL. If the machine ran out of memory, lower train.chunk or train.processes"
        stderr = (self.job_directory / "stderr").read_text(errors="replace")
        return f"A worker process failed: rank {rank} {cause}.\n{stderr}".rstrip()

    def _start_worker(self, rank: int, stdout: IO[str], stderr: IO[str]) -> subprocess.Popen:
        command = [sys.executable, "-u", "-m", "rcl_core.training.worker", str(self.job_directory), str(os.getpid())]
        environment = _build_environment(rank, self.world_size)
        # In its own session, so that Ctrl-C reaches only the launcher.
        return subprocess.Popen(command, env=environment, stdout=stdout, stderr=stderr, start_new_session=True)

    def _monitor_worker(self, rank: int) -> None:
        if self.workers[rank].wait():
            self.failed_ranks.append(rank)
            for worker in self.workers:  # they would block in their next collective
                worker.kill()

    def _request_stop(self) -> None:
        if not self.is_stop_requested:
            self.is_stop_requested = True
            for worker in self.workers:
                worker.terminate()

    def _relay_line(self, line: str) -> None:
        try:
            logger.info(line.rstrip())
        except BrokenPipeError:
            if not self.is_stop_requested:  # Ctrl-C also ends a `| tee`, which must not abort the save
                raise


def _build_environment(rank: int, world_size: int) -> dict[str, str]:
    loopback = _find_loopback_interface()
    environment = os.environ | {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": f"={loopback}",  # without "=", NCCL matches the name as a prefix
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // world_size)),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # the launcher's import path
    }
    for name in ("NCCL_COMM_ID", "NCCL_RAS_ADDR"):  # listening addresses that override NCCL_SOCKET_IFNAME
        environment.pop(name, None)
    return environment


def _find_loopback_interface() -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == "127.0.0.1" for address in addresses):
            return name
    raise RclError("More than one process needs a loopback interface, but no interface has the address 127.0.0.1.")
