"""kNN accuracy on Fashion-MNIST after each kind of pre-training, beside the untrained backbone and raw pixels.

    python benchmarks/self_supervised_knn.py [METHOD ...] [--seed 0]

It trains the configs in model_configs/self_supervised/fashion_mnist/, one after another. All rows share the voters,
the test images and the vote. An untrained BatchNorm knows nothing of the data, so that backbone is also judged
after one pass that sets its statistics and changes no weight.
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from harness import ROOT, deepspeed_command, machine, run

from dstrain.config.loading import load_config
from dstrain.data.images.views import Views
from dstrain.data.loader import EvalLoader
from dstrain.solver.task_and_data import build_task_and_data
from dstrain.tasks.self_supervised.knn import Voters, places
from dstrain.tasks.self_supervised.losses import unit

CONFIGS = ROOT / "model_configs/self_supervised/fashion_mnist"
METHODS = ("moco_v1", "moco_v2", "simclr", "npid", "deepcluster", "odc")


@torch.no_grad()
def baselines(recipe: Path, seed: int) -> dict[str, float]:
    data = build_task_and_data(load_config(recipe, [("seed", seed)]), pretrained=False)
    task, sets = data.task, data.given_sets
    options: Any = {"batch_size": 250, "device": torch.device("cpu"), "num_workers": 0}
    train, val = ([item.batch for item in EvalLoader(Views.plain(sets[key]), **options)] for key in ("train", "val"))

    def accuracy(encode: Any) -> float:
        voters = Voters(torch.cat([unit(encode(b.images)) for b in train]), torch.cat([b.labels for b in train]))
        ahead = [places(unit(encode(b.images)), b.labels, b.indices, voters, task.knn) for b in val]
        return (torch.cat(ahead) < 1).double().mean().item()

    found = {"raw pixels": accuracy(lambda images: images.flatten(1)), "untrained": accuracy(task.eval().features)}
    torch.optim.swa_utils.update_bn([batch.images for batch in train], task.model)
    return found | {"untrained, with statistics": accuracy(task.eval().features)}


def trained(recipe: Path, seed: int) -> tuple[float, float, float]:
    """The last accuracy, and the seconds of the whole process by the clock and on the CPU."""
    began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryDirectory() as scratch:
        run(deepspeed_command(1, "--config_file", recipe, "--output", scratch, "--seed", seed))
        summary = json.loads(next(Path(scratch).glob("*/summary.json")).read_text())
    used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
    return summary["metrics"]["knn_top1"], time.perf_counter() - began, used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("methods", nargs="*", metavar="METHOD", default=METHODS, help=", ".join(METHODS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--configs", type=Path, default=CONFIGS, help="a folder with METHOD.yaml for each method")
    args = parser.parse_args()
    if unknown := set(args.methods) - set(METHODS):
        parser.error(f"there is no method {min(unknown)}")
    recipes = {method: args.configs / f"{method}.yaml" for method in args.methods}
    print(machine())
    found = baselines(recipes[args.methods[0]], args.seed)  # the configs share their backbone and their data
    for name, accuracy in found.items():
        print(f"{name:28}{accuracy:7.1%}", flush=True)
    best = max(accuracy for name, accuracy in found.items() if name.startswith("untrained"))
    for method, recipe in recipes.items():
        accuracy, clock, used = trained(recipe, args.seed)
        gain = 100 * (accuracy - best)
        print(f"{method:28}{accuracy:7.1%}{gain:+7.1f} points{clock:6.0f} s,{used:5.0f} CPU s", flush=True)


if __name__ == "__main__":
    main()
