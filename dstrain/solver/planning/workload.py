"""What a task's passes store and compute, from one recorded pass over a few samples."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode

from dstrain.data.reading import global_generators_kept, read_batch, source_of
from dstrain.data.sampler import SampleRng
from dstrain.data.transfer import map_tensors
from dstrain.distributed.parallel_dims import ParallelDims
from dstrain.engine.activations import Activations
from dstrain.engine.layout import Layout
from dstrain.engine.prepare import swap_layers
from dstrain.kernels.head_loss import CHUNK_LOGITS
from dstrain.models.blocks import repeated_blocks, split_into_regions
from dstrain.solver.planning.probe import Probe
from dstrain.tasks import Step, Task
from dstrain.tasks.base import outside_parts


@dataclass
class Workload:
    """Each figure is that of a micro-batch: the most of any pass, or for work the sum."""

    samples: int = 1
    batch_bytes: int = 0
    flops: int = 0
    recorded: Activations = field(default_factory=lambda: Activations([], [], frozenset()))
    growing: frozenset[int] = frozenset()
    """The tensors that grow with the batch."""
    operators: list[set[int]] = field(default_factory=list)
    """The tensors that each operator reads or makes."""
    logits: int = 0
    """Those of a fused loss, of which a chunk lives unseen inside its operator."""
    written: frozenset[str] = frozenset()
    """The weights that the model changes itself."""
    gradient_order: int = 0
    """1 if the loss takes gradients itself, and 2 if those are differentiated again, as in a gradient penalty."""
    failure: str | None = None
    """Why the trial pass failed, if it did. Nothing else is known then."""
    _scaled: dict[int, Activations] = field(default_factory=dict)

    @property
    def passes(self) -> int:
        return len(self.recorded.passes)

    def activations(self, micro: int) -> Activations:
        if micro not in self._scaled:
            tensors = range(len(self.recorded.sizes))
            self._scaled[micro] = self.recorded.scaled(
                micro / self.samples if n in self.growing else 1 for n in tensors
            )
        return self._scaled[micro]

    def working(self, micro: int, on_gpu: bool) -> int:
        """The batch, and the gradients of one operator's inputs and results."""
        sizes = self.activations(micro).sizes
        largest = max((sum(sizes[each] for each in tensors) for tensors in self.operators), default=0)
        chunk = min(self.logits * micro // self.samples, CHUNK_LOGITS["cuda" if on_gpu else "cpu"])
        return largest + (8 if on_gpu else 4) * chunk + self.batch_bytes * micro // self.samples


def sample_batch(task: Task, dataset: Any, count: int, side: int | None, device: torch.device) -> Any:
    if (made_up := task.sample_batch(dataset, count)) is not None:
        return map_tensors(lambda tensor: tensor.to(device), made_up)
    source = source_of(dataset)
    picks = [(index % len(source), SampleRng("plan", index)) for index in range(count)]
    return source.finish(read_batch(source, picks, replace=True, side=side).to(device))


def measure(task: Task, batch: Any, samples: int, step: Step, layout: Layout, *, real: bool) -> Workload:
    """Nothing of the task changes. Unless `real`, the weights are fakes that have shapes and no memory."""
    given, fakes = list[Tensor](), None if real else FakeTensorMode(allow_non_fake_inputs=True)
    map_tensors(given.append, batch)
    batch_bytes, parts = sum(tensor.nbytes for tensor in given), list(task.parts().values())
    with _stand_ins(task, layout, fakes), global_generators_kept():
        swap_layers(task.train(), replace(layout, dims=ParallelDims()), sync_bn=False)
        outside = outside_parts(task)
        weights = {name: weight for name, weight in task.named_parameters() if name not in outside}
        probe = Probe(fakes, list(weights.values()))
        numbers = {name: probe.number(weight) for name, weight in weights.items()}
        regions, blocks = split_into_regions(task, parts), {block for part in parts for block in repeated_blocks(part)}
        for name, region in regions.items():
            region.forward = partial(probe.region, name, region.forward)
        for one in task.passes(step):
            map_tensors(given.append, step.shared)
            probe.growing |= probe.numbers(given)
            with layout.precision.autocast(layout.device, cache=False):
                probe.record(partial(one.loss, batch, step))
        # An assignment to `.data` is no operator, but leaves the weight with another storage.
        written = [name for name, n in numbers.items() if n in probe.written or n != probe.number(weights[name])]
    block_names = frozenset(name for name, region in regions.items() if region in blocks)
    recorded = Activations(probe.sizes, probe.passes, block_names, frozenset(probe.unfused))
    growing = frozenset(probe.growing)
    return Workload(
        samples,
        batch_bytes,
        probe.flops,
        recorded,
        growing,
        probe.operators,
        probe.logits,
        frozenset(written),
        probe.gradient_order,
    )


@contextmanager
def _stand_ins(task: Task, layout: Layout, fakes: Any) -> Iterator[None]:
    made: dict[Tensor, Tensor] = {}
    outside = set(outside_parts(task).values())

    def stand_in(tensor: Tensor, copy: bool) -> Tensor:
        is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        dtype = (torch.float32 if tensor in outside else layout.precision.weight_type) if is_weight else tensor.dtype
        if fakes and (tensor.is_floating_point() or tensor.is_meta):
            values: Tensor = FakeTensor(fakes, torch.empty(tensor.shape, dtype=dtype, device="meta"), layout.device)
        else:
            values = tensor.detach().to(layout.device, dtype, copy=copy)
        return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values

    originals = [(module, dict(vars(module))) for module in task.modules()]
    try:
        for module, _ in originals:
            for kind in ("_parameters", "_buffers"):
                tensors = {name: tensor for name, tensor in vars(module)[kind].items() if tensor is not None}
                # A task changes its own buffers, which may be large, only after an update.
                copy = module is not task or kind == "_parameters"
                made |= {t: stand_in(t, copy) for t in tensors.values() if t not in made}
                vars(module)[kind] = vars(module)[kind] | {name: made[tensor] for name, tensor in tensors.items()}
            module._forward_pre_hooks = module._forward_pre_hooks.copy()
        yield
    finally:
        for module, attributes in originals:
            vars(module).clear()
            vars(module).update(attributes)
