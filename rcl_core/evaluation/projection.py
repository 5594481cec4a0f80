"""Two-dimensional UMAP projections of features."""

import warnings

import numpy as np

from rcl_core.errors import RclError

_NEIGHBOR_COUNT = 15


def project_features(features: np.ndarray) -> np.ndarray:
    """Project `features` (image_count, feature_dim) to (image_count, 2), by cosine distance and with a fixed seed.

    Raises:
        RclError: If there are too few distinct rows for UMAP's neighborhood size.
    """
    distinct_count = len(np.unique(features, axis=0))
    if distinct_count <= _NEIGHBOR_COUNT:
        raise RclError(f"UMAP requires more than {_NEIGHBOR_COUNT} distinct feature vectors, got {distinct_count}.")
    import umap  # the first import compiles Numba code for almost a minute

    unit_features = features / np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-12)
    # For a few thousand points, exact distances are faster than compiling UMAP's approximate search.
    distances = (1 - unit_features @ unit_features.T).clip(min=0)  # (image_count, image_count)
    np.fill_diagonal(distances, 0)
    with warnings.catch_warnings(action="ignore"):  # UMAP warns that a precomputed metric has no inverse_transform
        return umap.UMAP(_NEIGHBOR_COUNT, metric="precomputed", random_state=0, n_jobs=1).fit_transform(distances)
