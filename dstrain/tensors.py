"""Small helpers for tensors and parameters."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from dstrain.errors import UserError


def named_tensors(task: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the state dict with tied tensors only under their first name, and a map from each alias to that name."""
    first_names: dict[Tensor, str] = {}
    aliases = {}
    for name, tensor in task.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            raise UserError(f"The state dict's {name} is a {type(tensor).__name__}. Keep such state in a buffer.")
        if first_names.setdefault(tensor, name) != name:
            aliases[name] = first_names[tensor]
    return {name: tensor for tensor, name in first_names.items()}, aliases


def product_type(factor: Tensor) -> torch.dtype:
    """Returns the dtype that autocast would give a matrix product with `factor`. Custom operators cast to it."""
    device = factor.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else factor.dtype


def put_values(tensor: Tensor, values: Tensor) -> None:
    """Replaces a tensor's storage while keeping the object, so that tied layers see `values` too."""
    if tensor.is_meta == values.is_meta:
        tensor.data = values
        return
    other = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    other.__dict__.update(tensor.__dict__)
    torch.utils.swap_tensors(tensor, other)


def parameters_on_meta() -> Any:
    """A context in which new parameters go to the meta device. Buffers stay real: many are computed, not loaded."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    return register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
