"""Where each named parameter's fp32 master copy lies on this rank, on every ZeRO stage.

DeepSpeed's public accessors gather whole tensors on all ranks, and swap a whole group in for each one. These views
need no communication, which is what makes saving, EMA and layer-wise norms cheap.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from dstrain.distributed import ranks
from dstrain.distributed.gather import gather

Names = dict[torch.nn.Parameter, str]


@dataclass(frozen=True)
class Segment:
    """This rank's piece of a parameter: the elements from `start` on, which lie at `place` in a partition.

    It is empty if other ranks hold the whole parameter.
    """

    name: str
    shape: tuple[int, ...]
    start: int
    place: slice


@dataclass(frozen=True)
class Partition:
    """One tensor of fp32 master weights, with the pieces of parameters that it holds."""

    master: torch.Tensor
    """The tensor that the optimizer updates."""
    segments: list[Segment]


def whole_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def gather_shards(share: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Gathers a whole tensor from the ranks' equal, padded shards."""
    return gather(share)[: shape.numel()].view(shape)


class Replicated:
    """Stage 0: every rank has each master copy whole. In fp32 that is the parameter itself."""

    sharded = False

    def __init__(self, zero: Any, names: Names) -> None:
        """`zero` is DeepSpeed's optimizer or, on stage 0, the master copy of each trained parameter."""
        self.zero = zero
        self.all = self._find(names)

    def _find(self, names: Names) -> list[Partition]:
        return [Partition(m, [Segment(names[p], whole_shape(p), 0, slice(0, p.numel()))]) for p, m in self.zero.items()]

    def opened(self, write: bool) -> Iterator[Partition]:
        """Yields each partition while it is in memory. With `write`, changes then reach the model's weights."""
        yield from self.all
        if write:
            self.refresh_working_copies()

    @torch.no_grad()
    def refresh_working_copies(self) -> None:
        if copies := {parameter: master for parameter, master in self.zero.items() if master is not parameter}:
            torch._foreach_copy_([parameter.data for parameter in copies], list(copies.values()))


class FlatGroups(Replicated):
    """Stages 1 and 2: each group is flattened, and each rank owns one slice of it."""

    sharded = True

    def _find(self, names: Names) -> list[Partition]:
        partitions = []
        for index, master in enumerate(self.zero.single_partition_of_fp32_groups):
            first, segments = ranks.rank() * len(master), []
            parameters = self.zero.round_robin_bit16_groups[index]
            for p, offset in zip(parameters, self.zero.round_robin_bit16_offsets[index], strict=True):
                low, high = (min(max(edge - first, 0), len(master)) for edge in (offset, offset + p.numel()))
                segments.append(Segment(names[p], whole_shape(p), max(first - offset, 0), slice(low, high)))
            partitions.append(Partition(master, segments))
        return partitions

    def opened(self, write: bool) -> Iterator[Partition]:
        yield from self.all
        if write:
            # DeepSpeed's update_lp_params does the same by an all-gather, for which gloo takes a copy of the model.
            for partition, shares in zip(self.all, self.zero.parallel_partitioned_bit16_groups, strict=True):
                shares[ranks.rank()].data.copy_(partition.master.data)
                for owner, share in enumerate(shares):
                    ranks.broadcast(share.data, owner)


class SplitParameters(Replicated):
    """Stage 3: each parameter is padded and split evenly, and a rank's shares lie end to end, perhaps on NVMe."""

    sharded = True

    def _find(self, names: Names) -> list[Partition]:
        partitions = []
        for master, parameters in zip(self.zero.fp32_partitioned_groups_flat, self.zero.fp16_groups, strict=True):
            offset, segments = 0, []
            for p in parameters:
                start = ranks.rank() * p.partition_numel()
                owned = min(max(p.ds_numel - start, 0), p.partition_numel())
                segments.append(Segment(names[p], whole_shape(p), start, slice(offset, offset + owned)))
                offset += p.partition_numel()
            partitions.append(Partition(master, segments))
        return partitions

    def opened(self, write: bool) -> Iterator[Partition]:
        zero = self.zero
        if write:
            zero._partition_all_parameters()  # gathered copies would go stale
        for index, partition in enumerate(self.all):
            if swapped := zero._swappable_optimizer_subgroup(index):
                zero._optimizer_states_and_gradient_swap_in(index)
            yield partition
            if write:
                with torch.no_grad():
                    zero._reassign_or_swap_out_partitioned_parameters(index)
            if swapped:
                (zero._optimizer_states_and_gradient_swap_out if write else zero._release_swap_buffers)(index)
        if write:
            zero.invalidate_secondary_tensor()
