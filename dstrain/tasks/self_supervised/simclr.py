"""SimCLR: each view against the other view of its image, and all other views of the global batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from einops import rearrange
from torch import Tensor, nn

from dstrain.config.schema import Count, Positive
from dstrain.data.images.views import ViewsBatch
from dstrain.data.reading import global_generators_kept
from dstrain.distributed.gather import gather
from dstrain.errors import UserError
from dstrain.tasks.base import Loss, Step
from dstrain.tasks.self_supervised.base import DEFAULT_KNN, Pretraining
from dstrain.tasks.self_supervised.knn import KnnSettings
from dstrain.tasks.self_supervised.losses import pair_loss, unit
from dstrain.tasks.self_supervised.necks import normalised_projection


class SimClr(Pretraining):
    """Trains a backbone by contrasting two views of each image.

    Every pass takes the whole global batch through the neck and the loss, with gradients for its own images only. The
    passes' gradients add up to the true one, and the neck's BatchNorm sees the global batch on any layout.

    Args:
        temperature: The cosines are divided by this.
        dimensions: The neck's output width.
        hidden: The width of the neck's hidden layer.
        knn: The settings of kNN accuracy.
    """

    sync_bn = True
    views = 2

    def __init__(
        self,
        model: nn.Module,
        temperature: Positive = 0.1,
        dimensions: Count = 128,
        hidden: Count = 2048,
        knn: KnnSettings = DEFAULT_KNN,
    ) -> None:
        super().__init__(model, knn)
        self.temperature, self.dimensions, self.hidden = temperature, dimensions, hidden

    def set_up(self, samples: int) -> None:
        self.neck = normalised_projection(self.width, self.hidden, self.dimensions)

    def before_update(self, micro_batches: Sequence[ViewsBatch], step: Step) -> None:
        step.kept["first"] = self.solver.dims.data_rank * len(micro_batches)
        if len(micro_batches) > 1:
            with _restoring_state(self.model, self.solver.device):
                own = [self.solver.infer(partial(self._pairs, batch)) for batch in micro_batches]
            step.kept["pairs"] = gather(torch.cat(own))

    def loss(self, batch: ViewsBatch, step: Step) -> Loss:
        own = self._pairs(batch)
        everyone = step.kept.get("pairs", own.detach())
        if "first" in step.kept:
            everyone = everyone if "pairs" in step.kept else gather(own)
            if len(everyone) < 2:
                raise UserError("dataloader.global_batch_size: SimCLR finds its negatives in the batch; 1 has none.")
        start = (step.kept.get("first", 0) + step.micro_batch) * len(own)
        passes, stop = len(everyone) // len(own), start + len(own)
        # The loss is divided by `passes`, as the neck gets its whole gradient in each. These images get theirs
        # only in this pass, so it is multiplied back.
        live = own.detach() + passes * (own - own.detach())
        features = rearrange(torch.cat([everyone[:start], live, everyone[stop:]]), "n view c -> (n view) c")
        return Loss(pair_loss(unit(self.neck(features)), self.temperature).sum() / passes)

    def _pairs(self, batch: ViewsBatch) -> Tensor:
        return rearrange(self.features(batch.images).float(), "(view n) c -> n view c", view=2)


@contextmanager
def _restoring_state(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Restores the random generators and the buffers afterwards.

    Forward passes that are then repeated draw the same dropout, and update BatchNorm's statistics only once.
    """
    before = [buffer.clone() for buffer in model.buffers()]
    with global_generators_kept(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    for buffer, values in zip(model.buffers(), before, strict=True):
        buffer.copy_(values)
