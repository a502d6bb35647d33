import os
from contextlib import closing

import numpy as np
import torch
from PIL import Image

from dstrain.data.images.augment import Augment, RandAugment
from dstrain.data.loader import BatchLayout, EvalLoader, TrainLoader

CPU = torch.device("cpu")
CLASSES = ["ant", "bee", "cow"]
EVERYTHING = Augment(
    crop_scale=(0.2, 1), flip=0.5, pad_crop=2, color_jitter=0.4, rand_augment=RandAugment(ops=4), erase=0.5
)


def picture(seed, height=30, width=40):
    """Smooth, with an uneven histogram, like a photograph."""
    coarse = np.random.default_rng(seed).integers(20, 230, (5, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.BICUBIC)


def write_folder(root, suffix="png"):
    for index in range(12):
        (folder := root / CLASSES[index // 4]).mkdir(parents=True, exist_ok=True)
        picture(index, 30 + index, 45 - index).save(folder / f"{index:02}.{suffix}")
    return root


def backdate(root):
    for path in (root, *root.rglob("*")):
        os.utime(path, (1e9, 1e9))


def train(dataset, start=0, stop=3, *, batch=12, micro=None, ranks=1, workers=0, seed=0, device=CPU, **options):
    """Each field of the batches, joined in global order, and the names of unreadable samples."""
    per_rank = []
    for rank in range(ranks):
        layout = BatchLayout(rank, ranks, batch, micro or batch // ranks)
        with closing(TrainLoader(dataset, layout, seed=seed, device=device, num_workers=workers, **options)) as loader:
            per_rank.append([(list(update.micro_batches), update.unreadable) for update in loader.updates(start, stop)])
    shares = [share for update in zip(*per_rank, strict=True) for share in update]
    fields = zip(*(micro_batch for batches, _ in shares for micro_batch in batches), strict=True)
    return [torch.cat(field) for field in fields], [line for _, lines in shares for line in lines]


def evaluate(dataset, *, batch=8, rank=0, ranks=1, workers=0, device=CPU):
    loader = EvalLoader(dataset, data_rank=rank, data_size=ranks, batch_size=batch, device=device, num_workers=workers)
    with closing(loader):
        return list(loader)


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def same_samples(first, second):
    return first.classes == second.classes and same(
        train(first, 0, 1, shuffle=False)[0], train(second, 0, 1, shuffle=False)[0]
    )
