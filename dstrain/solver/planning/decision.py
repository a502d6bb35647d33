"""A run's plan: made once, logged, and kept on resuming as long as nothing that it rests on has changed."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from pydantic import TypeAdapter

from dstrain.checkpoint.location import Location
from dstrain.config.sizes import in_units
from dstrain.distributed import ranks
from dstrain.errors import RunError, UserError
from dstrain.solver.planning.options import MARGIN, Option
from dstrain.solver.planning.planner import Planner, shortfall, table

PLAN = "configs/plan.json"
_LEANER = 0.4

log = logging.getLogger(__name__)


def decide(planner: Planner, earlier: Location | None, failed: Option | None = None) -> Option:
    """`earlier` is the folder of the run that is continued. Free memory varies, and must not change its course.
    `failed` is a plan whose first update has just run out of memory."""
    if failed:
        return _leaner(planner, failed)
    if kept := ranks.from_first(_earlier_choice(planner, earlier) if earlier and ranks.rank() == 0 else None):
        return kept
    limit = planner.config.solver.memory_limit
    if not (limit or ranks.from_first(not earlier or (earlier / PLAN).exists())):
        # The run was begun without a plan, and so in the plain way.
        planner = replace(planner, hardware=replace(planner.hardware, memory=2**60))
    options, hardware = ranks.from_first(planner.options()), planner.hardware
    tell_of_failed_trial(planner, chosen := options[0])
    if not chosen.fits and limit:
        raise UserError(f"solver.memory_limit cannot be met: {shortfall(chosen, hardware)}.\n{table(options)}")
    if len(options) > 1 or not planner.is_plain(chosen):
        log.info(f"The plan for {in_units(hardware.memory)} per rank takes the first of these:\n{table(options)}")
    if not chosen.fits:
        log.warning(f"This run may run out of memory: {shortfall(chosen, hardware)}.")
    return chosen


def tell_of_failed_trial(planner: Planner, chosen: Option) -> None:
    if not (cause := planner.workload(planner.layout_of(chosen)).failure):
        return
    if planner.config.solver.memory_limit:
        raise UserError(
            f"solver.memory_limit cannot be planned for, because a trial pass failed: {cause}\nWithout it, set "
            "dataloader.micro_batch_size and solver.activation_checkpointing."
        )
    log.info(f"The plan leaves out activations, because a trial pass failed: {cause}")


def _leaner(planner: Planner, failed: Option) -> Option:
    """The prediction was too low by an unknown amount, so each try gives up a good part of what it can."""
    savings = [int(_LEANER * failed.activations), int(_LEANER * (failed.activations + failed.model_state))]
    for saving in savings:
        tighter = replace(planner, hardware=replace(planner.hardware, memory=int((failed.peak - saving) * MARGIN)))
        option = ranks.from_first(tighter.options()[0])
        if option.peak < failed.peak and _choices(option) != _choices(failed):
            return option
    # Without a trial pass, the plan knows nothing of activations.
    sizes = [size for size in planner.micro_batches() if 2 * size <= failed.micro_batch_size]
    if sizes:
        return replace(
            failed, micro_batch_size=sizes[0], compilation="none" if failed.compilation == "none" else "blocks"
        )
    if planner.config.solver.activation_checkpointing == "auto" and failed.activation_checkpointing == "none":
        return replace(failed, activation_checkpointing="full")
    raise RunError(
        "The first update ran out of memory, and the config leaves no leaner plan. Leave deepspeed, "
        "dataloader.micro_batch_size and solver.activation_checkpointing at auto, or use more ranks or smaller samples."
    )


def _choices(option: Option) -> tuple[Any, ...]:
    return option.deepspeed, option.micro_batch_size, option.activation_checkpointing


def record(planner: Planner, chosen: Option, folder: Location) -> None:
    if ranks.rank() == 0:
        (folder / PLAN).replace(json.dumps({"given": _given(planner), "chosen": asdict(chosen)}, indent=2).encode())


def _earlier_choice(planner: Planner, folder: Location) -> Option | None:
    with suppress(FileNotFoundError, ValueError, KeyError):
        stored = json.loads((folder / PLAN).read())
        if stored["given"] == _given(planner):
            kept, asked = TypeAdapter(Option).validate_python(stored["chosen"]), planner.config.solver.compile
            if asked == "auto" or asked == (kept.compilation != "none"):
                return kept
            return replace(kept, compilation="blocks" if asked else "none")
    return None


def _given(planner: Planner) -> dict[str, Any]:
    solver, loader = planner.config.solver, planner.config.dataloader
    return {
        "hardware": planner.hardware.name,
        "ranks": planner.hardware.ranks,
        "deepspeed": "auto" if planner.config.deepspeed == "auto" else planner.layout.zero,
        "precision": str(planner.layout.with_half_weights(planner.layout.weights == "half").precision),
        "compile": solver.compile is True,
        **solver.model_dump(mode="json", include={"weights"}, exclude_defaults=True),
        **solver.model_dump(mode="json", include={"memory_limit", "activation_checkpointing", "ema"}),
        **loader.model_dump(mode="json", include={"global_batch_size", "micro_batch_size", "progressive_sizes"}),
    }
