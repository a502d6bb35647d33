"""What must stay the same for a checkpoint to be continued."""

import json
import logging
import os
from collections import Counter
from typing import Any

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.manifest import WEIGHTS
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.saved_config import CONFIG, saved_settings
from dstrain.config.saved_form import comparable_settings, identifying_settings, saved_tree
from dstrain.config.schema import Config
from dstrain.data.contents import CONTENTS
from dstrain.data.images.base import ImageSet
from dstrain.data.loader import fingerprint
from dstrain.errors import UserError, name_some
from dstrain.solver.task_and_data import TaskAndData, saved_identity
from dstrain.solver.trained_run import once_ignored

log = logging.getLogger(__name__)

_LAYERS = "the model's count of"
_DEFINING = ("seed", "task.target", "model.", "dataloader.train.", "dataloader.global_batch_size", "dataloader.shuffle")
_INCIDENTAL = ("model.params.pretrained", "dataloader.train.params.cache", "dataloader.val.params.cache")
_TEXT_LENGTHS = {f"dataloader.{split}.params.{key}" for split in ("train", "val") for key in ("length", "min_length")}
_SCORING = ("solver.best_metric", "solver.best_mode", "dataloader.val.params.", "task.params.val_", "task.params.knn")


def describe_run(config: Config, data: TaskAndData) -> dict[str, Any]:
    layers = Counter(type(module).__name__ for module in data.task.modules())
    facts: dict[str, Any] = {
        "the training set's": fingerprint(data.train_set),
        _LAYERS: dict(layers),
    }
    if data.val_set is not None:
        facts["the validation set's"] = fingerprint(data.val_set)
    settings = identifying_settings(config)
    described = {f"{subject} {name}": value for subject, values in facts.items() for name, value in values.items()}
    if isinstance(data.given_sets["train"], ImageSet):
        settings.pop("dataloader.train.target")  # its fingerprint tells, so a folder may be replaced by its pack
    identity = {"facts": described, "settings": settings, "once_ignored": once_ignored(data.task.model)}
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


def other_validation_set(config: Config, data: TaskAndData, run: Location) -> dict[str, Any] | None:
    """The validation set's settings and fingerprint, if the run was validated on other samples or in another way."""
    if not (run / CONFIG).exists() or not (own := saved_settings(run).get("dataloader", {}).get("val")):
        return None
    given, found = saved_tree(config)["dataloader"]["val"], json.loads(json.dumps(fingerprint(data.val_set)))
    facts = (saved_identity(run) or {}).get("facts", {})
    has_changed = any(facts.get(f"the validation set's {name}", value) != value for name, value in found.items())
    return given | {"fingerprint": found} if has_changed or given != own else None


def _changed_facts(then: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Earlier versions recorded no hash of the files' contents, and built some `hf:` models otherwise."""
    facts = dict(then["facts"])
    if count := facts.pop(f"{_LAYERS} QuickDropout", 0):  # their `lm` put this subclass in place of each Dropout
        facts[f"{_LAYERS} Dropout"] = facts.get(f"{_LAYERS} Dropout", 0) + count
    both, changes = facts.keys() & now["facts"].keys(), _changes(facts, now["facts"])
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
    """Whether a setting may change freely. Paths may, as another machine often mounts the same files elsewhere."""
    is_path = any(isinstance(v, str) and ("/" in v or os.path.exists(v)) for v in (then.get(key), now.get(key)))
    return key.startswith(_INCIDENTAL) or (is_path and ".params." in key)
