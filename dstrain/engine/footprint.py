"""The bytes that weights, gradients and optimizer state take on one rank, by ZeRO stage and offload."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from dstrain.models.blocks import repeated_blocks

_LARGEST_BUCKET = 50_000_000
_SMALLEST_BUCKET = 1_000_000
_SUB_GROUP = 100_000_000


@dataclass(frozen=True)
class ParameterCounts:
    """The numbers of parameter elements in one part of a task, and its number of parameter tensors."""

    trained: int
    frozen: int
    largest_layer: int
    """The most that ZeRO-3 gathers at once: a repeated block, or a layer outside the blocks."""
    largest_block: int
    tensors: int

    @classmethod
    def of(cls, module: nn.Module) -> "ParameterCounts":
        sizes = [(parameter.numel(), parameter.requires_grad) for parameter in module.parameters()]
        layers = (sum(p.numel() for p in layer.parameters(recurse=False)) for layer in module.modules())
        block = max((sum(p.numel() for p in block.parameters()) for block in repeated_blocks(module)), default=0)
        trained = sum(size for size, learns in sizes if learns)
        return cls(trained, sum(size for size, _ in sizes) - trained, max(*layers, block), block, len(sizes))

    @property
    def total(self) -> int:
        return self.trained + self.frozen


@dataclass(frozen=True)
class Footprint:
    """One rank's memory in bytes, apart from activations."""

    resident: int = 0
    """What stays on the device between updates."""
    gradients: int = 0
    """Whole gradients, which exist from a backward pass to the end of the update."""
    in_pass: int = 0
    """One block's gathered weights and their gradient."""
    buffers: int = 0
    """Buckets and prefetched weights."""
    in_step: int = 0
    """Temporary memory of the optimizer's step."""
    host: int = 0
    saved: int = 0
    """This rank's share of a checkpoint."""

    @property
    def model_state(self) -> int:
        return self.resident + self.gradients + self.in_pass

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


def with_sizes(zero: dict[str, Any], elements: ParameterCounts, world_size: int) -> dict[str, Any]:
    """Fills in ZeRO's bucket sizes to suit the model. DeepSpeed's defaults take gigabytes, however small the model."""
    if zero["stage"] < 3:
        return {"reduce_bucket_size": min(elements.total + 1024 * elements.tensors, _LARGEST_BUCKET)} | zero
    sliver = max(elements.total // (16 * world_size), _SMALLEST_BUCKET)
    bucket = min(sliver, _LARGEST_BUCKET)
    return {
        "reduce_bucket_size": bucket,
        # Room to fetch the next block in one piece while this one computes.
        "stage3_prefetch_bucket_size": elements.largest_block or bucket,
        "stage3_max_live_parameters": max(sliver, bucket) + elements.largest_layer + elements.largest_block,
        "stage3_max_reuse_distance": sliver,
        "sub_group_size": min(2 * sliver, _SUB_GROUP),
    } | zero


def footprint(
    elements: ParameterCounts,
    zero: dict[str, Any],
    world_size: int,
    width: int,
    gradient_width: int,
    slots: int,
    ema: bool,
    on_cpu: bool,
) -> Footprint:
    """Predicts one rank's memory.

    `width` and `gradient_width` are the bytes of a working weight and of a gradient element. `slots` is the number of
    fp32 values that the optimizer keeps for each element.
    """
    zero, trained = with_sizes(zero, elements, world_size), elements.trained
    stage, share, several = zero["stage"], -(-trained // world_size), world_size > 1
    weights, state = width * elements.total, 4 * (slots + ema)
    saved = (4 + state) * share + 4 * elements.frozen // world_size
    bucket = width * min(zero["reduce_bucket_size"], trained)
    arriving = width * min(elements.largest_layer, trained)  # a layer's gradient, before it is added to the sums
    if stage == 0:
        masters, layer = (4 * trained, arriving) if width < 4 else (0, 0)
        in_step = several * 4 * min(trained, 2**24)
        return Footprint(weights + masters + state * trained, 4 * trained, layer, in_step=in_step, saved=saved)

    homes = {"device": 0, "cpu": 0, "nvme": 0}
    optimizer_home = zero.get("offload_optimizer", {}).get("device", "device")
    on_device = optimizer_home == "device"
    homes[optimizer_home] += (4 + state) * share
    homes[optimizer_home] += gradient_width * share * (stage == 3) if on_device else 4 * share
    if stage == 3:
        homes[zero.get("offload_param", {}).get("device", "device")] += weights // world_size
        prefetched = width * min(
            zero["stage3_prefetch_bucket_size"] + zero["stage3_max_reuse_distance"], elements.total
        )
        layer, buffers = 2 * width * elements.largest_layer, (2 * bucket + prefetched) * several
        in_step = 4 * min(zero["sub_group_size"] + elements.largest_layer // world_size, share)
        return Footprint(homes["device"], 0, layer, buffers, in_step * on_device, homes["cpu"], saved)

    gradients = gradient_width * trained if stage == 1 else gradient_width * share * on_device
    layer = (stage == 2 or width < gradient_width) * arriving
    in_step = 4 * share * on_device * (stage == 1 or gradient_width == width)  # an fp32 share is stepped as it is
    in_step += width * trained * several * on_cpu  # gloo gathers the new weights through a copy
    return Footprint(weights + homes["device"], gradients, layer, bucket, in_step, homes["cpu"], saved)
