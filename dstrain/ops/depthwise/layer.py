"""Puts the operator into the depth-wise layers of any model."""

from torch import nn

from dstrain.ops.depthwise.function import depthwise_conv2d
from dstrain.ops.rerouting import reroute

SMALLEST_KERNEL = 5


def accelerate_depthwise(model: nn.Module) -> list[str]:
    """Makes large depth-wise layers use `depthwise_conv2d`, in place, and returns the names of those it changed.

    Each layer keeps its class, parameters and hooks.
    """

    def suits(layer: nn.Conv2d) -> bool:
        return layer.groups == layer.in_channels == layer.out_channels and max(layer.kernel_size) >= SMALLEST_KERNEL

    return reroute(model, suits, depthwise_conv2d)
