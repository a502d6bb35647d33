"""Filling a trainer from a checkpoint or from a file of weights."""

import logging
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from dstrain.checkpoint.manifest import EMA, MODEL, WEIGHTS, DamagedError
from dstrain.checkpoint.matching import match_weights
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.saver import Slot
from dstrain.checkpoint.shelf import Shelf
from dstrain.checkpoint.weights import Weights
from dstrain.engine.state import State
from dstrain.errors import RunError, UserError, name_some
from dstrain.ops import ranks
from dstrain.solver.identity import require_same_run
from dstrain.solver.progress import Progress
from dstrain.solver.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resumed:
    progress: Progress
    schedules: dict[str, Any]


def resume(shelf: Shelf, steps: list[int], state: State, identity: dict[str, Any], accept_changes: bool) -> Resumed:
    """Continue from the newest checkpoint that every rank finds whole."""
    for step in steps:
        folder, checkpoint, damage = shelf.folder(step), None, None
        try:
            checkpoint = Checkpoint(folder)
            checkpoint.check_shards(ranks.rank(), ranks.world_size())
        except DamagedError as error:
            damage = str(error)
        if not (damage := _first_of_all_ranks(damage)) and checkpoint:
            comparable = require_same_run(checkpoint, identity, state.shapes, accept_changes)
            if not (damage := _first_of_all_ranks(_restore(checkpoint, state))):
                log.info(f"Resumed from {folder}.")
                saved = checkpoint.manifest.state
                progress = TypeAdapter(Progress).validate_python(saved["progress"])
                if not comparable:
                    progress.best_metrics = {}
                return Resumed(progress, saved["schedules"])
        log.warning(f"{folder} is damaged: {damage}.")
        shelf.damaged.add(step)
    raise RunError(f"No checkpoint in {shelf.root} is whole, so the run stops. To start afresh, choose another --name.")


def _first_of_all_ranks(damage: str | None) -> str | None:
    return next(filter(None, ranks.gather_objects(damage)), None)


def _restore(checkpoint: Checkpoint, state: State) -> str | None:
    """Damage is returned, not raised, because all ranks must finish the walk together."""
    damage: list[str] = []
    lacking: list[str] = []

    def fill(slot: Slot) -> None:
        name = slot.name
        if name not in checkpoint.shapes and name.startswith(EMA):
            name = WEIGHTS + name.removeprefix(EMA)  # an average that is new starts from the weights
        if name not in checkpoint.shapes:
            lacking.append(name.rpartition("/")[2])
        elif not damage:
            try:
                checkpoint.read_into(name, slot.start, slot.values)
            except DamagedError as error:
                damage.append(str(error))

    state.restore(checkpoint.manifest.state["learners"], fill)
    if lacking:
        raise UserError(
            f"{checkpoint.folder} cannot be continued: {name_some(list(dict.fromkeys(lacking)))} were frozen then, and "
            "are trained now. Start a new run from its weights with --load_path."
        )
    return damage[0] if damage else None


def load_weights(weights: Weights, state: State, *, whole: bool, any_share: bool = False) -> set[str]:
    """Load what fits the model, and return its names. If it must be `whole`, nothing may be lacking."""

    def of_model(names: dict[str, Any]) -> dict[str, Any]:
        return {name.removeprefix(MODEL): value for name, value in names.items() if name.startswith(MODEL)}

    aliases = {alias: name.removeprefix(MODEL) for alias, name in of_model(state.aliases).items()}
    expected = {} if any_share else of_model(dict(state.task.named_parameters()))
    match = match_weights(weights, of_model(state.shapes), expected, aliases)
    if whole:
        match.require_whole(weights)

    def fill(slot: Slot) -> None:
        if source := match.sources.get(slot.name.removeprefix(WEIGHTS + MODEL)):
            weights.read_into(source, slot.start, slot.values)

    try:
        state.load_weights(fill)
    except DamagedError as error:
        raise UserError(f"{weights.origin} is damaged: {error}.") from None
    log.info(match.describe(weights))
    return {MODEL + name for name in match.sources}


def start_afresh(trainer: Trainer, given: Weights | None, *, whole: bool = False) -> None:
    """A new run takes the task's starting weights, and over them those of --load_path."""
    own = None if whole else trainer.task.starting_weights()
    loaded = load_weights(own, trainer.state, whole=False, any_share=True) if own else set()
    loaded |= load_weights(given, trainer.state, whole=whole) if given else set()
    if lacking := [name.removeprefix(MODEL) for name in trainer.unset if name not in loaded]:
        raise UserError(f"model: the pretrained weights have no {name_some(lacking)} of the right shape.")
