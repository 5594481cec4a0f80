"""The device that computation runs on."""

import torch


def get_default_device() -> torch.device:
    """Return the current CUDA device if there is one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
