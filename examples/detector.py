"""A torchvision detector as a task. From this folder: dstrain train detector.yaml"""

from functools import partial

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.retinanet import RetinaNet, RetinaNetHead
from torchvision.ops import Conv2dNormActivation, box_iou

from dstrain.tasks import Loss, Step, Task

Target = dict[str, Tensor]
Batch = tuple[list[Tensor], list[Target]]


class Detection(Task):
    best_metric = "f1"

    def loss(self, batch: Batch, step: Step) -> Loss:
        images, targets = batch
        # RetinaNet averages its losses over the images, and the solver wants sums.
        sums = {name: mean * len(images) for name, mean in self.model(images, targets).items()}
        return Loss(sums["classification"] + sums["bbox_regression"], terms=sums)

    def evaluate(self, batch: Batch) -> dict[str, Tensor | float]:
        sums = {"count": len(batch[0]), "hits": 0, "found": 0, "objects": 0}
        for found, truth in zip(self.model(batch[0]), batch[1], strict=True):
            matches = (box_iou(found["boxes"], truth["boxes"]) > 0.5) & (found["labels"][:, None] == truth["labels"])
            sums["hits"] += min(matches.any(dim=0).sum(), matches.any(dim=1).sum())  # a box counts once
            sums["found"] += len(found["boxes"])
            sums["objects"] += len(truth["boxes"])
        return sums

    def summarise(self, sums: dict[str, float]) -> dict[str, float]:
        hits, found, objects = sums["hits"], sums["found"], sums["objects"]
        return {"precision": hits / max(found, 1), "recall": hits / objects, "f1": 2 * hits / (found + objects)}


def small_retinanet(num_classes: int, width: int = 32, size: int = 64) -> RetinaNet:
    norm = partial(nn.GroupNorm, 4)
    backbone = nn.Sequential(*(Conv2dNormActivation(n, width, stride=2, norm_layer=norm) for n in (3, width, width)))
    backbone.out_channels = width
    anchors = AnchorGenerator(sizes=((14, 20, 28),), aspect_ratios=((1.0,),))
    parts = {"anchor_generator": anchors, "head": RetinaNetHead(width, 3, num_classes, norm_layer=norm)}
    return RetinaNet(backbone, num_classes, size, size, score_thresh=0.3, nms_thresh=0.3, **parts)


class Rectangles(torch.utils.data.Dataset):
    """One or two coloured rectangles on noise. Your own set gives its images and boxes in the same form."""

    classes = ("red", "green", "blue")

    def __init__(self, count: int, seed: int = 0) -> None:
        self.count, self.seed = count, seed

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        random = torch.Generator().manual_seed(self.seed * 1_000_000 + index)
        image, objects = torch.rand(3, 64, 64, generator=random) / 2, 1 + index % 2
        corners = torch.randint(36, (objects, 2), generator=random)
        boxes = torch.cat([corners, corners + torch.randint(14, 28, (objects, 2), generator=random)], dim=1)
        labels = torch.randint(3, (objects,), generator=random)
        for (left, top, right, bottom), label in zip(boxes, labels, strict=True):
            image[label, top:bottom, left:right] = 1
        return image, {"boxes": boxes.float(), "labels": labels}

    def collate(self, samples: list[tuple[Tensor, Target]]) -> Batch:
        return [image for image, _ in samples], [target for _, target in samples]
