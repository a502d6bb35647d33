"""What must stay the same for a checkpoint to be continued."""

import json
import logging
import os
from collections import Counter
from typing import Any

from dstrain.checkpoint.manifest import WEIGHTS
from dstrain.checkpoint.reader import Checkpoint
from dstrain.config.saved_form import comparable_settings, identifying_settings
from dstrain.config.schema import Config
from dstrain.data.contents import CONTENTS
from dstrain.data.images import ImageSet
from dstrain.data.loader import fingerprint
from dstrain.errors import UserError, name_some
from dstrain.solver.assembly import Assembly
from dstrain.solver.trained_run import once_ignored

log = logging.getLogger(__name__)

_DEFINING = ("seed", "task.target", "model.", "dataloader.train.", "dataloader.global_batch_size", "dataloader.shuffle")
_INCIDENTAL = ("model.params.pretrained", "dataloader.train.params.cache", "dataloader.val.params.cache")
_TEXT_LENGTHS = {f"dataloader.{split}.params.{key}" for split in ("train", "val") for key in ("length", "min_length")}
_SCORING = ("solver.best_metric", "solver.best_mode", "dataloader.val.params.", "task.params.val_", "task.params.knn")


def describe_run(config: Config, assembly: Assembly) -> dict[str, Any]:
    layers = Counter(type(module).__name__ for module in assembly.task.modules())
    facts: dict[str, Any] = {
        "the training set's": fingerprint(assembly.train_set),
        "the model's count of": dict(layers),
    }
    if assembly.val_set is not None:
        facts["the validation set's"] = fingerprint(assembly.val_set)
    settings = identifying_settings(config)
    described = {f"{subject} {name}": value for subject, values in facts.items() for name, value in values.items()}
    if isinstance(assembly.given_sets["train"], ImageSet):
        settings.pop("dataloader.train.target")  # its fingerprint tells, so a folder may be replaced by its pack
    identity = {"facts": described, "settings": settings, "once_ignored": once_ignored(assembly.task.model)}
    return dict(json.loads(json.dumps(identity)))


def require_same_run(checkpoint: Checkpoint, now: dict[str, Any], shapes: dict[str, Any], accept_changes: bool) -> bool:
    """Refuse a changed model or training set. Returns whether scores from before are comparable with new ones."""
    saved = {name.removeprefix(WEIGHTS): shape for name, shape in checkpoint.shapes.items() if name.startswith(WEIGHTS)}
    then = checkpoint.manifest.state["identity"]
    facts, settings = _changed_facts(then, now), _changes(*comparable_settings(then["settings"], now["settings"]))
    if "the training set's packing" in now["facts"]:  # that fact tells whether a text's rows have changed
        settings = {key: change for key, change in settings.items() if key not in _TEXT_LENGTHS}
    fatal = [f"{name} {change}" for name, change in _changes(saved, shapes).items()]
    fatal += [f"{key} {change}" for key, change in settings.items() if key.endswith("optimizer.target")]
    defining = {key: change for key, change in facts.items() if "validation" not in key}
    defining |= {
        key: change for key, change in settings.items() if _defines_run(key, then["settings"], now["settings"])
    }
    if fatal or (defining and not accept_changes):
        lines = [f"{key} {change}" for key, change in defining.items()][:6] + [name_some(fatal, 3)] * bool(fatal)
        remedy = "Start a new run from its weights with --load_path" + ("." if fatal else ", or add --accept_changes.")
        raise UserError(
            "\n  ".join([f"{checkpoint.folder} cannot be continued, because of changes:", *lines]) + f"\n{remedy}"
        )
    for key, change in (facts | settings).items():
        if not _is_new_key(key, then["settings"], now["settings"]):
            log.info(f"Since the checkpoint, {key} {change}.")
    rescored = [
        key
        for key in settings
        if key.startswith(_SCORING) and not _is_incidental(key, then["settings"], now["settings"])
    ]
    return not (rescored or any("validation" in key for key in facts))


def _changed_facts(then: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Earlier versions recorded no hash of the files' contents, and built some `hf:` models otherwise."""
    both = then["facts"].keys() & now["facts"].keys()
    changes = _changes(then["facts"], now["facts"])
    changes = {key: change for key, change in changes.items() if key in both or not key.endswith(CONTENTS)}
    return changes | ({} if "once_ignored" in then else now["once_ignored"])


def _changes(then: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    def show(value: Any) -> str:
        return "absent" if value is None else str(list(value) if isinstance(value, tuple) else value)

    changed = [key for key in then | now if then.get(key) != now.get(key)]
    return {key: f"was {show(then.get(key))} and is {show(now.get(key))}" for key in changed}


def _is_new_key(key: str, then: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether the config had no such key in the version that wrote the checkpoint."""
    return key in now and key not in then and ".params." not in key and key.rpartition(".")[0] not in then


def _defines_run(key: str, then: dict[str, Any], now: dict[str, Any]) -> bool:
    return key.startswith(_DEFINING) and not _is_incidental(key, then, now)


def _is_incidental(key: str, then: dict[str, Any], now: dict[str, Any]) -> bool:
    """Paths are, as the same files are often mounted elsewhere on another machine."""
    is_path = any(isinstance(v, str) and ("/" in v or os.path.exists(v)) for v in (then.get(key), now.get(key)))
    return key.startswith(_INCIDENTAL) or (is_path and ".params." in key)
