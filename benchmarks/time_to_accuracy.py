"""Whole-process time and top-1 of the fine-tuning recipe, beside a tuned plain timm loop.

The peer has the recipe's optimizer, rules, frozen layers, schedule and augmentation, at the model's own input size.
It is one plain process, as is `recipe-direct`, which is `dstrain train`. The others start by the `deepspeed` command.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

from harness import ROOT, Result, machine, train

from dstrain.config.yaml_text import parse_yaml

RECIPE = ROOT / "model_configs/classification/resnet18_finetune.yaml"
CONTENDERS = {"recipe": "dstrain", "recipe-direct": "dstrain+direct", "fixed-size": "dstrain", "peer": "timm+tuned"}


def config_of(recipe: Path, contender: str, data: Path, seed: int, epochs: int) -> dict[str, Any]:
    config = parse_yaml(recipe.read_text(), str(recipe)) | {"seed": seed}
    for split in ("train", "val"):
        config["dataloader"][split]["params"]["root"] = str(data / split)
    if not contender.startswith("recipe"):
        del config["dataloader"]["progressive_sizes"], config["dataloader"]["val"]["params"]["size"]
        config["solver"]["max_epochs"] = epochs
    return dict(config)


def write_fashion_mnist(root: Path, counts: dict[str, int]) -> Path:
    """The first images of each split, as class folders."""
    from PIL import Image

    from dstrain.data.images.small import FashionMnist

    for split, count in counts.items():
        images = FashionMnist(split=split)  # type: ignore[arg-type]
        for index in range(count):
            (folder := root / split / str(images.labels[index])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(images.decode(index)[..., 0]).save(folder / f"{index}.png")
    return root


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with train/ and val/, or fashion_mnist for 768 and 500 of its images")
    parser.add_argument("--recipe", type=Path, default=RECIPE, help="a file with the same keys as the default")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--epochs", type=int, default=2, help="of the contenders at the full size")
    options = parser.parse_args()
    print(machine())
    results: dict[str, list[Result]] = {contender: [] for contender in options.contenders}
    with tempfile.TemporaryDirectory() as scratch:
        fashion = options.data == "fashion_mnist"
        data = write_fashion_mnist(Path(scratch), {"train": 768, "val": 500}) if fashion else Path(options.data)
        for seed in options.seeds:
            for contender, found in results.items():
                config = config_of(options.recipe, contender, data, seed, options.epochs)
                found.append(train(CONTENDERS[contender], config))
                print(
                    f"seed {seed}  {contender:13} {found[-1].process_seconds:6.1f} s  top-1 {found[-1].top1:.1%}",
                    flush=True,
                )
    medians = {name: statistics.median(result.process_seconds for result in found) for name, found in results.items()}
    for contender, found in results.items():
        top1 = statistics.mean(result.top1 or 0 for result in found)
        share = f", {medians[contender] / medians['peer']:.2f} of the peer's time" if "peer" in medians else ""
        print(f"{contender}: median {medians[contender]:.1f} s, mean top-1 {top1:.1%}{share}")


if __name__ == "__main__":
    main()
