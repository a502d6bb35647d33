"""Picks a method by arithmetic alone. Methods round differently, so timing them would break an exact resume."""

from functools import lru_cache
from types import ModuleType
from typing import NamedTuple

import torch

from dstrain.ops.depthwise import direct, spectral, strips, toeplitz
from dstrain.ops.depthwise.problem import Problem, Work

# Nanoseconds for one unit of each kind of work. The CPU's are fitted to two cores: AVX2 in fp32, and AVX-512 in bf16.
# The GPU's are estimates from an H100's data sheet, with a generous rate for `conv2d`.
_CPU_FP32 = Work(calls=12_000, moved=1 / 8, products=1 / 65, taps=1 / 36)
_CPU_HALF = Work(calls=12_000, moved=1 / 9, products=1 / 250, taps=1 / 90)
_GPU_FP32 = Work(calls=8_000, moved=1 / 200, products=1 / 15_000, taps=1 / 3_000)
_GPU_HALF = Work(calls=8_000, moved=1 / 300, products=1 / 100_000, taps=1 / 3_000)

# Up to these sizes the libraries have tuned kernels for every pass.
_TUNED_KERNEL = {"cpu": 3, "cuda": 7}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Choice(NamedTuple):
    convolve: ModuleType  # for the output and for the input's gradient
    weight_gradient: ModuleType


def can_gain(kernel_size: int, dtype: torch.dtype, device: str) -> bool:
    return device in _TUNED_KERNEL and dtype in _DTYPES and kernel_size > _TUNED_KERNEL[device]


@lru_cache(maxsize=1024)
def choose(problem: Problem) -> Choice:
    full, half = (_CPU_FP32, _CPU_HALF) if problem.device == "cpu" else (_GPU_FP32, _GPU_HALF)
    prices = full if problem.working_dtype == torch.float32 else half

    def nanoseconds(work: Work) -> float:
        return sum(amount * price for amount, price in zip(work, prices, strict=True))

    methods = (direct, spectral, toeplitz)
    gradient_methods = (*methods, strips) if problem.device == "cpu" else methods
    return Choice(
        min(methods, key=lambda method: nanoseconds(method.convolve_work(problem))),
        min(gradient_methods, key=lambda method: nanoseconds(method.weight_gradient_work(problem))),
    )
