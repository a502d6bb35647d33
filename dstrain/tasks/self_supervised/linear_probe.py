"""One linear layer on a frozen backbone."""

from collections.abc import Iterator
from typing import Any, Self

from torch import Tensor, nn

from dstrain.config.schema import Count
from dstrain.data.images.views import Views
from dstrain.errors import UserError
from dstrain.tasks.classification import Classification
from dstrain.tasks.self_supervised.backbone import add_sobel_filter, classifier_names, feature_width, pooled
from dstrain.tasks.services import Prediction


class PooledLinear(nn.Linear):
    def forward(self, output: Any) -> Tensor:
        return super().forward(pooled(output))


class LinearProbe(Classification):
    """Trains only the model's classifier. A backbone that declares none gets one, named `linear_probe`.

    Args:
        num_classes: The outputs of that new classifier. By default the number of the data set's `classes`.
        sobel: Whether the model sees Sobel gradients, as one that DeepCluster trained with `sobel` must.
    """

    def __init__(self, model: nn.Module, num_classes: Count | None = None, sobel: bool = False) -> None:
        super().__init__(model.requires_grad_(False))
        self.num_classes, self._names = num_classes, classifier_names(model)
        for name in self._names:
            model.get_submodule(name).requires_grad_(True)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            self._names = []  # as with num_classes: 0
        if sobel:
            add_sobel_filter(model)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """The backbone's BatchNorm and dropout stay as in evaluation."""
        super().train(mode).model.eval()
        return self

    def training_data(self, dataset: Any) -> Any:
        super().training_data(dataset)
        if not self._names:
            if not (count := self.num_classes or len(getattr(dataset, "classes", []))):
                raise UserError("the data set has no `classes`, so task.params.num_classes is required.")
            self._attach(PooledLinear(feature_width(self.model, Views.plain(dataset).example().images), count))
        return dataset

    def validation_data(self, dataset: Any) -> Any:
        return self.training_data(dataset)

    def predict(self, request: Prediction, top: Count = 5, batch_size: Count = 16) -> Iterator[str]:
        if not self._names:
            raise UserError("This probe's layer was sized by the data. Give its config.yaml, and --load_path RUN.")
        return super().predict(request, top, batch_size)

    def _attach(self, head: nn.Module) -> None:
        """Adds the head as a child of the backbone, so that the backbone's weights keep their names."""
        self._names = ["linear_probe"]
        self.model.add_module("linear_probe", head)
        if type(self.model).forward is not nn.Sequential.forward:  # which calls its new child by itself
            self.model.register_forward_hook(lambda _module, _inputs, output: head(output))
