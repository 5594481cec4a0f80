"""Inputs and result accessors that the tests of `evaluate` and `compare` share."""

import numpy as np
from PIL import Image

from tests.helpers import make_image, save_image

# Class names that HTML, a spreadsheet and pandas would each misinterpret.
SPECIAL_CLASS_COUNTS = {"<b>": 60, "=1+1": 50, "NA": 15}


def get_overall_accuracy(results):
    return results.query("metric == 'probe_top1' and group == 'all'")["value"].item()


def get_directory_labels(predictions):
    """Return the name of each image's parent directory, which is its true class."""
    return predictions["path"].str.split("/").str[-2]


def write_edge_defects(directory, seed):
    """Write 40 wide images whose class is visible only at the left edge, outside a center crop."""
    rng = np.random.default_rng(seed)
    for index in range(40):
        label, brightness = ("defect", 220) if index % 2 else ("intact", 0)
        pixels = np.array(make_image("tile", 100 * seed + index, (96, 24)))
        pixels[:, :20] = brightness + rng.integers(0, 30)
        save_image(Image.fromarray(pixels), directory / label / f"{index}.png")
    return directory
