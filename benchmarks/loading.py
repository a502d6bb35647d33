"""Images per second and core of dstrain's training loader, against timm's.

    python benchmarks/loading.py [FOLDER_OF_CLASS_FOLDERS] [--rounds 5] [--cases files cached packed rand_augment]

Both sides read the same files and end with normalised float32 batches: random resized crop to 224, bicubic, flip.
Each side has its own process, and the two take turns on one core. timm is timed as it comes, and tuned as in its
training script (uint8 collation and normalisation of whole batches).
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

CASES = ("files", "cached", "packed", "rand_augment")
SIZE = 224
BATCH = 32


def make_jpegs(root: Path, count: int = 128) -> None:
    """Files of about ImageNet's size, with detail at every scale as in a photograph."""
    import numpy as np
    from PIL import Image

    rng = np.random.default_rng(0)
    for index in range(count):
        layers = [rng.integers(256, size=(side, side * 3 // 2, 3), dtype=np.uint8) for side in (4, 16, 64, 256)]
        pixels = sum(np.asarray(Image.fromarray(layer).resize((500, 333)), np.float32) for layer in layers) / 4
        (folder := root / f"class{index % 4}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.jpg", quality=95, subsampling=0)


def timm_batches(root: Path, scratch: Path, case: str, tuned: bool) -> Iterator[Any]:
    import torch
    from timm.data import create_dataset, create_loader

    loader = create_loader(
        create_dataset("", str(root), search_split=False),
        input_size=(3, SIZE, SIZE),
        batch_size=BATCH,
        is_training=True,
        interpolation="bicubic",
        color_jitter=None,
        auto_augment="rand-m9-mstd0.5-inc1" if case == "rand_augment" else None,
        use_prefetcher=tuned,
        device=torch.device("cpu"),
        num_workers=0,
        persistent_workers=False,
    )
    while True:
        yield from loader


def dstrain_batches(root: Path, scratch: Path, case: str, tuned: bool) -> Iterator[Any]:
    import torch

    from dstrain.data.images.augment import Augment, RandAugment
    from dstrain.data.images.folder import ImageFolder
    from dstrain.data.images.pack import pack
    from dstrain.data.images.packed import Packed
    from dstrain.data.loader import BatchLayout, TrainLoader
    from dstrain.heap import keep_freed_memory

    keep_freed_memory()  # as in every training run
    augment = Augment(crop_scale=(0.08, 1), flip=0.5, rand_augment=RandAugment() if case == "rand_augment" else None)
    dataset = ImageFolder(root=root, size=SIZE, augment=augment, cache=case == "cached")
    if case == "packed":
        pack(dataset, scratch / "pack", workers=0)
        dataset = Packed(root=scratch / "pack", size=SIZE, augment=augment)
    loader = TrainLoader(dataset, BatchLayout(0, 1, BATCH, BATCH), seed=0, device=torch.device("cpu"), num_workers=0)
    if case == "cached":  # the first epoch fills the cache
        for index in range(len(dataset)):
            dataset.pixels(index)
    for update in loader.updates(0, 2**62):
        yield update.micro_batches[0]


def serve(side: Any, root: Path, scratch: Path, seconds: float, connection: Connection) -> None:
    """Answers each (case, tuned) with images per second."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    import torch

    torch.set_num_threads(1)
    streams = {}
    while request := connection.recv():
        if request not in streams:
            streams[request] = side(root, scratch, *request)
            for _ in range(4):
                next(streams[request])
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            images, _ = next(streams[request])
            assert images.dtype == torch.float32 and images.shape == (BATCH, 3, SIZE, SIZE)
            count += len(images)
        connection.send(count / elapsed)


def compare(root: Path, scratch: Path, cases: list[str], rounds: int, seconds: float) -> None:
    context = multiprocessing.get_context("spawn")
    connections = []
    for side in (timm_batches, dstrain_batches):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(side, root, scratch, seconds, theirs), daemon=True).start()
        theirs.close()
        connections.append(ours)
    timm, dstrain = connections
    print(f"{'images/s/core':14}{'timm':>8}{'tuned':>8}{'dstrain':>9}{'÷ timm':>8}{'÷ tuned':>9}")
    for case in cases:
        turns = [(timm, False, []), (timm, True, []), (dstrain, True, [])]
        for _ in range(rounds):
            for connection, tuned, rates in turns:
                connection.send((case, tuned))
                rates.append(connection.recv())
        default, tuned, own = (statistics.median(rates) for _, _, rates in turns)
        print(f"{case:14}{default:8.0f}{tuned:8.0f}{own:9.0f}{own / default:8.2f}{own / max(default, tuned):9.2f}")
    for connection in connections:
        connection.send(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", nargs="?", type=Path, help="class folders of JPEGs (default: made-up ones)")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of one turn")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["XDG_CACHE_HOME"] = folder
        if args.root is None:
            make_jpegs(scratch / "images")
        compare(args.root or scratch / "images", scratch, args.cases, args.rounds, args.seconds)


if __name__ == "__main__":
    main()
