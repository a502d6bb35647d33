"""Everything that a run changes about a user's model, in the order in which it must happen.

Layers keep their classes, parameters and names. Only what their `forward` does is replaced.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dstrain.engine.activations import Recomputation
from dstrain.engine.compiling import Compiler
from dstrain.engine.fp8 import use_fp8
from dstrain.engine.gathering import make_unit
from dstrain.engine.layout import Layout
from dstrain.engine.recompute import recomputed
from dstrain.kernels.batch_norm import adapt_batch_norms
from dstrain.models.blocks import repeated_blocks, split_into_regions
from dstrain.ops import accelerate
from dstrain.tasks import Task

Compilation = Literal["none", "blocks", "cuda graph"]


@dataclass(frozen=True)
class Preparation:
    sync_bn: bool = False
    recomputation: Recomputation = field(default_factory=Recomputation)
    compilation: Compilation = "none"
    deterministic: bool = False
    image_sizes: int = 0
    """How many sizes the training images take in turn."""
    written: frozenset[str] = frozenset()
    """The weights that the model changes itself."""
    differentiates: bool = False
    """Whether the loss calls `autograd.grad`, which a compiled graph does not allow."""
    never_training: list[nn.Module] = field(default_factory=list)
    """The modules that stay in evaluation mode, such as a teacher or a frozen BatchNorm."""


def prepare_model(task: Task, layout: Layout, settings: Preparation) -> Compiler | None:
    """Changes the task's modules in place, before the engines start. Returns the compiler, if one is used."""
    parts = list(task.parts().values())
    blocks = list(dict.fromkeys(block for part in parts for block in repeated_blocks(part)))
    # 1. Swap layers.
    swap_layers(task, layout, sync_bn=settings.sync_bn)
    if layout.precision.fp8:
        use_fp8(blocks, emulate=layout.device.type != "cuda")
    # 2. Split.
    for block in blocks if layout.stage == 3 else []:
        make_unit(block)
    # 3. Recompute.
    own_forward = {block: block.forward for block in blocks}
    regions = split_into_regions(task, parts) if settings.recomputation.regions else {}
    for name in settings.recomputation.regions:
        regions[name].forward = partial(
            recomputed, regions[name], regions[name].forward, name in settings.recomputation.may_stop_early
        )
    # 4. Compile.
    if settings.compilation == "none":
        return None
    compiler = Compiler(task.model, deterministic=settings.deterministic, image_sizes=settings.image_sizes)
    _share_graphs_of_drop_path(task, layout.device)
    if settings.differentiates:
        compiler.give_up("its task takes gradients within the loss.")
    elif _has_unaligned_weights(task, layout):
        compiler.give_up("ZeRO-3 on one GPU places its weights at addresses that compiled kernels cannot read.")
    elif blocks and settings.compilation == "blocks":
        allowances = {regions[name]: size for name, size in settings.recomputation.allowances.items()}
        for block in blocks:
            block.forward = compiler.compile_block(own_forward[block], block.forward, allowances.get(block))
    elif layout.stage < 3 and not regions:
        task.model.forward = compiler.compile_whole(task.model.forward, cuda_graph=settings.compilation == "cuda graph")
    else:
        compiler.give_up("under ZeRO-3 or with recomputation that needs repeated blocks, and it has none.")
    return compiler


def swap_layers(task: Task, layout: Layout, *, sync_bn: bool) -> None:
    """The step that changes what a pass stores, which the plan's trial pass therefore takes too."""
    accelerate(task)
    adapt_batch_norms(task, layout.dims.data_size, synchronise=sync_bn, half_weights=layout.precision.half_weights)
    # Rounded inputs lose something, so `auto` leaves them alone, and keeps fp32 weights for a model that needs them.
    if layout.weights == "half":
        task.model.register_forward_pre_hook(partial(_cast_inputs, layout.precision.dtype))


def _has_unaligned_weights(task: Task, layout: Layout) -> bool:
    """With nothing to gather, the weights stay end to end in one buffer."""
    in_one_buffer = layout.stage == 3 and layout.dims.data_size == 1 and "offload_param" not in layout.zero
    odd = any(getattr(weight, "ds_numel", weight.numel()) % 8 for weight in task.parameters())
    return layout.device.type == "cuda" and in_one_buffer and odd


def _cast_inputs(dtype: torch.dtype, module: nn.Module, inputs: tuple[Any, ...]) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, inputs)


def _share_graphs_of_drop_path(task: nn.Module, device: torch.device) -> None:
    """Stochastic depth has another rate in each block. As a number, that would have each block compiled on its own."""
    layer: Any
    for layer in task.modules():
        if type(layer).__name__ == "DropPath" and type(layer).__module__.startswith("timm.") and layer.drop_prob < 1:
            vars(layer)["keep_share"] = torch.full((), 1 - layer.drop_prob, device=device)
            vars(layer)["forward"] = partial(_drop_path, layer)


def _drop_path(layer: Any, x: Tensor) -> Tensor:
    if not layer.training:
        return x
    mask = torch.rand(len(x), *[1] * (x.ndim - 1), device=x.device) < layer.keep_share
    return x * (mask / layer.keep_share if layer.scale_by_keep else mask).to(x.dtype)
