"""Weighted k-nearest-neighbor classification by cosine similarity, and per-class accuracy.

The search is written here because it is faster than scikit-learn's on a CPU (see benchmarks/README.md) and can use a
GPU. The tests compare its predictions with scikit-learn's.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rcl_core.devices import get_default_device
from rcl_core.tiles import TILE_ELEMENT_COUNT

_VOTE_TEMPERATURE = 0.07
_MIN_QUERIES_PER_TILE = 512  # with fewer, the matrix product is limited by memory bandwidth
_LEAVE_ONE_OUT_NEIGHBOR_COUNT = 5


def find_nearest_neighbors(queries: Tensor, references: Tensor, neighbor_count: int) -> tuple[Tensor, Tensor]:
    """Find the rows of `references` with the highest cosine similarity to each query.

    Args:
        queries: Shape (query_count, feature_dim).
        references: Shape (reference_count, feature_dim).
        neighbor_count: The k of k-NN. It is limited to reference_count.

    Returns:
        The similarities, in descending order, and their indices in `references`. Both are CPU tensors of shape
        (query_count, neighbor_count).
    """
    device = get_default_device()
    neighbor_count = min(neighbor_count, len(references))
    references = F.normalize(references.to(device), dim=1)
    similarities = torch.empty(len(queries), neighbor_count)
    indices = torch.empty(len(queries), neighbor_count, dtype=torch.int64)
    tile_row_count = max(_MIN_QUERIES_PER_TILE, TILE_ELEMENT_COUNT // len(references))
    # The buffer is reused because the page faults of a new allocation cost as much as the matrix product.
    buffer = references.new_empty(min(tile_row_count, len(queries)), len(references))
    for start in range(0, len(queries), tile_row_count):
        rows = slice(start, start + tile_row_count)
        tile = F.normalize(queries[rows].to(device), dim=1)
        tile_similarities = torch.mm(tile, references.T, out=buffer[: len(tile)])  # (tile_row_count, reference_count)
        similarities[rows], indices[rows] = tile_similarities.topk(neighbor_count)
    return similarities, indices


def predict_knn_labels(similarities: Tensor, neighbor_labels: Tensor) -> Tensor:
    """Return the label with the highest similarity-weighted vote: two (query_count, k) tensors to (query_count,)."""
    weights = (similarities / _VOTE_TEMPERATURE).softmax(dim=1)
    has_same_label = neighbor_labels[:, :, None] == neighbor_labels[:, None]  # (query_count, k, k)
    votes = (has_same_label * weights[:, None]).sum(dim=2)  # (query_count, k): the total for each neighbor's label
    return neighbor_labels.gather(1, votes.argmax(dim=1, keepdim=True))[:, 0]


def compute_class_accuracies(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return each class's top-1 accuracy in percent, with shape (targets.max() + 1,); NaN if it has no image."""
    correct_counts = torch.bincount(targets, (predictions == targets).double())
    return 100 * correct_counts / torch.bincount(targets)


def compute_mean_class_accuracy(predictions: Tensor, targets: Tensor) -> float:
    """Return the top-1 accuracy in percent, averaged over the classes that occur in `targets`."""
    return float(compute_class_accuracies(predictions, targets).nanmean())


def compute_leave_one_out_accuracy(features: Tensor, labels: np.ndarray) -> float:
    """Return the mean class accuracy of k-NN when each row of `features` is classified by the other rows."""
    targets = torch.from_numpy(np.unique(labels, return_inverse=True)[1])
    similarities, indices = find_nearest_neighbors(features, features, _LEAVE_ONE_OUT_NEIGHBOR_COUNT + 1)
    # Among duplicates an image need not be its own first neighbor, so it is sorted to the last column and dropped.
    is_self = indices == torch.arange(len(indices))[:, None]
    other_columns = is_self.to(torch.int8).argsort(dim=1, stable=True)[:, :-1]
    neighbor_labels = targets[indices.gather(1, other_columns)]
    predictions = predict_knn_labels(similarities.gather(1, other_columns), neighbor_labels)
    return compute_mean_class_accuracy(predictions, targets)
