"""Handlers for SIGINT and SIGTERM, and a watchdog that ends a process with its parent."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_STOP_NOTICE = "Stopping after the current step is saved. `kill -9 {pid}` aborts without saving.\n"
_POLL_INTERVAL_SECONDS = 0.25
_pending_signals: list[int] = []  # not a threading.Event: a nested signal handler would deadlock on its lock


def is_distributed_worker() -> bool:
    """Return whether torchrun or `launch_processes` started this process. Both set the same environment variables."""
    return "LOCAL_WORLD_SIZE" in os.environ and "RANK" in os.environ


def exit_when_processes_exit(*pids: int, wait_for_save: bool = True) -> None:
    """Start a watchdog thread that ends this process when any of `pids` has exited, even by SIGKILL.

    With `wait_for_save`, a `handle_stop_signals` block that has received a signal completes first: a signal to a
    process group ends a parent such as DVC immediately, while this process is still saving.
    """

    def watch_processes() -> None:
        with suppress(psutil.NoSuchProcess):
            processes = [psutil.Process(pid) for pid in pids]
            while all(map(_is_alive, processes)):
                time.sleep(_POLL_INTERVAL_SECONDS)
        while wait_for_save and _pending_signals:
            time.sleep(_POLL_INTERVAL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch_processes, daemon=True).start()


def _is_alive(process: psutil.Process) -> bool:
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@contextmanager
def handle_stop_signals(on_signal: Callable[[], object]) -> Iterator[None]:
    """Call `on_signal` on every SIGTERM and SIGINT. Neither interrupts the block, however often it is sent."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread can set handlers
        yield
        return

    def handle_signal(signal_number: int, _frame: object) -> None:
        _pending_signals.append(signal_number)
        on_signal()
        if signal_number == signal.SIGINT:
            notice = _STOP_NOTICE.format(pid=os.getpid())
            with suppress(OSError):  # Ctrl-C also ends the reader of a pipe
                os.write(2, notice.encode())  # sys.stderr is not reentrant

    previous_handlers = {stop_signal: signal.signal(stop_signal, handle_signal) for stop_signal in _STOP_SIGNALS}
    try:
        yield
    finally:
        for stop_signal, handler in previous_handlers.items():
            signal.signal(stop_signal, handler)
        _pending_signals.clear()
