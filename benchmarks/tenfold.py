"""Whole-process time and peak memory of every command and task, at a usual size and at ten times that.

The inputs are made up. The models are the demos' small ones, which do not hide what dstrain does around them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import machine
from PIL import Image

TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}<|endoftext|>{% endfor %}"


class Case(NamedTuple):
    name: str
    size: str
    arguments: list[str]
    needs: str | None = None


def write_inputs(folder: Path, scale: int) -> None:
    random = np.random.default_rng(0)

    def picture(width: int, height: int) -> Image.Image:
        return Image.fromarray(random.integers(256, size=(24, 32, 3), dtype=np.uint8)).resize((width, height))

    for label in range(10):
        (own := folder / f"photos/{label}").mkdir(parents=True)
        picture(320, 240).save(own / "0.jpg")
        for number in range(1, 100 * scale):
            os.link(own / "0.jpg", own / f"{number}.jpg")
    side = round(1000 * scale**0.5)
    picture(side, side).save(folder / "photo.jpg")
    Image.fromarray(np.pad(np.ones((side // 2, side // 2), bool), side // 4)).save(folder / "mask.png")
    cloud = random.normal(size=(50_000 * scale, 3))
    cloud = cloud / np.abs(cloud).max(axis=1, keepdims=True) * [1, 0.6, 0.3]
    np.savetxt(folder / "first.xyz", cloud[::2], "%.5f")
    np.savetxt(folder / "second.xyz", cloud[1::2] + 0.2, "%.5f")
    words = ["".join(random.choice(list("etaoinshrdlu"), random.integers(2, 9))) for _ in range(5000)]

    def sentence() -> str:
        return " ".join(words[at] for at in random.integers(len(words), size=random.integers(5, 28)))

    (folder / "text.txt").write_text("\n".join(sentence() for _ in range(20_000 * scale)))
    turns = [[{"role": r, "content": sentence()} for r in ("user", "assistant") * 3] for _ in range(2000 * scale)]
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))


def cases(scale: int) -> Iterator[Case]:
    def train(demo: str, name: str, *more: str) -> list[str]:
        return ["train", f"demo/{demo}", "--name", name, *more]

    def images(count: int, side: int = 8, augment: str = "null") -> list[str]:
        return [
            f"dataloader.{split}={{target: synthetic_images, params: {{size: {side}, split: {split}, {own}}}}}"
            for split, own in [("train", f"count: {count}, augment: {augment}"), ("val", f"count: {count // 4}")]
        ] + ["solver.max_epochs=1"]

    def again(name: str, *more: str) -> list[str]:
        return ["train", "--resume_name", name, *more]

    count = 1000 * scale
    photos, epoch = f"{count:,} photographs", f"an epoch of {count:,} images"
    folders = [f"dataloader.{s}={{target: image_folder, params: {{root: photos, size: 32}}}}" for s in ("train", "val")]
    yield Case("pack", photos, ["pack", "photos", "pack"])
    yield Case("classification", photos, train("classification", "photos", *folders, "solver.max_epochs=1"))
    yield Case("--evaluate", photos, again("photos", "--evaluate"), "classification")
    yield Case("predict labels", photos, ["predict", "OUTPUT/photos", "photos"], "classification")

    views = images(count, augment="{crop_scale: [0.6, 1], color_jitter: 0.3}")
    for method in ("moco", "simclr", "npid", "deepcluster", "odc"):
        clusters = [f"task.params.clusters={30 * scale}"] * (method in ("deepcluster", "odc"))
        yield Case(method, epoch, train(method, method, *views, *clusters))
    yield Case("extract", f"{count:,} images", again("moco", "--phase", "extract"), "moco")
    yield Case("predict features", photos, ["predict", "OUTPUT/moco", "photos"], "moco")
    probe = ["task={target: linear_probe}", "--load_path", "OUTPUT/moco"]
    yield Case("linear_probe", epoch, train("moco", "probe", *images(count), *probe), "moco")

    few, masked = f"an epoch of {count // 4:,} images", images(count // 4, 32)
    yield Case("pvqvae", few, train("pvqvae", "pvqvae", *masked, "task.params.late_losses_from=5"))
    yield Case("put", few, train("put", "put", *masked, "task.params.codec=OUTPUT/pvqvae"), "pvqvae")
    yield Case(
        "predict holes", f"{scale} megapixel", ["predict", "OUTPUT/put", "photo.jpg", "--mask", "mask.png"], "put"
    )

    shapes = [
        f"dataloader.{s}.params.{p}" for s in ("train", "val") for p in (f"count={50 * scale}", "pairs_per_shape=8")
    ]
    yield Case("omnet", f"{50 * scale} shapes", train("omnet", "omnet", *shapes, "solver.max_epochs=1"))
    clouds = ["predict", "OUTPUT/omnet", "first.xyz", "second.xyz"]
    yield Case("predict motion", f"{25_000 * scale:,} points", clouds, "omnet")

    def text(file: str) -> list[str]:
        parts = {"train": "[0, 0.998]", "val": "[0.998, 1]"}
        sets = [f"dataloader.{s}={{target: text, params: {{files: {file}, part: {p}}}}}" for s, p in parts.items()]
        return [*sets, "dataloader.global_batch_size=2", "solver.max_iterations=4"]

    yield Case("lm on text", f"{2 * scale} MB", train("lm", "lm", *text("text.txt")))
    chats = [*text("chats.jsonl"), f"task.params.chat_template={json.dumps(TEMPLATE)}"]
    yield Case("lm on chats", f"{2 * count:,} chats", train("lm", "chats", *chats))
    prompts = [f"Prompt {number}" for number in range(4 * scale)]
    yield Case("predict text", f"{len(prompts)} prompts", ["predict", "OUTPUT/lm", *prompts], "lm on text")

    yield Case("bignas", epoch, train("bignas", "bignas", *images(count)))
    space = "model.params.space.stages.0.width={min: 16, max: 1600, step: 8}"
    costs = ["--phase", "sample_flops", space, f"task.params.search={{count: {count // 2}}}"]
    yield Case("sample_flops", f"{count // 2:,} subnets", train("bignas", "costs", *costs))
    search = ["--phase", "sample_accuracy", f"task.params.search.count={16 * scale}", "dataloader.val.params.count=250"]
    yield Case("sample_accuracy", f"{16 * scale} subnets", again("bignas", *search), "bignas")
    for phase in ("evaluate_subnet", "finetune_subnet", "sample_subnet"):
        middle = again("bignas", "--phase", phase, "task.params.subnet=middle")
        yield Case(phase, f"{count:,} images", middle, "bignas")

    wide = [
        f"model.params.widths={[32] + [512] * (1 + 4 * scale)}",
        "dataloader.global_batch_size=2",
        "dataloader.val=null",
    ]
    weights = f"{9.4 * scale:.0f}M parameters"
    yield Case("train and save", weights, train("classification", "wide", *wide, "solver.max_iterations=2"))
    yield Case("resume", weights, again("wide", "solver.max_iterations=3"), "train and save")
    yield Case("export", weights, ["export", "OUTPUT/wide", "wide.safetensors"], "train and save")
    yield Case("export to ONNX", weights, ["export", "OUTPUT/wide", "wide.onnx"], "train and save")
    cluster = ["--gpus", "512", "--gpu_memory", "80GiB", f"model.params.num_hidden_layers={8 * scale}"]
    yield Case("plan", f"{8 * scale} layers of a 70B Llama", ["plan", "lm/llama_70b_pretrain", *cluster])
    yield Case("doctor", "1 rank" if scale == 1 else "2 ranks", ["doctor", "--num_gpus", str(min(scale, 2))])


def measure(case: Case, folder: Path) -> str:
    command, began = [sys.executable, "-m", "dstrain", *case.arguments], time.perf_counter()
    with open(log := folder / f"{case.name}.log", "w") as output:
        environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")
    return f"{time.perf_counter() - began:5.1f} s, {usage.ru_maxrss / 2**20:.2f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="by default all. Those that they build on run too")
    parser.add_argument("--output", type=Path, help="a new folder to keep the inputs and runs in")
    parser.add_argument("--usual_only", action="store_true", help="leave out the tenfold size")
    options = parser.parse_args()
    scales = {"usual": 1} | ({} if options.usual_only else {"tenfold": 10})
    tables = [{case.name: case for case in cases(scale)} for scale in scales.values()]
    usual = tables[0]
    wanted = set(options.cases or usual)
    if unknown := wanted - usual.keys():
        parser.error(f"there is no case {unknown.pop()}. Known: {', '.join(usual)}")
    for case in reversed(usual.values()):
        wanted |= {case.needs} if case.name in wanted and case.needs else set()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(options.output or scratch, name).absolute() for name in scales]
        for folder, scale in zip(folders, scales.values(), strict=True):
            write_inputs(folder, scale)
        for name in filter(wanted.__contains__, usual):
            figures = [measure(table[name], folder) for table, folder in zip(tables, folders, strict=True)]
            print(f"| {name} | {usual[name].size} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
