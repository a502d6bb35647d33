"""Registration with OMNet."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from dstrain import geometry
from dstrain.config.schema import NonNegative, Positive
from dstrain.data.clouds.files import read_points, reading
from dstrain.data.clouds.pairs import FixedPairs, PairSet
from dstrain.errors import UserError
from dstrain.models.omnet import Estimate
from dstrain.tasks.base import Loss, Step, Task
from dstrain.tasks.registration.alignment import align
from dstrain.tasks.registration.icp import mean_gap
from dstrain.tasks.registration.losses import loss_terms
from dstrain.tasks.registration.metrics import derived_metrics, error_sums
from dstrain.tasks.registration.picture import before_and_after
from dstrain.tasks.services import Prediction

Batch = Sequence[Tensor]

PREDICTION_POINTS = 16384
PREVIEWED_PAIRS = 4


class Registration(Task):
    """Trains the model `omnet` on samples of (source, reference, pose).

    Args:
        overlap_distance: A point overlaps if, after the true motion, the other cloud has a point this near.
        rotation_weight: The weight of the L1 loss on the quaternion.
        translation_weight: The weight of the squared loss on the translation.
    """

    best_metric = "score"
    sample_group = 2  # the regressor's BatchNorm has no statistics for a single pair

    def __init__(
        self,
        model: nn.Module,
        overlap_distance: Positive = 0.1,
        rotation_weight: NonNegative = 1.0,
        translation_weight: NonNegative = 4.0,
    ) -> None:
        super().__init__(model)
        self.overlap_distance, self.protocol = overlap_distance, "prnet"
        self.weights = {"mask_loss": 1.0, "rotation_loss": rotation_weight, "translation_loss": translation_weight}

    def validation_data(self, dataset: Any) -> Any:
        if not isinstance(dataset, PairSet):
            return dataset
        self.protocol = dataset.protocol
        return FixedPairs(dataset)

    def loss(self, batch: Batch, step: Step) -> Loss:
        source, reference, truth = _unpack(batch)
        return self._loss(self._estimates(source, reference), source, reference, truth)

    def evaluate(self, batch: Batch) -> dict[str, Tensor | float]:
        source, reference, truth = _unpack(batch)
        estimates = self._estimates(source, reference)
        loss = self._loss(estimates, source, reference, truth)
        return {"loss": loss.total, **loss.terms, **error_sums(estimates[-1].pose, truth, self.protocol)}

    def summarise(self, sums: dict[str, float]) -> dict[str, float]:
        means = super().summarise(sums)
        return derived_metrics(means) | means

    def higher_is_better(self, metric: str) -> Any:
        is_error = metric == "score" or metric.startswith(("R_", "t_", "Err_"))
        return False if is_error else super().higher_is_better(metric)

    def predict(self, request: Prediction, refine: bool = True) -> Iterator[str]:
        """Registers two files. Yields one JSON line with the transform, and writes it and a picture to `--output`."""
        if len(request.inputs) != 2:
            raise UserError(f"Registration takes two files, the source and the reference, not {len(request.inputs)}.")
        files = [Path(name).expanduser() for name in request.inputs]
        stem = f"{files[0].stem}_to_{files[1].stem}"
        record, picture = (request.output / f"{stem}.{suffix}" for suffix in ("json", "png"))
        if taken := [path for path in (record, picture) if path.exists()]:
            raise UserError(f"{taken[0]} exists already. Give another --output folder.")
        source, reference = map(_read, files)
        matrix = align(self.model, source, reference, refine=refine)
        moved = source @ matrix[:3, :3].T + matrix[:3, 3]
        result = {"source": str(files[0]), "reference": str(files[1]), "transform": matrix.tolist()}
        gaps = {"gap_before": mean_gap(source, reference), "gap_after": mean_gap(moved, reference)}
        line = json.dumps(result | gaps | {"picture": str(picture)})
        try:
            request.output.mkdir(parents=True, exist_ok=True)
            with record.open("x") as text, picture.open("xb") as pixels:
                print(line, file=text)
                before_and_after(source, moved, reference, side=400).save(pixels, "png")
        except OSError as error:
            raise UserError(f"--output: {error}") from None
        yield line

    def preview(self, batch: Batch) -> dict[str, Tensor]:
        source, reference, _ = (part[:PREVIEWED_PAIRS] for part in _unpack(batch))
        moved = geometry.move(self._estimates(source, reference)[-1].pose, source)
        clouds = zip(*(part.cpu().numpy() for part in (source, moved, reference)), strict=True)
        pictures = np.stack([np.asarray(before_and_after(a, b, c, side=160)) for a, b, c in clouds])
        return {"registration": rearrange(torch.from_numpy(pictures), "pair h w c -> pair c h w") / 255}

    def probe(self, batch: Batch) -> int:
        source, reference, _ = _unpack(batch)
        return len(self._estimates(source[:1], reference[:1])[-1].pose)

    def _estimates(self, source: Tensor, reference: Tensor) -> list[Estimate]:
        # Passed by keyword, because with half-precision weights the solver rounds a model's positional inputs.
        return self.model(source=source, reference=reference)

    def _loss(self, estimates: list[Estimate], source: Tensor, reference: Tensor, truth: Tensor) -> Loss:
        terms = loss_terms(estimates, source, reference, truth, self.overlap_distance)
        return Loss(torch.stack([self.weights[name] * term for name, term in terms.items()]).sum(), terms=terms)


def _unpack(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    parts = batch if isinstance(batch, Sequence) else [batch]
    match [tuple(part.shape[1:]) if isinstance(part, Tensor) else type(part).__name__ for part in parts]:
        case [(_, 3), (_, 3), (7,)]:
            source, reference, truth = (part.float() for part in batch)
            # q and -q are the same rotation, and the loss would tell them apart.
            turn = truth[:, :4]
            return source, reference, torch.cat([turn.where(turn[:, :1] >= 0, -turn), truth[:, 4:]], dim=1)
        case found:
            raise UserError(
                "dataloader: omnet needs samples of (source, reference, pose) with the shapes (points, 3), (points, 3) "
                f"and (7,), as modelnet40, shape_folder and synthetic_shapes give them, but got {found}."
            )


def _read(file: Path) -> np.ndarray:
    if not file.is_file():
        raise UserError(f"{file} {'is no file' if file.exists() else 'does not exist'}.")
    with reading(file):
        return read_points(file, PREDICTION_POINTS)
