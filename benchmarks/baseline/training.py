"""A conventional PyTorch training loop: a DataLoader of transformed image files, autocast and fused AdamW."""

import time
from itertools import islice
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder

from benchmarks.baseline.methods import BASELINE_METHODS
from rcl_core.config import Settings
from rcl_core.devices import get_default_device


def train_baseline(
    image_directory: Path, settings: Settings, warmup_steps: int, worker_count: int, fused_attention: bool
) -> dict[str, float]:
    """Train the baseline of `settings.method` for train.steps steps.

    Args:
        image_directory: A directory of class subdirectories.
        settings: The method, the model and the training settings.
        warmup_steps: The number of untimed first steps, at least 1.
        worker_count: The number of DataLoader workers.
        fused_attention: Whether timm uses `scaled_dot_product_attention`.

    Returns:
        "images_per_second" after the warm-up steps, and "startup_seconds" until their end.
    """
    start_time = time.perf_counter()
    device = get_default_device()
    timm.layers.set_fused_attn(fused_attention)
    model = BASELINE_METHODS[settings.method](settings).to(device)
    if settings.train.compile == "always":
        model.compile_backbones()
    dataset = ImageFolder(image_directory, model.create_transform())
    loader = DataLoader(
        dataset,
        batch_size=settings.train.window,
        sampler=RandomSampler(dataset, num_samples=10**6),  # one long epoch, so that the workers never restart
        num_workers=worker_count,
        multiprocessing_context="fork" if worker_count else None,
        pin_memory=device.type == "cuda",
    )
    trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable_parameters, lr=1e-4, betas=(0.9, 0.95), fused=True)

    step_count = settings.get_step_count(len(dataset))
    end_times = {}  # by step, counted from 1
    for step, (views, labels) in enumerate(islice(loader, step_count), start=1):
        if not isinstance(views, list):
            views = [views]
        views = [view.to(device, non_blocking=True) for view in views]
        model.update_teacher()
        with torch.autocast(device.type, torch.bfloat16, enabled=settings.train.precision == "bf16"):
            loss = model(views, labels.to(device, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (warmup_steps, step_count):
            if not loss.isfinite().item():  # synchronizes with a GPU before the clock is read
                raise RuntimeError(f"The {settings.method} baseline's loss is {loss.item()} at step {step}.")
            end_times[step] = time.perf_counter()

    timed_image_count = settings.train.window * (step_count - warmup_steps)
    return {
        "images_per_second": timed_image_count / (end_times[step_count] - end_times[warmup_steps]),
        "startup_seconds": end_times[warmup_steps] - start_time,
    }
