"""A run's plan: made once, logged, and kept on resuming as long as nothing that it rests on has changed."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from pydantic import TypeAdapter

from dstrain.checkpoint.location import Location
from dstrain.config.sizes import in_units
from dstrain.errors import UserError
from dstrain.ops import ranks
from dstrain.solver.planning.options import Option
from dstrain.solver.planning.planner import Planner, shortfall, table

PLAN = "configs/plan.json"

log = logging.getLogger(__name__)


def decide(planner: Planner, earlier: Location | None) -> Option:
    """`earlier` is the folder of the run that is continued. Free memory varies, and must not change its course."""
    if kept := ranks.from_first(_earlier_choice(planner, earlier) if earlier and ranks.rank() == 0 else None):
        return kept
    limit = planner.config.solver.memory_limit
    if not (limit or ranks.from_first(not earlier or (earlier / PLAN).exists())):
        # The run was begun without a plan, and so in the plain way.
        planner = replace(planner, hardware=replace(planner.hardware, memory=2**60))
    options, hardware = ranks.from_first(planner.options()), planner.hardware
    chosen = options[0]
    if not chosen.fits and limit:
        raise UserError(f"solver.memory_limit cannot be met: {shortfall(chosen, hardware)}.\n{table(options)}")
    if len(options) > 1 or not planner.is_plain(chosen):
        log.info(f"The plan for {in_units(hardware.memory)} per rank takes the first of these:\n{table(options)}")
    if not chosen.fits:
        log.warning(f"This run may run out of memory: {shortfall(chosen, hardware)}.")
    return chosen


def record(planner: Planner, chosen: Option, folder: Location) -> None:
    if ranks.rank() == 0:
        (folder / PLAN).replace(json.dumps({"given": _given(planner), "chosen": asdict(chosen)}, indent=2).encode())


def _earlier_choice(planner: Planner, folder: Location) -> Option | None:
    with suppress(FileNotFoundError, ValueError, KeyError):
        stored = json.loads((folder / PLAN).read())
        if stored["given"] == _given(planner):
            return TypeAdapter(Option).validate_python(stored["chosen"])
    return None


def _given(planner: Planner) -> dict[str, Any]:
    solver, loader = planner.config.solver, planner.config.dataloader
    return {
        "hardware": planner.hardware.name,
        "ranks": planner.hardware.ranks,
        "deepspeed": "auto" if planner.config.deepspeed == "auto" else planner.layout.zero,
        "precision": str(planner.layout.precision),
        **solver.model_dump(mode="json", include={"memory_limit", "activation_checkpointing", "ema", "compile"}),
        **loader.model_dump(mode="json", include={"global_batch_size", "micro_batch_size", "progressive_sizes"}),
    }
