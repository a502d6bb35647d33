"""Moves a task's weights to their device one at a time, so that a sharded model is never whole in memory."""

from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from dstrain.distributed.parallel_dims import ParallelDims
from dstrain.engine.layout import Layout
from dstrain.engine.partitions import Names, Replicated
from dstrain.engine.sharded_build import fill
from dstrain.errors import UserError
from dstrain.heap import return_freed_memory

FirstValues = dict[nn.Parameter, tuple[int, Tensor]]
"""For each parameter, the index of this rank's first element and its elements' initial values."""
_TRIM_BYTES = 2**27


def place(parameter: nn.Parameter, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
    fill(parameter)
    # DeepSpeed flattens weights, and refuses channels_last ones. Convolutions follow their inputs' layout anyway.
    # `contiguous()` would leave the strides of a 1×1 kernel as they are.
    dtype = dtype if parameter.is_floating_point() else parameter.dtype
    parameter.data = parameter.data.to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def place_part(module: nn.Module, layout: Layout, deepspeed_json: dict[str, Any]) -> FirstValues:
    """Moves a part's weights to the device in their working dtype. Under ZeRO-3 each is sharded at once.

    Returns this rank's trained weights as they were before rounding to half precision, for the master copies.
    """
    dtype, first_values, moved = layout.precision.weight_type, FirstValues(), 0
    first: Any = None
    for name, parameter in module.named_parameters():
        if layout.stage == 3 and not parameter.numel():
            raise UserError(f"{name} has no elements, which ZeRO-3 cannot gather. Leave it out, or use a lower stage.")
        if dtype != torch.float32 and parameter.requires_grad and not parameter.is_meta:
            fill(parameter)
            first_values[parameter] = (
                _own_share(parameter, layout.dims) if layout.stage == 3 else (0, parameter.data.flatten())
            )
        place(parameter, layout.device, dtype)
        moved += parameter.nbytes
        if layout.stage == 3 and first is None:
            deepspeed.zero.Init(nn.ParameterList([first := parameter]), config_dict_or_path=deepspeed_json, dtype=dtype)
        elif layout.stage == 3:
            first.convert_to_zero_parameters([parameter])
        if moved > _TRIM_BYTES:
            return_freed_memory()
            moved = 0
    return_freed_memory()
    return first_values


@torch.no_grad()
def refine_masters(partitions: Replicated, first_values: FirstValues, names: Names, dtype: torch.dtype) -> None:
    """Replaces the rounded values in the master copies by the exact initial values.

    Where this rank began with other values than rank 0, it keeps rank 0's rounded ones.
    """
    by_name = {names[parameter]: values for parameter, values in first_values.items()}
    for partition in partitions.opened(write=True) if by_name else []:
        for segment in partition.segments:
            if segment.name in by_name:
                rounded, (start, values) = partition.master.view(-1)[segment.place], by_name[segment.name]
                exact = values[segment.start - start :][: len(rounded)].to(rounded)
                rounded.copy_(exact.where(exact.to(dtype) == rounded, rounded))


def _own_share(parameter: nn.Parameter, dims: ParallelDims) -> tuple[int, Tensor]:
    length = -(-parameter.numel() // dims.data_size)
    return (start := dims.data_rank * length), parameter.data.flatten()[start : start + length].clone()
