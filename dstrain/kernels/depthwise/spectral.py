"""Convolution as a product of spectra. The cost hardly depends on the kernel's size.

The Fourier transform is two real matrix products, down the rows and then along the columns. Unlike an FFT they take
any length, spend nothing on padding, run on tensor cores and read channels_last data where it lies.

A period of map + radius keeps the wrap-around inside the padding. Frequencies lie at half-integers, so each has a
distinct conjugate: half of the row frequencies suffice, all with one weight, and the inverse is the transpose.
"""

import math
from functools import lru_cache

import torch
from einops import rearrange
from torch import Tensor

from dstrain.kernels.depthwise.problem import Cost, Problem, empty_output

# A matrix product with fewer columns takes as long as one with this many.
NARROWEST_PRODUCT = 24


def convolve(x: Tensor, weight: Tensor, problem: Problem) -> Tensor:
    maps, kernels = _transforms(problem, x.device)
    kernel = kernels.forward(rearrange(weight, "c 1 h w -> 1 c h w")).to(maps.dtype)
    out = empty_output(x)
    for samples in _pieces(problem):
        out[samples] = maps.inverse(_times_conjugate(maps.forward(x[samples]), kernel))
    return out


def weight_gradient(x: Tensor, grad: Tensor, problem: Problem) -> Tensor:
    maps, kernels = _transforms(problem, x.device)
    total = x.new_zeros(_spectrum_shape(problem), dtype=kernels.dtype)
    for samples in _pieces(problem):
        product = _times_conjugate(maps.forward(x[samples]), maps.forward(grad[samples]))
        total += product.sum(0) if len(product) > 1 else product[0]
    return rearrange(kernels.inverse(total[None]), "1 c h w -> c 1 h w")


class _Transform:
    """Converts maps (batch, channel, y, x) to spectra (batch, y frequency, re or im, x frequency, channel) and back."""

    def __init__(self, down: Tensor, along: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        """Takes the complex Fourier matrices, and stores the real ones that act in the same way."""
        self.dtype = dtype
        self.down = rearrange([down.real, down.imag], "part f y -> (f part) y").to(device, dtype)
        blocks = [along.real, -along.imag, along.imag, along.real]
        self.along = rearrange(blocks, "(new old) f x -> (new f) (old x)", new=2).to(device, dtype)

    def forward(self, planes: Tensor) -> Tensor:
        batch, channels, height, width = planes.shape
        rows = planes.permute(0, 2, 3, 1).to(self.dtype).reshape(batch, height, width * channels)
        halfway = _multiply_each(self.down, rows).view(-1, 2 * width, channels)
        return _multiply_each(self.along, halfway).view(batch, len(self.down) // 2, 2, -1, channels)

    def inverse(self, spectra: Tensor) -> Tensor:
        batch, channels = spectra.shape[0], spectra.shape[-1]
        halfway = _multiply_each(self.along.T, spectra.view(-1, len(self.along), channels))
        rows = _multiply_each(self.down.T, halfway.view(batch, len(self.down), -1))
        return rows.view(batch, rows.shape[1], -1, channels).permute(0, 3, 1, 2)


def _multiply_each(matrix: Tensor, batch: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(len(batch), -1, -1), batch)


def _times_conjugate(a: Tensor, b: Tensor) -> Tensor:
    product = a * b[:, :, :1]
    product[:, :, 0].addcmul_(a[:, :, 1], b[:, :, 1])
    product[:, :, 1].addcmul_(a[:, :, 0], b[:, :, 1], value=-1)
    return product


@lru_cache(maxsize=256)
def _transforms(problem: Problem, device: torch.device) -> tuple[_Transform, _Transform]:
    """Returns the transforms for maps and for kernels. The second includes the normalisation."""
    down, _, along, _ = _spectrum_shape(problem)
    rows, columns = problem.radius
    precise = torch.promote_types(problem.dtype, torch.float32)
    # Products of spectra span more than fp16's range.
    working = precise if problem.dtype == torch.float16 else problem.working_dtype

    def transform(ys: range, xs: range, scale: float, dtype: torch.dtype) -> _Transform:
        return _Transform(scale * _fourier_matrix(ys, 2 * down)[:down], _fourier_matrix(xs, along), dtype, device)

    return (
        transform(range(problem.height), range(problem.width), 1, working),
        transform(range(-rows, rows + 1), range(-columns, columns + 1), 1 / (down * along), precise),
    )


def _fourier_matrix(positions: range, period: int) -> Tensor:
    frequencies = torch.arange(period, dtype=torch.float64, device="cpu") + 0.5
    return torch.exp(torch.outer(frequencies, frequencies.new_tensor(positions)) * (-2j * math.pi / period))


def _spectrum_shape(problem: Problem) -> tuple[int, int, int, int]:
    rows, columns = problem.radius
    return (problem.height + rows + 1) // 2, 2, problem.width + columns, problem.channels


def _pieces(problem: Problem) -> list[slice]:
    return problem.pieces(problem.batch, math.prod(_spectrum_shape(problem)))


def convolve_cost(problem: Problem) -> Cost:
    """Counts two transforms and a product for each sample, and one transform of the kernel."""
    down, _, along, channels = _spectrum_shape(problem)

    def transform_products(height: int, width: int) -> int:
        return 2 * down * width * (height * channels + 2 * along * max(channels, NARROWEST_PRODUCT))

    return Cost(
        calls=16 + 10 * len(_pieces(problem)),
        moved=2 * problem.elements + (problem.batch + 1) * channels * 2 * down * (2 * problem.width + 4 * along),
        products=2 * problem.batch * transform_products(problem.height, problem.width)
        + transform_products(problem.kernel_height, problem.kernel_width),
    )


weight_gradient_cost = convolve_cost
