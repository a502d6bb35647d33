"""Puts the operator into the depth-wise layers of any model."""

from functools import partial

from torch import nn

from dstrain.ops.depthwise.function import depthwise_conv2d
from dstrain.ops.depthwise.strided import strided_conv2d
from dstrain.ops.rerouting import Convolve, reroute

SMALLEST_KERNEL = 5


def accelerate_depthwise(model: nn.Module) -> list[str]:
    """Makes large depth-wise layers use `depthwise_conv2d`, in place, and returns the names of those it changed.

    Each layer keeps its class, parameters and hooks.
    """

    def replacement(layer: nn.Conv2d) -> Convolve | None:
        large = layer.stride == (1, 1) and max(layer.kernel_size) >= SMALLEST_KERNEL
        return depthwise_conv2d if large and _is_depthwise(layer) else None

    return reroute(model, replacement)


def accelerate_strided(model: nn.Module) -> list[str]:
    def replacement(layer: nn.Conv2d) -> Convolve | None:
        return partial(strided_conv2d, layer.stride) if layer.stride != (1, 1) and _is_depthwise(layer) else None

    return reroute(model, replacement)


def _is_depthwise(layer: nn.Conv2d) -> bool:
    return layer.groups == layer.in_channels == layer.out_channels
