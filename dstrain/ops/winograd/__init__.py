"""Dense 3×3 convolution with up to four times fewer multiplications, for fp32 on a CPU. On a GPU, cuDNN does the same.

`tiles` is the arithmetic, `choice` picks a tile's size, and `function` ties them into autograd and models.
"""

from dstrain.ops.winograd.function import accelerate_dense, winograd_conv2d

__all__ = ["accelerate_dense", "winograd_conv2d"]
