"""BigNAS (Yu et al., ECCV 2020): the task, and its six phases."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

from pydantic import ByteSize
from torch import Tensor, nn

from dstrain.config.schema import Fraction, NonNegative
from dstrain.errors import UserError
from dstrain.models.supernet.design import Design
from dstrain.models.supernet.elastic import Supernet
from dstrain.models.supernet.naming import find
from dstrain.tasks.base import Loss, Pass, Step
from dstrain.tasks.classification import Batch, Classification
from dstrain.tasks.services import Phase, Prediction
from dstrain.tasks.supernet.chosen import TUNING, ChosenSubnet, recorded
from dstrain.tasks.supernet.evaluator import SubnetEvaluator, scores_of
from dstrain.tasks.supernet.group import Group
from dstrain.tasks.supernet.ranking import sample_accuracy
from dstrain.tasks.supernet.sampling import require_reachable, sample_flops
from dstrain.tasks.supernet.sandwich import distance, subnets_of
from dstrain.tasks.supernet.settings import Calibration, Export, Sandwich, Search

_ENDS = ("largest", "smallest")


class BigNas(Classification):
    """Trains a supernet, and searches it for the best subnet. The arguments not listed are those of `Classification`.

    Args:
        sandwich: Which subnets each update trains, and how they are distilled.
        calibration: The training images that give a subnet its BatchNorm statistics.
        search: Which subnets are sampled, and the budget for the best.
        subnet: The subnet to evaluate, fine-tune or export: a name, or a mapping in the shape of the space.
        export: Where and with which weights `sample_subnet` exports.
        data_memory: Host memory per rank for decoded batches.
    """

    model: Supernet
    static_graph = False
    phases: ClassVar[dict[str, Phase]] = {
        "train_supnet": Phase(),
        "sample_flops": Phase(lambda task: sample_flops(task.model, task.solver, task.search), needs_weights=False),
        "sample_accuracy": Phase(lambda task: sample_accuracy(task.model, task.solver, task.evaluator, task.search)),
        "evaluate_subnet": Phase(lambda task: task.chosen().evaluate()),
        "finetune_subnet": Phase(lambda task: task.chosen().begin_tuning(), trains=True),
        "sample_subnet": Phase(lambda task: task.chosen().export(task.export)),
    }

    def __init__(
        self,
        model: nn.Module,
        sandwich: Sandwich | None = None,
        calibration: Calibration | None = None,
        search: Search | None = None,
        subnet: Literal["best", "smallest", "middle", "largest"] | dict[str, Any] = "best",
        export: Export | None = None,
        data_memory: ByteSize = ByteSize(4 * 2**30),  # noqa: B008
        label_smoothing: Fraction = 0.0,
        mixup_alpha: NonNegative = 0.0,
        cutmix_alpha: NonNegative = 0.0,
        mix_probability: Fraction = 1.0,
    ) -> None:
        if not isinstance(model, Supernet):
            raise UserError("bignas needs a supernet: set model.target to regnet_supernet or resnet_supernet.")
        super().__init__(model, label_smoothing, mixup_alpha, cutmix_alpha, mix_probability)
        self.sandwich, self.calibration = sandwich or Sandwich(), calibration or Calibration()
        self.search, self.export, self.data_memory = search or Search(), export or Export(), data_memory
        require_reachable(model, self.search)
        self.given: Design | None = None
        if subnet != "best":
            self.given = find(subnet, model.space) if isinstance(subnet, dict) else model.space.named(subnet)
        self._tuned: Design | None = None
        self._evaluated: Group | None = None

    @cached_property
    def evaluator(self) -> SubnetEvaluator:
        return SubnetEvaluator(self.model, self.solver, self.calibration, self.data_memory)

    def chosen(self) -> ChosenSubnet:
        return ChosenSubnet(self.model, self.solver, self.evaluator, self.given)

    @cached_property
    def _subnet_of_folder(self) -> Design | None:
        """The subnet that the output folder fine-tunes, if any. So resuming and evaluating need no `--phase`."""
        return recorded(self.solver.output / TUNING, self.model)

    def before_update(self, micro_batches: Sequence[Any], step: Step) -> None:
        if self.solver.config.solver.precise_bn_samples:
            raise UserError("solver.precise_bn_samples: leave this out, as bignas calibrates each subnet by itself.")
        self._tuned, self._evaluated = self._subnet_of_folder, None

    def passes(self, step: Step) -> list[Pass]:
        subnets = [("tuned", self._tuned)] if self._tuned else subnets_of(step, self.sandwich, self.model.space)
        return [Pass(partial(self._subnet_loss, role, design)) for role, design in subnets]

    def _subnet_loss(self, role: str, design: Design, batch: Batch, step: Step) -> Loss:
        total, logits = self.label_loss(lambda images: self.model(images, design), batch, step)
        terms = {f"{role}_loss": total} if role in _ENDS else {}
        if role == "largest":
            step.shared["teacher"] = logits.detach()
        elif "teacher" in step.shared and self.sandwich.distillation:
            terms["distillation_loss"] = distance(self.sandwich.distance, logits, step.shared["teacher"])
            total = self.sandwich.label_weight * total + self.sandwich.distillation * terms["distillation_loss"]
        return Loss(total, terms=terms)

    def before_evaluation(self) -> None:
        tuned = self._subnet_of_folder
        designs = [tuned] if tuned else [self.model.space.named(name) for name in _ENDS]
        self._evaluated = self.evaluator.calibrated(designs, self.evaluator.gather_state())

    def evaluate(self, batch: Batch) -> dict[str, Tensor | float]:
        """Evaluates the fine-tuned subnet, or else the largest and the smallest, with their mean under plain names."""
        assert self._evaluated, "before_evaluation() comes first"
        found = scores_of(self._evaluated, batch)
        sums = {name: sum(one[name] for one in found) / len(found) for name in found[0]}
        for end, one in zip(_ENDS, found, strict=True) if len(found) > 1 else []:
            sums |= {f"{end}_{name}": total for name, total in one.items() if name != "count"}
        return sums

    def probe(self, batch: Batch) -> int:
        return 0  # the work differs from update to update

    def predict(self, request: Prediction, **options: Any) -> Iterator[str]:  # type: ignore[override]
        raise UserError(
            "A supernet's statistics fit none of its subnets. Export one with --phase sample_subnet, and predict with "
            "the folder that it writes."
        )
