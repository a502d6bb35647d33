"""Online deep clustering: labels and centroids follow a bank of features from update to update."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dstrain.config.schema import Count, Fraction
from dstrain.data.images.views import Views, ViewsBatch
from dstrain.distributed import ranks
from dstrain.distributed.gather import scatter_to_all
from dstrain.errors import UserError
from dstrain.tasks.base import Loss, Step, WholeWeights
from dstrain.tasks.self_supervised import memory
from dstrain.tasks.self_supervised.base import DEFAULT_KNN, Pretraining
from dstrain.tasks.self_supervised.clustering import NO_CLUSTER, cluster_sizes, cluster_sums, kmeans
from dstrain.tasks.self_supervised.features import sweep_features
from dstrain.tasks.self_supervised.knn import KnnSettings
from dstrain.tasks.self_supervised.losses import in_fp32, unit
from dstrain.tasks.self_supervised.necks import OdcNeck, cluster_head


class Odc(Pretraining):
    """Trains a backbone to predict clusters that are updated along with it.

    Args:
        clusters: The number of clusters.
        min_cluster_size: A smaller cluster is emptied, and then gets half of the largest.
        centroid_interval: The number of updates after which the centroids are recomputed.
        kmeans_iterations: The most iterations of the first clustering.
        momentum: The share of a bank row that is kept when its image is seen.
        dimensions: The width of the neck's output and of the bank.
        hidden: The width of the neck's hidden layer.
        dropout: The dropout rate of that layer.
        knn: The settings of kNN accuracy.
    """

    sync_bn = True
    sample_group = 2  # for the neck's BatchNorm
    bank: Tensor
    labels: Tensor
    centroids: Tensor
    sizes: Tensor

    def __init__(
        self,
        model: nn.Module,
        clusters: Count = 10_000,
        min_cluster_size: Count = 20,
        centroid_interval: Count = 10,
        kmeans_iterations: Count = 20,
        momentum: Fraction = 0.5,
        dimensions: Count = 256,
        hidden: Count = 512,
        dropout: Fraction = 0.5,
        knn: KnnSettings = DEFAULT_KNN,
    ) -> None:
        super().__init__(model, knn)
        if dropout == 1:
            raise UserError("params.dropout must be below 1.")
        self.clusters, self.min_cluster_size, self.momentum = clusters, min_cluster_size, momentum
        self.centroid_interval, self.kmeans_iterations = centroid_interval, kmeans_iterations
        self.dimensions, self.hidden, self.dropout = dimensions, hidden, dropout

    def set_up(self, samples: int) -> None:
        if not 2 <= self.clusters <= (most := samples // self.min_cluster_size):
            raise UserError(
                f"task.params.clusters is {self.clusters}, but it must be at least 2, and {samples} samples fill only "
                f"{most} clusters of min_cluster_size {self.min_cluster_size}."
            )
        self.neck = OdcNeck(self.width, self.hidden, self.dimensions)
        self.head = cluster_head(self.dimensions, self.clusters)
        self.register_buffer("bank", torch.zeros(samples, self.dimensions))
        self.register_buffer("labels", torch.full((samples,), NO_CLUSTER))
        self.register_buffer("centroids", torch.zeros(self.clusters, self.dimensions))
        self.register_buffer("sizes", torch.zeros(self.clusters, dtype=torch.int64))

    def before_epoch(self, step: Step, weights: WholeWeights) -> None:
        if step.index > 0:
            return
        solver, random, views = self.solver, step.random(), Views.plain(self.solver.train_set)
        points, _, indices = sweep_features(solver, lambda x: unit(self.neck(self.features(x))), views, self.dimensions)
        labels = kmeans(points, self.clusters, self.kmeans_iterations, random, spread=True, tick=solver.tick)
        scatter_to_all(self.bank, indices, points)
        scatter_to_all(self.labels, indices, labels - NO_CLUSTER).add_(NO_CLUSTER)
        self._update_clusters(random, recentre=True)

    def epoch_order(self, step: Step) -> np.ndarray:
        return np.random.default_rng([step.seed, step.epoch, 1]).integers(len(self.labels), size=len(self.labels))

    def counts(self, batch: ViewsBatch) -> dict[str, float]:
        return {"weight": float(self._weights(self.labels[batch.indices]).sum())}

    def loss(self, batch: ViewsBatch, step: Step) -> Loss:
        features = self.neck(self.features(batch.images), self._dropout_mask(batch))
        labels = self.labels[batch.indices]
        losses = F.cross_entropy(self.head(features).float(), labels, reduction="none", ignore_index=NO_CLUSTER)
        rows = memory.blended(self.bank[batch.indices], features, self.momentum)
        relabelled, weights = _most_similar(rows, self.centroids), self._weights(labels)
        memory.note(step, batch.indices, rows, relabelled)
        return Loss((losses * weights).sum(), "weight", {"changed": ((relabelled != labels) * weights).sum()})

    def after_update(self, step: Step, weights: WholeWeights) -> None:
        indices, rows, labels = memory.notes_of_all_ranks(step)
        memory.write_rows(self.bank, indices, rows)
        memory.write_rows(self.labels, indices, labels)
        self._update_clusters(step.random(), recentre=(step.index + 1) % self.centroid_interval == 0)

    def _weights(self, labels: Tensor) -> Tensor:
        return (self.sizes[labels] + 1e-5).rsqrt() * (labels != NO_CLUSTER)

    def _dropout_mask(self, batch: ViewsBatch) -> Tensor:
        mask = self.bank.new_empty(len(batch.seeds), self.hidden)
        for row, generator in zip(mask, memory.generators(batch.seeds, mask.device), strict=True):
            row.bernoulli_(1 - self.dropout, generator=generator)
        return mask / (1 - self.dropout)

    def _update_clusters(self, random: np.random.Generator, recentre: bool) -> None:
        """Recounts the clusters, recomputes the centroids if asked, and refills small clusters.

        A GPU's sums may differ between ranks in the last bit, so rank 0's results are broadcast.
        """
        self.sizes.copy_(cluster_sizes(self.labels, self.clusters))
        if recentre:
            means = cluster_sums(self.bank, self.labels, self.clusters) / self.sizes[:, None]
            ranks.broadcast(self.centroids.copy_(means.where(self.sizes[:, None] > 0, self.centroids)))
        small = self.sizes < self.min_cluster_size
        if small.any() and not small.all():
            refill_small_clusters(self.bank, self.labels, self.centroids, small, random)
            ranks.broadcast(self.centroids)
            self.sizes.copy_(cluster_sizes(ranks.broadcast(self.labels), self.clusters))


@in_fp32
def _most_similar(rows: Tensor, centroids: Tensor) -> Tensor:
    return torch.cat([(piece @ centroids.T).argmax(1) for piece in rows.split(4096)])


def refill_small_clusters(
    bank: Tensor, labels: Tensor, centroids: Tensor, small: Tensor, random: np.random.Generator
) -> None:
    """Moves the members of `small` clusters to the others, and gives each emptied one half of the largest cluster."""
    moving, remaining = small[labels] & (labels != NO_CLUSTER), (~small).nonzero()[:, 0]
    labels[moving] = remaining[_most_similar(bank[moving], centroids[remaining])]
    sizes = cluster_sizes(labels, len(centroids))
    for empty in small.nonzero()[:, 0].tolist():
        largest = int(sizes.argmax())
        members = (labels == largest).nonzero()[:, 0]
        if len(members) < 2:
            return
        leaving = kmeans(bank[members], 2, 10, random, spread=False).bool()
        if leaving.all() or not leaving.any():
            leaving = torch.from_numpy(random.permutation(len(members)) % 2 == 1).to(bank.device)
        labels[members[leaving]] = empty
        for cluster, half in ((largest, members[~leaving]), (empty, members[leaving])):
            centroids[cluster], sizes[cluster] = bank[half].mean(0), len(half)
