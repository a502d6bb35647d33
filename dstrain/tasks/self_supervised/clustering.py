"""PCA and k-means on any device, in chunks, over points that may be divided among the ranks."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.distributed import ranks
from dstrain.distributed.gather import own_run

NO_CLUSTER = -1
# Whitening would blow up the rounding noise of directions without variance.
_LEAST_VARIANCE_SHARE = 1e-5
_CHUNK_VALUES = {"cpu": 2**22, "cuda": 2**27}

Tick = Callable[[], None]


def _chunks(points: Tensor, width: int) -> Iterator[slice]:
    rows = max(_CHUNK_VALUES["cpu" if points.is_cpu else "cuda"] // width, 1)
    return (slice(start, start + rows) for start in range(0, len(points), rows))


def whiten_(points: Tensor, dimensions: int) -> Tensor:
    """Returns the whitened principal components of all ranks' points, at unit length. It overwrites `points`."""
    count, width = points.shape
    mean = (ranks.all_sum(points.sum(0).double()) / own_run(count)[1]).float()
    scatter = points.new_zeros(width, width, dtype=torch.float64)
    for chunk in _chunks(points, width):
        centred = points[chunk] - mean
        scatter += centred.T @ centred
    variances, axes = (part[..., -dimensions:] for part in torch.linalg.eigh(ranks.all_sum(scatter)))
    floor = variances[-1] * _LEAST_VARIANCE_SHARE + torch.finfo(torch.float32).tiny
    projection = ranks.broadcast((axes / (variances.clamp(min=0) + floor).sqrt()).float().contiguous())
    reduced = points.view(-1)[: count * len(variances)].view(count, len(variances))
    for chunk in _chunks(points, width):  # a row is written no later in memory than it was read
        reduced[chunk] = F.normalize((points[chunk] - mean) @ projection)
    return reduced


def nearest(points: Tensor, centroids: Tensor) -> Tensor:
    """Returns the index of each point's nearest centroid."""
    offsets = centroids.square().sum(1) / -2
    labels = points.new_empty(len(points), dtype=torch.int64)
    for chunk in _chunks(points, len(centroids)):
        scores = torch.addmm(offsets, points[chunk], centroids.T)
        # NumPy's is vectorised, and several times as fast.
        labels[chunk] = torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)
    return labels


def cluster_sizes(labels: Tensor, count: int) -> Tensor:
    return (labels - NO_CLUSTER).bincount(minlength=count + 1)[1:]


def cluster_sums(points: Tensor, labels: Tensor, count: int) -> Tensor:
    return points.new_zeros(count + 1, points.shape[1]).index_add_(0, labels - NO_CLUSTER, points)[1:]


def kmeans(
    points: Tensor, count: int, iterations: int, random: np.random.Generator, *, spread: bool, tick: Tick = lambda: None
) -> Tensor:
    """Returns each point's cluster, by Lloyd's algorithm from `count` random points.

    With `spread`, each rank holds a contiguous range of the points, and `random` must be the same on all ranks.
    """
    first, total = own_run(len(points)) if spread else (0, len(points))
    summed = ranks.all_sum if spread else lambda own: own
    starts = torch.from_numpy(random.choice(total, count, replace=count > total)).to(points.device) - first
    own = (starts >= 0) & (starts < len(points))
    centroids = points.new_zeros(count, points.shape[1])
    centroids[own] = points[starts[own]]
    labels = nearest(points, summed(centroids))
    for _ in range(iterations):
        tick()
        sizes = summed(cluster_sizes(labels, count))[:, None]
        centroids = (summed(cluster_sums(points, labels, count)) / sizes).where(sizes > 0, centroids)
        earlier, labels = labels, nearest(points, centroids)
        if not summed((labels != earlier).sum()):
            break
    return labels
