"""Stage two of PUT: with the codec frozen, a transformer learns which tokens belong in the holes."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.weights import Weights, open_weights
from dstrain.config.schema import Count, Fraction, Natural, Positive
from dstrain.data.images.masks import Colour, Masks
from dstrain.distributed import ranks
from dstrain.errors import UserError
from dstrain.models.put.codec import black_out, sizes_in
from dstrain.models.put.sampling import Candidates, Sampling, complete
from dstrain.models.put.transformer import UqTransformer
from dstrain.tasks.base import MAIN, Loss, Step, WholeWeights
from dstrain.tasks.inpainting import metrics
from dstrain.tasks.inpainting.base import PREVIEWED, Inpainting
from dstrain.tasks.inpainting.data import Batch, Masking, zero_to_one
from dstrain.tasks.inpainting.files import fill_files
from dstrain.tasks.inpainting.filling import completions
from dstrain.tasks.inpainting.learned_metrics import LearnedMetric, LearnedMetrics
from dstrain.tasks.services import Prediction

_CODEC = "codec."


class Completion(Inpainting):
    """Trains the model `uq_transformer`, and fills holes with it.

    Args:
        codec: The folder or weights of a `pvqvae` run. It may be left out if `--load_path` has the codec.
        masks: How training masks are drawn.
        val_masks: The same for validation. By default `masks` without blanks and snapping.
        short_side: Resize training images to this shorter side, and crop them at a random place.
        quantise_probability: The chance that training shows a known patch as its code.
        rounds: The most transformer passes for one completion.
        top_k: The number of candidates from which a token is drawn.
        temperature: The candidates' logits are divided by this.
        candidates: Whether those are the likeliest tokens, or the ones nearest to the expected code.
        by_hole_share: Whether metrics are also reported by the percentage of hole.
        metrics: Further metrics that need a pretrained network: "fid" and "lpips".
    """

    model: UqTransformer

    def __init__(
        self,
        model: nn.Module,
        codec: str | None = None,
        masks: Masks | None = None,
        val_masks: Masks | None = None,
        short_side: Count | None = None,
        quantise_probability: Fraction = 0.3,
        rounds: Count = 16,
        top_k: Count = 50,
        temperature: Positive = 1.0,
        candidates: Candidates = "likeliest",
        by_hole_share: bool = False,
        metrics: Sequence[LearnedMetric] = (),
    ) -> None:
        if not isinstance(model, UqTransformer):
            raise UserError(f"put needs the model uq_transformer, not a {type(model).__name__}.")
        masking = Masking(masks or Masks(snap_probability=0.1), short_side=short_side)
        super().__init__(model, model.codec.patch, masking, val_masks)
        self.codec_path, self.quantise_probability = codec, quantise_probability
        self.sampling, self.by_hole_share = Sampling(rounds, top_k, temperature, candidates), by_hole_share
        self.learned_names, self.learned = metrics, LearnedMetrics()

    def validation_data(self, dataset: Any) -> Any:
        self.learned = LearnedMetrics(self.learned_names)  # loaded here to fail early, and never to predict
        return super().validation_data(dataset)

    def parts(self) -> dict[str, nn.Module]:
        return {MAIN: self.model.predictor}  # the codec stays whole on each rank

    def starting_weights(self) -> Weights | None:
        if not self.codec_path:
            return None
        try:
            weights = open_weights(Location.parse(self.codec_path))
        except UserError as error:
            raise UserError(f"task.params.codec: {error}") from None
        prefix = _CODEC if any(name.startswith(_CODEC) for name in weights.shapes) else ""  # another run of stage two
        shapes = {name.removeprefix(prefix): shape for name, shape in weights.shapes.items() if name.startswith(prefix)}
        if (sizes := sizes_in(shapes)) and sizes != self.model.codec.sizes:
            raise UserError(
                f"task.params.codec: {weights.origin} has other sizes than the model. "
                f"Set model.params.codec to {json.dumps(sizes.model_dump())}."
            )
        if shapes != {name: tuple(tensor.shape) for name, tensor in self.model.codec.state_dict().items()}:
            raise UserError(f"task.params.codec: {weights.origin} holds no codec. Give the weights of a pvqvae run.")
        return Weights(
            weights.origin,
            {_CODEC + name: shape for name, shape in shapes.items()},
            lambda name, start, out: weights.read_into(prefix + name.removeprefix(_CODEC), start, out),
        )

    def before_epoch(self, step: Step, weights: WholeWeights) -> None:
        if not self.model.codec.codebook.counts.any():  # only now is it known that --load_path brought none either
            raise UserError("task.params.codec: is required. Give the weights file or the folder of a pvqvae run.")

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"patches": int(self._missing(batch).sum())}

    def loss(self, batch: Batch, step: Step) -> Loss:
        losses, hits = self._score(batch, quantise=batch.chances[:, 0] < self.quantise_probability)
        missing = self._missing(batch)
        return Loss((losses * missing).sum(), per="patches", terms={"accuracy": (hits & missing).sum()})

    def evaluate(self, batch: Batch) -> dict[str, Tensor | float]:
        truth, holes, (first, second) = zero_to_one(batch.images), ~batch.known, self._completions(batch)
        sums = metrics.measure(first, truth, batch.known, self.by_hole_share)
        for name, values in zip(("loss", "accuracy"), self._score(batch), strict=True):
            sums |= metrics.sum_of_some(name, values, self._missing(batch))
        apart = metrics.mean_within((first - second).abs(), holes)
        sums |= metrics.sum_of_some("diversity", apart, holes.flatten(1).any(dim=1))
        return sums | self.learned.measure(batch.numbers, truth, first, second)

    def summarise(self, sums: dict[str, float]) -> dict[str, float]:
        return metrics.means(sums) | self.learned.finish()

    def preview(self, batch: Batch) -> dict[str, Tensor]:
        batch, codec = Batch._make(part[:PREVIEWED] for part in batch), self.model.codec
        rebuilt = codec(batch.images, torch.ones_like(batch.known), batch.known).images
        given = {"input": batch.images, "masked": black_out(batch.images, batch.known), "reconstruction": rebuilt}
        drawn = {f"completion_{number}": images for number, images in enumerate(self._completions(batch), start=1)}
        return {name: zero_to_one(images) for name, images in given.items()} | drawn

    def probe(self, batch: Batch) -> int:
        return len(self.model(batch.images[:1], batch.known[:1])[0])

    def predict(
        self,
        request: Prediction,
        mask: str | None = None,
        hole: Colour = "white",
        draws: Count = 3,
        seed: Natural = 0,
        rounds: Count | None = None,
        top_k: Count | None = None,
        temperature: Positive | None = None,
        candidates: Candidates | None = None,
    ) -> Iterator[str]:
        """Writes `draws` completions of each image, and yields one JSON line that names their files."""
        if not mask:
            raise UserError("--mask: is required. Give one file, or a folder with a mask named like each image.")
        given: dict[str, Any] = {"rounds": rounds, "top_k": top_k, "temperature": temperature, "candidates": candidates}
        sampling = replace(self.sampling, **{name: value for name, value in given.items() if value})
        fill = partial(completions, self.model, sampling, draws, seed)
        return fill_files(request.inputs, mask, hole, request.output, fill)

    def _missing(self, batch: Batch) -> Tensor:
        return ~self.model.codec.whole_patches(batch.known)

    def _score(self, batch: Batch, quantise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns each patch's cross-entropy, and whether its likeliest token is right."""
        logits, tokens = self.model(batch.images, batch.known, quantise)
        losses = F.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten(), reduction="none")
        return losses.view_as(tokens), logits.argmax(dim=2) == tokens

    def _completions(self, batch: Batch) -> list[Tensor]:
        def agree(rounds: int) -> int:
            return max(ranks.gather_objects(rounds))  # under ZeRO-3 each pass needs every rank

        return [
            zero_to_one(complete(self.model, batch.images, batch.known, chances, self.sampling, agree))
            for chances in batch.chances.unbind(dim=1)
        ]
