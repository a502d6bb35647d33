"""A task's whole training state by name, whatever the layout: one walk serves saving, resuming and loading weights."""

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
    def __init__(self, task: nn.Module, parts: dict[str, PartEngine], buffers: Buffers, ema: Ema | None) -> None:
        self.task, self.parts, self.buffers, self.ema = task, parts, buffers, ema
        tensors, self.aliases = named_tensors(task)
        self.shapes = {name: whole_shape(tensor) for name, tensor in tensors.items()}

    def whole_weights(self, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Each parameter in fp32, gathered in turn. A tensor is valid only until the next one is asked for."""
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
        """What a checkpoint needs besides the slots."""
        return {name: _describe(engine) for name, engine in self.parts.items()}

    def slots(self) -> Iterator[Slot]:
        """Everything that a checkpoint holds. All ranks must walk it to the end together."""
        return self._walk(write=False, described=self.describe_optimizers())

    def restore(self, described: dict[str, Any], fill: Callable[[Slot], None]) -> None:
        with unwatched():
            for slot in self._walk(write=True, described=described):
                fill(slot)
        for name, engine in self.parts.items():
            if engine.loss_scale.window and (saved := described[name]["loss_scale"]):
                engine.loss_scale.scale, engine.loss_scale.good_updates = saved
        self.buffers.remember()

    def write_weights(self, fill: Callable[[Slot], None]) -> None:
        with unwatched():
            for slot in self._walk(write=True, described=None):
                fill(slot)

    def load_weights(self, fill: Callable[[Slot], None]) -> None:
        """Write weights and buffers only, and start the EMA from them."""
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
                for prefix, flat in flats.items():
                    for segment in partition.segments:
                        values = flat.detach().view(-1)[segment.place]
                        yield Slot(
                            prefix + segment.name, segment.shape, segment.start, values, not engine.partitions.sharded
                        )
                trained |= {segment.name for segment in partition.segments}
        for name, tensor in named_tensors(self.task)[0].items():
            if name not in trained:
                with GatheredParameters(tensor, modifier_rank=0 if write else None):
                    yield from _whole(WEIGHTS + name, tensor, write)
        if ema:
            for name, average in zip(self.buffers.names, ema.buffers, strict=True):
                yield from _whole(EMA + name, average, write)


def _whole(name: str, tensor: Tensor, write: bool) -> Iterator[Slot]:
    """A frozen weight or a buffer. Under half-precision weights it is stored as fp32, like the trained ones."""
    is_half = isinstance(tensor, nn.Parameter) and tensor.dtype in (torch.float16, torch.bfloat16)
    values = (tensor.detach().float() if is_half else tensor.detach()).contiguous().view(-1)
    yield Slot(name, tuple(tensor.shape), 0, values, replicated=True)
    if write and values.data_ptr() != tensor.data_ptr():
        tensor.data.copy_(values.view(tensor.shape))


def _describe(engine: PartEngine) -> dict[str, Any]:
    """Every parameter is updated in every step, so one parameter's counters hold for all."""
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
    """Tensors that exist are kept, since DeepSpeed's NVMe swapper knows them by identity."""
    master = partition.master
    state = engine.optimizer.state[master]
    for key in described["per_element"]:
        if key not in state:
            state[key] = torch.zeros_like(master)
    on_device = any(engine.optimizer.defaults.get(option) for option in ("fused", "capturable"))
    for key, count in described["counters"].items():
        state[key] = torch.tensor(count, dtype=torch.float32, device=master.device if on_device else "cpu")
    state.update(described["values"])
