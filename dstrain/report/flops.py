"""Counts the FLOPs that a model needs by its definition, regardless of which kernels compute it."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.overrides import TorchFunctionMode

from dstrain.kernels.attention import product_attention

# Dense 16-bit TFLOP/s from the makers' data sheets. The first name that occurs in the device's wins.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "V100": 125,
}
_PRODUCTS = (F.linear, torch.matmul, torch.bmm, torch.mm, Tensor.matmul, Tensor.__matmul__)
_ATTENTIONS = (F.scaled_dot_product_attention, product_attention)


def peak_flops(device: torch.device, precision: str) -> float | None:
    """Returns the device's peak FLOP/s in half precision, or None if it is unknown or the run is in fp32."""
    if device.type != "cuda" or precision == "fp32":
        return None
    name = torch.cuda.get_device_name(device)
    return next((teraflops * 1e12 for model, teraflops in _PEAKS.items() if model in name), None)


def training_flops(model: nn.Module, probe: Callable[[], int]) -> float | None:
    """Returns the FLOPs of one sample's forward and backward pass.

    `probe` runs the model's forward pass and returns the number of samples.
    """
    counter = _Counter()
    convolutions = [module for module in model.modules() if isinstance(module, _ConvNd)]
    hooks = [module.register_forward_pre_hook(counter.enter_convolution) for module in convolutions]
    hooks += [module.register_forward_hook(counter.leave_convolution) for module in convolutions]
    with torch.compiler.set_stance("force_eager"), counter:
        samples = probe()
    for hook in hooks:
        hook.remove()
    return 2 * counter.multiply_adds / samples if samples else None


class _Counter(TorchFunctionMode):
    multiply_adds = 0
    in_convolution = False
    above_trained_layer = False

    def add(self, multiply_adds: int, weight: Tensor | None = None) -> None:
        """Counts a product. Backward repeats it for each factor that needs a gradient, so frozen layers count less."""
        second_factor_learns = self.above_trained_layer if weight is None else weight.requires_grad
        self.multiply_adds += multiply_adds * (1 + self.above_trained_layer + second_factor_learns)
        self.above_trained_layer |= second_factor_learns

    def enter_convolution(self, *arguments: Any) -> None:
        self.in_convolution = True

    def leave_convolution(self, conv: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        self.in_convolution = False
        points, fan = (inputs[0].numel(), conv.out_channels) if conv.transposed else (output.numel(), conv.in_channels)
        self.add(points * fan // conv.groups * math.prod(conv.kernel_size), next(conv.parameters()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs := kwargs or {}))
        if self.in_convolution:
            return output
        factors: Any = args[1:] if func is torch.addmm else args if func in _PRODUCTS else ()
        if len(factors) > 1:
            weight = factors[1] if isinstance(factors[1], nn.Parameter) else None
            self.add(output.numel() * factors[0].shape[-1], weight)
        elif func in _ATTENTIONS and len(args) > 1:
            self.add((args[0].numel() + output.numel()) * args[1].shape[-2])
        arguments = (*args, *kwargs.values())
        self.above_trained_layer |= any(isinstance(a, nn.Parameter) and a.requires_grad for a in arguments)
        return output
