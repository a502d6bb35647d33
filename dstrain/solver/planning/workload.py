"""What a task's passes store and compute, from one recorded pass over a few samples."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils.flop_counter import flop_registry

from dstrain.data.order import Draws
from dstrain.data.reading import global_generators_kept, read_batch, source_of
from dstrain.data.transfer import map_tensors
from dstrain.engine.precision import Precision
from dstrain.engine.recompute.choice import leanest
from dstrain.engine.recompute.tape import Tape
from dstrain.engine.recompute.trace import Trace
from dstrain.engine.recompute.values import Value, tensors_in
from dstrain.ops.head_loss import CHUNK_LOGITS
from dstrain.tasks import Step, Task

_LARGEST_REAL_ELEMENTS = 2**20


@dataclass
class Workload:
    """Each figure is that of a micro-batch: the most of any pass, or for work the sum."""

    samples: int = 1
    batch_bytes: int = 0
    flops: int = 0
    passes: list[tuple[Trace, list[bool]]] = field(default_factory=list)
    """With each trace, which of its values grow with the batch."""
    logits: int = 0
    """Those of a fused loss, of which a chunk lives unseen inside its operator."""
    _least: dict[int, int] = field(default_factory=dict)

    def stored(self, micro: int) -> int:
        return max((trace.bytes_of(trace.stored_values) for trace in self._scaled(micro)), default=0)

    def least(self, micro: int) -> int:
        if micro not in self._least:
            self._least[micro] = max((trace.peak(leanest(trace)) for trace in self._scaled(micro)), default=0)
        return self._least[micro]

    def working(self, micro: int, on_gpu: bool) -> int:
        """The batch, and the gradients of one operator's inputs and results."""
        calls = (t.bytes_of(a + b) for t in self._scaled(micro) for a, b in zip(t.inputs, t.outputs, strict=True))
        chunk = min(self.logits * micro // self.samples, CHUNK_LOGITS["cuda" if on_gpu else "cpu"])
        return max(calls, default=0) + (8 if on_gpu else 4) * chunk + self.batch_bytes * micro // self.samples

    def traffic(self, micro: int) -> int:
        return sum(2 * sum(trace.sizes) for trace in self._scaled(micro))

    @property
    def calls(self) -> int:
        return sum(len(trace.inputs) for trace, _ in self.passes)

    def _scaled(self, micro: int) -> Iterator[Trace]:
        for trace, grows in self.passes:
            sizes = [size * micro // self.samples if g else size for size, g in zip(trace.sizes, grows, strict=True)]
            yield replace(trace, sizes=sizes)


def sample_batch(task: Task, dataset: Any, count: int, side: int | None, device: torch.device) -> Any:
    if (made_up := task.sample_batch(dataset, count)) is not None:
        return map_tensors(lambda tensor: tensor.to(device), made_up)
    source = source_of(dataset)
    picks = [(index % len(source), Draws("plan", index)) for index in range(count)]
    return source.finish(read_batch(source, picks, replace=True, side=side).to(device))


def measure(
    task: Task, batch: Any, samples: int, step: Step, precision: Precision, device: torch.device, *, real: bool
) -> Workload:
    """Nothing of the task changes. Unless `real`, the weights are fakes that have shapes and no memory."""
    workload, given = Workload(samples), list[Tensor]()
    map_tensors(given.append, batch)
    workload.batch_bytes = sum(tensor.nbytes for tensor in given)
    fakes = None if real else FakeTensorMode(allow_non_fake_inputs=True)
    with _stand_ins(task.train(), precision, device, fakes), global_generators_kept():
        for one in task.passes(step):
            tape = _Probe(fakes)
            map_tensors(given.append, step.shared)
            tape.growing.update(map(tape.value_of, tensors_in(given)))
            with tape.recording(), precision.autocast(device):
                loss = one.loss(batch, step)
            workload.passes.append((tape.trace(), [value in tape.growing for value in tape.values]))
            workload.flops += tape.flops
            workload.logits = max(workload.logits, tape.logits)
            del loss  # the graph had to live until it was read
    return workload


class _Probe(Tape):
    def __init__(self, fakes: FakeTensorMode | None) -> None:
        super().__init__(budget=0)
        self.flops, self.logits, self._fakes = 0, 0, fakes
        self.growing: set[Value] = set()
        """What follows from the batch, and so grows with it."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = tensors_in([args, list((kwargs or {}).values())])
        grows = any(self.value_of(tensor) in self.growing for tensor in given)
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        weights = {tensor.shape for tensor in given if isinstance(tensor, nn.Parameter)}  # a fused loss's gradient
        self.growing.update(self.value_of(t) for t in tensors_in(result) if grows and t.shape not in weights)
        return result

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """What follows from the batch alone is really computed, so that code may branch on it."""
        shape = args[0] if args and isinstance(args[0], list) and all(type(n) is int for n in args[0]) else []
        large = torch.Size(shape).numel() > _LARGEST_REAL_ELEMENTS
        with self._fakes if self._fakes and large else nullcontext():
            result = operator(*args, **kwargs)
        if operator is torch.ops.dstrain.head_loss.default:
            self.logits = len(args[0]) * len(args[1])
        if formula := flop_registry.get(operator.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        return result


@contextmanager
def _stand_ins(task: nn.Module, precision: Precision, device: torch.device, fakes: Any) -> Iterator[None]:
    made: dict[Tensor, Tensor] = {}

    def stand_in(tensor: Tensor, copy: bool) -> Tensor:
        is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        dtype = (precision.dtype if precision.half_weights else torch.float32) if is_weight else tensor.dtype
        if fakes and (tensor.is_floating_point() or tensor.is_meta):
            values: Tensor = FakeTensor(fakes, torch.empty(tensor.shape, dtype=dtype, device="meta"), device)
        else:
            values = tensor.detach().to(device, dtype, copy=copy)
        return nn.Parameter(values, tensor.requires_grad) if is_weight else values

    originals = [(module, dict(vars(module))) for module in task.modules()]
    try:
        for module, _ in originals:
            for kind in ("_parameters", "_buffers"):
                tensors = {name: tensor for name, tensor in vars(module)[kind].items() if tensor is not None}
                # A task changes its own buffers, which may be large, only after an update.
                made |= {t: stand_in(t, copy=module is not task) for t in tensors.values() if t not in made}
                vars(module)[kind] = vars(module)[kind] | {name: made[tensor] for name, tensor in tensors.items()}
        yield
    finally:
        for module, attributes in originals:
            vars(module).clear()
            vars(module).update(attributes)
