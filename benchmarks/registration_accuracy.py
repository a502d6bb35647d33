"""Trains a small OMNet on a folder of meshes, and sets its errors beside those of ICP and of predicting no motion.

Every fifth shape is held out. The pairs in the table were used neither in training nor to choose the weights.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from harness import ROOT, deepspeed_command, run
from torch import Tensor

from dstrain.config.loading import load_config
from dstrain.data.clouds.sources import ShapeFolder
from dstrain.data.sampler import SampleRng
from dstrain.geometry import IDENTITY
from dstrain.inference.prediction import open_run
from dstrain.tasks.registration.icp import icp
from dstrain.tasks.registration.metrics import error_sums

RECIPE = ROOT / "model_configs/registration/omnet_small.yaml"
COLUMNS = ("Err_R", "Err_t", "R_MAE", "t_MAE")


def new_pairs(params: dict, shapes: list[str], count: int, **changes: object) -> list[Tensor]:
    pairs = ShapeFolder(**params | changes, match=shapes)
    pairs.prepare(local_ranks=1)
    return pairs.stack([pairs.sample(index, SampleRng("table", index)) for index in range(count)])


def icp_poses(sources: Tensor, references: Tensor, starts: Tensor | None = None) -> Tensor:
    """Without `starts`, each search begins with the centroids laid on each other."""
    if starts is None:
        starts = torch.cat([torch.tensor(IDENTITY[:4]).expand(len(sources), 4), (references - sources).mean(dim=1)], 1)
    problems = zip(*(part.double().numpy() for part in (sources, references, starts)), strict=True)
    return torch.from_numpy(np.stack([icp(*problem) for problem in problems]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("meshes", type=Path)
    parser.add_argument("--run", type=Path, default=Path("OUTPUT/omnet_small"), help="it is resumed if it exists")
    parser.add_argument("--recipe", type=Path, default=RECIPE)
    parser.add_argument("--pairs", type=int, default=256, help="for each row of the table")
    args = parser.parse_args()
    names = [Path(name).relative_to(args.meshes).as_posix() for name in ShapeFolder(root=args.meshes).names]
    held_out = names[2::5]
    groups = {"training": [name for name in names if name not in held_out], "held-out": held_out}
    settings = {"root": args.meshes, "exclude": held_out}
    overrides = [f"dataloader.{split}.params.{k}={v}" for split in ("train", "val") for k, v in settings.items()]
    place = ["--output", args.run.parent, "--name", args.run.name, "--auto_resume"]
    run(deepspeed_command(1, "--config_file", args.recipe, *place, *overrides))

    _, task, _ = open_run(str(args.run), str(args.run / "best.safetensors"))
    params = load_config(args.run / "configs/config.yaml").dataloader.val.params | {"exclude": None}
    print(f"Held out: {', '.join(held_out)}\n\n| Shapes | Method | {' | '.join(COLUMNS)} | Median Err_R |")
    print("|---" * (3 + len(COLUMNS)) + "|")
    for group, shapes in groups.items():
        source, reference, truth = new_pairs(params, shapes, args.pairs)
        dense = new_pairs(params, shapes, args.pairs, points=None)[:2]  # the same motions and crops
        with torch.no_grad():
            found = task.model(source, reference)[-1].pose
        methods = {
            "No motion": torch.tensor(IDENTITY).expand_as(truth),
            "OMNet": found,
            "ICP": icp_poses(source, reference),
            "OMNet, then ICP": icp_poses(source, reference, found),
            f"ICP on {dense[0].shape[1]} points": icp_poses(*dense),
        }
        for method, estimated in methods.items():
            errors = [error_sums(a[None], b[None], "prnet") for a, b in zip(estimated, truth, strict=True)]
            figures = [np.mean([error[name] for error in errors]) for name in COLUMNS]
            figures.append(np.median([error["Err_R"] for error in errors]))
            print(f"| {group} | {method} | {' | '.join(f'{figure:.3g}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
