"""Fast and collective operators."""

from torch import nn

from dstrain.ops.depthwise import accelerate_depthwise, depthwise_conv2d
from dstrain.ops.winograd import accelerate_dense, winograd_conv2d

__all__ = ["accelerate", "accelerate_depthwise", "depthwise_conv2d", "winograd_conv2d"]


def accelerate(model: nn.Module) -> list[str]:
    """Gives a model every fast convolution, in place, and returns the names of the layers that it changed."""
    return accelerate_depthwise(model) + accelerate_dense(model)
