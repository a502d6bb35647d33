"""The phase `sample_accuracy`: evaluates the sampled subnets, and names the best within the budget."""

import io
import logging
import math
from typing import Any

from dstrain.checkpoint.location import Location
from dstrain.distributed import ranks
from dstrain.errors import UserError
from dstrain.models.supernet.design import Design
from dstrain.models.supernet.elastic import Supernet
from dstrain.tasks.services import Services
from dstrain.tasks.supernet.evaluator import SubnetEvaluator, digest_of
from dstrain.tasks.supernet.files import Journal, write_record, write_table
from dstrain.tasks.supernet.sampling import as_sampled_before, model_facts, sample_flops
from dstrain.tasks.supernet.settings import Search, with_unit

FOLDER = "sample_accuracy"
BEST = f"{FOLDER}/best.json"
# The subnets that a rank evaluates at once. More of them share more work, but take more memory, and a kill loses more.
GROUP = 32
SHOWN = 10

Row = dict[str, Any]
log = logging.getLogger(__name__)


def sample_accuracy(supernet: Supernet, solver: Services, evaluator: SubnetEvaluator, search: Search) -> None:
    data = {"calibration": evaluator.calibration_facts(), "validation": evaluator.validation_facts()}
    costs = sample_flops(supernet, solver, as_sampled_before(supernet, solver, search))
    budget = math.inf if search.budget is None else search.budget
    if (least := min(row["flops"] for row in costs.values())) > budget:
        raise UserError(
            f"task.params.search.budget: the cheapest sampled subnet costs {least:,}, more than {budget:,.0f}. "
            "Raise the budget, or lower search.flops_range."
        )
    folder, state = solver.folder / FOLDER, evaluator.gather_state()
    facts = data | {"model": model_facts(supernet), "precision": solver.config.solver.precision}
    journal = Journal(folder, facts | {"weights": (weights := digest_of(state))})
    names = {design: row["subnet"] for design, row in costs.items()}
    pending = _in_order_of_layers(supernet, [design for design in costs if names[design] not in journal.results])
    if len(pending) < len(costs):
        log.info(f"{len(costs) - len(pending):,} of them were measured before.")
    if ranks.rank() == 0:  # or a stopped run would leave an earlier search's outcome as its own
        for name in ("best.json", "pareto.png", "subnets.csv"):
            (folder / name).remove()
    with solver.bar("Measuring subnets") as show:
        while pending:
            show(len(costs) - len(pending), len(costs))
            at_once = GROUP * solver.dims.data_size
            own, pending = solver.dims.own_share(pending[:at_once]), pending[at_once:]
            metrics = evaluator.measure_each(evaluator.calibrated(own, state))
            journal.add({names[design]: found for design, found in zip(own, metrics, strict=True)})
            write_table(folder / "subnets.csv", _table(costs, journal))
            log.info(f"Measured {len(costs) - len(pending):,} of {len(costs):,} subnets.")
    _report(solver.folder, _table(costs, journal), budget, weights)


def pareto_front(rows: list[Row]) -> list[Row]:
    """Returns the rows that are more accurate than every row of lower or equal cost, the cheapest first."""
    front: list[Row] = []
    for row in sorted(rows, key=lambda row: (row["flops"], -row["top1"])):
        if not front or row["top1"] > front[-1]["top1"]:
            front.append(row)
    return front


def _in_order_of_layers(supernet: Supernet, designs: list[Design]) -> list[Design]:
    """Sorts the subnets so that neighbours have the most first layers in common."""

    def layers(design: Design) -> list[str]:
        plan = supernet.blueprint_of(design)
        return [repr(part) for part in (plan.size, plan.stem, *(block for stage in plan.stages for block in stage))]

    return sorted(designs, key=layers)


def _table(costs: dict[Design, Row], journal: Journal) -> list[Row]:
    rows = [row | journal.results[row["subnet"]] for row in costs.values() if row["subnet"] in journal.results]
    front = {row["subnet"] for row in pareto_front(rows)}
    columns = ("flops", "parameters", "top1", "top5", "loss", "count")
    return [{c: row[c] for c in columns} | {"pareto": row["subnet"] in front, "subnet": row["subnet"]} for row in rows]


def _report(run: Location, rows: list[Row], budget: float, weights: str) -> None:
    ranked = sorted((row for row in rows if row["flops"] <= budget), key=lambda row: (-row["top1"], row["flops"]))
    write_table(run / FOLDER / "subnets.csv", rows)
    if ranks.rank() == 0:
        (run / FOLDER / "pareto.png").replace(_plot(rows, ranked[0], budget))
    write_record(run / BEST, ranked[0] | {"weights": weights})
    within = f" within {with_unit(budget)} multiply-adds" if budget < math.inf else ""
    lines = [f"  top1 {row['top1']:.4f}  {with_unit(row['flops']):>7}  {row['subnet']}" for row in ranked[:SHOWN]]
    log.info("\n".join([f"The most accurate subnets{within}:", *lines]))
    log.info(f"The later phases take the first of them. The table and the plot are in {run / FOLDER}")


def _plot(rows: list[Row], best: Row, budget: float) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, PercentFormatter

    def points(some: list[Row]) -> tuple[list[int], list[float]]:
        return [row["flops"] for row in some], [row["top1"] for row in some]

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="multiply-adds per image", ylabel="top-1 accuracy")
    axes.plot(*points(rows), ".", color="silver", label="subnets")
    axes.plot(*points(pareto_front(rows)), ".-", drawstyle="steps-post", label="Pareto front")
    axes.plot(*points([best]), "*", markersize=14, label="best")
    if budget <= rows[-1]["flops"]:
        axes.axvline(budget, color="grey", linestyle=":", label="budget")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower right")
    figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
    return picture.getvalue()
