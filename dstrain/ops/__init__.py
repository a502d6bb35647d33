"""Fast and collective operators."""

from dstrain.ops.depthwise import accelerate_depthwise, depthwise_conv2d

__all__ = ["accelerate_depthwise", "depthwise_conv2d"]
