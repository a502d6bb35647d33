"""Matrix products in 8 bits, through torchao."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from dstrain.errors import UserError, needing_extra

# The GPU's 8-bit kernels need both sides of a weight to be multiples of this.
_ALIGNMENT = 16


def use_fp8(blocks: Iterable[nn.Module], *, emulate: bool) -> None:
    """Makes the blocks' linear layers train in fp8 with per-tensor scales. They keep their class and parameters."""
    with needing_extra("fp8"):
        from torchao.float8 import Float8LinearConfig
        from torchao.float8.float8_linear import Float8Linear

    layers = [layer for block in blocks for name, layer in block.named_modules() if _suits(name, layer)]
    if not layers:
        raise UserError(
            "solver.precision: fp8 needs repeated blocks with linear layers whose sizes are multiples of "
            f"{_ALIGNMENT}, and this model has none. Use bf16."
        )
    settings = Float8LinearConfig(emulate=emulate, pad_inner_dim=True)
    for layer in layers:
        vars(layer)["forward"] = partial(_forward, layer, Float8Linear.from_float(layer, settings))


def _suits(name: str, layer: nn.Module) -> bool:
    """Whether a layer should use fp8. LoRA adapters are too narrow to gain, and expert routers too sensitive."""
    if type(layer) is not nn.Linear or "lora_" in name or name.rpartition(".")[2] in ("gate", "router"):
        return False
    return layer.in_features % _ALIGNMENT == layer.out_features % _ALIGNMENT == 0


def _forward(layer: nn.Linear, in_fp8: nn.Module, input: Tensor) -> Tensor:
    """Uses fp8 only while training. Evaluation stays in bf16, like the exported model."""
    return in_fp8(input.bfloat16()) if torch.is_grad_enabled() else nn.Linear.forward(layer, input)
