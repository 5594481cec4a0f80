"""Inputs, settings and process helpers that several test files share."""

import os
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from click.testing import CliRunner
from PIL import ExifTags, Image

from rcl_core import pretrain
from rcl_core.cli import main
from rcl_core.config import VIT_SHAPE_KEYS
from rcl_core.errors import TrainingInterrupted
from rcl_core.registry import list_method_names
from rcl_core.training.distributed import DistributedContext
from rcl_core.training.trainer import Trainer

ROOT = Path(__file__).parents[1]
CPU_CONTEXT = DistributedContext(torch.device("cpu"))
TINY_SETTINGS = {
    "model.image_size": 16,
    "model.patch": 4,
    "model.width": 16,
    "model.depth": 2,
    "model.heads": 2,
    "model.head_hidden": 32,
    "model.head_out": 16,
    "train.window": 16,
    "train.steps": 6,
    "train.precision": "fp32",
}
TINY_TIMM_SETTINGS = {key: value for key, value in TINY_SETTINGS.items() if key not in VIT_SHAPE_KEYS}
PROCESS_TIMEOUT_SECONDS = 600


def get_tiny_supervised_params():
    """Return the `params.yaml` keys that shorten every supervised run of a study."""
    params = {}
    for method in list_method_names("finetuning", "scratch", "second_stage"):
        params[f"per_method.{method}.train.window"] = 8
        params[f"per_method.{method}.train.steps"] = 3
    return params


def format_overrides(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def make_image(label, index, size=None):
    """Return smooth noise around a color that depends on `label`."""
    label_seed = zlib.crc32(label.encode())
    class_color = np.random.default_rng(label_seed).uniform(40, 215, 3)
    rng = np.random.default_rng([label_seed, index])
    coarse_pixels = (class_color + rng.normal(0, 25, (5, 5, 3))).clip(0, 255).astype(np.uint8)
    size = size or tuple(rng.integers(20, 40, 2).tolist())
    return Image.fromarray(coarse_pixels).resize(size, Image.Resampling.BICUBIC)


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def save_image_with_exif(image, path, timestamp, camera):
    exif = Image.Exif()
    exif[ExifTags.Base.Model] = camera
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = timestamp
    return save_image(image, path, exif=exif)


def write_photos(directory, counts, first=0):
    """Write `counts[label]` images into each class directory, with indices from `first`."""
    for label, image_count in counts.items():
        for index in range(first, first + image_count):
            save_image(make_image(label, index), directory / label / f"{index:03}.png")
    return directory


def invoke_cli(*arguments):
    """Run the `rcl` command in this process."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def start_process(*arguments, **options):
    """Start `python -m ARGUMENTS`."""
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def wait_for_exit(process, expected_code=0):
    """Return the output of `process`, which must exit with `expected_code`."""
    output = process.communicate(timeout=PROCESS_TIMEOUT_SECONDS)[0]
    assert process.returncode == expected_code, output
    return output


def wait_until(condition, process=None):
    """Poll `condition`. Fail if `process` exits first."""
    deadline = time.monotonic() + PROCESS_TIMEOUT_SECONDS
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_exited(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def have_all_exited(processes):
    return all(map(has_exited, processes))


def call_before_step(step, action):
    """Return a patch that calls `action(trainer)` before `step`, counted from 1."""
    original_step = Trainer.step

    def call_then_step(trainer, *arguments):
        if trainer.steps_done + 1 == step:
            action(trainer)
        return original_step(trainer, *arguments)

    return mock.patch.object(Trainer, "step", call_then_step)


def interrupt_at_step(step, source, run_directory, settings=TINY_SETTINGS, signal_number=signal.SIGTERM):
    """Pre-train until a signal stops the run after `step`."""
    with (
        call_before_step(step, lambda _: os.kill(os.getpid(), signal_number)),
        pytest.raises(TrainingInterrupted, match=f"after step {step}"),
    ):
        pretrain(source, run_directory, settings)
