"""Depth-wise convolution with large kernels.

`direct`, `planar`, `spectral` and `toeplitz` are exact methods. `choice` picks one, on a GPU with the timings of
`measuring`. `function` connects them to autograd, and `layer` puts the operator into a model's layers.
"""

from dstrain.kernels.depthwise.function import depthwise_conv2d
from dstrain.kernels.depthwise.layer import accelerate_depthwise

__all__ = ["accelerate_depthwise", "depthwise_conv2d"]
