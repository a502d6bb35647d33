"""The loader's start-up time and memory on a million files, as class folders and as a list file.

    python benchmarks/million_files.py [--files 1000000] [--folder KEEP_THE_FILES_HERE]

The files are hard links to a few JPEGs. Each start is a fresh process, timed from the import of dstrain.data, with
torch already loaded, to the first finished batch. Memory is the proportional set size of the process and its workers
after some more batches. The last column is what one worker holds alone, which should not depend on --files.
Then the whole command is timed to its first update of a ResNet-18, beside the demo's.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import yaml
from harness import ROOT, seconds_to_first_update
from loading import make_jpegs

FILES_PER_CLASS = 1000
BATCH = 32


def make_files(folder: Path, count: int) -> None:
    make_jpegs(folder / "originals", count=4)
    originals = sorted((folder / "originals").rglob("*.jpg"))
    lines = []
    for index in range(count):
        label, place = divmod(index, FILES_PER_CLASS)
        name = f"n{label:08}/n{label:08}_{place}.JPEG"
        if place == 0:  # a copy per class, because file systems limit the links to one file
            (folder / "images" / name).parent.mkdir(parents=True)
            first = shutil.copyfile(originals[label % len(originals)], folder / "images" / name)
        else:
            os.link(first, f"{folder}/images/{name}")
        lines.append(f"images/{name} {label}\n")
    (folder / "list.txt").write_text("".join(lines))
    time.sleep(3)  # the index of a set that has only just changed is not kept


def start(folder: Path, source: str, workers: int) -> tuple[int, float, float, float]:
    """The number of samples, seconds to the first batch, MiB in all, and MiB of each worker's own."""
    import torch

    began = time.perf_counter()
    from dstrain.data.images.augment import Augment
    from dstrain.data.images.folder import ImageFolder
    from dstrain.data.images.list_file import ImageList
    from dstrain.data.loader import BatchLayout, TrainLoader, fingerprint

    settings = {"augment": Augment(crop_scale=(0.08, 1), flip=0.5), "cache": False}
    if source == "folders":
        dataset = ImageFolder(root=folder / "images", **settings)
    else:
        dataset = ImageList(file=folder / "list.txt", **settings)
    fingerprint(dataset)
    layout = BatchLayout(0, 1, BATCH, BATCH)
    loader = TrainLoader(dataset, layout, seed=0, device=torch.device("cpu"), num_workers=workers)
    finished = []
    for update in loader.updates(0, 1 + 2 * workers):
        assert len(update.micro_batches[0][0]) == BATCH and not update.unreadable
        finished.append(time.perf_counter())
    children = [child.memory_full_info() for child in psutil.Process().children()]
    total = psutil.Process().memory_full_info().pss + sum(child.pss for child in children)
    loader.close()
    own = statistics.mean(child.uss for child in children) if children else 0
    return len(dataset), finished[0] - began, total / 2**20, own / 2**20


def time_commands(folder: Path, scratch: Path, rounds: int) -> None:
    sources = {
        "folders": {"target": "image_folder", "params": {"root": str(folder / "images")}},
        "list": {"target": "image_list", "params": {"file": str(folder / "list.txt")}},
    }
    configs = {"the demo": ROOT / "model_configs/demo/classification.yaml"}
    for name, source in sources.items():
        configs[name] = scratch / f"{name}.yaml"
        config = {"model": "timm:resnet18", "dataloader": {"train": source, "global_batch_size": 8}}
        configs[name].write_text(yaml.safe_dump(config))
    for name, config in configs.items():
        seconds = statistics.median(seconds_to_first_update("--config_file", config) for _ in range(rounds))
        print(
            f"{name}: {seconds:.1f} s from the deepspeed command to the first update (median of {rounds})", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path, help="make the files here, or use those of an earlier run")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2, 8])
    parser.add_argument("--rounds", type=int, default=3, help="of the whole command")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        folder = args.folder or Path(scratch)
        if not (folder / "list.txt").exists():
            make_files(folder, args.files)
        print(f"{'source':9}{'start':7}{'workers':>8}{'files':>10}{'seconds':>9}{'MiB':>7}{'MiB/worker':>12}")
        for source in ("folders", "list"):
            for label, workers in [("first", 0), *(("later", count) for count in args.workers)]:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    count, seconds, total, own = process.submit(start, folder, source, workers).result()
                print(f"{source:9}{label:7}{workers:8}{count:10}{seconds:9.2f}{total:7.0f}{own:12.0f}", flush=True)
        time_commands(folder, Path(scratch), args.rounds)


if __name__ == "__main__":
    main()
