"""The base class of both stages."""

from typing import Any

from torch import nn

from dstrain.data.images.crop import Size
from dstrain.data.images.masks import Masks
from dstrain.tasks.base import Task
from dstrain.tasks.inpainting.data import MaskedImages, Masking

PREVIEWED = 8


class Inpainting(Task):
    """Gives each image a random mask in training, and a fixed one in validation."""

    learns_classes = False
    model: Any

    def __init__(self, model: nn.Module, patch: int, masking: Masking, val_masks: Masks | None) -> None:
        super().__init__(model)
        self.patch, self.masking = patch, masking
        self.val_masks = val_masks or masking.masks.model_copy(update={"blank_probability": 0, "snap_probability": 0})

    def require_fit(self, size: Size) -> None:
        """Raises a UserError if the task cannot take images of this size."""
        self.model.require_fit(size)

    def training_data(self, dataset: Any) -> MaskedImages:
        return MaskedImages(dataset, self.masking, self.patch, self.require_fit)

    def validation_data(self, dataset: Any) -> MaskedImages:
        return MaskedImages(dataset, Masking(self.val_masks, fixed=True), self.patch, self.require_fit)

    def higher_is_better(self, metric: str) -> Any:
        return "diversity" in metric or super().higher_is_better(metric)
