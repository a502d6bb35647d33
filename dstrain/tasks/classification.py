"""Classification, with label smoothing, mixup and CutMix."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from dstrain.config.schema import Count, Fraction, NonNegative
from dstrain.data.images.folder import UnlabelledImages
from dstrain.errors import UserError
from dstrain.tasks.base import Loss, Step, Task
from dstrain.tasks.previews import stretched
from dstrain.tasks.services import Prediction

Batch = Sequence[Tensor]
# By default a label of -100 would be ignored, yet counted as a sample.
_summed_loss = partial(F.cross_entropy, reduction="sum", ignore_index=-(2**31))


class Classification(Task):
    """Trains a model that returns logits on a data set of (tensor, label) pairs, with cross-entropy.

    Args:
        label_smoothing: The share of each label that is spread over all classes.
        mixup_alpha: The parameter of mixup's Beta distribution. 0 turns mixup off.
        cutmix_alpha: The same for CutMix. With both, each update picks one of them.
        mix_probability: The share of updates that are mixed.
    """

    best_metric = "top1"

    def __init__(
        self,
        model: nn.Module,
        label_smoothing: Fraction = 0.0,
        mixup_alpha: NonNegative = 0.0,
        cutmix_alpha: NonNegative = 0.0,
        mix_probability: Fraction = 1.0,
    ) -> None:
        super().__init__(model)
        self.label_smoothing = label_smoothing
        self.mixes = [(mix, alpha) for mix, alpha in [(mixup, mixup_alpha), (cutmix, cutmix_alpha)] if alpha]
        self.mix_probability = mix_probability
        # Neighbours are mixed, so the pairs do not depend on how the global batch is cut up.
        self.sample_group = 2 if self.mixes else 1

    def training_data(self, dataset: Any) -> Any:
        if isinstance(dataset, UnlabelledImages):
            raise UserError("classification needs labelled images, such as an image_folder.")
        return dataset

    def validation_data(self, dataset: Any) -> Any:
        return Classification.training_data(self, dataset)

    def loss(self, batch: Batch, step: Step) -> Loss:
        return Loss(self.label_loss(self.model, batch, step)[0])

    def evaluate(self, batch: Batch) -> dict[str, Tensor | float]:
        return scores(self.model(unpack(batch)[0]), batch)

    def label_loss(self, model: Callable[[Tensor], Tensor], batch: Batch, step: Step) -> tuple[Tensor, Tensor]:
        """Applies any mixing, and returns the summed loss and the logits of the mixed inputs."""
        inputs, labels = unpack(batch)
        own_share = 1.0
        if self.mixes and (random := step.random()).random() < self.mix_probability:
            mix, alpha = self.mixes[random.integers(len(self.mixes))]
            inputs, own_share = mix(inputs, random.beta(alpha, alpha), random)
        logits = _checked(model(inputs), labels)
        total = _summed_loss(logits, labels, label_smoothing=self.label_smoothing)
        if own_share < 1:
            other = _summed_loss(logits, partners(labels), label_smoothing=self.label_smoothing)
            total = own_share * total + (1 - own_share) * other
        return total, logits

    def predict(self, request: Prediction, top: Count = 5, batch_size: Count = 16) -> Iterator[str]:
        """Yields one JSON line for each image, with its `top` likeliest classes."""
        names = dict(enumerate(request.trained_on.classes or []))
        for file, logits in request.each_image(self.model, batch_size):
            chances, labels = logits.softmax(dim=0).topk(min(top, len(logits)))
            found = {str(names.get(k, k)): round(p, 4) for k, p in zip(labels.tolist(), chances.tolist(), strict=True)}
            yield json.dumps({"file": file, "label": next(iter(found)), "probabilities": found}, ensure_ascii=False)

    def preview(self, batch: Batch) -> dict[str, Tensor]:
        return stretched("input", unpack(batch)[0][:16])

    def probe(self, batch: Batch) -> int:
        return len(self.model(unpack(batch)[0][:2]))


def scores(logits: Tensor, batch: Batch) -> dict[str, Tensor | float]:
    """Returns the sums of the loss and of the top-1 and top-5 hits over a batch."""
    labels = unpack(batch)[1]
    logits = _checked(logits, labels)
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    return {
        "count": len(labels),
        "loss": _summed_loss(logits, labels),
        "top1": (logits.argmax(dim=1) == labels).sum(),
        "top5": hits.sum(),
    }


def _checked(logits: Tensor, labels: Tensor) -> Tensor:
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        found = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise UserError(f"model: classification needs logits of shape [samples, classes], but got {found}.")
    # On a GPU this check would make the host wait, and the loss kernel asserts the same.
    if labels.is_cpu and len(wrong := labels[(labels < 0) | (labels >= logits.shape[1])]):
        raise UserError(f"The data has the label {int(wrong[0])}, but the model has {logits.shape[1]} classes.")
    return logits.float()


def unpack(batch: Batch) -> tuple[Tensor, Tensor]:
    """Checks a batch, and returns its inputs and its labels as integers."""
    if not (isinstance(batch, Sequence) and len(batch) == 2 and all(isinstance(part, Tensor) for part in batch)):
        raise UserError("dataloader: classification needs a data set of (tensor, label) pairs.")
    if batch[1].numel() != len(batch[0]):
        raise UserError(f"dataloader: a label should be one class number, but has shape {list(batch[1].shape[1:])}.")
    labels = batch[1].flatten()
    if labels.is_floating_point() and len(wrong := labels[labels.frac() != 0]):
        raise UserError(f"dataloader: a label should be a class's number, but the data has {float(wrong[0]):g}.")
    return batch[0], labels.long()


def partners(batch: Tensor) -> Tensor:
    """Returns the batch with samples 0 and 1 swapped, 2 and 3, and so on."""
    order = rearrange(torch.arange(len(batch), device=batch.device), "(pair two) -> pair two", two=2)
    return batch[order.flip(1).flatten()]


def mixup(inputs: Tensor, own_share: float, random: np.random.Generator) -> tuple[Tensor, float]:
    return inputs.lerp(partners(inputs), 1 - own_share), own_share


def cutmix(images: Tensor, own_share: float, random: np.random.Generator) -> tuple[Tensor, float]:
    """Pastes a random box from each image's partner, and returns the images and the share that stayed their own."""
    if images.ndim != 4:
        raise UserError(f"task.params.cutmix_alpha: CutMix needs images, but a batch has shape {list(images.shape)}.")
    spans = []
    for side in images.shape[2:]:
        centre, half = int(random.integers(side)), int(side * math.sqrt(1 - own_share)) // 2
        spans.append(slice(max(centre - half, 0), centre + half))
    patch = partners(images[:, :, spans[0], spans[1]])
    mixed = images.clone()
    mixed[:, :, spans[0], spans[1]] = patch
    return mixed, 1 - patch.numel() / images.numel()
