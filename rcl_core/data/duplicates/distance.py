"""How far two signatures differ once exposure, a small shift and resampling are accounted for.

The brighter thumbnail is regressed on the darker one. The residual must be small overall, and must have no peak:
a peak is an object or a defect that only one of the images has.
"""

from dataclasses import dataclass

import numpy as np

from rcl_core.data.duplicates.signatures import THUMBNAIL_SIZE, get_chroma, get_luma

_BATCH_SIZE = 128  # pairs; the regressors of one batch fit in the CPU cache
_MIN_CHROMA_NORM = 20
_MIN_CHROMA_COSINE = 0.7
_SATURATION_LEVEL = 250
_SATURATED_WEIGHT = 0.01
_RIDGE_PENALTY = 0.01
_RMS_TOLERANCE = 0.06  # as a fraction of the standard deviation
_ROUNDING_TOLERANCE = 2.5  # gray levels
_NOISE_TOLERANCE = 5  # median residuals
_CLIPPING_TOLERANCE = 6  # gray levels per unit of log gain: color channels clip at different exposures
_BORDER_TOLERANCE = 40  # gray levels per thumbnail pixel of shift, which moves new content into the border
_MAX_TOLERANCE_SCALE = 5
_FULL_EDGE_COVERAGE = 0.5  # typical of a photograph; a small object on a plain background has about 0.1

_PIXEL_INDICES = np.indices((THUMBNAIL_SIZE, THUMBNAIL_SIZE)).reshape(2, -1)  # (2, 256)
_Y, _X = np.linspace(-1, 1, THUMBNAIL_SIZE, dtype=np.float32)[_PIXEL_INDICES]  # (256,) each
_IS_BORDER = (np.abs(_X) == 1) | (np.abs(_Y) == 1)


@dataclass(frozen=True)
class _Thumbnails:
    """A batch of b flattened grayscale thumbnails."""

    luma: np.ndarray  # (b, 256)
    mean: np.ndarray  # (b, 1)
    std: np.ndarray  # (b, 1)
    standardized: np.ndarray  # (b, 256)
    differences: np.ndarray  # (4, b, 256): the left, right, upper and lower neighbor minus the pixel, standardized


@dataclass(frozen=True)
class _Fit:
    """The regression of b thumbnails on their counterparts."""

    residuals: np.ndarray  # (b, 256), absolute, in gray levels
    shift: np.ndarray  # (b, 1), in thumbnail pixels
    blur: np.ndarray  # (b, 1), the magnitude of the second derivatives' coefficients


def compute_distances(signatures: np.ndarray, pairs: np.ndarray, is_lenient: np.ndarray | bool) -> np.ndarray:
    """Compare pairs of signatures, in memory that is bounded by the batch size.

    Args:
        signatures: n values of SIGNATURE_DTYPE. None that is in `pairs` may have a constant thumbnail.
        pairs: Indices into `signatures`, of shape (pair_count, 2).
        is_lenient: For all pairs or for each, whether to accept larger changes of exposure and position.

    Returns:
        Distances of shape (pair_count,), scaled so that near-duplicates have at most 1.
    """
    distances = np.empty(len(pairs), np.float32)
    is_lenient = np.broadcast_to(is_lenient, len(pairs))
    for start in range(0, len(pairs), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        first, second = signatures[pairs[batch].T]
        luma_distances = _compare_luma(get_luma(first), get_luma(second), is_lenient[batch, None])
        distances[batch] = np.where(_has_different_hue(first, second), np.inf, luma_distances)
    return distances


def _has_different_hue(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first_chroma = get_chroma(first)
    second_chroma = get_chroma(second)
    first_norm = np.linalg.norm(first_chroma, axis=1)
    second_norm = np.linalg.norm(second_chroma, axis=1)
    are_colored = np.minimum(first_norm, second_norm) > _MIN_CHROMA_NORM
    return are_colored & (np.vecdot(first_chroma, second_chroma) < _MIN_CHROMA_COSINE * first_norm * second_norm)


def _compare_luma(first: np.ndarray, second: np.ndarray, is_lenient: np.ndarray) -> np.ndarray:
    """Return the larger of the peak and the RMS residual, each divided by its tolerance."""
    is_first_darker = first.sum(axis=1, keepdims=True) <= second.sum(axis=1, keepdims=True)
    darker = _describe_thumbnails(np.where(is_first_darker, first, second))
    brighter = _describe_thumbnails(np.where(is_first_darker, second, first))
    fit = _fit_regression(darker, brighter)

    # Only edges of both images count, so that an added object does not raise its own tolerance.
    edges = brighter.std * np.minimum(np.abs(darker.differences).max(axis=0), np.abs(brighter.differences).max(axis=0))
    # Distinct small objects on a plain background match by chance, so leniency grows with the area that has edges.
    coverage = edges.mean(axis=1, keepdims=True) ** 2 / np.mean(edges**2, axis=1, keepdims=True).clip(min=1e-6)
    scale = 1 + is_lenient * (_MAX_TOLERANCE_SCALE - 1) * np.minimum(coverage / _FULL_EDGE_COVERAGE, 1)
    scale = scale.astype(np.float32)

    # The regression's own error grows with the change that it explains, and is largest at edges.
    log_gain = np.log(brighter.mean / darker.mean)
    model_error = edges * (0.02 + 0.3 * fit.shift + 0.4 * fit.blur + 0.4 * log_gain)
    model_error += _CLIPPING_TOLERANCE * log_gain
    model_error += _BORDER_TOLERANCE * fit.shift * _IS_BORDER
    median_residual = np.sort(fit.residuals, axis=1)[:, [THUMBNAIL_SIZE**2 // 2]]
    pixel_tolerances = _ROUNDING_TOLERANCE + _NOISE_TOLERANCE * median_residual + scale * model_error

    peak_distance = np.max(fit.residuals / pixel_tolerances, axis=1)
    rms_residual = np.sqrt(np.mean(fit.residuals**2, axis=1, keepdims=True))
    rms_distance = rms_residual / (scale * _RMS_TOLERANCE * brighter.std)
    return np.maximum(peak_distance, rms_distance[:, 0])


def _describe_thumbnails(luma: np.ndarray) -> _Thumbnails:
    mean = luma.mean(axis=1, keepdims=True)
    std = luma.std(axis=1, keepdims=True)
    standardized = (luma - mean) / std
    images = standardized.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    padded = np.pad(images, ((0, 0), (1, 1), (1, 1)), "edge")
    neighbors = np.stack([padded[:, 1:-1, :-2], padded[:, 1:-1, 2:], padded[:, :-2, 1:-1], padded[:, 2:, 1:-1]])
    return _Thumbnails(luma, mean, std, standardized, neighbors.reshape(4, *luma.shape) - standardized)


def _fit_regression(source: _Thumbnails, target: _Thumbnails) -> _Fit:
    """Predict `target` from `source` by weighted least squares. Geometry is linearized, as in Lucas-Kanade."""
    left, right, up, down = (source.differences + target.differences) / 2
    gradient_x = (right - left) / 2
    gradient_y = (down - up) / 2
    shift_terms = [gradient_x, gradient_y, gradient_x * _X, gradient_y * _Y]
    blur_terms = [left + right, up + down]
    tone_terms = [np.ones_like(_X), source.standardized, source.standardized**2, _X, _Y]
    regressors = np.stack(np.broadcast_arrays(*shift_terms, *blur_terms, *tone_terms), axis=1)  # (b, 11, 256)

    weights = np.where(target.luma >= _SATURATION_LEVEL, np.float32(_SATURATED_WEIGHT), np.float32(1))
    weighted = regressors * weights[:, None]
    gram = weighted @ regressors.mT + _RIDGE_PENALTY * np.eye(regressors.shape[1], dtype=np.float32)
    coefficients = np.linalg.solve(gram, weighted @ target.standardized[..., None])  # (b, 11, 1)
    prediction = target.mean + target.std * (coefficients.mT @ regressors)[:, 0]

    shift, blur, _ = np.split(coefficients, np.cumsum([len(shift_terms), len(blur_terms)]), axis=1)
    residuals = np.abs(prediction.clip(0, 255) - target.luma)
    return _Fit(residuals, np.linalg.norm(shift, axis=1), np.linalg.norm(blur, axis=1))
