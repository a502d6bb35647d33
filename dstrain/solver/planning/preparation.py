"""From a plan to what is done with the model: which regions are recomputed, and whether it is compiled."""

import logging
import math

from dstrain.config.sizes import in_units
from dstrain.engine.activations import Recomputation
from dstrain.engine.prepare import Preparation
from dstrain.engine.weight_writes import keeps_writes, lost_write_error
from dstrain.errors import UserError
from dstrain.models.blocks import repeated_blocks, split_into_regions
from dstrain.solver.planning.options import Option
from dstrain.solver.planning.planner import Planner
from dstrain.solver.planning.workload import Workload
from dstrain.tasks import Task

log = logging.getLogger(__name__)


def preparation_for(planner: Planner, plan: Option, *, resumed: bool) -> Preparation:
    """A run that is `resumed` goes on even if its budget can no longer be met."""
    task, solver, layout = planner.data.task, planner.config.solver, planner.layout_of(plan)
    workload = planner.workload(layout)
    if lost := [name for name in sorted(workload.written) if not keeps_writes(layout, task.get_parameter(name))]:
        raise lost_write_error(lost, layout)
    if workload.gradient_order == 2 and layout.stage == 3:
        raise UserError("deepspeed: ZeRO-3 cannot train a loss with a gradient penalty. Use zero0, zero1 or zero2.")
    if plan.activation_checkpointing == "none":
        recomputation = Recomputation()
    elif plan.activation_checkpointing == "full" or workload.failure:
        recomputation = _everything(task, workload, only_blocks=plan.activation_checkpointing == "full")
    else:
        recomputation = _within_budget(workload, plan, strict=solver.activation_checkpointing != "auto" and not resumed)
    return Preparation(
        recomputation=recomputation,
        compilation=plan.compilation,
        deterministic=solver.deterministic,
        image_sizes=len(set(planner.config.dataloader.progressive_sizes)),
        written=workload.written,
        differentiates=workload.gradient_order > 0,
    )


def _everything(task: Task, workload: Workload, *, only_blocks: bool) -> Recomputation:
    """Without a trial pass nothing is known of sizes, so a budget recomputes all that it can."""
    parts = list(task.parts().values())
    blocks = {block for part in parts for block in repeated_blocks(part)}
    only_blocks = only_blocks and bool(blocks)
    regions = split_into_regions(task, parts)
    names = {name for name, region in regions.items() if region in blocks or not only_blocks}
    names -= workload.recorded.unrepeatable
    if not names:
        log.warning("solver.activation_checkpointing has no effect: the model has no block that can be recomputed.")
    allowances = {name: 0 for name in names if regions[name] in blocks}
    return Recomputation(frozenset(names), allowances, workload.recorded.may_stop_early)


def _within_budget(workload: Workload, plan: Option, *, strict: bool) -> Recomputation:
    activations, limit = workload.activations(plan.micro_batch_size), int(plan.activation_checkpointing)
    whole = activations.peak()
    if strict and limit < min(whole, activations.least):
        raise UserError(
            f"solver.activation_checkpointing: {in_units(limit)} cannot be met. This model and micro-batch need at "
            f"least {in_units(activations.least, math.ceil)}, and {in_units(whole)} with no recomputation. "
            "Raise the budget, or lower dataloader.micro_batch_size."
        )
    chosen = activations.within(limit)
    if chosen.regions and plan.compilation == "none":
        held = in_units(activations.peak(chosen.regions))
        log.info(f"Of {in_units(whole)} of activations, at most {held} are held: {len(chosen.regions)} blocks repeat.")
    elif chosen.regions:
        held = in_units(max(limit, activations.least))
        log.info(f"Of {in_units(whole)} of activations, at most {held} are held: the compiler picks them.")
    return chosen
