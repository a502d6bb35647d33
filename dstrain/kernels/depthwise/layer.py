"""Puts the operator into the depth-wise layers of any model."""

from torch import nn

from dstrain.kernels.depthwise.function import depthwise_conv2d

SMALLEST_KERNEL = 5


def accelerate_depthwise(model: nn.Module) -> list[str]:
    """Makes large depth-wise layers use `depthwise_conv2d`, in place, and returns the names of those it changed.

    Each layer keeps its class, parameters and hooks.
    """
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d) and _suits(layer)}
    for layer in layers.values():
        vars(layer)["_conv_forward"] = depthwise_conv2d
    return list(layers)


def _suits(layer: nn.Conv2d) -> bool:
    """Whether it is an ordinary depth-wise layer with a large kernel, whose output has the size of its input."""
    has_own_forward = any(
        name in vars(layer) or getattr(type(layer), name) is not getattr(nn.Conv2d, name)
        for name in ("forward", "_conv_forward")
    )
    return (
        not has_own_forward
        and layer.groups == layer.in_channels == layer.out_channels
        and max(layer.kernel_size) >= SMALLEST_KERNEL
        and all(size % 2 == 1 for size in layer.kernel_size)
        and layer.stride == layer.dilation == (1, 1)
        and layer.padding_mode == "zeros"
        and layer.padding in ("same", tuple(size // 2 for size in layer.kernel_size))
    )
