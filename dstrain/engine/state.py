"""Reads and writes a task's weights, optimizer state and EMA by name, in the same way on every layout."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from deepspeed.runtime.zero import GatheredParameters
from torch import Tensor, nn

from dstrain.checkpoint.manifest import EMA, OPTIMIZER, WEIGHTS
from dstrain.checkpoint.saver import Slot
from dstrain.engine.buffers import Buffers
from dstrain.engine.ema import Ema
from dstrain.engine.part_engine import PartEngine
from dstrain.engine.partitions import Partition, whole_shape
from dstrain.engine.weight_writes import unwatched
from dstrain.tensors import named_tensors


class State:
    """Presents the training state as slots: named views of this rank's tensors, which a checkpoint reads or fills."""

    def __init__(self, task: nn.Module, parts: dict[str, PartEngine], buffers: Buffers, ema: Ema | None) -> None:
        self.task, self.parts, self.buffers, self.ema = task, parts, buffers, ema
        tensors, self.aliases = named_tensors(task)
        self.shapes = {name: whole_shape(tensor) for name, tensor in tensors.items()}

    def whole_weights(self, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Gathers and yields each parameter in fp32. A tensor is valid only until the next one is requested."""
        rounded = {
            parameter: engine
            for engine in self.parts.values()
            if engine.layout.precision.half_weights
            for parameter in engine.trained
        }
        for name, parameter in module.named_parameters():
            if parameter in rounded:
                yield name, rounded[parameter].whole_master(parameter)
            else:
                with GatheredParameters(parameter):
                    yield name, parameter.detach().float()

    def describe_optimizers(self) -> dict[str, Any]:
        """Returns each optimizer's counters, loss scale and names of per-element state, for a checkpoint's manifest."""
        return {name: _describe(engine) for name, engine in self.parts.items()}

    def slots(self) -> Iterator[Slot]:
        """Yields everything that a checkpoint holds. All ranks must iterate to the end together."""
        return self._walk(write=False, described=self.describe_optimizers())

    def restore(self, described: dict[str, Any], fill: Callable[[Slot], None]) -> None:
        """Restores the whole state. `described` is from `describe_optimizers`, and `fill` writes a slot's values."""
        self.write_weights(fill, described)
        for name, engine in self.parts.items():
            if engine.loss_scale.window and (saved := described[name]["loss_scale"]):
                engine.loss_scale.scale, engine.loss_scale.good_updates = saved
        self.buffers.remember()

    def write_weights(self, fill: Callable[[Slot], None], described: dict[str, Any] | None = None) -> None:
        """Has `fill` write the weights and buffers. With `described`, it also writes the optimizer state and EMA."""
        with unwatched():
            for slot in self._walk(write=True, described=described):
                fill(slot)

    def load_weights(self, fill: Callable[[Slot], None]) -> None:
        """Writes the weights and buffers, and restarts the EMA from them."""
        self.write_weights(fill)
        self.buffers.remember()
        if self.ema:
            self.ema.reset()

    def _walk(self, write: bool, described: dict[str, Any] | None) -> Iterator[Slot]:
        ema = self.ema if described else None
        trained = set()
        for part, engine in self.parts.items():
            for partition in engine.partitions.opened(write):
                flats = {WEIGHTS: partition.master}
                if ema and partition.master in ema.weights:
                    flats[EMA] = ema.weights[partition.master]
                if described:
                    if write:
                        _create_optimizer_state(engine, partition, described[part])
                    state = engine.optimizer.state.get(partition.master, {})
                    flats |= {f"{OPTIMIZER}{key}/": state[key] for key in described[part]["per_element"]}
                replicated = not engine.partitions.sharded
                for prefix, flat in flats.items():
                    for segment in partition.segments:
                        values = flat.detach().view(-1)[segment.place]
                        yield Slot(prefix + segment.name, segment.shape, segment.start, values, replicated)
                trained |= {segment.name for segment in partition.segments}
        for name, tensor in named_tensors(self.task)[0].items():
            if name not in trained:
                with GatheredParameters(tensor, modifier_rank=0 if write else None):
                    yield from _whole(WEIGHTS + name, tensor, write)
        if ema:
            for name, average in zip(self.buffers.names, ema.buffers, strict=True):
                yield from _whole(EMA + name, average, write)


def _whole(name: str, tensor: Tensor, write: bool) -> Iterator[Slot]:
    """Yields the slot of a frozen weight or a buffer. A half-precision weight is stored as fp32, like trained ones."""
    is_half = isinstance(tensor, nn.Parameter) and tensor.dtype in (torch.float16, torch.bfloat16)
    values = (tensor.detach().float() if is_half else tensor.detach()).contiguous().view(-1)
    yield Slot(name, tuple(tensor.shape), 0, values, replicated=True)
    if write and values.data_ptr() != tensor.data_ptr():
        tensor.data.copy_(values.view(tensor.shape))


def _describe(engine: PartEngine) -> dict[str, Any]:
    """Describes an optimizer's state from one parameter. All have the same counters, as each step updates all."""
    master = max((partition.master for partition in engine.partitions.all), key=lambda master: master.ndim)
    state = engine.optimizer.state.get(master, {})
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    per_element = [key for key, value in tensors.items() if value.ndim == master.ndim and key != "step"]
    scale = engine.loss_scale
    return {
        "per_element": per_element,
        "counters": {key: value.item() for key, value in tensors.items() if key not in per_element},
        "values": {key: value for key, value in state.items() if not isinstance(value, Tensor)},
        "loss_scale": [scale.scale, scale.good_updates] if scale.window else None,
    }


def _create_optimizer_state(engine: PartEngine, partition: Partition, described: dict[str, Any]) -> None:
    """Creates the state to load into. Existing tensors stay, as DeepSpeed's NVMe swapper knows them by identity."""
    master = partition.master
    state = engine.optimizer.state[master]
    for key in described["per_element"]:
        if key not in state:
            state[key] = torch.zeros_like(master)
    on_device = any(engine.optimizer.defaults.get(option) for option in ("fused", "capturable"))
    for key, count in described["counters"].items():
        state[key] = torch.tensor(count, dtype=torch.float32, device=master.device if on_device else "cpu")
    state.update(described["values"])
