"""dstrain's fast operators, for use outside a run."""

from torch import nn

from dstrain.kernels.attention import accelerate_attention
from dstrain.kernels.depthwise import accelerate_depthwise, depthwise_conv2d
from dstrain.kernels.depthwise.layer import accelerate_strided

__all__ = ["accelerate", "accelerate_depthwise", "depthwise_conv2d"]


def accelerate(model: nn.Module) -> list[str]:
    """Gives a model every fast operator, in place, and returns the names of the layers that it changed."""
    return accelerate_depthwise(model) + accelerate_strided(model) + accelerate_attention(model)
