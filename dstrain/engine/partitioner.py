"""Turns a budget in bytes into the `activation_memory_budget` of torch's compiler, which is a share."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils.checkpoint import CheckpointPolicy

_TRIES = 6
# At exactly 0 the compiler stores nothing at all, not even what it is told that it must.
_LEAST_SHARE = 1e-6


@dataclass(frozen=True)
class BudgetPartitioner(CustomPartitionerFn):
    """Splits a block's graph into a forward and a backward part, so that at most `allowance` bytes are stored besides
    the block's inputs, weights and outputs."""

    allowance: int

    def __call__(self, gm: GraphModule, joint_inputs: Sequence[object], **kwargs: Any) -> tuple[Any, Any]:
        def split(graph: GraphModule, share: float) -> tuple[Any, Any]:
            with torch._functorch.config.patch(activation_memory_budget=share):
                return min_cut_rematerialization_partition(graph, joint_inputs, **kwargs)

        def fits(share: float) -> bool:
            forward, _ = split(GraphModule(gm, copy.deepcopy(gm.graph)), share)
            return _stored_bytes(forward, kwargs["num_fwd_outputs"]) <= self.allowance

        # Under a budget, the compiler would draw dropout's seeds anew in the backward pass, and so get wrong gradients.
        for node in filter(_draws, gm.graph.nodes):
            for kept in list(node.users) if isinstance(node.meta.get("val"), tuple | list) else [node]:
                kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        draws = sum(map(_draws, gm.graph.nodes))
        # The share is of what the compiler would store unasked, and is met only roughly. So the result is measured.
        low, high = (1.0, 1.0) if self.allowance and fits(1.0) else (_LEAST_SHARE, 1.0)
        for _ in range(_TRIES if self.allowance and low < high else 0):
            middle = (low + high) / 2
            low, high = (middle, high) if fits(middle) else (low, middle)
        halves = split(gm, low)
        if sum(_draws(node) for half in halves for node in half.graph.nodes) > draws:
            raise RuntimeError("under this budget, the compiler would repeat a random draw.")
        return halves

    def uuid(self) -> str:
        """A part of the key in the compiler's cache."""
        return f"dstrain budget 2: {self.allowance}"


def _draws(node: Node) -> bool:
    """The compiler's own operators for random numbers are functions of the seeds, which alone are drawn."""
    name = str(node.target)
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    if name.startswith("prims.inductor_"):
        return name.startswith("prims.inductor_seed")
    # torch's attention is tagged as random even without dropout, when it can be repeated like any other operator.
    return is_random and ("attention" not in name or bool(_argument(node, "dropout_p")))


def _argument(node: Any, name: str) -> Any:
    names = [argument.name for argument in node.target._schema.arguments]
    return (dict(zip(names, node.args, strict=False)) | dict(node.kwargs)).get(name)


def _stored_bytes(forward: GraphModule, results: int) -> int:
    def storages(nodes: Sequence[Any]) -> dict[int, int]:
        values = [node.meta.get("val") for node in nodes if isinstance(node, Node)]
        tensors = [
            value for value in values if isinstance(value, torch.Tensor) and not has_free_unbacked_symbols(value)
        ]
        return {tensor.untyped_storage()._cdata: _hint(tensor.untyped_storage().nbytes()) for tensor in tensors}

    outputs: Any = forward.graph.output_node().args[0]
    there_anyway = storages([*forward.graph.find_nodes(op="placeholder"), *outputs[:results]])
    return sum(size for storage, size in storages(outputs[results:]).items() if storage not in there_anyway)


def _hint(size: Any) -> int:
    """A size that may vary, at the value that it has now."""
    return size if isinstance(size, int) else int(size.node.hint)
