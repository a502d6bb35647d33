"""Peak memory through the command line: predicted against measured, under a limit, sharded, and for a large model."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml
from harness import deepspeed_command, machine, run

GIB = 2**30


def images(model: str, batch: int) -> dict[str, Any]:
    return {"model": model, "train": {"target": "synthetic_images", "params": {"size": 224}}, "batch": batch}


def text(batch: int, length: int, name: str, **sizes: Any) -> dict[str, Any]:
    return {
        "task": {"target": "lm", "params": {"tokenizer": "bytes"}},
        "model": {"target": f"hf:{name}", "params": sizes},
        "train": {"target": "python_manual", "params": {"length": length}},
        "batch": batch,
    }


def llama(layers: int, width: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": width // 128}
    return text(1, 32, "llama", num_hidden_layers=layers, vocab_size=8192, **sizes)


MODELS = {
    "resnet50": images("timm:resnet50", 8),
    "vit_small": images("timm:vit_small_patch16_224", 8),
    "replknet31b": images("replknet31b", 2),
    "gpt": text(2, 256, "gpt2", n_layer=6, vocab_size=8192),
    "tiny": images("timm:test_resnet", 2),
}


def train(case: dict[str, Any], ranks: int, folder: Path, *overrides: str) -> tuple[dict[str, Any], int]:
    """Two updates and a save. Returns the plan, and the peak of the largest rank."""
    config = {key: case[key] for key in ("task", "model") if key in case} | {
        "dataloader": {"train": case["train"], "global_batch_size": case["batch"] * ranks},
        "solver": {"max_iterations": 2, "keep_checkpoints": 1, "optimizer": {"params": {"lr": 1e-4}}},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    run(deepspeed_command(ranks, "--config_file", folder / "run.yaml", "--output", folder, *overrides))
    plan = json.loads((folder / "run/configs/plan.json").read_text())["chosen"]
    return plan, json.loads((folder / "run/summary.json").read_text())["peak_memory_bytes"]


def once(case: dict[str, Any], ranks: int, *overrides: str) -> tuple[dict[str, Any], int]:
    with tempfile.TemporaryDirectory() as scratch:
        return train(case, ranks, Path(scratch), *overrides)


def prediction(options: argparse.Namespace) -> None:
    for name in options.models:
        for stage in options.stages:
            plan, peak = once(MODELS[name], options.ranks, f"deepspeed=zero{stage}")
            figures = f"predicted {plan['peak'] / GIB:.2f} GiB, measured {peak / GIB:.2f}"
            print(f"{name:12} ZeRO-{stage}  {figures}: {plan['peak'] / peak - 1:+.0%}")


def limit(options: argparse.Namespace) -> None:
    for name in options.models:
        case = MODELS[name] | {"batch": 2 * MODELS[name]["batch"]}
        plain = once(case, options.ranks)[1]
        allowed = int(0.85 * plain)
        plan, peak = once(case, options.ranks, f"solver.memory_limit={allowed}")
        choice = ", ".join(f"{key} {plan[key]}" for key in list(plan)[:3])
        print(f"{name:12} plain {plain / GIB:.2f} GiB, limit {allowed / GIB:.2f}, measured {peak / GIB:.2f} ({choice})")


def sharding(options: argparse.Namespace) -> None:
    """Whole-process peaks of a start and of a resume, less that of a model too small to count."""
    above = {}
    for ranks in (1, 2):
        floor = once(llama(1, 128), ranks, "deepspeed=zero3")[1]
        with tempfile.TemporaryDirectory() as scratch:
            peaks = [
                train(llama(16, 1024), ranks, Path(scratch), "deepspeed=zero3", *more)[1]
                for more in ([], ["--auto_resume", "solver.max_iterations=3"])
            ]
        above[ranks] = [peak - floor for peak in peaks]
    for phase, one, two in zip(["build, train, save", "resume, train, save"], *above.values(), strict=True):
        print(f"{phase}: {one / GIB:.2f} GiB on one rank, {two / GIB:.2f} on each of two: {two / one:.2f}")


def billion(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for more in ([], ["--auto_resume", "solver.max_iterations=3"]):
            plan, peak = train(llama(19, 2048), options.ranks, Path(scratch), *more)
            print(f"{plan['deepspeed']}: predicted {plan['peak'] / GIB:.1f} GiB, measured {peak / GIB:.1f}")
        print(Path(scratch, "run/logs/log.txt").read_text())


def main() -> None:
    checks = {check.__name__: check for check in (prediction, limit, sharding, billion)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[:-1])
    parser.add_argument("--stages", nargs="+", type=int, default=[0, 1, 2, 3])
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    print(machine())
    checks[options.check](options)


if __name__ == "__main__":
    main()
