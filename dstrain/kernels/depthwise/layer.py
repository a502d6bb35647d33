"""Puts the fast operators into the depth-wise layers of any model. Each layer keeps its class, parameters and hooks."""

from functools import partial

from torch import nn

from dstrain.kernels.depthwise.function import depthwise_conv2d
from dstrain.kernels.depthwise.strided import strided_conv2d

SMALLEST_KERNEL = 5


def accelerate_depthwise(model: nn.Module) -> list[str]:
    """Makes large depth-wise layers use `depthwise_conv2d`, in place, and returns the names of those it changed."""
    changed = []
    for name, layer in _depthwise_layers(model).items():
        if layer.stride == (1, 1) and max(layer.kernel_size) >= SMALLEST_KERNEL:
            vars(layer)["_conv_forward"] = depthwise_conv2d
            changed.append(name)
    return changed


def accelerate_strided(model: nn.Module) -> list[str]:
    """Does the same for strided depth-wise layers, with `strided_conv2d`."""
    strided = {name: layer for name, layer in _depthwise_layers(model).items() if layer.stride != (1, 1)}
    for layer in strided.values():
        vars(layer)["_conv_forward"] = partial(strided_conv2d, layer.stride)
    return list(strided)


def _depthwise_layers(model: nn.Module) -> dict[str, nn.Conv2d]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d) and _suits(layer)}


def _suits(layer: nn.Conv2d) -> bool:
    """Whether it is an ordinary depth-wise layer that is padded by its kernel's radius."""
    has_own_forward = any(
        name in vars(layer) or getattr(type(layer), name) is not getattr(nn.Conv2d, name)
        for name in ("forward", "_conv_forward")
    )
    return (
        not has_own_forward
        and layer.groups == layer.in_channels == layer.out_channels
        and all(size % 2 == 1 for size in layer.kernel_size)
        and layer.dilation == (1, 1)
        and layer.padding_mode == "zeros"
        and layer.padding in ("same", tuple(size // 2 for size in layer.kernel_size))
    )
