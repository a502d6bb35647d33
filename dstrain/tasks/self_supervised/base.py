"""The base class of the pre-training methods: the backbone, the views, kNN accuracy and feature extraction."""

import json
import logging
from collections.abc import Iterator
from typing import Any, ClassVar

from einops import rearrange
from torch import Tensor, nn

from dstrain.config.schema import Count
from dstrain.data.images.base import ImageSet
from dstrain.data.images.views import UNLABELLED, Subset, Views, ViewsBatch
from dstrain.data.sampler import shuffled
from dstrain.errors import UserError
from dstrain.tasks.base import MAIN, Task
from dstrain.tasks.previews import stretched
from dstrain.tasks.self_supervised.backbone import drop_classifier, feature_width, pooled
from dstrain.tasks.self_supervised.features import extract, sweep_features
from dstrain.tasks.self_supervised.knn import KnnSettings, Voters, places
from dstrain.tasks.self_supervised.losses import unit
from dstrain.tasks.services import Phase, Prediction

DEFAULT_KNN = KnnSettings()

log = logging.getLogger(__name__)


class Pretraining(Task):
    """Trains `model` as a backbone, without its classifier. A method adds its layers and its state in `set_up`."""

    best_metric = "knn_top1"
    phases: ClassVar[dict[str, Phase]] = {"extract": Phase(extract)}
    learns_classes = False
    views = 1
    """How many augmented views of each image a training batch holds."""
    trained = ("model", "neck", "head")
    """The names of the submodules that the optimizer trains."""

    def __init__(self, model: nn.Module, knn: KnnSettings) -> None:
        super().__init__(model)
        drop_classifier(model)
        self.knn = knn
        self._voters: Voters | None = None
        self._training_set_is_labelled = False

    def set_up(self, samples: int) -> None:
        """Creates the method's layers and buffers, once the number of samples and the backbone's `width` are known."""
        raise NotImplementedError

    def training_data(self, dataset: Any) -> Views:
        if isinstance(dataset, ImageSet) and not dataset.augment:
            log.warning("dataloader.train has no augment, without which self-supervised training learns little.")
        self._training_set_is_labelled = self._inspect_data(dataset)
        self.set_up(len(dataset))
        return Views(dataset, self.views)

    def validation_data(self, dataset: Any) -> Views:
        if not self._inspect_data(dataset):
            raise UserError("kNN accuracy needs labelled images, such as an image_folder.")
        return Views.plain(dataset)

    def _inspect_data(self, dataset: Any) -> bool:
        """Sets the backbone's `width` from a sample, and returns whether the samples have labels."""
        example = Views.plain(dataset).example()
        self.width = feature_width(self.model, example.images)
        return int(example.labels) != UNLABELLED

    def parts(self) -> dict[str, nn.Module]:
        return {MAIN: nn.ModuleDict({name: child for name, child in self.named_children() if name in self.trained})}

    def features(self, images: Tensor) -> Tensor:
        return pooled(self.model(images))

    def before_evaluation(self) -> None:
        """Computes the features that vote in kNN: the training set's if it has labels, or else the validation set's."""
        from_train = self._training_set_is_labelled
        views: Any = Views.plain(self.solver.train_set if from_train else self.solver.val_set)
        if self.knn.samples and self.knn.samples < len(views):
            views = Subset(views, sorted(shuffled(range(self.knn.samples), len(views), seed=0, epoch=0)))
        found = sweep_features(self.solver, lambda images: unit(self.features(images)), views, self.width)
        features, labels, indices = found.of_all_ranks()
        known = labels >= 0  # a user's set may be labelled in part
        self._voters = Voters(features[known], labels[known], None if from_train else indices[known])

    def evaluate(self, batch: ViewsBatch) -> dict[str, Tensor | float]:
        features = unit(self.features(batch.images))
        if self._voters is None:
            return {}  # this pass only updates BatchNorm's statistics
        if (batch.labels < 0).any():
            raise UserError(f"dataloader.val: kNN accuracy needs labels from 0, but got {int(batch.labels.min())}.")
        ranking = places(features, batch.labels, batch.indices, self._voters, self.knn)
        return {"count": len(ranking), "knn_top1": (ranking < 1).sum(), "knn_top5": (ranking < 5).sum()}

    def summarise(self, sums: dict[str, float]) -> dict[str, float]:
        self._voters = None
        return super().summarise(sums)

    def predict(self, request: Prediction, batch_size: Count = 16) -> Iterator[str]:
        """Yields one JSON line for each image, with its features."""
        for name, features in request.each_image(self.features, batch_size):
            short = [float(f"{value:.7g}") for value in features.tolist()]
            yield json.dumps({"file": name, "features": short}, ensure_ascii=False)

    def preview(self, batch: ViewsBatch) -> dict[str, Tensor]:
        views = [view[:8] for view in batch.images.chunk(self.views)]
        return stretched("views", rearrange(views, "view n ... -> (n view) ..."))

    def probe(self, batch: ViewsBatch) -> int:
        self.features(batch.images[:1].repeat_interleave(self.views, dim=0))
        return 1
