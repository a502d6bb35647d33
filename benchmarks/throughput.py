"""Images per second over whole updates: dstrain through its command line, beside default and tuned peers.

Every contender has its own process, and they take turns. A figure is the median over rounds of each run's mean after
its warm-up. The peers get a batch that is ready on the device, while dstrain runs its loader.
The sizes suit a CPU; launch/gpu_check.sh has those for a GPU.
"""

import argparse
import statistics
from dataclasses import dataclass
from typing import Any

from harness import machine, train

USUAL = ("timm", "timm+tuned", "timm+tuned+compiled", "lightning+tuned")


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    warmup: int
    timed: int
    peers: tuple[str, ...] = USUAL
    size: int = 224


CASES = {
    "replknet31b": Case("replknet31b", 8, 2, 3, ("timm", "timm+tuned")),
    "resnet50": Case("timm:resnet50", 16, 3, 8),
    "vit_small": Case("timm:vit_small_patch16_224", 16, 3, 8),
    "overhead": Case(
        "timm:resnet10t", 8, 10, 60, ("timm+tuned", "lightning", "lightning+tuned", "deepspeed+tuned"), 32
    ),
    "tiny": Case("timm:test_resnet", 2, 1, 2, ("timm", "lightning+tuned", "deepspeed+tuned"), 32),
}


def config_of(case: Case) -> dict[str, Any]:
    steps = case.warmup + case.timed
    made_up = {"count": case.batch * steps, "size": case.size, "num_classes": 1000}
    source = {"target": "synthetic_images", "params": made_up}
    return {
        "model": {"target": case.model},
        "dataloader": {"train": source, "global_batch_size": case.batch},
        "solver": {
            "max_iterations": steps,
            "save_iterations": steps,
            "optimizer": {"target": "adamw", "params": {"lr": 1e-4, "weight_decay": 0.05}},
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:-1])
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
        for _ in range(options.rounds):
            for contender, found in rates.items():
                result = train(contender, config_of(case))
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
