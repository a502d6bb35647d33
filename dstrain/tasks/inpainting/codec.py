"""Stage one of PUT: the P-VQVAE learns to reconstruct images, against a discriminator."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from dstrain.config.schema import Count, Fraction, Natural, NonNegative, Section
from dstrain.data.images.crop import Size
from dstrain.data.images.masks import Masks
from dstrain.distributed import ranks
from dstrain.errors import UserError
from dstrain.models.put.codebook import Usage
from dstrain.models.put.codec import PatchCodec, Reconstruction, black_out
from dstrain.models.put.discriminator import Discriminator
from dstrain.tasks.base import MAIN, Loss, Pass, Step, WholeWeights
from dstrain.tasks.inpainting import metrics
from dstrain.tasks.inpainting.base import PREVIEWED, Inpainting
from dstrain.tasks.inpainting.data import Batch, Masking, zero_to_one
from dstrain.tasks.inpainting.perceptual import Perceptual, PerceptualLosses, summed_l1

DISCRIMINATOR = "discriminator"
LEAST_HOLE_SHARE = 0.01  # the pixel loss is divided by the share, and a batch may have no hole


class LossWeights(Section):
    """The weight of each loss term. `perceptual` and `style` count only if the task has a `perceptual` network."""

    commitment: NonNegative = 1
    pixel: NonNegative = 1
    gradient: NonNegative = 5
    adversarial: NonNegative = 0.1
    perceptual: NonNegative = 0.1
    style: NonNegative = 250


class CodecTraining(Inpainting):
    """Trains the model `pvqvae`.

    Args:
        masks: How training masks are drawn.
        val_masks: The same for validation. By default `masks` without blanks and snapping.
        short_side: Resize training images to this shorter side, and crop them at a random place.
        erase_probability: The chance that the encoder's input has holes too, which trains the second codebook.
        loss_weights: The weight of each loss term.
        late_losses_from: The update at which the discriminator and the adversarial, perceptual and style losses start.
        gradient_loss_is_late: Whether the gradient loss also waits for that update.
        discriminator_widths: The channels of the discriminator's layers.
        perceptual: The network for the perceptual and style losses, which are off without it.
        codebook_decay: The decay of the codebooks' moving averages.
        revive_below: A code that is used less than this share of the mean is replaced. 0 turns that off.
    """

    best_metric = "psnr"
    model: PatchCodec
    codes_used: Tensor

    def __init__(
        self,
        model: nn.Module,
        masks: Masks | None = None,
        val_masks: Masks | None = None,
        short_side: Count | None = None,
        erase_probability: Fraction = 0.2,
        loss_weights: LossWeights | None = None,
        late_losses_from: Natural = 5000,
        gradient_loss_is_late: bool = False,
        discriminator_widths: Annotated[Sequence[Count], Field(min_length=1)] = (64, 128, 256, 512),
        perceptual: Perceptual | None = None,
        codebook_decay: Annotated[Fraction, Field(lt=1)] = 0.99,
        revive_below: Annotated[Fraction, Field(le=0.5)] = 0.05,
    ) -> None:
        if not isinstance(model, PatchCodec):
            raise UserError(f"pvqvae needs the model pvqvae, not a {type(model).__name__}.")
        masking = Masking(masks or Masks(blank_probability=0.3), erase_probability, short_side)
        super().__init__(model, model.patch, masking, val_masks)
        self.loss_weights, self.late_losses_from = loss_weights or LossWeights(), late_losses_from
        self.gradient_loss_is_late = gradient_loss_is_late
        self.codebook_decay, self.revive_below = codebook_decay, revive_below
        self.discriminator = Discriminator(discriminator_widths) if self.loss_weights.adversarial else None
        self.perceptual = PerceptualLosses(perceptual) if perceptual else None
        self.register_buffer("codes_used", torch.zeros(2))

    def require_fit(self, size: Size) -> None:
        self.model.require_fit(size)
        if self.discriminator and min(size) < self.discriminator.least_side:
            raise UserError(
                f"images of {size[0]}×{size[1]} are too small for the discriminator, which needs a side of "
                f"{self.discriminator.least_side}. Shorten task.params.discriminator_widths."
            )
        if self.perceptual:
            self.perceptual.require_fit(size)

    def parts(self) -> dict[str, nn.Module]:
        return {MAIN: self.model, DISCRIMINATOR: self.discriminator} if self.discriminator else {MAIN: self.model}

    def before_update(self, micro_batches: Sequence[Batch], step: Step) -> None:
        shares = torch.cat([(~batch.known).float().mean(dim=(1, 2, 3)) for batch in micro_batches])
        hole_share = ranks.all_sum(shares.mean()) / self.solver.dims.data_size
        step.kept["hole_share"] = hole_share.clamp(min=LEAST_HOLE_SHARE)
        step.kept["early"] = step.index < self.late_losses_from

    def passes(self, step: Step) -> list[Pass]:
        # The planner's trial has no `before_update`, so it runs the late losses and measures their memory.
        if step.kept.get("early") or not self.discriminator:
            return [Pass(self.loss)]
        return [Pass(self.loss), Pass(self.discriminator_loss, DISCRIMINATOR)]

    def loss(self, batch: Batch, step: Step) -> Loss:
        truth, made = self._reconstruct(batch)
        step.kept["usage"] = self.model.codebook.usage(made.features, made.tokens).plus(step.kept.get("usage"))
        terms = self._early_terms(truth, made, step.kept.get("hole_share", 1.0))
        if not step.kept.get("early"):
            clamped = made.images.float().clamp(-1, 1)
            step.shared["real and fake"] = truth, clamped.detach()
            terms |= self._late_terms(truth, clamped, ~batch.known)
        elif self.gradient_loss_is_late:
            del terms["gradient"]
        # These are the previous update's counts, as this one's are known only at its end.
        used = dict(zip(("whole_codes", "holed_codes"), self.codes_used * len(truth), strict=True))
        return Loss(self._weighted(terms), terms=terms | used)

    def discriminator_loss(self, batch: Batch, step: Step) -> Loss:
        assert self.discriminator
        real, made = self.discriminator(torch.cat(step.shared["real and fake"])).chunk(2)
        return Loss((_real_loss(real) + _real_loss(-made)) / 2)

    def after_update(self, step: Step, weights: WholeWeights) -> None:
        codebook, usage = self.model.codebook, Usage._make(map(ranks.all_sum, step.kept["usage"]))
        codebook.follow(usage, self.codebook_decay)
        if self.revive_below:
            codebook.revive(usage, self.revive_below, step.random())
        self.codes_used.copy_(usage.counts.view(2, -1).count_nonzero(dim=1))
        if self.discriminator and not step.kept["early"]:
            for name, weight in weights(self.discriminator):
                layer: Any = self.discriminator.get_submodule(name.removesuffix(".weight"))
                layer.iterate(weight)

    def evaluate(self, batch: Batch) -> dict[str, Tensor | float]:
        truth, made = self._reconstruct(batch)
        loss = self._weighted(self._early_terms(truth, made, hole_share=1.0))
        return metrics.measure(zero_to_one(made.images), zero_to_one(truth), batch.known) | {"loss": loss}

    def summarise(self, sums: dict[str, float]) -> dict[str, float]:
        return metrics.means(sums)

    def preview(self, batch: Batch) -> dict[str, Tensor]:
        batch = Batch._make(part[:PREVIEWED] for part in batch)
        truth, made = self._reconstruct(batch)
        pictures = {"input": truth, "reference": black_out(truth, batch.known), "reconstruction": made.images}
        return {name: zero_to_one(images) for name, images in pictures.items()} | {"known": batch.known.float()}

    def probe(self, batch: Batch) -> int:
        return len(self._reconstruct(Batch._make(part[:2] for part in batch))[0])

    def _reconstruct(self, batch: Batch) -> tuple[Tensor, Reconstruction]:
        truth = black_out(batch.images, batch.intact)
        return truth, self.model(truth, batch.intact, batch.known)

    def _early_terms(self, truth: Tensor, made: Reconstruction, hole_share: Tensor | float) -> dict[str, Tensor]:
        # On a scale of 0 to 1, but unclamped, so that a pixel which overshoots is still pulled back.
        images, truth = made.images.float() / 2, truth / 2
        edges = [summed_l1(images.diff(dim=axis).abs(), truth.diff(dim=axis).abs()) for axis in (2, 3)]
        return {
            "commitment": F.mse_loss(made.features.float(), self.model.codebook.codes[made.tokens]) * len(truth),
            "pixel": summed_l1(images, truth) / hole_share,
            "gradient": (edges[0] + edges[1]) / 2,
        }

    def _late_terms(self, truth: Tensor, images: Tensor, holes: Tensor) -> dict[str, Tensor]:
        terms = {"adversarial": _real_loss(self.discriminator(images))} if self.discriminator else {}
        return terms | (self.perceptual(zero_to_one(images), zero_to_one(truth), holes) if self.perceptual else {})

    def _weighted(self, terms: dict[str, Tensor]) -> Tensor:
        return torch.stack([getattr(self.loss_weights, name) * total for name, total in terms.items()]).sum()


def _real_loss(logits: Tensor) -> Tensor:
    """Returns the cross-entropy against the label "real", averaged within each image and summed over the batch."""
    return F.softplus(-logits.float()).mean() * len(logits)
