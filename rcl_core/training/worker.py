"""The entry point of each process that `launch_processes` starts, and the files that the two exchange."""

import os
import pickle
import sys
from pathlib import Path

import cloudpickle

from rcl_core.errors import RclError
from rcl_core.file_io import atomic_write
from rcl_core.registry import list_method_names, register_method
from rcl_core.signals import exit_when_processes_exit

# The pickles in the job directory. The launcher writes the first two.
SPECS_FILE = "specs"
CALL_FILE = "call"
RESULT_FILE = "result"
ERROR_SUFFIX = ".error"


def run_worker(job_directory: Path, launcher_pid: int) -> None:
    """Call the job's function, and write its result on rank 0, or its RclError on any rank."""
    # The launcher waits for a save unless it receives SIGKILL, so its exit means that the job was aborted.
    exit_when_processes_exit(launcher_pid, wait_for_save=False)
    # Imported after the watchdog has started, because importing torch takes seconds.
    from torch.distributed import FileStore

    from rcl_core.training.distributed import init_distributed

    _register_launcher_methods(job_directory)
    function, arguments = pickle.loads((job_directory / CALL_FILE).read_bytes())
    store = FileStore(str(job_directory / "store"), int(os.environ["WORLD_SIZE"]))
    try:
        with init_distributed(store) as context:
            result = function(context, *arguments)
    except RclError as error:
        with atomic_write(job_directory / f"{os.environ['RANK']}{ERROR_SUFFIX}") as file:
            cloudpickle.dump(error, file)
        sys.exit(1)
    if context.is_main_process:
        with atomic_write(job_directory / RESULT_FILE) as file:
            cloudpickle.dump(result, file)


def _register_launcher_methods(job_directory: Path) -> None:
    specs = pickle.loads((job_directory / SPECS_FILE).read_bytes())
    if specs:
        list_method_names()  # loads the plugins first, or they would replace a spec that the launcher has redefined
    for spec in specs:
        register_method(spec)


if __name__ == "__main__":
    run_worker(Path(sys.argv[1]), int(sys.argv[2]))
