"""A small description of an image's appearance, for finding near-duplicates. Decoding workers import this."""

import numpy as np
from PIL import Image

THUMBNAIL_SIZE = 16
_COLOR_GRID_SIZE = 3
_LUMA_BYTES = THUMBNAIL_SIZE**2
# A 16 x 16 grayscale thumbnail followed by a 3 x 3 RGB thumbnail.
SIGNATURE_DTYPE = np.dtype(("u1", (_LUMA_BYTES + 3 * _COLOR_GRID_SIZE**2,)))


def compute_signature(image: Image.Image) -> np.ndarray:
    """Return a value of SIGNATURE_DTYPE for a resized, unpadded image in mode L or RGB."""
    # The decoder's filter is bicubic too, so the thumbnail is nearly independent of the decoded size.
    luma = image.convert("L").resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BICUBIC)
    color = image.resize((_COLOR_GRID_SIZE, _COLOR_GRID_SIZE), Image.Resampling.BOX).convert("RGB")
    return np.frombuffer(luma.tobytes() + color.tobytes(), np.uint8)


def get_luma(signatures: np.ndarray) -> np.ndarray:
    """Return the flattened grayscale thumbnails of n signatures: float32, (n, 256), from 0 to 255."""
    return signatures[:, :_LUMA_BYTES].astype(np.float32)


def get_chroma(signatures: np.ndarray) -> np.ndarray:
    """Return the RGB thumbnails of n signatures, minus each pixel's channel mean: float32, (n, 27)."""
    color = signatures[:, _LUMA_BYTES:].reshape(-1, _COLOR_GRID_SIZE**2, 3).astype(np.float32)
    chroma = color - color.mean(axis=2, keepdims=True)
    return chroma.reshape(-1, 3 * _COLOR_GRID_SIZE**2)
