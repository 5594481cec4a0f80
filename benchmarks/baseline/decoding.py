"""Decoding without near-duplicate signatures: the baseline of the `store` section.

Decoding workers import this module, so it must import no more than rcl_core.data.decoding does. A slower worker
startup would make the overhead of detection look smaller.
"""

import numpy as np
from PIL import Image

from rcl_core.data import decoding
from rcl_core.preprocessing import Preprocessing


def skip_signature(image: Image.Image) -> np.ndarray:
    """Replaces `compute_signature`. The store broadcasts the scalar to a signature of zeros."""
    return np.zeros((), int)


def decode_without_signature(path: str, preprocessing: Preprocessing) -> decoding.DecodedImage:
    """Replaces `decode_image`, and disables signatures in the process that calls it."""
    decoding.compute_signature = skip_signature
    return decoding.decode_image(path, preprocessing)
