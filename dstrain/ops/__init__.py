"""Fast and collective operators."""

from torch import nn

from dstrain.ops.attention import accelerate_attention
from dstrain.ops.depthwise import accelerate_depthwise, depthwise_conv2d
from dstrain.ops.depthwise.layer import accelerate_strided
from dstrain.ops.pointwise import accelerate_pointwise
from dstrain.ops.winograd import accelerate_dense, winograd_conv2d

__all__ = ["accelerate", "accelerate_depthwise", "depthwise_conv2d", "winograd_conv2d"]


def accelerate(model: nn.Module) -> list[str]:
    """Gives a model every fast operator, in place, and returns the names of the layers that it changed."""
    kinds = (accelerate_depthwise, accelerate_strided, accelerate_dense, accelerate_pointwise, accelerate_attention)
    return [name for accelerate_kind in kinds for name in accelerate_kind(model)]
