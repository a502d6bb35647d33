"""DeepCluster: before each epoch the images are clustered, and the clusters are that epoch's labels."""

import logging

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dstrain.config.schema import Count
from dstrain.data.images.views import Views, ViewsBatch
from dstrain.distributed import ranks
from dstrain.distributed.gather import scatter_to_all
from dstrain.errors import UserError
from dstrain.tasks.base import Loss, Step, WholeWeights
from dstrain.tasks.self_supervised.backbone import add_sobel_filter
from dstrain.tasks.self_supervised.base import DEFAULT_KNN, Pretraining
from dstrain.tasks.self_supervised.clustering import NO_CLUSTER, cluster_sizes, kmeans, whiten_
from dstrain.tasks.self_supervised.features import sweep_features
from dstrain.tasks.self_supervised.knn import KnnSettings
from dstrain.tasks.self_supervised.necks import cluster_head

log = logging.getLogger(__name__)


class DeepCluster(Pretraining):
    """Trains a backbone to predict the k-means clusters of its own features.

    Args:
        clusters: The number of clusters.
        pca_dimensions: The features are whitened to this length before they are clustered.
        kmeans_iterations: The most iterations of one clustering.
        sobel: Whether the model sees Sobel gradients instead of colours. It then needs 2 input channels.
        knn: The settings of kNN accuracy.
    """

    labels: Tensor

    def __init__(
        self,
        model: nn.Module,
        clusters: Count = 10_000,
        pca_dimensions: Count = 256,
        kmeans_iterations: Count = 20,
        sobel: bool = False,
        knn: KnnSettings = DEFAULT_KNN,
    ) -> None:
        super().__init__(model, knn)
        self.clusters, self.pca_dimensions, self.kmeans_iterations = clusters, pca_dimensions, kmeans_iterations
        if sobel:
            add_sobel_filter(model)

    def set_up(self, samples: int) -> None:
        if not 2 <= self.clusters <= samples:
            raise UserError(f"task.params.clusters is {self.clusters}, but {samples} samples allow 2 to {samples}.")
        self.head = cluster_head(self.width, self.clusters)
        self.register_buffer("labels", torch.full((samples,), NO_CLUSTER))

    def before_epoch(self, step: Step, weights: WholeWeights) -> None:
        solver = self.solver
        features, _, indices = sweep_features(solver, self.features, Views.plain(solver.train_set), self.width)
        points = whiten_(features, self.pca_dimensions)
        labels = kmeans(points, self.clusters, self.kmeans_iterations, step.random(), spread=True, tick=solver.tick)
        # A signal can interrupt the lines above. They change no state, so a resumed run just repeats them.
        scatter_to_all(self.labels, indices, labels - NO_CLUSTER).add_(NO_CLUSTER)
        fresh = cluster_head(self.width, self.clusters).requires_grad_(False)
        pairs = zip(self.head.parameters(), fresh.parameters(), strict=True)
        solver.set_weights({parameter: ranks.broadcast(values) for parameter, values in pairs}, forget=True)
        sizes = cluster_sizes(self.labels, self.clusters)
        log.info(f"Clustered for epoch {step.epoch + 1}: {int(sizes.min())} to {int(sizes.max())} images in a cluster.")

    def epoch_order(self, step: Step) -> np.ndarray:
        return equally_frequent(self.labels.cpu().numpy(), np.random.default_rng([step.seed, step.epoch, 1]))

    def loss(self, batch: ViewsBatch, step: Step) -> Loss:
        logits = self.head(self.features(batch.images)).float()
        return Loss(F.cross_entropy(logits, self.labels[batch.indices], reduction="sum", ignore_index=NO_CLUSTER))


def equally_frequent(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Draws an epoch in which all clusters are equally frequent. Small clusters repeat their members."""
    members = np.argsort(labels, kind="stable")[np.count_nonzero(labels == NO_CLUSTER) :]
    clusters = np.split(members, np.flatnonzero(np.diff(labels[members])) + 1)
    each = len(labels) // len(clusters) + 1
    drawn = np.concatenate([random.choice(own, each, replace=len(own) < each) for own in clusters])
    return random.permutation(drawn)[: len(labels)]
