"""Filling a trainer from a checkpoint or from a file of weights."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter
from torch import Tensor

from dstrain.checkpoint.heads import Shapes, head_tensors
from dstrain.checkpoint.manifest import EMA, MODEL, WEIGHTS, DamagedError
from dstrain.checkpoint.matching import Match, match_weights
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.resampling import resampled
from dstrain.checkpoint.saver import Slot
from dstrain.checkpoint.weights import Weights
from dstrain.distributed import ranks
from dstrain.engine.state import State
from dstrain.engine.task_engine import TaskEngine
from dstrain.errors import RunError, UserError, name_some, suggest
from dstrain.optim.groups import matches
from dstrain.solver.identity import require_same_run
from dstrain.solver.state import TrainState
from dstrain.solver.trained_run import TrainedRun
from dstrain.solver.trainer import Trainer

log = logging.getLogger(__name__)


def resume(trainer: Trainer, identity: dict[str, Any], accept_changes: bool) -> None:
    """Restores the trainer from the newest checkpoint that every rank finds whole."""
    store, tensors = trainer.folder.store, trainer.engine.state
    for step in trainer.folder.steps:
        folder, checkpoint, damage = store.folder(step), None, None
        try:
            checkpoint = Checkpoint(folder)
            checkpoint.check_shards(ranks.rank(), ranks.world_size())
        except DamagedError as error:
            damage = str(error)
        if not (damage := _first_of_all_ranks(damage)) and checkpoint:
            comparable = require_same_run(checkpoint, identity, tensors.shapes, accept_changes)
            if not (damage := _first_of_all_ranks(_restore(checkpoint, tensors))):
                log.info(f"Resumed from {folder}.")
                return _restore_trainer(trainer, checkpoint.manifest.state, comparable, accept_changes)
        log.warning(f"{folder} is damaged: {damage}.")
        store.damaged.add(step)
    raise RunError(f"No checkpoint in {store.root} is whole, so the run stops. To start afresh, choose another --name.")


def _restore_trainer(trainer: Trainer, saved: dict[str, Any], comparable: bool, accept_changes: bool) -> None:
    """`comparable` tells whether the scores so far can be compared with new ones."""
    trainer.state = state = TypeAdapter(TrainState).validate_python(saved["progress"])
    state.best_metrics = state.best_metrics if comparable else {}
    if accept_changes and state.evaluated_step == state.step:  # an interrupted stop is completed first
        state.stopped_early = False
    if state.stopped_early:
        log.info("This run was stopped early, and so it is finished. With --accept_changes it goes on.")
    trainer.saved_position = state.position
    for name, scheduler in trainer.schedulers.items():
        scheduler.state = saved["schedules"][name]
    for name, callback_state in saved.get("callbacks", {}).items():
        if name in trainer.callbacks:
            trainer.callbacks[name].load_state_dict(callback_state)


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


def load_whole(weights: Weights, state: State) -> None:
    """Load every tensor of the model, as evaluation needs."""
    match = _match(weights, state)
    match.require_whole(weights, state.task.get_submodule("model"))
    _load(weights, match, state)


def start_afresh(engine: TaskEngine, given: Weights | None, *, whole: bool = False, fresh: Sequence[str] = ()) -> None:
    """A new run takes the task's starting weights, and over them those of --load_path.

    Besides the head, only tensors that match a pattern of `fresh` may be absent from the latter.
    """
    task, state = engine.task, engine.state
    if given and whole:
        load_whole(task.adapt_weights(given), state)
        return
    if fresh and not given:
        raise UserError("fresh_weights: names what is not to be read from load_path, but there is no load_path.")
    own = task.starting_weights()
    loaded = _load(own, _match(own, state, expected=()), state) if own else set()
    if given:
        loaded |= _load_for_training(task.adapt_weights(given), state, loaded, fresh)
    if lacking := [name for name in (name.removeprefix(MODEL) for name in engine.unset) if name not in loaded]:
        raise UserError(f"model: the pretrained weights have no {name_some(lacking)} of the right shape.")


def _load_for_training(weights: Weights, state: State, pretrained: set[str], fresh: Sequence[str]) -> set[str]:
    model, shapes = state.task.get_submodule("model"), _of_model(state.shapes)
    for pattern in fresh:
        if not any(matches(name, [pattern]) for name in shapes):
            raise UserError(f"fresh_weights: '{pattern}' matches no tensor of the model. {suggest(pattern, shapes)}")
    spared = {name for name in shapes if matches(name, fresh)}
    match = _match(weights, state, expected=dict(model.named_parameters()).keys() - spared)
    offered = match.sources | match.reshaped
    run = TrainedRun.of(weights.origin)
    size = run.inputs.preprocessing.size if run and run.inputs.preprocessing else None
    fitted = resampled(model, shapes, weights, {name: offered[name] for name in offered.keys() - spared}, size)
    match = replace(
        match,
        sources={name: offered[name] for name in [*match.sources, *fitted] if name not in spared},
        reshaped={name: source for name, source in match.reshaped.items() if name not in fitted},
    )
    allowed = spared | head_tensors(model, shapes, {name: weights.shapes[source] for name, source in offered.items()})
    allowed |= {name for name, buffer in model.named_buffers() if not buffer.is_floating_point()}  # such as indices
    if not match.unused:  # or the file may hold those very tensors under other names
        allowed |= pretrained.intersection(match.missing)
    if lost := [name for name in match.unfit if name not in allowed]:
        raise UserError(_refusal(weights, match, lost, shapes) + match.hint(model))
    loaded = _load(weights, match, state, fitted)
    if fitted:
        log.info(f"  {len(fitted)} of them resampled to this model's sizes: {name_some(list(fitted))}")
    return loaded


def _refusal(weights: Weights, match: Match, lost: list[str], shapes: Shapes) -> str:
    def cause(name: str) -> str:
        if name not in match.reshaped:
            return f"{name} is not in the file"
        return f"{name} is {list(weights.shapes[match.reshaped[name]])} in the file, and {list(shapes[name])} here"

    lines = [f"{weights.origin} does not fit the model, and {len(lost)} tensors outside its head would start fresh:"]
    lines += map(cause, lost[:4])
    lines += [f"The file has {name_some(match.unused)}, which the model has not."] * bool(match.unused)
    return "\n  ".join(lines) + f"\nChange the model, or name them in the config, as in fresh_weights: [{lost[0]}]."


def _of_model(names: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(MODEL): value for name, value in names.items() if name.startswith(MODEL)}


def _match(weights: Weights, state: State, expected: Collection[str] | None = None) -> Match:
    """The file must hold a fair share of the `expected` parameters, by default of all."""
    aliases = {alias: name.removeprefix(MODEL) for alias, name in _of_model(state.aliases).items()}
    expected = _of_model(dict(state.task.named_parameters())) if expected is None else expected
    return match_weights(weights, _of_model(state.shapes), expected, aliases)


def _load(weights: Weights, match: Match, state: State, fitted: dict[str, Tensor] | None = None) -> set[str]:
    """Returns the names that were loaded. Those in `fitted` take their values from there."""

    def fill(slot: Slot) -> None:
        name = slot.name.removeprefix(WEIGHTS + MODEL)
        if fitted and name in fitted:
            slot.values.copy_(fitted[name].view(-1)[slot.start : slot.start + len(slot.values)])
        elif source := match.sources.get(name):
            weights.read_into(source, slot.start, slot.values)

    state.load_weights(fill)
    log.info(match.describe(weights))
    return set(match.sources)
