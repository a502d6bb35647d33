"""`solver.activation_checkpointing: 2GiB`: each pass on a tape, with a choice of values that is made once per graph."""

import logging
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

from dstrain.config.sizes import in_units
from dstrain.engine.recompute.choice import choose, leanest
from dstrain.engine.recompute.tape import Precedent, Tape
from dstrain.engine.recompute.trace import Trace
from dstrain.errors import UserError
from dstrain.ops import ranks

# A graph's first pass pays for warming up, so the choice is made again from the faster of two timings.
_TIMED_PASSES = 2
_REMEMBERED_GRAPHS = 64

log = logging.getLogger(__name__)


@dataclass
class _Choice:
    kept: set[int]
    seconds: list[float]
    timings: int = 1


class Budget:
    """Which values are dropped changes no result, so the choice may rest on timings."""

    def __init__(self, limit: int, sharded: Sequence[nn.Parameter] = ()) -> None:
        self.limit, self._sharded, self._warned = limit, sharded, False
        self._choices: dict[int, _Choice] = {}
        self._precedents: dict[Hashable, tuple[Precedent, bool]] = {}

    @contextmanager
    def forward_pass(self, name: Hashable) -> Iterator[None]:
        """Passes of one `name` are expected to be alike."""
        precedent, settled = self._precedents.get(name, (None, False))
        tape = Tape(self.limit, precedent, timed=not settled)
        with tape.recording():
            yield
        trace = tape.trace()
        graph = hash((tuple(trace.sizes), tuple(trace.inputs), tuple(trace.stored)))
        choice = self._choice(graph, trace, timed=not settled)
        kept = self._agreed(choice.kept, graph, tape) if self._sharded and ranks.world_size() > 1 else choice.kept
        self._precedents[name] = (Precedent(tape.operators, kept), settled or choice.timings >= _TIMED_PASSES)
        tape.settle(kept)

    def _agreed(self, kept: set[int], graph: int, tape: Tape) -> set[int]:
        """Under ZeRO-3 a repeated call may gather a weight, which all ranks must do together."""
        held = hash(tuple(value.storage is None for value in tape.values))
        passes = set(ranks.gather_objects((graph, held)))
        alike = len({graph for graph, _ in passes}) == 1
        if len(passes) > 1:
            tape.hold_weights(self._sharded)
        if not (alike or self._warned):
            self._warned = True
            log.warning(
                "The ranks' passes differ in shapes or operators, so under an activation budget ZeRO-3 holds whole "
                "weights through the backward pass. Pad to one shape, or use solver.activation_checkpointing: full."
            )
        return ranks.from_first(kept) if alike else kept

    def _choice(self, graph: int, trace: Trace, timed: bool) -> _Choice:
        known = self._choices.get(graph)
        if known and (known.timings >= _TIMED_PASSES or not timed):
            return known
        if known:
            trace.seconds = list(map(min, trace.seconds, known.seconds))
        whole = trace.bytes_of(trace.stored_values)
        if whole > self.limit and not known and (least := trace.peak(leanest(trace))) > self.limit:
            raise UserError(
                f"solver.activation_checkpointing: {in_units(self.limit)} cannot be met. This model and micro-batch "
                f"need at least {in_units(least, math.ceil)}, and {in_units(whole)} with no recomputation. "
                "Raise the budget, or lower dataloader.micro_batch_size."
            )
        kept = choose(trace, self.limit)
        if known and len(self._choices) == 1:
            log.info(
                f"Of {in_units(whole)} of activations, at most {in_units(trace.peak(kept))} are held. "
                f"That repeats {trace.cost(kept) / sum(trace.seconds):.0%} of the forward pass."
            )
        if not known and len(self._choices) >= _REMEMBERED_GRAPHS:
            del self._choices[next(iter(self._choices))]
        self._choices[graph] = _Choice(kept, trace.seconds, known.timings + 1 if known else 1)
        return self._choices[graph]
