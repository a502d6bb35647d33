"""Converts the flat params.json of OMNet's own trainer to a config."""

import math
import re
from typing import Any

from dstrain.config.secrets import hide_in_text
from dstrain.errors import UserError, suggest

ROOTS = {"modelnet_os": "dataset/data/modelnet_os", "modelnet_ts": "dataset/data/modelnet_ts"}
_TRANSFORM = re.compile(r"modelnet_(os|ts)_(prnet|rpmnet)_(clean|noise)")
_PLAIN = {
    "titer": "model.params.iterations",
    "overlap_dist": "task.params.overlap_distance",
    "loss_alpha1": "task.params.rotation_weight",
    "loss_alpha2": "task.params.translation_weight",
    "learning_rate": "solver.optimizer.params.lr",
    "num_epochs": "solver.max_epochs",
    "train_batch_size": "dataloader.global_batch_size",
    "eval_batch_size": "dataloader.eval_batch_size",
    "num_workers": "dataloader.num_workers",
}
_OF_PAIRS = {"rot_mag": "max_angle", "trans_mag": "max_shift"}
_COMBINED = ("dataset_type", "transform_type", "noise_std", "num_points", "partial_ratio", "eval_type", "major_metric")
_UNUSED = ("net_type", "loss_type", "metric_rule", "model_dir", "exp_name", "margin", "gamma", "save_summary_steps")


def is_omnet_params(tree: Any) -> bool:
    return isinstance(tree, dict) and tree.get("net_type") == "omnet" and "model" not in tree


def from_omnet_params(params: dict[str, Any], origin: str) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    """Returns a config, and the overrides that complete it."""
    origin, known = hide_in_text(origin), [*_PLAIN, *_OF_PAIRS, *_COMBINED, *_UNUSED]
    for key in params.keys() - known:
        raise UserError(f"{origin}: unknown key '{key}'. {suggest(str(key), known)}")
    if not (transform := _TRANSFORM.fullmatch(str(params.get("transform_type")))):
        raise UserError(f"{origin}: transform_type should be like modelnet_ts_prnet_noise.")
    sampling, protocol, noise = transform.groups()
    if not (root := ROOTS.get(str(params.get("dataset_type", f"modelnet_{sampling}")))):
        raise UserError(f"{origin}: dataset_type should be {' or '.join(ROOTS)}.")
    pairs = {own: params[key] for key, own in _OF_PAIRS.items() if key in params}
    pairs |= {"root": root, "protocol": protocol, "sampling": "once" if sampling == "os" else "twice"}
    # The protocols that sample once have a fixed noise, and prnet a fixed crop.
    pairs["noise"] = 0 if noise == "clean" else 0.01 if sampling == "os" else params.get("noise_std", 0.01)
    if protocol == "rpmnet":
        pairs |= _crop(params, origin)
    splits = params.get("eval_type", ["val"])
    validated = "test" if splits in ("test", ["test"]) else "val"
    sets = {
        key: {"target": "modelnet40", "params": pairs | {"split": split}}
        for key, split in {"train": "train", "val": validated}.items()
    }
    solver = {"optimizer": "adam", "best_metric": params.get("major_metric")}
    tree = {"task": "omnet", "model": "omnet", "dataloader": sets, "solver": solver}
    return tree, [(own, params[key]) for key, own in _PLAIN.items() if key in params]


def _crop(params: dict[str, Any], origin: str) -> dict[str, Any]:
    match params.get("partial_ratio", [0.7, 0.7]), params.get("num_points", 1024):
        case [float() | int() as share, other], int() as points if share == other:
            return {"keep": share, "points": math.ceil(share * points)}
    raise UserError(f"{origin}: partial_ratio should be two equal shares, and num_points a whole number.")
