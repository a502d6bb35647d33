"""Folders of one-coloured images, and a classifier that learns them."""

from PIL import Image

from support.launch import config

COLOURS = ("blue", "green", "red")


def write_colours(root, names=COLOURS, colours=None):
    for name, colour in zip(names, colours or names, strict=True):
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(4):
            Image.new("RGB", (8, 8), colour).save(root / name / f"{number}.bmp")
    return {"target": "image_folder", "params": {"root": str(root), "size": 8}}


def classifier(train, val, **changes):
    model = {"target": "convnet", "params": {"widths": [8]}}
    common = {"task": "classification", "model": model, "dataloader__global_batch_size": 12, "solver__sync_bn": True}
    solver = {"solver__max_iterations": 40, "solver__eval_iterations": 40, "solver__save_iterations": 40}
    return config(**common | solver | {"dataloader__train": train, "dataloader__val": val} | changes)
