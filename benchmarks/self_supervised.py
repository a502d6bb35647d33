"""The costly parts of self-supervised training: two-view loading, NPID's loss and clustering.

    python benchmarks/self_supervised.py [loading] [npid] [clustering] [--root FOLDER] [--features 1000000]

loading: MoCo v2's augmentation at 224², from JPEG files to normalised float32 batches, on one core. The peer decodes
  each image once with Pillow and takes it twice through torchvision's transforms.
npid: forward and backward with 1,281,167 rows of 128 values, 65,536 negatives, and one device's 32 samples. The peer
  gathers the rows, and multiplies in the fastest of three ways.
clustering: DeepCluster's whitening and 20 iterations of k-means, with 256 values and a cluster per 100 features.

Each contender has its own process, and they take turns. Memory is the rise of the peak above the inputs.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from harness import machine
from loading import make_jpegs

Work = Callable[[], Any]

PARTS = ("loading", "npid", "clustering")
BATCH = 32
TEMPERATURE = 0.07
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def pillow_views(root: Path) -> Work:
    import random

    import torch
    from PIL import Image, ImageFilter
    from torchvision import transforms

    from dstrain.data.images.base import PHOTO_DEFAULTS

    torch.set_num_threads(1)

    def blur(image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))

    view = transforms.Compose(
        [
            transforms.RandomResizedCrop(224, (0.2, 1)),
            transforms.RandomHorizontalFlip(),
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
            transforms.RandomGrayscale(0.2),
            transforms.RandomApply([blur], 0.5),
            transforms.ToTensor(),
            transforms.Normalize(PHOTO_DEFAULTS["mean"], PHOTO_DEFAULTS["std"], inplace=True),
        ]
    )
    files = [file for file in root.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg")]
    stream = cycle(random.sample(files, len(files)))

    def batch() -> Any:
        images = (Image.open(file).convert("RGB") for file in islice(stream, BATCH))
        return torch.stack([view(image) for image in images for _ in range(2)])

    return lambda: [batch().shape for _ in range(2)]


def dstrain_views(root: Path, cache: bool) -> Work:
    import torch

    from dstrain.data.images.augment_settings import Augment
    from dstrain.data.images.folder import UnlabelledImages
    from dstrain.data.images.views import Views
    from dstrain.data.loader import BatchLayout, TrainLoader

    torch.set_num_threads(1)
    jitter = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1, "probability": 0.8}
    augment = Augment(crop_scale=(0.2, 1), flip=0.5, color_jitter=jitter, grey=0.2, blur={"probability": 0.5})
    images = UnlabelledImages(root=root, size=224, interpolation="bilinear", augment=augment, cache=cache)
    layout = BatchLayout(0, 1, BATCH, BATCH)
    updates = TrainLoader(Views(images, 2), layout, seed=0, device=torch.device("cpu"), num_workers=0).updates(0, 2**62)
    for index in range(len(images) * cache):  # as the first epoch does
        images.pixels(index)
    return lambda: [next(updates).micro_batches[0].images.shape for _ in range(2)]


def npid_step(bank_rows: int, negatives: int, product: str | None) -> Work:
    import torch
    import torch.nn.functional as F

    from dstrain.tasks.self_supervised.losses import bank_loss
    from dstrain.tasks.self_supervised.memory import random_rows

    torch.manual_seed(0)
    bank, queries = random_rows(bank_rows, 128), random_rows(BATCH, 128).requires_grad_()
    indices = torch.randint(bank_rows, (BATCH, 1 + negatives))
    products = {
        "bmm": lambda rows: (rows @ queries[:, :, None])[:, :, 0],
        "transposed": lambda rows: (queries[:, None] @ rows.mT)[:, 0],
        "one by one": lambda rows: torch.stack([own @ query for own, query in zip(rows, queries, strict=True)]),
    }

    def step() -> float:
        if product:
            logits = products[product](F.embedding(indices, bank)) / TEMPERATURE
            loss = F.cross_entropy(logits, torch.zeros(BATCH, dtype=torch.int64))
        else:
            loss = bank_loss(queries, indices[:, 0], indices[:, 1:], bank, TEMPERATURE).mean()
        return round(torch.autograd.grad(loss, queries)[0].norm().item(), 3)

    return step


def cluster(count: int, iterations: int) -> Work:
    import numpy as np
    import torch

    from dstrain.tasks.self_supervised.clustering import kmeans, whiten_

    features = torch.randn(count, 256)  # without structure, so k-means cannot stop early
    return lambda: len(kmeans(whiten_(features, 256), count // 100, iterations, np.random.default_rng(0), spread=False))


def serve(make: Callable[[], Work], clock: str, keep_memory: bool, connection: Connection) -> None:
    if keep_memory:
        from dstrain.heap import keep_freed_memory

        keep_freed_memory()
    work = make()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    connection.send(None)
    while connection.recv():
        began = CLOCKS[clock]()
        result = work()
        seconds = CLOCKS[clock]() - began
        connection.send((seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024, result))


def compare(contenders: dict[str, Any], rounds: int, clock: str, keep_memory: bool) -> dict[str, tuple[float, float]]:
    """Each one's median seconds, and its MiB. If there are several rounds, a first one is left out."""
    context, connections = multiprocessing.get_context("spawn"), {}
    for name, make in contenders.items():
        connections[name], theirs = context.Pipe()
        keeps = keep_memory or name.startswith("dstrain")
        context.Process(target=serve, args=(make, clock, keeps, theirs), daemon=True).start()
        theirs.close()
    for connection in connections.values():
        connection.recv()
    turns: dict[str, list[Any]] = {name: [] for name in contenders}
    for _ in range(rounds + (rounds > 1)):
        for name, connection in connections.items():
            connection.send(True)
            turns[name].append(connection.recv())
    for connection in connections.values():
        connection.send(False)
    results = {name: own[-1][2] for name, own in turns.items()}
    assert len(set(map(str, results.values()))) == 1, f"the contenders disagree: {results}"
    return {name: (statistics.median(t[0] for t in own[-rounds:]), own[-1][1]) for name, own in turns.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--root", type=Path, help="a folder of JPEGs (default: made-up ones)")
    parser.add_argument("--bank_rows", type=int, default=1_281_167)
    parser.add_argument("--negatives", type=int, default=65_536)
    parser.add_argument("--features", type=int, default=100_000)
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine and one thread")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    print(machine())
    if "loading" in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch
            if (root := args.root) is None:
                make_jpegs(root := Path(scratch, "images"))
            contenders = {"Pillow": partial(pillow_views, root)}
            contenders |= {"dstrain": partial(dstrain_views, root, False)}
            contenders |= {"dstrain, cached": partial(dstrain_views, root, True)}
            found = compare(contenders, args.rounds, args.clock, keep_memory=False)
        for name, (seconds, _) in found.items():
            print(f"loading  {name:22}{2 * BATCH / seconds:7.0f} pairs/s/core{found['Pillow'][0] / seconds:7.2f}×")
    if "npid" in args.parts:
        step = partial(npid_step, args.bank_rows, args.negatives)
        contenders = {f"gather, {way}": partial(step, way) for way in ("bmm", "transposed", "one by one")}
        # The peers get dstrain's allocator setting too, which spares them faulting 1 GiB in at every step.
        found = compare(contenders | {"dstrain": partial(step, None)}, args.rounds, args.clock, keep_memory=True)
        best = min(found[name][0] for name in contenders)
        for name, (seconds, memory) in found.items():
            print(f"npid     {name:22}{seconds:7.3f} s{memory:7.0f} MiB{best / seconds:7.2f}×")
    if "clustering" in args.parts:
        found = compare({"dstrain": partial(cluster, args.features, args.iterations)}, 1, args.clock, keep_memory=True)
        (seconds, memory), size = found["dstrain"], args.features * 256 * 4 / 2**20
        print(f"clustering {args.features:,} features: {seconds:.1f} s, {memory:.0f} MiB beside their {size:.0f} MiB")


if __name__ == "__main__":
    main()
