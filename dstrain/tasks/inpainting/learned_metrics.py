"""FID and LPIPS, from torchmetrics. Their networks are not submodules of the task, so checkpoints leave them out."""

from collections.abc import Collection
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dstrain.distributed import ranks
from dstrain.errors import UserError, needing_extra

LearnedMetric = Literal["fid", "lpips"]


def load_network(name: LearnedMetric) -> Any:
    """Returns the metric's network, whose weights are downloaded on first use."""
    with needing_extra("metrics"):
        if name == "fid":
            import torch_fidelity  # noqa: F401
            from torchmetrics.image.fid import FrechetInceptionDistance
        else:
            from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity
    try:
        return FrechetInceptionDistance().inception if name == "fid" else LearnedPerceptualImagePatchSimilarity().net
    except OSError as error:
        raise UserError(f"task.params.metrics: cannot get the weights for {name}: {error}") from None


class LearnedMetrics:
    def __init__(self, names: Collection[LearnedMetric] = ()) -> None:
        self.networks = {name: load_network(name) for name in names}
        self.features: dict[int, Tensor] = {}
        """Keyed by the image's index, so that an image which a filler batch repeats counts once."""

    def measure(self, numbers: Tensor, truth: Tensor, first: Tensor, second: Tensor) -> dict[str, Tensor]:
        """Returns the LPIPS sums and keeps the features for FID, given the true images and two completions of each."""
        networks = {name: network.to(truth.device) for name, network in self.networks.items()}
        with torch.autocast(truth.device.type, enabled=False):
            if "fid" in networks:
                both = [networks["fid"]((255 * images).round().byte()) for images in (truth, first)]
                self.features.update(zip(numbers.tolist(), torch.stack(both, dim=1).cpu(), strict=True))
            pairs = {"lpips": truth, "lpips_diversity": second} if "lpips" in networks else {}
            return {name: networks["lpips"](first, other, normalize=True).sum() for name, other in pairs.items()}

    def finish(self) -> dict[str, float]:
        """Returns FID over all images since the last call. All ranks must call this."""
        if "fid" not in self.networks:
            return {}
        features = {number: pair for own in ranks.gather_objects(self.features) for number, pair in own.items()}
        self.features = {}
        return {"fid": frechet_distance(*torch.stack([*features.values()], dim=1))} if len(features) > 1 else {}


def frechet_distance(real: Tensor, made: Tensor) -> float:
    from torchmetrics.image.fid import FrechetInceptionDistance

    identity: Any = nn.Identity()
    identity.num_features = real.shape[1]
    metric = FrechetInceptionDistance(identity, sync_on_compute=False)
    metric.update(real, real=True)
    metric.update(made, real=False)
    return float(metric.compute())
