"""Picks a method: on a CPU by a cost model, and on a GPU by timing them.

Methods round differently, so no clock is read where a resume must be exact: on a CPU, and in deterministic mode.
"""

from functools import lru_cache

import torch

from dstrain.kernels.depthwise import direct, spectral, strips, toeplitz
from dstrain.kernels.depthwise.measuring import measured
from dstrain.kernels.depthwise.problem import Choice, Cost, Problem

# Nanoseconds for one unit of each count, fitted to two cores: AVX2 in fp32, and AVX-512 in bf16.
_CPU_FP32 = Cost(calls=12_000, moved=1 / 8, products=1 / 65, taps=1 / 36)
_CPU_HALF = Cost(calls=12_000, moved=1 / 9, products=1 / 250, taps=1 / 90)

# Up to these sizes the libraries have tuned kernels for every pass.
_TUNED_KERNEL = {"cpu": 3, "cuda": 7}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Where a GPU may not be timed, kernels with more taps than this take the spectral method.
_MOST_DIRECT_TAPS = 11 * 11

_measured: dict[Problem, Choice] = {}


def can_gain(kernel_size: int, dtype: torch.dtype, device: str) -> bool:
    return device in _TUNED_KERNEL and dtype in _DTYPES and kernel_size > _TUNED_KERNEL[device]


def choose(problem: Problem) -> Choice:
    """Returns the methods for a problem. On a GPU it may run kernels, so never call it while tracing."""
    if problem.device == "cpu":
        return _cheapest(problem)
    if torch.are_deterministic_algorithms_enabled():
        return _by_kernel_size(problem)
    # Batches within a factor of two share their timings.
    alike = problem._replace(batch=1 << (problem.batch.bit_length() - 1))
    if alike not in _measured:
        if torch.cuda.is_current_stream_capturing():
            return _by_kernel_size(problem)
        _measured[alike] = measured(alike)
    return _measured[alike]


def _by_kernel_size(problem: Problem) -> Choice:
    method = spectral if problem.kernel_height * problem.kernel_width > _MOST_DIRECT_TAPS else direct
    return Choice(method, method)


@lru_cache(maxsize=1024)
def _cheapest(problem: Problem) -> Choice:
    prices = _CPU_FP32 if problem.working_dtype == torch.float32 else _CPU_HALF

    def nanoseconds(cost: Cost) -> float:
        return sum(amount * price for amount, price in zip(cost, prices, strict=True))

    methods = (direct, spectral, toeplitz)
    return Choice(
        convolve=min(methods, key=lambda method: nanoseconds(method.convolve_cost(problem))),
        weight_gradient=min((*methods, strips), key=lambda method: nanoseconds(method.weight_gradient_cost(problem))),
    )
