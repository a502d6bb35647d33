"""Converts a subnet to and from what users write: the space's shape, with one value for each choice."""

import json
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from dstrain.config.schema import Section
from dstrain.errors import UserError, suggest
from dstrain.models.supernet.design import BLOCK_DIMENSIONS, Design, Stage, Stem, for_stage
from dstrain.models.supernet.space import Space, choices_of


def name_of(design: Design, space: Space) -> str:
    """Returns a subnet as one line of YAML. `find` takes it back once it is parsed."""

    def searched(part: Stem | Stage, offer: Section) -> dict[str, Any]:
        return {key: value for key, value in vars(part).items() if len(choices_of(offer, key)) > 1}

    tree: dict[str, Any] = {"size": design.size} if len(space.size) > 1 else {}
    if stem := searched(design.stem, space.stem):
        tree["stem"] = stem
    tree["stages"] = [searched(*pair) for pair in zip(design.stages, space.stages, strict=True)]
    return json.dumps(tree).replace('"', "")  # a YAML writer would take longer than counting the cost


def find(given: Any, space: Space, key: str = "subnet") -> Design:
    """Returns the subnet that a mapping names. If the space lacks it, the error says what the space has."""
    try:
        return _design(given, space, key)
    except UserError as error:
        raise UserError(f"{error}\nThe largest subnet is {name_of(space.named('largest'), space)}") from None


def _design(given: Any, space: Space, key: str) -> Design:
    given = _mapping(given, ("size", "stem", "stages"), key)
    stem = _mapping(given.get("stem"), type(space.stem).model_fields, f"{key}.stem")
    listed = given.get("stages", [None] * len(space.stages))
    if not isinstance(listed, list) or len(listed) != len(space.stages):
        raise UserError(f"{key}.stages should be a list of {len(space.stages)} stages, as in the space.")
    design = Design(
        _choice(given.get("size"), space.size, f"{key}.size"),
        Stem(
            **{
                name: _choice(stem.get(name), choices_of(space.stem, name), f"{key}.stem.{name}")
                for name, _ in space.stem
            }
        ),
        tuple(_stage(stage, space, number, f"{key}.stages.{number}") for number, stage in enumerate(listed)),
    )
    _require_coupling(design, space, key)
    return design


def _stage(given: Any, space: Space, number: int, key: str) -> Stage:
    offer = space.stages[number]
    given = _mapping(given, type(offer).model_fields, key)
    values = {name: _choice(given.get(name), choices_of(offer, name), f"{key}.{name}") for name in ("depth", "stride")}
    per_block = [name for name, scope in space.vary.items() if scope == "block"]
    for name in BLOCK_DIMENSIONS:
        value = given.get(name)
        if not (isinstance(value, list) and name in per_block):
            value = [value]
        elif len(value) != values["depth"]:
            raise UserError(f"{key}.{name} should have one value, or one for each of {values['depth']} blocks.")
        values[name] = for_stage([_choice(one, choices_of(offer, name), f"{key}.{name}") for one in value])
    return Stage(**values)


def _require_coupling(design: Design, space: Space, key: str) -> None:
    for name in space.ordered:
        values = [value for stage in design.stages for value in stage.of_blocks(name)]
        if any(later < earlier for earlier, later in pairwise(values)):
            raise UserError(f"{key}: in this space the {name} never gets smaller, but its blocks have {values}.")
    for name in (name for name, scope in space.vary.items() if scope == "network"):
        offers = [choices_of(offer, name) for offer in space.stages]
        places = {o.index(getattr(stage, name)) for stage, o in zip(design.stages, offers, strict=True) if len(o) > 1}
        if len(places) > 1:
            raise UserError(f"{key}: in this space all stages take the same place in their lists for the {name}.")


def _mapping(given: Any, known: Iterable[str], key: str) -> dict[str, Any]:
    if not isinstance(given, dict | None):
        raise UserError(f"{key} should be a mapping with keys among {', '.join(known)}.")
    for name in given or {}:
        if name not in known:
            raise UserError(f"{key}.{name}: unknown key. {suggest(str(name), known)}")
    return given or {}


def _choice(value: Any, choices: tuple[Any, ...], key: str) -> Any:
    if value is None and len(choices) == 1:
        return choices[0]
    if value not in choices:
        found = "missing" if value is None else repr(value)
        raise UserError(f"{key} is {found}, but the space offers {', '.join(map(str, choices))}.")
    return choices[choices.index(value)]
