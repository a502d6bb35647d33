"""The shape of a convolution, and the types for choosing a method for it."""

from types import ModuleType
from typing import NamedTuple, Self

import torch
from torch import Tensor

# A CPU works through pieces that stay in its cache. A GPU's pieces only bound the temporary memory.
PIECE_ELEMENTS = {"cpu": 2**21, "cuda": 2**26}


class Problem(NamedTuple):
    """The shape, dtype and device of a convolution: all that the choice of a method may depend on."""

    batch: int
    channels: int
    height: int
    width: int
    kernel_height: int
    kernel_width: int
    dtype: torch.dtype
    device: str
    channels_last: bool = False

    @classmethod
    def of(cls, x: Tensor, kernel_height: int, kernel_width: int) -> Self:
        """Describes a convolution of `x`. The kernel is cropped to the taps that can meet more than padding."""
        batch, channels, height, width = x.shape
        reach = min(kernel_height, 2 * height - 1), min(kernel_width, 2 * width - 1)
        return cls(batch, channels, height, width, *reach, x.dtype, x.device.type, is_channels_last(x))

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def elements(self) -> int:
        return self.batch * self.channels * self.pixels

    @property
    def taps(self) -> int:
        return self.elements * self.kernel_height * self.kernel_width

    @property
    def radius(self) -> tuple[int, int]:
        return self.kernel_height // 2, self.kernel_width // 2

    @property
    def working_dtype(self) -> torch.dtype:
        """The dtype of the matrix products. On a CPU, fp16 is computed in fp32, which is faster there."""
        return torch.float32 if (self.device, self.dtype) == ("cpu", torch.float16) else self.dtype

    def pieces(self, count: int, elements_each: int) -> list[slice]:
        """Cuts `count` samples or channels into slices of a size that suits the device."""
        step = max(1, PIECE_ELEMENTS[self.device] // elements_each)
        return [slice(start, start + step) for start in range(0, count, step)]


class Choice(NamedTuple):
    convolve: ModuleType  # for the output and for the input's gradient
    weight_gradient: ModuleType


class Cost(NamedTuple):
    """The operations that one pass of a method takes, for the CPU's cost model."""

    calls: float = 0  # to PyTorch operators
    moved: float = 0  # elements written by copies, element-wise operators and matrix products
    products: float = 0  # multiply-adds in matrix products
    taps: float = 0  # multiply-adds in PyTorch's convolutions


def is_channels_last(x: Tensor) -> bool:
    return x.stride(1) < x.stride(3)


def empty_output(x: Tensor) -> Tensor:
    layout = torch.channels_last if is_channels_last(x) else torch.contiguous_format
    return torch.empty_like(x, memory_format=layout)
