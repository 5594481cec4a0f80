"""Groups of near-duplicate images, found from their signatures in O(n log n) time and O(n) memory.

Random projection trees propose each image's nearest neighbor, `compute_distances` verifies the pair, and verified
pairs are joined into connected components. A pair is *isolated* if it is far closer than its other neighbors (Lowe's
ratio test), and is then verified leniently. Among many similar images, a resemblance is weak evidence, so a component
that is a shared background or a chain is searched again for isolated pairs only.
"""

import numpy as np
import pandas as pd
from scipy.fft import dct
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rcl_core.data.duplicates.distance import compute_distances
from rcl_core.data.duplicates.signatures import THUMBNAIL_SIZE, get_luma

_BATCH_SIZE = 4096
_MIN_CONTRAST = 2.0  # standard deviation in gray levels; a blank thumbnail does not identify its image
_FREQUENCY_COUNT = 8  # DCT frequencies per axis in a descriptor
_TREE_COUNT = 10
_LEAF_SIZE = 256
_MIN_SIMILARITY = 0.98  # cosine of two descriptors, below which the pair is not verified
_MIN_ISOLATED_SIMILARITY = 0.8
_ISOLATION_RATIO = 0.25  # a neighbor's cosine distance is at most the nearest one's divided by this
_MAX_ISOLATED_NEIGHBORS = 8
_MAX_REJECTIONS = 2  # per image, after which only its isolated pairs are verified
_MAX_UNCHECKED_GROUP_SIZE = 12
_MAX_GROUP_FRACTION = 0.25  # of all distinct signatures
_MAX_GROUP_RADIUS = 2.0  # distance from a group's central member
_MAX_OUTLIER_FRACTION = 0.2  # of a group's members, beyond _MAX_GROUP_RADIUS


def find_duplicate_groups(signatures: np.ndarray) -> np.ndarray:
    """Group the images that are near-duplicates of each other.

    Args:
        signatures: n values of SIGNATURE_DTYPE.

    Returns:
        Integers of shape (n,): group indices from 0, which do not depend on the order of `signatures`, and -1 for
        an image without a near-duplicate. A blank image gets -1 even if it has copies.
    """
    unique_signatures, inverse = _sort_unique_signatures(signatures)
    descriptors, contrasts = _compute_descriptors(unique_signatures)
    is_blank = contrasts < _MIN_CONTRAST
    max_group_size = _MAX_GROUP_FRACTION * len(unique_signatures)
    roots = np.arange(len(unique_signatures))  # the lowest index in each signature's group
    pending = np.flatnonzero(~is_blank)
    for isolated_only in (False, True):
        if len(pending) < 2:
            break
        pending_signatures = unique_signatures[pending]
        pending_descriptors = descriptors[pending]
        components = _find_components(pending_signatures, pending_descriptors, isolated_only)
        is_plausible = _check_components(pending_signatures, pending_descriptors, components, max_group_size)
        first_members = np.unique(components, return_index=True)[1]
        roots[pending[is_plausible]] = pending[first_members[components[is_plausible]]]
        pending = pending[~is_plausible]
    return number_groups(np.where(is_blank, -1, roots)[inverse])


def has_near_duplicate(query_signatures: np.ndarray, reference_signatures: np.ndarray) -> np.ndarray:
    """Return one bool for each of `query_signatures`: whether it shares a group with any of `reference_signatures`."""
    groups = find_duplicate_groups(np.concatenate([query_signatures, reference_signatures]))
    query_groups, reference_groups = np.split(groups, [len(query_signatures)])
    return (query_groups >= 0) & np.isin(query_groups, reference_groups)


def number_groups(keys: np.ndarray) -> np.ndarray:
    """Number the repeated values of `keys`, shape (n,), from 0 in ascending order. A unique key or -1 gives -1."""
    key_series = pd.Series(keys)
    is_grouped = key_series.duplicated(keep=False) & (key_series != -1)
    return pd.factorize(key_series.where(is_grouped), sort=True)[0]


def _sort_unique_signatures(signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct signatures in byte order, and each input's index among them."""
    records = np.ascontiguousarray(signatures).view(f"V{signatures.shape[1]}")[:, 0]
    _, first_indices, inverse = np.unique(records, return_index=True, return_inverse=True)
    return signatures[first_indices], inverse


def _compute_descriptors(signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return unit vectors of low DCT frequencies, (n, 63), and each thumbnail's standard deviation, (n,)."""
    cosines = dct(np.eye(THUMBNAIL_SIZE), norm="ortho", axis=0)[:_FREQUENCY_COUNT]
    # Amplitude falls with frequency in natural images. Unweighted, shared lighting would dominate.
    weights = np.hypot(*np.indices((_FREQUENCY_COUNT, _FREQUENCY_COUNT))).reshape(-1, 1)
    basis = (weights * np.kron(cosines, cosines))[1:].astype(np.float32)
    descriptors = np.empty((len(signatures), len(basis)), np.float32)
    contrasts = np.empty(len(signatures), np.float32)
    for start in range(0, len(signatures), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        luma = get_luma(signatures[batch])
        descriptors[batch] = _normalize_rows(luma @ basis.T)
        contrasts[batch] = luma.std(axis=1)
    return descriptors, contrasts


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-6)


def _find_components(signatures: np.ndarray, descriptors: np.ndarray, isolated_only: bool) -> np.ndarray:
    """Return a component index for each signature.

    As in Boruvka's algorithm, each round looks for neighbors outside an image's own component, so hundreds of
    near-duplicates of one image are joined with a linear number of comparisons.
    """
    image_count = len(signatures)
    rng = np.random.default_rng(0)
    components = np.arange(image_count)
    rejection_counts = np.zeros(image_count, int)
    verified_keys = np.empty(0, int)
    for _ in range(_TREE_COUNT):
        leaves = _partition_indices(descriptors, rng)
        candidates = np.concatenate([_find_candidates(descriptors, components, leaf) for leaf in leaves])
        keys = np.ravel_multi_index(candidates.T, (image_count, image_count, 2))
        is_new = ~pd.Index(np.concatenate([verified_keys, keys])).duplicated()[len(verified_keys) :]
        pairs = candidates[:, :2]
        is_isolated = candidates[:, 2] == 1
        is_within_limit = rejection_counts[pairs].max(axis=1) < _MAX_REJECTIONS
        is_eligible = is_isolated if isolated_only else is_isolated | is_within_limit
        is_selected = is_new & is_eligible
        verified_keys = np.concatenate([verified_keys, keys[is_selected]])
        pairs = pairs[is_selected]
        is_match = compute_distances(signatures, pairs, is_isolated[is_selected]) <= 1
        rejection_counts += np.bincount(pairs[~is_match].ravel(), minlength=image_count)
        edges = components[pairs[is_match]]
        component_count = components.max() + 1
        graph = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(component_count, component_count))
        components = connected_components(graph, directed=False)[1][components]
    return components


def _partition_indices(descriptors: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the leaves of a random projection tree. Median splits bound the leaf size for any input."""
    leaves = [np.arange(len(descriptors))]
    while len(leaves[-1]) > _LEAF_SIZE:
        projections = descriptors @ rng.standard_normal(descriptors.shape[1], np.float32)
        children = []
        for leaf in leaves:
            middle = len(leaf) // 2
            ordered = leaf[np.argpartition(projections[leaf], middle)]
            children += [ordered[:middle], ordered[middle:]]
        leaves = children
    return leaves


def _find_candidates(descriptors: np.ndarray, components: np.ndarray, leaf: np.ndarray) -> np.ndarray:
    """Pair one member of each component in `leaf` with its nearest neighbor among those members.

    Returns:
        Integers of shape (candidate_count, 3): the lower index, the higher index, and whether the pair is isolated.
    """
    members = leaf[np.unique(components[leaf], return_index=True)[1]]
    similarities = descriptors[members] @ descriptors[members].T  # at most _LEAF_SIZE x _LEAF_SIZE
    np.fill_diagonal(similarities, 0)
    nearest = similarities.argmax(axis=1)
    nearest_similarities = similarities[np.arange(len(members)), nearest]
    rows = np.flatnonzero(nearest_similarities >= _MIN_ISOLATED_SIMILARITY)
    nearest_similarities = nearest_similarities[rows, None]
    is_neighbor = _ISOLATION_RATIO * (1 - similarities[rows]) <= 1 - nearest_similarities
    is_isolated = np.count_nonzero(is_neighbor, axis=1) <= _MAX_ISOLATED_NEIGHBORS
    pairs = np.sort(members[np.column_stack([rows, nearest[rows]])])
    is_candidate = is_isolated | (nearest_similarities[:, 0] >= _MIN_SIMILARITY)
    return np.column_stack([pairs, is_isolated])[is_candidate]


def _check_components(
    signatures: np.ndarray, descriptors: np.ndarray, components: np.ndarray, max_group_size: float
) -> np.ndarray:
    """Return whether each signature's component is plausible as the near-duplicates of one image.

    A component above `max_group_size` is a shared background. One with many members far from its center is a chain.
    """
    sizes = np.bincount(components)
    is_plausible = sizes <= _MAX_UNCHECKED_GROUP_SIZE
    members_by_component = np.split(np.argsort(components, kind="stable"), sizes.cumsum()[:-1])
    for component in np.flatnonzero(~is_plausible & (sizes <= max_group_size)):
        members = members_by_component[component]
        center = members[np.argmax(descriptors[members] @ descriptors[members].mean(axis=0))]
        pairs = np.column_stack([members, np.full_like(members, center)])
        distances = compute_distances(signatures, pairs, is_lenient=True)
        is_plausible[component] = np.mean(distances > _MAX_GROUP_RADIUS) <= _MAX_OUTLIER_FRACTION
    return is_plausible[components]
