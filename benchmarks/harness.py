"""Runs each measurement in a new process, and records result tables with the hardware that produced them.

It imports torch only inside functions, so that the `store` section's peak memory does not include torch.
"""

import gc
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import pandas as pd
from joblib.externals.loky import get_reusable_executor

from rcl_core.file_io import write_json

if TYPE_CHECKING:
    import torch

Metrics = dict[str, Any]
Row = dict[str, str]  # formatted cells by column name

BENCHMARK_DIRECTORY = Path(__file__).parent
RESULTS_DIRECTORY = BENCHMARK_DIRECTORY / "results"
README_FILE = BENCHMARK_DIRECTORY / "README.md"

_CACHE_VARIABLES = ("RCL_CACHE", "TORCHINDUCTOR_CACHE_DIR", "NUMBA_CACHE_DIR")
_CUDA_MATMUL_SIZE = 8192
_CPU_MATMUL_SIZE = 2048
_MATMULS_PER_TRIAL = 5


def measure_seconds(function: Callable[[], Any]) -> float:
    """Return the wall-clock time of one call of `function`."""
    gc.collect()  # so that the garbage of the setup is not collected during the call
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_in_subprocess(function: Callable[..., Metrics], *arguments: Any) -> Metrics:
    """Return the result of `function(*arguments)` in a new process with empty caches, plus its "peak_memory_gb"."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {name: f"{cache_directory}/{name}" for name in _CACHE_VARIABLES}
        with mock.patch.dict(os.environ, environment):
            metrics = _call_in_subprocess(function, *arguments)
    printed_arguments = [argument for argument in arguments if not isinstance(argument, Path)]
    print(function.__name__, *printed_arguments, metrics, flush=True)
    return metrics


def _call_in_subprocess(function: Callable[..., Metrics], *arguments: Any) -> Metrics:
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(_call_and_read_peak_memory, function, *arguments).result()


def _call_and_read_peak_memory(function: Callable[..., Metrics], *arguments: Any) -> Metrics:
    metrics = function(*arguments)
    get_reusable_executor().shutdown()  # otherwise the process waits at exit for joblib's idle workers
    # Unlike `ru_maxrss`, VmHWM does not inherit the parent process's peak.
    peak_kibibytes = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]
    return metrics | {"peak_memory_gb": int(peak_kibibytes) * 1024 / 1e9}


def _measure_matmul_flops(device: "torch.device", dtype: "torch.dtype") -> float:
    """Return the FLOPS of large square matrix products, in the fastest of 4 trials."""
    import torch

    size = _CUDA_MATMUL_SIZE if device.type == "cuda" else _CPU_MATMUL_SIZE
    matrix = torch.randn(size, size, device=device, dtype=dtype)

    def multiply_matrices() -> None:
        products = [matrix @ matrix for _ in range(_MATMULS_PER_TRIAL)]
        products[-1][0, 0].item()  # synchronizes with a GPU

    seconds = min(measure_seconds(multiply_matrices) for _ in range(4))
    return _MATMULS_PER_TRIAL * 2 * size**3 / seconds


def _measure_hardware() -> Metrics:
    import torch

    from rcl_core.devices import get_default_device
    from rcl_core.training.hardware import get_device_name, should_use_bf16

    device = get_default_device()
    supports_bf16 = should_use_bf16("auto", device)
    flops = {}
    if supports_bf16:
        flops["bf16"] = _measure_matmul_flops(device, torch.bfloat16)
    flops["fp32"] = _measure_matmul_flops(device, torch.float32)
    return {"device": get_device_name(device), "precision": "bf16" if supports_bf16 else "fp32", "flops": flops}


@cache
def get_hardware_info() -> Metrics:
    """Return the "device" name, its default "precision", and its matmul "flops" in each supported precision."""
    return measure_in_subprocess(_measure_hardware)


def format_matmul_flops() -> str:
    flops_by_precision = get_hardware_info()["flops"]
    return ", ".join(f"{flops / 1e9:,.0f} GFLOPS in {precision}" for precision, flops in flops_by_precision.items())


def record_table(section: str, rows: list[Row], *hardware_details: str) -> None:
    """Write `rows` to results/SECTION.json and to the section's table in README.md, and print them."""
    package_versions = [f"{package} {version(package)}" for package in ("torch", "timm", "lightly")]
    machine = "; ".join([get_hardware_info()["device"], *hardware_details, *package_versions])
    write_json(RESULTS_DIRECTORY / f"{section}.json", {"machine": machine, "rows": rows})
    print(update_readme_table(section, rows, machine), flush=True)


def update_readme_table(section: str, rows: list[Row], machine: str) -> str:
    """Replace the text from `<!-- SECTION -->` to `<!-- end -->` in README.md, and return the Markdown table."""
    alignment = ["left"] + ["right"] * (len(rows[0]) - 1)
    table = pd.DataFrame(rows).to_markdown(index=False, disable_numparse=True, colalign=alignment)
    block = f"<!-- {section} -->\n{table}\n\nMeasured on {machine}.\n<!-- end -->"
    block_pattern = re.compile(f"<!-- {section} -->.*?<!-- end -->", re.DOTALL)
    README_FILE.write_text(block_pattern.sub(lambda _: block, README_FILE.read_text()))
    return table
