"""Counts the FLOPs of each run in the ImageNet-LT profile, from which the reports estimate GPU hours."""

import tempfile
from pathlib import Path

import pandas as pd
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import Metrics, measure_in_subprocess
from benchmarks.images import CLASS_COUNT, IMAGENET_JPEG, write_images
from rcl_core import index
from rcl_core.config import Settings, resolve_settings
from rcl_core.data.image_dataset import ImageDataset
from rcl_core.data.store import load_images
from rcl_core.reporting.cost import COST_FILE
from rcl_core.results import write_csv
from rcl_core.study.spec import StudyConfig
from rcl_core.training.distributed import DistributedContext
from rcl_core.training.trainer import Trainer

IMAGENET_LT_TRAIN_COUNT = 115_846
_WINDOW = 2
# LWS requires a trained cRT run. Both cost one forward pass of a frozen backbone.
_EQUIVALENT_STAGES = {"lws": "crt"}


def count_flops_per_image(settings: Settings, images: ImageDataset) -> float:
    """Return the FLOPs per image of the forward and backward passes of one step."""
    overrides = {"train.window": _WINDOW, "train.chunk": _WINDOW, "train.precision": "fp32"}
    step_settings = resolve_settings(settings.get_training_fields(), overrides)
    trainer = Trainer(images, step_settings, DistributedContext(torch.device("cpu")))
    # FlopCounterMode does not count fused attention on a CPU.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        trainer.gradient(0)
    return counter.get_total_flops() / _WINDOW


def _count_study_flops(image_directory: Path, profile: str, train_count: int) -> Metrics:
    study = StudyConfig.load(profile)
    images = load_images(index(image_directory), study.resolve_settings().model.preprocessing)
    pretraining_jobs = [job for job in study.list_frozen_evaluation_jobs() if job.is_trained]
    flops_per_image = {}  # by (method or stage, preset)
    rows = []
    for job in (*pretraining_jobs, *study.list_scaling_jobs(), *study.list_supervised_jobs()):
        for stage in job.stages:
            counted_stage = _EQUIVALENT_STAGES.get(stage, stage)
            key = (counted_stage or job.method, job.preset)
            if key not in flops_per_image:
                flops_per_image[key] = count_flops_per_image(study.resolve_settings(job, counted_stage), images)
            settings = study.resolve_settings(job, stage)
            rows.append(
                {
                    "method": job.method,
                    "preset": job.preset,
                    "stage": stage,
                    "images": settings.get_step_count(train_count) * settings.train.window,
                    "gflop_an_image": round(flops_per_image[key] / 1e9, 1),
                }
            )
    return {"rows": rows}


def build_cost_table(profile: str, train_count: int) -> pd.DataFrame:
    """Return the number of processed images and the GFLOPs per image of each run, for `train_count` training images."""
    with tempfile.TemporaryDirectory() as directory:
        image_directory = write_images(Path(directory), CLASS_COUNT, IMAGENET_JPEG)
        metrics = measure_in_subprocess(_count_study_flops, image_directory, profile, train_count)
    return pd.DataFrame(metrics["rows"])


def main() -> None:
    write_csv(build_cost_table("imagenet-lt", IMAGENET_LT_TRAIN_COUNT), COST_FILE)
