"""Images per second over whole updates: dstrain through its command line, beside default and tuned peers.

Every contender has its own process, and they take turns. A figure is the median over rounds of each run's mean after
its warm-up. On made-up data the peers get a batch that is ready on the device, while dstrain runs its loader.
"""

import argparse
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from harness import machine, train
from loading import make_jpegs

ON_GPU = torch.cuda.is_available()
USUAL = ("timm", "timm+tuned", "timm+tuned+compiled", "lightning+tuned")


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    warmup: int
    timed: int
    peers: tuple[str, ...] = USUAL
    size: int = 224
    from_files: bool = False


CPU_CASES = {
    "replknet31b": Case("replknet31b", 8, 2, 3, ("timm", "timm+tuned")),
    "resnet50": Case("timm:resnet50", 16, 3, 8),
    "vit_small": Case("timm:vit_small_patch16_224", 16, 3, 8),
    "overhead": Case(
        "timm:resnet10t", 8, 10, 60, ("timm+tuned", "lightning", "lightning+tuned", "deepspeed+tuned"), 32
    ),
}
GPU_CASES = {
    "replknet31b": Case("replknet31b", 64, 4, 8, ("timm", "timm+tuned")),
    "resnet50": Case("timm:resnet50", 256, 5, 20),
    "vit_small": Case("timm:vit_small_patch16_224", 256, 5, 20),
    "resnet50_files": Case("timm:resnet50", 256, 32, 64, ("timm+tuned", "timm+tuned+compiled"), from_files=True),
    "overhead": CPU_CASES["overhead"],
}
CASES = GPU_CASES if ON_GPU else CPU_CASES


def config_of(case: Case, files: Path) -> dict[str, Any]:
    steps = case.warmup + case.timed
    made_up = {"count": case.batch * steps, "size": case.size, "num_classes": 1000}
    from_files = {"root": str(files), "cache": False, "augment": {"crop_scale": [0.08, 1], "flip": 0.5}}
    source = (
        {"target": "image_folder", "params": from_files}
        if case.from_files
        else {"target": "synthetic_images", "params": made_up}
    )
    return {
        "model": {"target": case.model},
        "dataloader": {"train": source, "global_batch_size": case.batch},
        "solver": {
            "max_iterations": steps,
            "save_iterations": steps,
            "optimizer": {"target": "adamw", "params": {"lr": 1e-4, "weight_decay": 0.05}},
        },
    }


def make_files(root: Path, total: int) -> None:
    """Links make a few hundred JPEGs into an epoch long enough for the whole measurement."""
    make_jpegs(root, 256)
    originals = sorted(root.rglob("*.jpg"))
    for index in range(len(originals), total):
        original = originals[index % len(originals)]
        original.with_name(f"{index}.jpg").hardlink_to(original)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--against", nargs="+", help="instead of each case's peers, such as timm+tuned dstrain+compiled"
    )
    options = parser.parse_args()
    print(machine())
    for name in options.cases:
        case = CASES[name]
        rates: dict[str, list[float]] = {contender: [] for contender in ["dstrain", *(options.against or case.peers)]}
        waits = []
        with tempfile.TemporaryDirectory() as files:
            if case.from_files:
                make_files(Path(files), case.batch * (case.warmup + case.timed))
            for _ in range(options.rounds):
                for contender, found in rates.items():
                    result = train(contender, config_of(case, Path(files)))
                    found.append(case.batch / statistics.mean(result.update_seconds[case.warmup :]))
                    waits += result.data_wait[case.warmup :]
        print(f"\n{name}, batch {case.batch}, {case.size}²; dstrain waits {statistics.mean(waits):.1%} for data")
        for contender, found in rates.items():
            ratio = statistics.median(rates["dstrain"]) / statistics.median(found)
            spread = f"{min(found):.2f} to {max(found):.2f}"
            print(
                f"  {contender:22} {statistics.median(found):9.2f} images/s ({spread})  dstrain is {ratio:.2f}×",
                flush=True,
            )


if __name__ == "__main__":
    main()
