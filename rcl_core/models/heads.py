"""The MLP that serves as projector and predictor."""

from itertools import pairwise

from torch import nn


class MlpHead(nn.Sequential):
    """Maps (N, dims[0]) to (N, dims[-1]) with linear layers that have no bias.

    BatchNorm and ReLU follow each hidden layer, and BatchNorm without affine parameters follows the last. A head runs
    only in training and on the whole window, so it keeps no running statistics.
    """

    def __init__(self, *dims: int) -> None:
        *hidden_shapes, output_shape = pairwise(dims)
        layers: list[nn.Module] = []
        for input_dim, output_dim in hidden_shapes:
            layers.append(nn.Linear(input_dim, output_dim, bias=False))
            layers.append(nn.BatchNorm1d(output_dim, track_running_stats=False))
            layers.append(nn.ReLU(inplace=True))
        layers.append(nn.Linear(*output_shape, bias=False))
        layers.append(nn.BatchNorm1d(dims[-1], affine=False, track_running_stats=False))
        super().__init__(*layers)
