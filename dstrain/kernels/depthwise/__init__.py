"""Depth-wise convolution with large kernels.

`direct`, `planar`, `strips`, `spectral` and `toeplitz` are exact methods. `choice` picks one, on a GPU by `measuring`.
`function` ties them into autograd, and `layer` puts the result into models. `strided` mends one slow pass of strided
layers.
"""

from dstrain.kernels.depthwise.function import depthwise_conv2d
from dstrain.kernels.depthwise.layer import accelerate_depthwise

__all__ = ["accelerate_depthwise", "depthwise_conv2d"]
