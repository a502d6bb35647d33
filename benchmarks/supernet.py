"""Times the counting of costs and `sample_accuracy`: python benchmarks/supernet.py --help

The peer measures the same subnets one after the other, and reads the calibration and validation images anew for each.
It has dstrain's loader and the same plain networks, so the two differ only in the work that is not repeated.
"""

import argparse
import csv
import statistics
import tempfile
import time
from collections import Counter
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from harness import ROOT, machine
from torch.optim.swa_utils import update_bn

import dstrain
from dstrain.checkpoint.location import Location
from dstrain.config.loading import load_config
from dstrain.config.yaml_text import parse_yaml
from dstrain.data.loader import BatchLayout, EvalLoader, TrainLoader
from dstrain.models.supernet.naming import find
from dstrain.models.supernet.networks import regnet_supernet
from dstrain.tasks import Phase
from dstrain.tasks.classification import scores
from dstrain.tasks.supernet.task import BigNas

RECIPES = ROOT / "model_configs/supernet"


def count_costs() -> None:
    supernet = regnet_supernet(**load_config(RECIPES / "regnet_imagenet.yaml").model.params)
    began = clock()
    designs = map(supernet.space.numbered, range(supernet.space.combinations))
    costs = [supernet.blueprint_of(design).cost().flops for design in designs]
    print(f"{len(costs):,} costs, from {min(costs):,} to {max(costs):,}, in {clock() - began:.2f} s")


def one_by_one(task: Any, names: list[str]) -> list[float]:
    solver, size = task.solver, task.calibration.batch_size
    common: dict[str, Any] = {"seed": solver.seed, "device": solver.device, "num_workers": "auto"}
    train = TrainLoader(solver.train_set, BatchLayout(0, 1, size, size), **common)
    val = EvalLoader(solver.val_set, batch_size=size, **common)

    def measure(name: str) -> float:
        network, sums = task.model.extract(find(parse_yaml(name, name), task.model.space)), Counter[str]()
        update_bn((u.micro_batches[0] for u in train.updates(0, task.calibration.samples // size)), network)
        for item in val:
            sums.update(scores(network(item.batch[0]), item.batch))
        return float(sums["loss"] / sums["count"])

    with closing(train), closing(val):
        return solver.infer(lambda: [measure(name) for name in names])


def sample_accuracy(task: Any) -> list[dict[str, str]]:
    for name, member in vars(BigNas).items():
        if isinstance(member, cached_property):  # the task would keep the batches of the round before
            vars(task).pop(name, None)
    with tempfile.TemporaryDirectory() as scratch:
        task.solver.folder = Location.parse(scratch)
        task.phases["sample_accuracy"].work(task)
        return list(csv.DictReader(Path(scratch, "sample_accuracy/subnets.csv").read_text().splitlines()))


def race(task: Any) -> None:
    task.solver.val_set.labels = task.solver.val_set.labels[: args.validation]
    ours, peers = [], []
    for _ in range(args.repeats):
        began = clock()
        rows = sample_accuracy(task)
        ours.append((between := clock()) - began)
        losses = one_by_one(task, [row["subnet"] for row in rows])
        peers.append(clock() - between)
        torch.testing.assert_close([float(row["loss"]) for row in rows], losses, rtol=1e-3, atol=0)
    own, peer = statistics.median(ours), statistics.median(peers)
    print(f"{len(rows)} subnets: sample_accuracy {own:.1f} s, one by one {peer:.1f} s, ratio {peer / own:.2f}")


class Race(BigNas):
    # Untrained weights cost the same as trained ones.
    phases: ClassVar = BigNas.phases | {"race": Phase(race, needs_weights=False)}


def main() -> None:
    print(machine())
    count_costs()
    overrides = {"task.params.search": {"count": args.subnets}, "task.params.calibration.samples": args.calibration}
    for split in ("train", "val") if args.photos else ():
        params = {"root": str(args.photos / split), "cache": False}
        overrides[f"dataloader.{split}"] = {"target": "image_folder", "params": params}
    with tempfile.TemporaryDirectory() as scratch:
        dstrain.train(args.config, overrides, task=Race, phase="race", output=scratch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default=str(RECIPES / "resnet_fashion_mnist.yaml"))
    parser.add_argument("--photos", type=Path, help="a folder with train/ and val/, in place of the config's data")
    parser.add_argument("--subnets", type=int, default=64)
    parser.add_argument("--calibration", type=int, default=256, help="images, a multiple of 128")
    parser.add_argument("--validation", type=int, default=1280, help="at most this many images")
    parser.add_argument("--repeats", type=int, default=3, help="alternating rounds")
    parser.add_argument("--cpu_time", action="store_true", help="time by the process's CPU clock, on a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    main()
