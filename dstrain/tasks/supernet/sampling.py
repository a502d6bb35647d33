"""The phase `sample_flops`: draws subnets whose cost lies in a range."""

import logging
import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from pydantic import ValidationError

from dstrain.data.sampler import SampleRng, shuffled
from dstrain.errors import UserError
from dstrain.models.supernet.design import Design
from dstrain.models.supernet.elastic import Supernet
from dstrain.models.supernet.naming import name_of
from dstrain.tasks.services import Services
from dstrain.tasks.supernet.files import Journal, read_record, write_record, write_table
from dstrain.tasks.supernet.settings import MOST_SUBNETS, Search

FOLDER = "sample_flops"
DEFAULT_COUNT = 500
ROUND = 1000
# A space of up to this many combinations is enumerated, and a larger one is sampled.
LISTED = 20_000
UNIFORM_DRAWS = 5000
DRAWS_PER_SUBNET = 20

log = logging.getLogger(__name__)


class Candidates:
    """The sequence of subnets to consider. It depends only on the space and the seed."""

    def __init__(self, supernet: Supernet, seed: int, count: float) -> None:
        self.space, self.seed = supernet.space, seed
        self.listed = self.space.combinations <= max(LISTED, min(count, MOST_SUBNETS))
        self.count = self.space.combinations if self.listed else LISTED + DRAWS_PER_SUBNET * int(count)

    def __getitem__(self, number: int) -> Design:
        if self.listed:
            return self.space.numbered(shuffled(range(number, number + 1), self.count, self.seed, 0)[0])
        rng = SampleRng("subnet", self.seed, number)
        # Uniform draws all cost about the same, so later ones are biased towards small or large subnets.
        lean = 1.0 if number < UNIFORM_DRAWS else rng.log_uniform(1 / 32, 32)
        return self.space.at(rng.uniform() ** lean for _ in self.space.knobs)


def require_reachable(supernet: Supernet, search: Search) -> None:
    """Raises a UserError if no subnet of the space can meet the search's settings."""
    least, most = (flops_of(supernet, supernet.space.named(name)) for name in ("smallest", "largest"))
    possible = f"The subnets cost {_shown((least, most))} multiply-adds."
    if search.flops_range and (search.flops_range[1] < least or search.flops_range[0] > most):
        raise UserError(f"search.flops_range: no subnet costs {_shown(search.flops_range)}. {possible}")
    if search.budget is not None and search.budget < least:
        raise UserError(f"search.budget: no subnet costs as little as {search.budget:,.0f}. {possible}")
    if search.count == "all" and supernet.space.combinations > MOST_SUBNETS:
        raise UserError(
            f"search.count: all takes a space of up to {MOST_SUBNETS:,} combinations, but this has "
            f"{supernet.space.combinations:,}. Give a number."
        )


def flops_of(supernet: Supernet, design: Design) -> int:
    return supernet.blueprint_of(design).cost().flops


def row_of(supernet: Supernet, design: Design) -> dict[str, Any]:
    """Returns a subnet's row in the tables: its costs and its name."""
    return asdict(supernet.blueprint_of(design).cost()) | {"subnet": name_of(design, supernet.space)}


def as_sampled_before(supernet: Supernet, solver: Services, search: Search) -> Search:
    """Fills the settings that `search` leaves unset with those of the last `sample_flops`."""
    earlier = read_record(file := solver.folder / FOLDER / "search.json") or {}
    try:
        require_reachable(supernet, search := Search.model_validate(earlier | search.model_dump(exclude_none=True)))
    except (UserError, ValidationError) as error:
        raise UserError(f"{file} no longer fits, so run --phase sample_flops again.\n{error}") from None
    return search


def sample_flops(supernet: Supernet, solver: Services, search: Search) -> dict[Design, dict[str, Any]]:
    """Writes the table of costs, and returns each subnet's row, the cheapest first."""
    folder = solver.folder / FOLDER
    designs = _draw(supernet, solver, search)
    rows = dict(sorted(((design, row_of(supernet, design)) for design in designs), key=lambda item: item[1]["flops"]))
    write_table(folder / "subnets.csv", table := list(rows.values()))
    write_record(folder / "search.json", search.model_dump(exclude={"budget"}))
    costs = _shown((table[0]["flops"], table[-1]["flops"]))
    log.info(f"{len(rows):,} subnets that cost {costs} multiply-adds are in {folder / 'subnets.csv'}")
    return rows


def _draw(supernet: Supernet, solver: Services, search: Search) -> list[Design]:
    wanted = math.inf if search.count == "all" else search.count or DEFAULT_COUNT
    low, high = search.flops_range or (0, math.inf)
    candidates = Candidates(supernet, solver.seed, wanted)
    found: dict[Design, None] = {}
    missed: set[int] = set()
    with solver.bar("Counting costs") as show:
        for number, flops in enumerate(_costs(supernet, solver, candidates)):
            if low <= flops <= high:
                found[candidates[number]] = None
            else:
                missed.add(flops)
            if len(found) == wanted:
                return list(found)
            if number % ROUND == 0:
                show(round(max(number / candidates.count, len(found) / wanted) * 100), 100)
    among = "The space has" if candidates.listed else f"{candidates.count:,} draws found"
    if not found:
        sides = [max((f for f in missed if f < low), default=0), min((f for f in missed if f > high), default=0)]
        nearest = " and ".join(f"{flops:,}" for flops in sides if flops)
        raise UserError(
            f"task.params.search.flops_range: {among} no subnet that costs {_shown((low, high))}. "
            f"The nearest cost {nearest} multiply-adds."
        )
    if isinstance(search.count, int):
        log.warning(f"{among} only {len(found):,} of the {wanted:,} subnets that were asked for.")
    return list(found)


def _costs(supernet: Supernet, solver: Services, candidates: Candidates) -> Iterator[int]:
    facts = {"model": model_facts(supernet), "seed": candidates.seed, "listed": candidates.listed}
    journal = Journal(solver.folder / FOLDER, facts)
    for start in range(0, candidates.count, ROUND):
        solver.tick()
        numbers = range(start, min(start + ROUND, candidates.count))
        if missing := [number for number in numbers if str(number) not in journal.results]:
            journal.add(
                {str(number): flops_of(supernet, candidates[number]) for number in solver.dims.own_share(missing)}
            )
        yield from (journal.results[str(number)] for number in numbers)


def model_facts(supernet: Supernet) -> list[Any]:
    return [supernet.space.model_dump(), supernet.block, supernet.channels, supernet.classes]


def _shown(bounds: tuple[float, float]) -> str:
    return f"from {bounds[0]:,.0f} to {bounds[1]:,.0f}"
