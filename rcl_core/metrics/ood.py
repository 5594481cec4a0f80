"""Out-of-distribution (OOD) scores as the ViM benchmark defines them, and their metrics AUROC and FPR95.

A higher score means in-distribution. The scores are written here because they are up to several times as fast as
pytorch-ood's (see benchmarks/README.md). The tests compare them with pytorch-ood and with their definitions.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rcl_core.models.linear_classifier import LinearClassifier
from rcl_core.tiles import TILE_ROW_COUNT

ScoreFunction = Callable[[Tensor], Tensor]  # features (image_count, feature_dim) to scores (image_count,)

_MAX_TRAINING_IMAGE_COUNT = 200_000
_REACT_QUANTILE = 0.99


def fit_ood_scores(
    train_features: Tensor, train_labels: Tensor, head: LinearClassifier, include_mood: bool = False
) -> dict[str, ScoreFunction]:
    """Estimate the statistics of each OOD score from the training set, and return the score functions by name.

    Args:
        train_features: Shape (image_count, feature_dim).
        train_labels: Class indices, shape (image_count,).
        head: The classifier of these features.
        include_mood: Whether to add MOODv1 and MOODv2, which are defined for masked-image-modeling backbones.
    """
    if len(train_features) > _MAX_TRAINING_IMAGE_COUNT:
        indices = np.random.RandomState(0).permutation(len(train_features))[:_MAX_TRAINING_IMAGE_COUNT]
        train_features = train_features[indices]
        train_labels = train_labels[indices]

    def compute_max_probability(features: Tensor) -> Tensor:
        return head.compute_logits(features).double().softmax(dim=1).amax(dim=1)  # in float32, many would tie at 1

    def compute_max_logit(features: Tensor) -> Tensor:
        return head.compute_logits(features).amax(dim=1)

    def compute_energy(features: Tensor) -> Tensor:
        return head.compute_logits(features).logsumexp(dim=1)

    max_activation = float(np.quantile(train_features.numpy(), _REACT_QUANTILE))
    compute_residual_norm = _fit_residual_norm(train_features, head)
    mean_max_logit = _wrap_tiled(compute_max_logit)(train_features).mean()
    mean_residual_norm = _wrap_tiled(compute_residual_norm)(train_features).mean()
    vim_alpha = mean_max_logit / mean_residual_norm.clamp(min=1e-12)

    score_functions: dict[str, ScoreFunction] = {
        "MSP": compute_max_probability,
        "Energy": compute_energy,
        "MaxLogit": compute_max_logit,
        "KL-matching": _fit_kl_matching(train_features, head),
        "Residual": lambda features: -compute_residual_norm(features),
        "ReAct": lambda features: compute_energy(features.clamp(max=max_activation)),
        "Mahalanobis": _fit_mahalanobis(train_features, train_labels),
        "ViM": lambda features: compute_energy(features) - vim_alpha * compute_residual_norm(features),
    }
    if include_mood:
        score_single_gaussian = _fit_mahalanobis(F.normalize(train_features, dim=1), torch.zeros_like(train_labels))
        score_functions["MOODv1"] = lambda features: score_single_gaussian(F.normalize(features, dim=1))
        score_functions["MOODv2"] = score_functions["ViM"]
    return {name: _wrap_tiled(score_function) for name, score_function in score_functions.items()}


def _wrap_tiled(score_function: ScoreFunction) -> ScoreFunction:
    return lambda features: torch.cat([score_function(tile) for tile in features.split(TILE_ROW_COUNT)])


def _decompose_scatter_matrix(tiles: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the ascending eigenvalues and the eigenvectors (columns) of X^T X, where `tiles` are the rows of X."""
    scatter_matrix = sum(tile.double().T @ tile.double() for tile in tiles)  # (feature_dim, feature_dim)
    return torch.linalg.eigh(scatter_matrix)


def _get_principal_dim(feature_dim: int) -> int:
    """Return the dimension of the principal subspace, as the ViM benchmark chooses it."""
    if feature_dim >= 2048:
        return 1000
    if feature_dim >= 768:
        return 512
    return feature_dim // 2


def _fit_residual_norm(train_features: Tensor, head: LinearClassifier) -> ScoreFunction:
    """Return a function for the norm of a feature's component outside the training set's principal subspace."""
    feature_dim = train_features.shape[1]
    residual_dim = feature_dim - _get_principal_dim(feature_dim)
    origin = -torch.linalg.pinv(head.weight.double(), rtol=1e-6) @ head.bias.double()  # where all logits are 0
    _, eigenvectors = _decompose_scatter_matrix(tile - origin for tile in train_features.split(TILE_ROW_COUNT))
    residual_basis = eigenvectors[:, :residual_dim]  # (feature_dim, residual_dim)
    return lambda features: ((features - origin) @ residual_basis).norm(dim=1)


def _fit_kl_matching(train_features: Tensor, head: LinearClassifier) -> ScoreFunction:
    """The score is minus the KL divergence to the nearest template: the mean softmax output of a predicted class."""
    class_count = len(head.bias)
    probability_sums = torch.zeros(class_count, class_count)
    for tile in train_features.split(TILE_ROW_COUNT):
        probabilities = head.compute_logits(tile).softmax(dim=1)
        probability_sums.index_add_(0, probabilities.argmax(dim=1), probabilities)
    probability_sums = probability_sums[probability_sums.sum(dim=1) > 0]  # a class never predicted has no template
    templates = probability_sums / probability_sums.sum(dim=1, keepdim=True)  # (template_count, class_count)
    log_templates = templates.clamp_(min=1e-38).log_()

    def compute_scores(features: Tensor) -> Tensor:
        probabilities = head.compute_logits(features).softmax(dim=1)  # (image_count, class_count)
        entropies = torch.special.entr(probabilities).sum(dim=1)
        return (probabilities @ log_templates.T).amax(dim=1) + entropies

    return compute_scores


def _fit_mahalanobis(train_features: Tensor, train_labels: Tensor) -> ScoreFunction:
    """The score is minus the squared Mahalanobis distance to the nearest class mean, with a shared covariance."""
    _, class_indices, class_sizes = train_labels.unique(return_inverse=True, return_counts=True)
    tiles = list(zip(train_features.split(TILE_ROW_COUNT), class_indices.split(TILE_ROW_COUNT), strict=True))
    class_means = torch.zeros(len(class_sizes), train_features.shape[1], dtype=torch.float64)
    for tile, tile_classes in tiles:
        class_means.index_add_(0, tile_classes, tile.double() / class_sizes[tile_classes, None])
    centered_tiles = (tile - class_means[tile_classes] for tile, tile_classes in tiles)
    eigenvalues, eigenvectors = _decompose_scatter_matrix(centered_tiles)
    is_nonzero = eigenvalues > 1e-10 * eigenvalues.max()  # a pseudo-inverse, since the covariance may be singular
    inverse_stds = (len(train_features) / eigenvalues[is_nonzero]).sqrt()
    whitening = eigenvectors[:, is_nonzero] * inverse_stds  # (feature_dim, rank)
    whitened_means = class_means @ whitening  # (class_count, rank)

    def compute_scores(features: Tensor) -> Tensor:
        distances = torch.cdist(features.double() @ whitening, whitened_means)  # (image_count, class_count)
        return -distances.amin(dim=1).square()

    return compute_scores


def compute_auroc(in_distribution_scores: Tensor, ood_scores: Tensor) -> float:
    """Return the area under the ROC curve in percent, with in-distribution images as the positive class."""
    from sklearn.metrics import roc_auc_score  # slow to import

    scores = torch.cat([in_distribution_scores, ood_scores]).numpy()
    is_in_distribution = np.arange(len(scores)) < len(in_distribution_scores)
    return 100 * float(roc_auc_score(is_in_distribution, scores))


def compute_fpr95(in_distribution_scores: Tensor, ood_scores: Tensor) -> float:
    """Return the percentage of `ood_scores` at or above the floor(0.95 N)-th highest of N in-distribution scores."""
    accepted_count = max(1, 95 * len(in_distribution_scores) // 100)
    threshold = in_distribution_scores.topk(accepted_count).values[-1]
    return 100 * float((ood_scores >= threshold).double().mean())
