"""The phases that work on one subnet: `evaluate_subnet`, the start of `finetune_subnet`, and `sample_subnet`."""

import logging
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.matching import fill_module
from dstrain.checkpoint.store import checkpoints_at
from dstrain.checkpoint.weights import open_weights
from dstrain.config.schema import Component, Config, Task
from dstrain.config.yaml_text import parse_yaml
from dstrain.distributed import ranks
from dstrain.errors import UserError
from dstrain.models.supernet.design import Design
from dstrain.models.supernet.elastic import Supernet
from dstrain.models.supernet.naming import find, name_of
from dstrain.tasks.services import Services
from dstrain.tasks.supernet.evaluator import State, SubnetEvaluator, digest_of
from dstrain.tasks.supernet.files import digest_of_facts, exists, read_record, write_record
from dstrain.tasks.supernet.ranking import BEST
from dstrain.tasks.supernet.sampling import row_of
from dstrain.tasks.supernet.settings import Export, with_unit

TUNING_FOLDER, TUNING = "finetune_subnet", "tuning.json"
WEIGHTS = "model.safetensors"
_CLASSIFICATION_PARAMS = ("label_smoothing", "mixup_alpha", "cutmix_alpha", "mix_probability")

log = logging.getLogger(__name__)


def recorded(file: Location, supernet: Supernet) -> Design | None:
    """Returns the subnet that a phase's JSON file names, or None if there is no such file."""
    if (record := read_record(file, "subnet")) is None:
        return None
    try:
        return find(parse_yaml(str(record["subnet"]), "subnet"), supernet.space)
    except UserError as error:
        raise UserError(f"{file} does not fit the space: {error}") from None


@dataclass
class ChosenSubnet:
    """The subnet that `task.params.subnet` names, and the phases that work on it."""

    supernet: Supernet
    solver: Services
    evaluator: SubnetEvaluator
    given: Design | None
    """None stands for the best subnet that `sample_accuracy` found."""

    @cached_property
    def state(self) -> State:
        return self.evaluator.gather_state()

    @cached_property
    def design(self) -> Design:
        if self.given:
            return self.given
        if not (best := recorded(file := self.solver.folder / BEST, self.supernet)):
            example = name_of(self.supernet.space.named("middle"), self.supernet.space)
            raise UserError(
                f"{self.solver.folder} has no best subnet yet. Run --phase sample_accuracy, or set task.params.subnet "
                f"to smallest, middle, largest or one such as '{example}'."
            )
        if (read_record(file) or {}).get("weights") != digest_of(self.state):
            raise UserError(
                f"{file} was chosen with other weights. Run --phase sample_accuracy to choose anew, or set "
                f"task.params.subnet to '{name_of(best, self.supernet.space)}' to take it all the same."
            )
        return best

    def evaluate(self) -> None:
        self.evaluator.require_validation()
        record = row_of(self.supernet, self.design) | self._measure()
        write_record(self.solver.folder / "evaluate_subnet/result.json", record)

    def begin_tuning(self) -> None:
        """Records which subnet this folder trains. A resumed run keeps its subnet, even if another is now the best."""
        output = self.solver.output
        if ranks.from_first(ranks.rank() == 0 and bool(checkpoints_at(output))):
            tuned = recorded(output / TUNING, self.supernet)
            if not tuned or self.given not in (None, tuned):
                name = name_of(tuned, self.supernet.space) if tuned else f"a subnet whose {TUNING} is gone"
                raise UserError(f"{output} fine-tunes {name}. To fine-tune another, move that folder away.")
            return
        record = row_of(self.supernet, self.design) | {"weights": digest_of(self.state)}
        write_record(output / TUNING, record | {"before": None if self.solver.val_set is None else self._measure()})

    def export(self, settings: Export) -> None:
        """Writes the calibrated subnet as a run folder of the classification task."""
        folder, record = self.solver.folder / settings.name, row_of(self.supernet, self.design)
        state = (self._tuned_state() if settings.finetuned else None) or self.state
        record["origin"] = digest_of_facts([record["subnet"], digest_of(state), self.evaluator.calibration_facts()])
        earlier = read_record(folder / "subnet.json") or {}
        if exists(folder / WEIGHTS) and earlier.get("origin") == record["origin"]:
            log.info(f"{folder} already holds this subnet.")
            return
        if exists(folder / WEIGHTS) or (exists(folder) and not earlier):
            raise UserError(f"{folder} holds another export, or other files. Choose another task.params.export.name.")
        (network,) = self.evaluator.calibrated([self.design], state).networks
        write_record(folder / "subnet.json", record)
        self.solver.write_run(folder, self._plain_config(folder), network)
        log.info(f"Exported {record['subnet']}, of {with_unit(record['flops'])} multiply-adds, to {folder}")

    def _measure(self) -> dict[str, float]:
        metrics = self.evaluator.measure_together(self.evaluator.calibrated([self.design], self.state))
        row = row_of(self.supernet, self.design)
        figures = "  ".join(f"{name} {round(value, 4)}" for name, value in metrics.items())
        log.info(f"{row['subnet']}\n  flops {row['flops']:,}  parameters {row['parameters']:,}  {figures}")
        return metrics

    def _tuned_state(self) -> State | None:
        """Returns the weights of `finetune_subnet`, or None if it has not trained this subnet."""
        folder = self.solver.folder / TUNING_FOLDER
        record = read_record(folder / TUNING, "subnet", "weights")
        if not record or record["subnet"] != name_of(self.design, self.supernet.space):
            return None
        if record["weights"] != digest_of(self.state) or not exists(folder / WEIGHTS):
            raise UserError(
                f"{folder} is unfinished or began from other weights. Finish or remove it, or set "
                "task.params.export.finetuned to false to export the supernet's own weights."
            )
        log.info(f"Taking the fine-tuned weights of {folder}")
        net = self.supernet
        fill_module(tuned := Supernet(net.space, net.block, net.channels, net.classes), open_weights(folder / WEIGHTS))
        return dict(tuned.to(self.solver.device).state_dict())

    def _plain_config(self, folder: Location) -> Config:
        """Returns the run's config, changed to train the exported model with the classification task."""
        net, config = self.supernet, self.solver.config
        sizes: dict[str, Any] = {
            "loaded_size": net.blueprint.size,
            "in_chans": net.channels,
            "num_classes": net.classes,
        }
        model = Component(target="subnet", params={"block": net.block} | asdict(self.design) | sizes)
        task = Task(params={key: v for key, v in config.task.params.items() if key in _CLASSIFICATION_PARAMS})
        fresh_start: dict[str, Any] = {"load_path": str(folder), "fresh_weights": [], "solver.best_metric": None}
        return config.changed({"model": model, "task": task} | fresh_start)
