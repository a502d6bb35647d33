"""A forward pass as plain numbers, and the memory that its backward pass needs for a given set of kept values."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from functools import cached_property

NO_CALL = -1


@dataclass
class Trace:
    sizes: list[int] = field(default_factory=list)
    makers: list[int] = field(default_factory=list)
    """For each value the call that gives it, or NO_CALL if it cannot be computed again."""
    inputs: list[tuple[int, ...]] = field(default_factory=list)
    outputs: list[tuple[int, ...]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    stored: list[tuple[int, ...]] = field(default_factory=list)
    """What each node of the autograd graph has stored, in the order of the forward pass."""

    @cached_property
    def stored_values(self) -> frozenset[int]:
        return frozenset(value for values in self.stored for value in values)

    def bytes_of(self, values: Iterable[int]) -> int:
        return sum(self.sizes[value] for value in values)

    def repeats(self, wanted: Iterable[int], kept: Set[int], known: Set[int] = frozenset()) -> set[int]:
        """The calls, besides those `known`, that give the values `wanted` from those `kept`."""
        calls, pending = set(), list(wanted)
        while pending:
            call = self.makers[value := pending.pop()]
            if not (value in kept or call == NO_CALL or call in calls or call in known):
                calls.add(call)
                pending += self.inputs[call]
        return calls

    def cost(self, kept: Set[int]) -> float:
        return sum(self.seconds[call] for call in self.repeats(self.stored_values, kept))

    def memory(self, kept: Set[int]) -> list[int]:
        """The most bytes held while each node runs backward, recomputed ones included. It mirrors `values._restore`."""
        sizes, makers, users = self.sizes, self.makers, [0] * len(self.sizes)
        for values in [*self.stored, *(self.inputs[call] for call in self.repeats(self.stored_values, kept))]:
            for value in values:
                users[value] += 1
        held = {value for value, count in enumerate(users) if count and (value in kept or makers[value] == NO_CALL)}
        live, peaks = self.bytes_of(held), []

        def release(values: tuple[int, ...]) -> int:
            for value in values:
                users[value] -= 1
            return sum(sizes[value] for value in values if not users[value])

        for values in reversed(self.stored):
            peak, pending = live, list(reversed(values))
            while pending:
                if pending[-1] in held:
                    pending.pop()
                elif lacking := [value for value in self.inputs[makers[pending[-1]]] if value not in held]:
                    pending.append(lacking[0])
                else:
                    call = makers[pending[-1]]
                    peak = max(peak, live + self.bytes_of(self.outputs[call]))
                    made = [value for value in self.outputs[call] if users[value] and value not in held]
                    held.update(made)
                    live += self.bytes_of(made) - release(self.inputs[call])
            peaks.append(peak)
            live -= release(values)
        return peaks

    def peak(self, kept: Set[int]) -> int:
        return max(self.memory(kept), default=0)
