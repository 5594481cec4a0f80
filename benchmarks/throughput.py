"""Training throughput from image files to optimizer steps, of `rcl_core.pretrain` and of the lightly baseline."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib

from benchmarks.harness import Metrics, get_hardware_info, measure_in_subprocess, measure_seconds
from benchmarks.images import CIFAR_PNG, ImageFormat
from rcl_core.config import Settings, resolve_settings
from rcl_core.run_directory import RunDirectory

MAX_WORKER_COUNT = min(16, joblib.cpu_count())  # each DataLoader worker keeps two batches in shared memory
COMPILE_OVERRIDES = {"train.compile": "always"}


@dataclass(frozen=True)
class ThroughputBenchmark:
    """One training configuration. Both `measure_*` methods return "images_per_second" and "startup_seconds".

    Attributes:
        preset: The model's preset.
        window: The batch size.
        warmup_steps: The untimed first steps, which include decoding and compilation.
        timed_steps: The steps over which throughput is measured.
        image_count: The number of input files.
        image_format: The size and type of the input files.
        precision: "fp32" or "bf16"; None is the default of the device.
    """

    preset: str
    window: int
    warmup_steps: int
    timed_steps: int
    image_count: int
    image_format: ImageFormat = CIFAR_PNG
    precision: str | None = None

    def _get_settings(self) -> dict[str, Any]:
        return {
            "preset": self.preset,
            "train.window": self.window,
            "train.steps": self.warmup_steps + self.timed_steps,
            "train.precision": self.precision or get_hardware_info()["precision"],
        }

    def measure_ours(self, image_directory: Path, overrides: Mapping[str, Any] | None = None) -> Metrics:
        """Measure `rcl_core.pretrain`, with the method `rcl` unless `overrides` set another."""
        settings = {**self._get_settings(), **(overrides or {})}
        return measure_in_subprocess(_measure_pretrain, image_directory, settings, self.warmup_steps)

    def measure_baseline(
        self,
        image_directory: Path,
        overrides: Mapping[str, Any] | None = None,
        worker_count: int | None = None,
        fused_attention: bool = True,
    ) -> Metrics:
        """Measure the baseline, with the method `mocov3` unless `overrides` set another.

        Without a `worker_count`, return the faster of 0 and MAX_WORKER_COUNT DataLoader workers. The result includes
        its "worker_count".
        """
        settings = {**self._get_settings(), "method": "mocov3", **(overrides or {})}
        candidate_counts = {0, MAX_WORKER_COUNT} if worker_count is None else {worker_count}
        trials = [
            measure_in_subprocess(
                _measure_baseline, image_directory, settings, self.warmup_steps, count, fused_attention
            )
            for count in sorted(candidate_counts)
        ]
        return max(trials, key=lambda metrics: metrics["images_per_second"])

    def compute_flops_utilization(self, images_per_second: float) -> float:
        """Return the model FLOPS at this throughput, as a fraction of the device's measured matmul FLOPS."""
        settings = resolve_settings(self._get_settings())
        device_flops = get_hardware_info()["flops"][settings.train.precision]
        return images_per_second * estimate_flops_per_image(settings) / device_flops


def _measure_pretrain(image_directory: Path, settings: dict[str, Any], warmup_steps: int) -> Metrics:
    import rcl_core.training.loop  # imported before timing starts, as the baseline's libraries are

    # The last step includes a collapse check and a checkpoint, which are rare in a long run, so it is not timed.
    overrides = {"train.steps": settings["train.steps"] + 1, "train.check_steps": 200, "train.checkpoint_steps": 200}
    with tempfile.TemporaryDirectory() as run_directory:
        total_seconds = measure_seconds(lambda: rcl_core.pretrain(image_directory, run_directory, settings | overrides))
        log = RunDirectory(Path(run_directory)).read_log()
    window = settings["train.window"]
    step_seconds = [window / record["images_per_s"] for record in log]
    timed_step_seconds = step_seconds[warmup_steps:-1]
    return {
        "images_per_second": window * len(timed_step_seconds) / sum(timed_step_seconds),
        "startup_seconds": total_seconds - sum(step_seconds[warmup_steps:]),
    }


def _measure_baseline(
    image_directory: Path, settings: dict[str, Any], warmup_steps: int, worker_count: int, fused_attention: bool
) -> Metrics:
    from benchmarks.baseline.training import train_baseline  # only the baseline's process needs lightly

    metrics = train_baseline(image_directory, resolve_settings(settings), warmup_steps, worker_count, fused_attention)
    return metrics | {"worker_count": worker_count}


def estimate_flops_per_image(settings: Settings) -> float:
    """Return the matmul FLOPs that one image requires in MoCo v3 or RCL, without recomputed or unused outputs."""
    model = settings.model
    patch_count = (model.image_size // model.patch) ** 2
    token_count = 1 + int(patch_count * (1 - settings.augment.mask))

    # Multiply-accumulate operations (MACs) in the forward pass of one view.
    linear_macs_per_token = 12 * model.width**2
    attention_macs_per_token = 2 * token_count * model.width
    block_macs = token_count * (linear_macs_per_token + attention_macs_per_token)
    backbone_macs = (model.depth - 1) * block_macs + linear_macs_per_token  # the last block needs only the class token
    projector_macs = model.head_hidden * (model.width + model.head_hidden + model.head_out)
    embedding_macs = token_count * 3 * model.patch**2 * model.width
    predictor_macs = 2 * model.head_hidden * model.head_out

    # The student's forward and backward passes cost 3 forward passes, and the teacher's 1. The patch embedding needs
    # no input gradient, and the teacher has no predictor.
    macs_per_view = 4 * (backbone_macs + projector_macs) + 3 * (embedding_macs + predictor_macs)
    return 2 * 2 * macs_per_view  # 2 views, and 2 FLOPs per MAC
