"""Calibrating and evaluating subnets, on plain copies that leave the supernet and its statistics alone."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from torch import Tensor
from xxhash import xxh3_64

from dstrain.data.reading import require_enough_readable
from dstrain.distributed import ranks
from dstrain.errors import UserError
from dstrain.kernels.batch_norm import averaging_statistics, batch_norms
from dstrain.models.supernet.design import Design
from dstrain.models.supernet.elastic import Supernet
from dstrain.tasks.classification import Batch, scores, unpack
from dstrain.tasks.services import Services
from dstrain.tasks.supernet.batches import CachedBatches, calibration_batches, validation_batches
from dstrain.tasks.supernet.group import Group
from dstrain.tasks.supernet.settings import Calibration

State = dict[str, Tensor]


class SubnetEvaluator:
    """Calibrates the BatchNorm statistics of subnets, and evaluates them.

    All ranks must make the same calls, but each may give its own subnets.
    """

    def __init__(self, supernet: Supernet, solver: Services, calibration: Calibration, memory: int) -> None:
        self._supernet, self._solver, self._settings, self._memory = supernet, solver, calibration, memory
        self._calibration = calibration_batches(solver, calibration, memory) if calibration.samples else None

    def gather_state(self) -> State:
        """Returns a full copy of the weights and statistics, from which a rank can run subnets by itself."""
        weights = {name: weight.clone() for name, weight in self._solver.weights(self._supernet)}
        return weights | dict(self._supernet.named_buffers())

    def calibrated(self, designs: Sequence[Design], state: State) -> Group:
        """Extracts the subnets from `state`, and sets their BatchNorm statistics from the calibration images."""
        group = Group([self._supernet.extract(design, state) for design in designs])
        with averaging_statistics([norm for network in group.networks for norm in batch_norms(network)]) as weigh:
            for batch in self._calibration or []:
                if batch is not None and len(images := unpack(batch)[0]) > 1:  # one image may have no variance
                    weigh(len(images))
                    self._solver.infer(partial(group.logits, images))
        return group

    def measure_each(self, group: Group) -> list[dict[str, float]]:
        """Returns the metrics of this rank's own subnets, on the whole validation set."""
        sums = [Counter[str]() for _ in group.networks]
        for batch in self._validation:
            if batch is not None:
                for total, found in zip(sums, self._solver.infer(partial(scores_of, group, batch)), strict=True):
                    total.update(found)
        return [_means(total) for total in sums]

    def measure_together(self, group: Group) -> dict[str, float]:
        """Returns the metrics of one subnet that all ranks have, dividing the samples among them."""
        self.require_validation()
        total = Counter[str](count=0, loss=0, top1=0, top5=0)
        for (found,) in self._solver.sweep(partial(scores_of, group), self._solver.val_set):
            total.update(found)
        sums = ranks.sum_numbers({name: float(value) for name, value in total.items()})
        share, count = self._solver.config.dataloader.max_unreadable_share, len(self._solver.val_set)
        unreadable = count - round(sums["count"])
        require_enough_readable("val", unreadable, count, share, "--evaluate names them.")
        return _means(sums) | ({"unreadable": unreadable} if unreadable else {})

    def calibration_facts(self) -> dict[str, Any] | None:
        if self._calibration is None:
            return None
        return self._calibration.facts() | self._settings.model_dump() | {"seed": self._solver.seed}

    def validation_facts(self) -> dict[str, Any]:
        self.require_validation()
        return validation_batches(self._solver, self._settings.batch_size, 0).facts()

    def require_validation(self) -> None:
        if self._solver.val_set is None or not len(self._solver.val_set):
            raise UserError("dataloader.val: is required to evaluate subnets.")

    @cached_property
    def _validation(self) -> CachedBatches:
        """The validation batches, cached in the memory that calibration has left."""
        free = self._calibration.free if self._calibration else self._memory
        return validation_batches(self._solver, self._settings.batch_size, free)


def scores_of(group: Group, batch: Batch) -> list[dict[str, Tensor | float]]:
    return [scores(logits, batch) for logits in group.logits(unpack(batch)[0])]


def digest_of(state: State) -> str:
    digest = xxh3_64()
    for name in sorted(state):
        digest.update(state[name].cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()


def _means(sums: Any) -> dict[str, float]:
    count = round(float(sums["count"]))
    return {name: float(sums[name]) / count for name in ("top1", "top5", "loss")} | {"count": count}
