"""Hands gradients to ZeRO-2 and ZeRO-3 in one order on all ranks.

DeepSpeed reduces them as they arrive, and so mixes them up if the ranks use different parameters. With a fixed order,
and zeros for what a rank has not used, any model is right and no pass needs to ask the other ranks.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from dstrain.distributed import ranks
from dstrain.engine.partitions import Names, whole_shape
from dstrain.errors import UserError


class GradientOrder:
    """Replaces DeepSpeed's gradient hooks with ones that reduce the gradients in a fixed order."""

    def __init__(self, zero: Any, stage: int, module: nn.Module, names: Names) -> None:
        self._stage, self._names = stage, names
        groups = zero.fp16_groups if stage == 3 else zero.bit16_groups
        self._reduce = {
            parameter: partial(zero.reduce_ready_partitions_and_remove_grads, parameter)
            if stage == 3
            else partial(zero.process_gradients, parameter, number)
            for number, group in enumerate(groups)
            for parameter in group
        }
        self._order = [parameter for parameter in module.parameters() if parameter in self._reduce][::-1]
        self._places: dict[Tensor, int] = {}
        self._reentrant, self._next, self._arrived = False, 0, set[Tensor]()
        # That includes DeepSpeed's hook on a whole block, which fires too early if the block's input needs no gradient.
        for hook in [*zero._grad_acc_hooks, *getattr(zero, "_leaf_module_hooks", [])]:
            hook.remove()
        self.hooks = [parameter.register_post_accumulate_grad_hook(self._arrive) for parameter in self._order]
        self._epilogue = zero.overlapping_partition_gradients_reduce_epilogue
        zero.overlapping_partition_gradients_reduce_epilogue = self._end

    def begin(self, loss: Tensor) -> None:
        """Call this before each backward pass. The first call takes the order from rank 0's graph."""
        if not self._places:
            numbers, self._reentrant = ranks.from_first(_order_of_arrival(loss, self._order))
            self._order = [self._order[number] for number in numbers]
            self._places = {parameter: place for place, parameter in enumerate(self._order)}
        self._next, self._arrived = 0, set()

    def _arrive(self, parameter: Tensor) -> None:
        if self._places[parameter] < self._next:
            raise UserError(
                f"{self._names[parameter]} gets its gradient in several backward passes, as under checkpointing with "  # type: ignore[index]
                f"use_reentrant=True, which ZeRO-{self._stage} cannot reduce. Use use_reentrant=False, zero0 or zero1."
            )
        self._arrived.add(parameter)
        while self._next < len(self._order) and self._is_final(self._order[self._next]):
            self._hand_over()

    def _is_final(self, parameter: Tensor) -> bool:
        """Whether this backward pass will add nothing more to the parameter's gradient."""
        if parameter in self._arrived or self._reentrant:  # a reentrant checkpoint hides its weights from the graph
            return parameter in self._arrived
        return not torch._C._will_engine_execute_node(get_gradient_edge(parameter).node)

    def _hand_over(self) -> None:
        parameter, self._next = self._order[self._next], self._next + 1
        if parameter.grad is None:
            # A gradient must have its parameter's shape, and ZeRO-3 may have emptied that.
            values, parameter.data = parameter.data, parameter.new_zeros(whole_shape(parameter))
            parameter.grad, parameter.data = parameter.data, values
        self._reduce[parameter]()

    def _end(self) -> None:
        while self._next < len(self._order):
            self._hand_over()
        self._epilogue()


def _order_of_arrival(loss: Tensor, parameters: list[nn.Parameter]) -> tuple[list[int], bool]:
    """Returns the parameters' indices in the order in which backward finishes their gradients.

    Also returns whether the graph has reentrant checkpoints, in which case the order is left unchanged.
    """
    first_use: dict[Any, int] = {}
    seen: set[Any] = set()
    pending: list[Any] = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            for earlier, _ in node.next_functions:
                pending.append(earlier)
                if (weight := getattr(earlier, "variable", None)) is not None:
                    first_use[weight] = min(first_use.get(weight, node._sequence_nr()), node._sequence_nr())
    if any("Checkpoint" in node.name() for node in seen):
        return list(range(len(parameters))), True
    return sorted(range(len(parameters)), key=lambda number: -first_use.get(parameters[number], -1)), False
