"""Moving a task's weights to where they are trained, one at a time, so that a sharded model is never whole."""

from typing import Any

import deepspeed
import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from dstrain.engine.heap import return_freed_memory
from dstrain.engine.sharded_build import fill

_TRIM_BYTES = 2**27


def place(parameter: nn.Parameter, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
    fill(parameter)
    # DeepSpeed flattens weights, and refuses channels_last ones. Convolutions follow their inputs' layout anyway.
    # `contiguous()` would leave the strides of a 1×1 kernel as they are.
    dtype = dtype if parameter.is_floating_point() else parameter.dtype
    parameter.data = parameter.data.to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def shard(module: nn.Module, device: torch.device, dtype: torch.dtype, deepspeed_json: dict[str, Any]) -> None:
    """Hand each parameter to ZeRO-3 as soon as it is whole."""
    first: Any
    first, *others = module.parameters()
    place(first, device, dtype)
    deepspeed.zero.Init(nn.ParameterList([first]), config_dict_or_path=deepspeed_json, dtype=dtype)
    moved = 0
    for parameter in others:
        place(parameter, device, dtype)
        moved += parameter.nbytes
        first.convert_to_zero_parameters([parameter])
        if moved > _TRIM_BYTES:
            return_freed_memory()
            moved = 0
    return_freed_memory()


def hide_gathering(zero: Any) -> None:
    """An activation budget records a pass's operators, and those of ZeRO-3's hooks are no part of the model."""

    def unrecorded(hook: Any) -> Any:
        def call(module: nn.Module) -> Any:
            with _disable_current_modes():
                return hook(module)

        return call

    for name in ("pre_sub_module_forward_function", "post_sub_module_forward_function"):
        setattr(zero.parameter_offload, name, unrecorded(getattr(zero.parameter_offload, name)))
