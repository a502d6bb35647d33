"""The solver's side of `Task.solver`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

import safetensors.torch
from torch import Tensor, nn

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.manifest import OPTIMIZER, WEIGHTS
from dstrain.checkpoint.saver import Slot
from dstrain.config.schema import Config
from dstrain.distributed import ranks
from dstrain.distributed.watchdog import JobMonitor
from dstrain.engine.task_engine import TaskEngine
from dstrain.report.console import progress_bar
from dstrain.report.folder import model_description
from dstrain.solver.loaders import validation_loader
from dstrain.solver.task_and_data import TaskAndData

T = TypeVar("T")


class SolverServices:
    def __init__(
        self, config: Config, data: TaskAndData, engine: TaskEngine, job: JobMonitor, folder: Location, output: Location
    ) -> None:
        self.device, self.seed, self.folder, self.output = engine.layout.device, config.seed, folder, output
        self.train_set, self.val_set = data.given_sets.get("train"), data.given_sets.get("val")
        self.config, self._inputs, self._engine, self._job = config, data.inputs, engine, job
        self.sync_bn, self.dims = config.solver.sync_bn, engine.layout.dims

    def batches(self, dataset: Any, batch_size: int | None = None) -> Iterator[tuple[Any, bool]]:
        with closing(validation_loader(self.config, dataset, self.device, self._engine.batches, batch_size)) as loader:
            for item in loader:
                self.tick()
                yield item.batch, item.counts

    def infer(self, work: Callable[[], T]) -> T:
        return self._engine.infer(work)

    def sweep(self, work: Callable[[Any], T], dataset: Any, batch_size: int | None = None) -> Iterator[T]:
        with self._engine.evaluating():
            for batch, counts in self.batches(dataset, batch_size):
                result = self.infer(partial(work, batch))  # under ZeRO-3 each forward pass needs every rank
                if counts:
                    yield result

    def weights(self, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
        return self._engine.state.whole_weights(module)

    def set_weights(self, values: Mapping[nn.Parameter, Tensor], forget: bool = False) -> None:
        named = {WEIGHTS + name: values[p] for name, p in self._engine.task.named_parameters() if p in values}

        def fill(slot: Slot) -> None:
            if slot.name in named:
                slot.values.copy_(named[slot.name].detach().flatten()[slot.start : slot.start + len(slot.values)])
            elif slot.name.startswith(OPTIMIZER) and WEIGHTS + slot.name.rpartition("/")[2] in named:
                slot.values.zero_()

        state = self._engine.state
        if forget:
            state.restore(state.describe_optimizers(), fill)
        else:
            state.write_weights(fill)

    def write_run(self, folder: Location, config: Config, model: nn.Module) -> None:
        if ranks.rank() == 0:
            for name, text in model_description(config, self._inputs).items():
                (folder / name).replace(text.encode())
            (folder / "model.safetensors").replace(safetensors.torch.save(model.state_dict()))

    def tick(self) -> None:
        self._job.tick_together()

    def bar(self, description: str) -> Any:
        return progress_bar(description)
