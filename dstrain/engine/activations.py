"""What a pass stores for its backward pass, region by region, and what to recompute so that it fits a budget."""

from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

# Writing a byte takes about as long as this many operations, on a GPU as on a CPU.
_FLOPS_PER_BYTE = 50


@dataclass
class Call:
    """One call of a region, or with no `region` the operators between two such calls. The sets number tensors."""

    region: str | None = None
    inputs: set[int] = field(default_factory=set)
    outputs: set[int] = field(default_factory=set)
    stored: set[int] = field(default_factory=set)
    flops: int = 0
    repeatable: bool = True
    """False if it overwrites an input or a weight."""
    fills_stored: bool = False
    """Whether it writes to a tensor after storing it, as RReLU does with its noise."""

    @property
    def inner(self) -> set[int]:
        """What recomputing it frees."""
        return self.stored - self.inputs - self.outputs


@dataclass(frozen=True)
class Recomputation:
    regions: frozenset[str] = frozenset()
    """Those that are recomputed whole when they run eagerly."""
    allowances: dict[str, int] = field(default_factory=dict)
    """The bytes that a block may store besides its inputs and outputs when it is compiled."""
    may_stop_early: frozenset[str] = frozenset()
    """The regions whose repeat may end with the last tensor that they store."""


@dataclass(frozen=True)
class Activations:
    sizes: list[int]
    """The bytes of each tensor. What exists anyway, such as weights and the batch, counts as 0."""
    passes: list[list[Call]]
    blocks: frozenset[str]
    """The regions that are repeated blocks."""
    unfused: frozenset[int] = frozenset()
    """The tensors that a compiler cannot do without: the factors and results of matrix products."""

    def scaled(self, factors: Iterable[float]) -> "Activations":
        return replace(self, sizes=[int(size * factor) for size, factor in zip(self.sizes, factors, strict=True)])

    def as_compiled(self) -> "Activations":
        """An estimate of what is stored once the blocks are compiled."""
        passes = [
            [replace(c, stored=(c.stored & self.unfused) | c.inputs) if c.region in self.blocks else c for c in calls]
            for calls in self.passes
        ]
        return replace(self, passes=passes)

    def peak(self, recomputed: Set[str] = frozenset()) -> int:
        """The most that any pass holds, counting a region's activations while it is recomputed."""
        peak = 0
        for calls in self.passes:
            held, total = set[int](), 0
            for call in calls:
                kept = call.inputs if call.region in recomputed else call.stored
                total += self._bytes(kept - held)
                held |= kept
                peak = max(peak, total + self._bytes(call.stored - held))
        return peak

    @property
    def unrepeatable(self) -> set[str | None]:
        return {call.region for call in self._calls() if not call.repeatable}

    @property
    def may_stop_early(self) -> frozenset[str]:
        regions = {call.region for call in self._calls() if call.region}
        return frozenset(regions - {call.region for call in self._calls() if call.fills_stored})

    @property
    def least(self) -> int:
        return min(peak for _, peak in self._ladder)

    def within(self, limit: int) -> Recomputation:
        """As little recomputation as meets `limit`, or else the most that helps."""
        limit = max(limit, self.least)
        regions = next(regions for regions, peak in self._ladder if peak <= limit)
        if not regions:
            return Recomputation()
        # The peak is convex in the share that compiled blocks keep, so the chord between its ends is a bound.
        others = regions - self.blocks
        lowest, highest = self.peak(others | self.blocks), self.peak(others)
        share = min(max((limit - lowest) / max(highest - lowest, 1), 0), 1)
        inner = Counter[str]()
        for call in self._calls():
            if call.region in self.blocks and call.repeatable:
                inner[call.region] = max(inner[call.region], self._bytes(call.inner))
        return Recomputation(regions, {name: int(share * size) for name, size in inner.items()}, self.may_stop_early)

    @cached_property
    def _ladder(self) -> list[tuple[frozenset[str], int]]:
        """Ever larger sets of regions with their peaks. What is cheapest to repeat for each byte comes first, and of
        equal regions the earlier, since the later ones' activations are gone by the time that it is repeated."""
        flops, freed = Counter[str](), Counter[str]()
        barred = self.unrepeatable
        for call in self._calls():
            if call.region and call.region not in barred:
                flops[call.region] += call.flops + _FLOPS_PER_BYTE * sum(self.sizes[each] for each in call.stored)
                freed[call.region] += self._bytes(call.inner)
        order = sorted(+freed, key=lambda name: (name not in self.blocks, float(f"{flops[name] / freed[name]:.1g}")))
        return [(regions := frozenset(order[:count]), self.peak(regions)) for count in range(len(order) + 1)]

    def _calls(self) -> Iterable[Call]:
        return (call for calls in self.passes for call in calls)

    def _bytes(self, tensors: Iterable[int]) -> int:
        return sum(self.sizes[each] for each in tensors)
