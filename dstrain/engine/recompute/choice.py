"""Which values to keep, so that a backward pass stays within a budget at the least recomputation."""

import heapq
import math
from itertools import accumulate

from dstrain.engine.recompute.trace import NO_CALL, Trace

# Values below this share of the largest one, such as BatchNorm's means, are not worth a decision.
_NEGLIGIBLE = 0.01
_LEVELS = 14


def choose(trace: Trace, budget: int) -> set[int]:
    """`budget` must be at least the peak of `leanest(trace)`."""
    kept = _drop_cheapest(trace, budget)
    if trace.peak(kept) > budget:
        kept = leanest(trace)
    dropped = trace.stored_values - kept
    for value in sorted(dropped, key=lambda v: -trace.seconds[trace.makers[v]] / max(trace.sizes[v], 1)):
        if trace.peak(kept | {value}) <= budget:
            kept.add(value)
    return kept


def _drop_cheapest(trace: Trace, budget: int) -> set[int]:
    """Drop by seconds per byte, passing over values whose recomputation would bring back more than they free."""
    kept, repeated = set(trace.stored_values), set[int]()
    memory = trace.memory(kept)
    unit = max([*memory, 1])
    smallest = max(_NEGLIGIBLE * max((trace.sizes[value] for value in kept), default=0), 1)

    def pressure(memory: list[int]) -> float:
        return sum((held / unit) ** 16 for held in memory)  # nearly the peak, but it also sees a fall beside it

    def price(value: int) -> float:
        calls = trace.repeats([value], kept - {value}, repeated)
        return sum(trace.seconds[call] for call in calls) / trace.sizes[value]

    queue: list[tuple[float, int]] = []
    passed_over = [value for value in kept if trace.sizes[value] >= smallest and trace.makers[value] != NO_CALL]
    retry_at: float = math.inf
    while max(memory, default=0) > budget:
        if max(memory) < retry_at * (0.9 if queue else 0.98):
            queue, passed_over, retry_at = queue + [(price(value), value) for value in passed_over], [], max(memory)
            heapq.heapify(queue)
        if not queue:
            break
        earlier, value = heapq.heappop(queue)
        if (now := price(value)) > earlier * 1.01:
            heapq.heappush(queue, (now, value))
        elif pressure(trial := trace.memory(kept - {value})) < pressure(memory):
            kept.remove(value)
            repeated |= trace.repeats([value], kept, repeated)
            memory = trial
        else:
            passed_over.append(value)
    return kept


def leanest(trace: Trace) -> set[int]:
    """The least memory that is on offer. It depends on sizes alone, so a stated least holds in the next run too."""
    cuts = _Cuts(trace)
    total = trace.bytes_of(trace.stored_values)
    candidates = [set(trace.stored_values), *(cuts.kept_for(total * 0.6 * 0.75**level) for level in range(_LEVELS))]
    low = min(map(trace.peak, candidates))
    candidates += [cuts.kept_for(low * share / 20) for share in range(10, 21)]
    return min(candidates, key=trace.peak)


class _Cuts:
    """Cuts the pass into runs of calls. Only what crosses a cut is kept, and each run is repeated in its turn."""

    def __init__(self, trace: Trace) -> None:
        self.trace, count = trace, len(trace.inputs)
        needed = trace.repeats(trace.stored_values, frozenset())
        self.last_read = {v: call for call in sorted(needed) for v in trace.inputs[call] if trace.makers[v] != NO_CALL}
        crossing = [0] * (count + 1)
        for value, last in self.last_read.items():
            crossing[trace.makers[value] + 1] += trace.sizes[value]
            crossing[last + 1] -= trace.sizes[value]
        self.crossing = list(accumulate(crossing))
        stored = (trace.bytes_of(trace.stored_values.intersection(outputs)) for outputs in trace.outputs)
        self.stored_before = list(accumulate(stored, initial=0))

    def kept_for(self, target: float) -> set[int]:
        run_of: list[int] = []
        start, held, count = 0, 0, len(self.trace.inputs)
        while start < count:
            room, end = max(target - held, target / 4), start + 1
            while end < count and self.stored_before[end + 1] - self.stored_before[start] <= room:
                end += 1
            if end < count:
                end = min(range(end, (start + end) // 2, -1), key=self.crossing.__getitem__)
            run_of += [start] * (end - start)
            start, held = end, held + self.crossing[end]
        return {value for value, last in self.last_read.items() if run_of[self.trace.makers[value]] != run_of[last]}
