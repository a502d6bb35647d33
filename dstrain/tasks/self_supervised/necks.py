"""The layers between a backbone's features and a loss. They are thrown away after pre-training."""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def projection(width: int, hidden: int | None, dimensions: int) -> nn.Sequential:
    """One linear layer, or two around a ReLU."""
    if hidden is None:
        return nn.Sequential(linear(width, dimensions))
    return nn.Sequential(linear(width, hidden), nn.ReLU(), linear(hidden, dimensions))


def normalised_projection(width: int, hidden: int, dimensions: int) -> nn.Sequential:
    """SimCLR's neck. It runs only in training, so its BatchNorms keep no running statistics."""
    return nn.Sequential(
        linear(width, hidden, bias=False),
        nn.BatchNorm1d(hidden, track_running_stats=False),
        nn.ReLU(),
        linear(hidden, dimensions, bias=False),
        nn.BatchNorm1d(dimensions, track_running_stats=False),
    )


def cluster_head(width: int, clusters: int) -> nn.Linear:
    head = nn.Linear(width, clusters)
    nn.init.normal_(head.weight, std=0.01)
    nn.init.zeros_(head.bias)
    return head


class _SharedBatchNorm(nn.SyncBatchNorm):
    """Marks a BatchNorm that the solver synchronises on any device. Without the solver it is an ordinary one."""

    forward = _BatchNorm.forward


class OdcNeck(nn.Module):
    def __init__(self, width: int, hidden: int, dimensions: int) -> None:
        super().__init__()
        self.first, self.second = linear(width, hidden), linear(hidden, dimensions)
        self.norm = _SharedBatchNorm(hidden, momentum=0.001, affine=False)

    def forward(self, features: Tensor, mask: Tensor | float = 1.0) -> Tensor:
        """The caller gives the dropout `mask`, so that it can depend on each sample's position in the run."""
        return self.second(self.norm(self.first(features)).relu() * mask).relu()
