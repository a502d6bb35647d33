"""MoCo v1 and v2: each image's query against its key from a momentum encoder, and a queue of earlier keys."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from dstrain.config.schema import Count, Fraction, Positive
from dstrain.data.images.views import ViewsBatch
from dstrain.distributed.gather import gather
from dstrain.kernels.batch_norm import batch_norms
from dstrain.tasks.base import MAIN, Loss, Step, WholeWeights
from dstrain.tasks.self_supervised.backbone import pooled
from dstrain.tasks.self_supervised.base import DEFAULT_KNN, Pretraining
from dstrain.tasks.self_supervised.knn import KnnSettings
from dstrain.tasks.self_supervised.losses import queue_loss, unit
from dstrain.tasks.self_supervised.memory import random_rows
from dstrain.tasks.self_supervised.necks import projection

_TEMPERATURES = {1: 0.07, 2: 0.2}


class Moco(Pretraining):
    """Trains a backbone by momentum contrast.

    Args:
        version: 1 has a linear neck, and 2 one with a hidden layer.
        temperature: By default 0.07 in version 1, and 0.2 in version 2.
        queue_size: The number of earlier keys that serve as negatives.
        momentum: The share of its weights that the key encoder keeps in each update.
        dimensions: The neck's output width.
        hidden: The width of the neck's hidden layer.
        bn_groups: BatchNorm normalises the global batch in at least this many groups, among which keys are shuffled.
        knn: The settings of kNN accuracy.
    """

    views = 2
    queue: Tensor
    position: Tensor

    def __init__(
        self,
        model: nn.Module,
        version: Literal[1, 2] = 2,
        temperature: Positive | None = None,
        queue_size: Count = 65_536,
        momentum: Fraction = 0.999,
        dimensions: Count = 128,
        hidden: Count = 2048,
        bn_groups: Count = 8,
        knn: KnnSettings = DEFAULT_KNN,
    ) -> None:
        super().__init__(model, knn)
        self.temperature, self.momentum = temperature or _TEMPERATURES[version], momentum
        self.queue_size, self.dimensions, self.hidden = queue_size, dimensions, hidden if version == 2 else None
        self.bn_groups = bn_groups if batch_norms(model) else 1
        self.sample_group = 2 if batch_norms(model) else 1

    def set_up(self, samples: int) -> None:
        self.neck = projection(self.width, self.hidden, self.dimensions)
        self.key = copy.deepcopy(self.parts()[MAIN]).requires_grad_(False)
        self.register_buffer("queue", random_rows(self.queue_size, self.dimensions))
        self.register_buffer("position", torch.tensor(0))

    def before_epoch(self, step: Step, weights: WholeWeights) -> None:
        if step.index == 0:  # the query encoder may have been loaded since it was copied
            self._update_key_encoder(weights, share=1)
            for name, buffer in self.parts()[MAIN].named_buffers():
                self.key.get_buffer(name).copy_(buffer)

    def before_update(self, micro_batches: Sequence[ViewsBatch], step: Step) -> None:
        """Computes the keys of the global batch.

        They are shuffled among BatchNorm's groups, or the statistics would reveal which key belongs to a query.
        """
        for own, leading in zip(batch_norms(self.key), batch_norms(self.parts()[MAIN]), strict=True):
            own.train(leading.training)  # a frozen one keeps its statistics in both encoders
        images = torch.cat([batch.images.chunk(2)[1] for batch in micro_batches])
        dims = self.solver.dims
        total = len(images) * dims.data_size
        sharing = dims.data_size if self.solver.sync_bn else 1
        group = max(total // (self.bn_groups * sharing), self.sample_group)
        step.kept["group"] = group = min(group, len(images) // len(micro_batches))
        order = torch.arange(total, device=images.device)
        if self.bn_groups > 1:
            order = torch.from_numpy(step.random().permutation(total)).to(images.device, non_blocking=True)
            images = _rows_of_all_ranks(images, order.chunk(dims.data_size)[dims.data_rank])
        keys = gather(self.solver.infer(partial(_embed, self.key, images, group)))[order.argsort()]
        step.kept["all_keys"] = keys
        step.kept["keys"] = keys.chunk(dims.data_size)[dims.data_rank].chunk(len(micro_batches))

    def loss(self, batch: ViewsBatch, step: Step) -> Loss:
        first, second = batch.images.chunk(2)
        group = step.kept.get("group", len(first))
        keys = step.kept["keys"][step.micro_batch] if "keys" in step.kept else _embed(self.key, second, group)
        return Loss(queue_loss(_embed(self, first, group), keys, self.queue, self.temperature).sum())

    def after_update(self, step: Step, weights: WholeWeights) -> None:
        self._update_key_encoder(weights, share=1 - self.momentum)
        keys = step.kept["all_keys"][-self.queue_size :]
        self.queue[(self.position + torch.arange(len(keys), device=keys.device)) % self.queue_size] = keys
        self.position.add_(len(keys)).remainder_(self.queue_size)

    def _update_key_encoder(self, weights: WholeWeights, share: float) -> None:
        own = dict(self.key.named_parameters())
        for name, weight in weights(self.parts()[MAIN]):
            own[name].lerp_(weight, share)


def _embed(encoder: nn.Module, images: Tensor, group: int) -> Tensor:
    model, neck = encoder.get_submodule("model"), encoder.get_submodule("neck")
    return unit(neck(torch.cat([pooled(model(part)) for part in images.tensor_split(len(images) // group)])))


def _rows_of_all_ranks(images: Tensor, rows: Tensor) -> Tensor:
    """Gathers all ranks' images and returns the given rows, keeping a channels-last layout."""
    if images.ndim == 4 and images.is_contiguous(memory_format=torch.channels_last):
        return gather(images.movedim(1, -1))[rows].movedim(-1, 1)
    return gather(images)[rows]
