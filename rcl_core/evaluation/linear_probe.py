"""Linear probes of frozen features: L2-regularized logistic regression, and linear discriminant analysis (LDA).

The logistic regression is written here because it is several times as fast as scikit-learn's on a CPU (see
benchmarks/README.md) and can use a GPU. The tests compare its probabilities with scikit-learn's.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from rcl_core.devices import get_default_device
from rcl_core.metrics.knn import compute_mean_class_accuracy
from rcl_core.models.linear_classifier import LinearClassifier
from rcl_core.tiles import TILE_ELEMENT_COUNT, TILE_ROW_COUNT

PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
MAX_ITERATIONS = 200


@dataclass(frozen=True)
class Probe(LinearClassifier):
    """A classifier of raw features: their centering and scaling are folded into `weight` and `bias`.

    Attributes:
        scaling: "each" if every dimension was divided by its own standard deviation, "shared" if all by the same.
        penalty: The coefficient of the L2 penalty.
    """

    scaling: str
    penalty: float


def compute_balanced_weights(labels: Tensor) -> Tensor:
    """Return a weight per image, such that the weights of each class in `labels` sum to 1."""
    return 1 / torch.bincount(labels)[labels]


def select_probe(probes: Iterable[Probe], validation_features: Tensor, validation_labels: Tensor) -> Probe:
    """Return the probe with the highest mean class accuracy on validation. Ties go to the higher penalty."""

    def compute_sort_key(probe: Probe) -> tuple[float, float]:
        return compute_mean_class_accuracy(probe.predict(validation_features), validation_labels), probe.penalty

    return max(probes, key=compute_sort_key)


def fit_probe_grid(features: Tensor, labels: Tensor) -> Iterator[Probe]:
    """Yield a Probe, on the CPU, for each scaling and each of PENALTIES. Fitting uses a GPU if there is one.

    Args:
        features: Shape (image_count, feature_dim).
        labels: Class indices, shape (image_count,).
    """
    class_count = int(labels.max()) + 1
    features = features.to(get_default_device())
    labels = labels.to(get_default_device())
    inputs = torch.empty_like(features)  # the only copy of the features
    std, mean = torch.std_mean(features, dim=0, correction=0)
    shared_std = std.square().mean().sqrt().clamp(min=1e-12)
    # Standardizing each dimension usually helps a backbone's features, but it amplifies nearly constant pixels.
    scales = {"each": std.clamp(min=1e-3 * shared_std), "shared": shared_std}
    for scaling, scale in scales.items():
        torch.sub(features, mean, out=inputs).div_(scale)
        variances, principal_axes = _rotate_to_principal_axes_(inputs)
        weight = features.new_zeros(class_count, features.shape[1])
        bias = features.new_zeros(class_count)
        for penalty in PENALTIES:  # each fit is warm-started from the previous one
            weight, bias = _fit_logistic_regression(inputs, labels, variances, penalty, weight, bias)
            raw_weight = weight @ principal_axes.T / scale
            raw_bias = bias - raw_weight @ mean
            yield Probe(raw_weight.cpu(), raw_bias.cpu(), scaling, penalty)


def _rotate_to_principal_axes_(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate the centered `inputs` in place. Return the variance along each axis, and the axes as columns."""
    covariance = (inputs.T @ inputs).double() / len(inputs)  # (feature_dim, feature_dim)
    variances, principal_axes = torch.linalg.eigh(covariance)
    principal_axes = principal_axes.float()
    for tile in inputs.split(TILE_ROW_COUNT):
        tile.copy_(tile @ principal_axes)
    return variances.clamp(min=0).float(), principal_axes


def _fit_logistic_regression(
    inputs: Tensor, labels: Tensor, variances: Tensor, penalty: float, initial_weight: Tensor, initial_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Minimize mean cross-entropy + penalty / 2 * |weight|^2 with L-BFGS, and return the weight and the bias.

    `inputs` (image_count, feature_dim) must be rotated to their principal axes, whose variances are `variances`.
    """
    class_count, feature_dim = initial_weight.shape
    # A diagonal preconditioner: each column is scaled by its approximate curvature. It has the same optimum, and
    # L-BFGS needs far fewer iterations.
    curvature = 0.2 / class_count
    weight_scales = (curvature * variances + penalty).rsqrt()
    scales = torch.cat([weight_scales, weight_scales.new_tensor([curvature**-0.5])])  # (feature_dim + 1,)
    # (class_count, feature_dim + 1); the last column is the bias
    parameters = torch.cat([initial_weight / weight_scales, initial_bias[:, None] * curvature**0.5], dim=1)
    optimizer = torch.optim.LBFGS(
        [parameters], max_iter=MAX_ITERATIONS, history_size=10, tolerance_grad=1e-4, line_search_fn="strong_wolfe"
    )
    tile_row_count = max(1, TILE_ELEMENT_COUNT // class_count)
    tiles = list(zip(inputs.split(tile_row_count), labels[None].split(tile_row_count, dim=1), strict=True))

    def compute_loss_and_gradient() -> Tensor:
        weight, bias = (parameters * scales).split([feature_dim, 1], dim=1)
        loss = parameters.new_zeros(())
        gradient = torch.zeros_like(parameters)
        for tile, targets in tiles:  # (tile_row_count, feature_dim) and (1, tile_row_count)
            log_probabilities = torch.addmm(bias, weight, tile.T).log_softmax(dim=0)  # (class_count, tile_row_count)
            loss -= log_probabilities.gather(0, targets).sum()
            probabilities = log_probabilities.clamp_(min=-40).exp_()  # the clamp avoids slow subnormal numbers
            logit_gradients = probabilities.scatter_add_(0, targets, tile.new_full(targets.shape, -1))
            gradient[:, :-1].addmm_(logit_gradients, tile)
            gradient[:, -1] += logit_gradients.sum(dim=1)
        gradient /= len(inputs)
        gradient[:, :-1] += penalty * weight
        parameters.grad = gradient * scales
        return loss / len(inputs) + penalty / 2 * weight.square().sum()

    optimizer.step(compute_loss_and_gradient)
    solution = parameters * scales
    return solution[:, :-1], solution[:, -1]


def fit_lda(features: Tensor, labels: Tensor) -> LinearClassifier:
    """Fit LDA with Ledoit-Wolf shrinkage and a uniform class prior. It has a closed form and no hyperparameter.

    Args:
        features: Shape (image_count, feature_dim).
        labels: Class indices, shape (image_count,). Every class up to the highest must occur.
    """
    from sklearn.covariance import ledoit_wolf  # slow to import

    std = features.std(dim=0, correction=0).clamp(min=1e-6)
    inputs = (features / std).double()
    class_sizes = torch.bincount(labels)
    class_sums = inputs.new_zeros(len(class_sizes), inputs.shape[1]).index_add_(0, labels, inputs)
    class_means = class_sums / class_sizes[:, None]  # (class_count, feature_dim)
    residuals = inputs - class_means[labels]
    covariance = torch.from_numpy(ledoit_wolf(residuals.numpy(), assume_centered=True)[0])
    covariance = covariance + 1e-6 * torch.eye(len(covariance))
    centered_means = class_means - class_means.mean(dim=0)
    weight = torch.linalg.solve(covariance, centered_means, left=False)  # (class_count, feature_dim)
    bias = -(weight * (class_means - centered_means / 2)).sum(dim=1)
    return LinearClassifier((weight / std).float(), bias.float())
