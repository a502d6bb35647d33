"""NPID: each image against its own row of a memory bank, and randomly drawn other rows."""

import torch
from torch import Tensor, nn

from dstrain.config.schema import Count, Fraction, Positive
from dstrain.data.images.views import ViewsBatch
from dstrain.tasks.base import Loss, Step, WholeWeights
from dstrain.tasks.self_supervised import memory
from dstrain.tasks.self_supervised.base import DEFAULT_KNN, Pretraining
from dstrain.tasks.self_supervised.knn import KnnSettings
from dstrain.tasks.self_supervised.losses import bank_loss, unit
from dstrain.tasks.self_supervised.necks import projection


class Npid(Pretraining):
    """Trains a backbone by non-parametric instance discrimination.

    Args:
        temperature: The cosines are divided by this.
        negatives: The number of bank rows that are drawn for each image.
        exclude_self: Whether an image's own row is never drawn as a negative.
        momentum: The share of a bank row that is kept when its image is seen.
        dimensions: The width of the neck's output and of the bank.
        knn: The settings of kNN accuracy.
    """

    sync_bn = True
    bank: Tensor

    def __init__(
        self,
        model: nn.Module,
        temperature: Positive = 0.07,
        negatives: Count = 65_536,
        exclude_self: bool = False,
        momentum: Fraction = 0.5,
        dimensions: Count = 128,
        knn: KnnSettings = DEFAULT_KNN,
    ) -> None:
        super().__init__(model, knn)
        self.temperature, self.momentum, self.dimensions = temperature, momentum, dimensions
        self.negatives, self.exclude_self = negatives, exclude_self

    def set_up(self, samples: int) -> None:
        self.neck = projection(self.width, None, self.dimensions)
        self.register_buffer("bank", memory.random_rows(samples, self.dimensions))

    def loss(self, batch: ViewsBatch, step: Step) -> Loss:
        queries = unit(self.neck(self.features(batch.images)))
        memory.note(step, batch.indices, memory.blended(self.bank[batch.indices], queries, self.momentum))
        return Loss(bank_loss(queries, batch.indices, self.draw_negatives(batch), self.bank, self.temperature).sum())

    def draw_negatives(self, batch: ViewsBatch) -> Tensor:
        drawn = batch.indices.new_empty(len(batch.indices), self.negatives)
        skipping = self.exclude_self and len(self.bank) > 1
        for row, generator in zip(drawn, memory.generators(batch.seeds, drawn.device), strict=True):
            row.random_(len(self.bank) - skipping, generator=generator)
        return torch.add(drawn, drawn >= batch.indices[:, None], out=drawn) if skipping else drawn

    def after_update(self, step: Step, weights: WholeWeights) -> None:
        memory.write_rows(self.bank, *memory.notes_of_all_ranks(step))
