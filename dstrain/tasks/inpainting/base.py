"""What both stages share: masked data, and which way their metrics point."""

from typing import Any

from torch import nn

from dstrain.data.images.crop import Size
from dstrain.data.images.masks import Masks
from dstrain.tasks.base import Task
from dstrain.tasks.inpainting.data import MaskedImages, Masking

PREVIEWED = 8


class Inpainting(Task):
    learns_classes = False

    def __init__(self, model: nn.Module, patch: int, masking: Masking, val_masks: Masks | None) -> None:
        super().__init__(model)
        self.patch, self.masking = patch, masking
        self.val_masks = val_masks or masking.masks.model_copy(update={"blank_probability": 0, "snap_probability": 0})

    def require_fit(self, size: Size) -> None:
        raise NotImplementedError

    def training_data(self, dataset: Any) -> MaskedImages:
        return MaskedImages(dataset, self.masking, self.patch, self.require_fit)

    def validation_data(self, dataset: Any) -> MaskedImages:
        return MaskedImages(dataset, Masking(self.val_masks, fixed=True), self.patch, self.require_fit)

    def higher_is_better(self, metric: str) -> Any:
        words = set(metric.split("_"))
        if words & {"psnr", "ssim", "accuracy", "diversity"}:
            return True
        return False if words & {"mae", "fid", "lpips"} else super().higher_is_better(metric)
