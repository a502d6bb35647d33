"""Evaluating given weights, or handing them to a phase of the task that trains nothing."""

import json
import logging
from contextlib import closing
from typing import Any

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.saved_config import CONFIG, saved_settings
from dstrain.checkpoint.weights import Weights, open_weights
from dstrain.config.saved_form import saved_tree
from dstrain.config.schema import Config
from dstrain.data.loader import fingerprint
from dstrain.errors import StopRequestedError, UserError
from dstrain.ops import ranks
from dstrain.solver.assembly import Assembly, saved_identity
from dstrain.solver.batches import evaluation_batch
from dstrain.solver.evaluation import Evaluator
from dstrain.solver.loaders import validation_loader
from dstrain.solver.progress import Progress
from dstrain.solver.restoring import load_whole
from dstrain.solver.services import SolverServices
from dstrain.solver.setup import set_up
from dstrain.solver.trained_run import TrainedRun
from dstrain.solver.work import Work
from dstrain.tasks import Phase

log = logging.getLogger(__name__)


def examine(work: Work, phase: Phase | None) -> bool:
    request, layout, folder, job = work.request, work.layout, work.folder, work.job
    config, weights = request.config, None
    needs_weights = not phase or phase.needs_weights
    if needs_weights and (request.load_path or folder.holds_a_run):
        weights = open_weights(request.load_path or folder.location)
    run = weights and (TrainedRun.of(weights.origin) or (folder.holds_a_run and TrainedRun.at(folder.location)))
    classes = run.inputs.classes if run else None
    setup = set_up(_for_inference(config), work.parts, layout, None, pretrained=False, trains=False, classes=classes)
    assembly, batches = setup.assembly, setup.batches
    if run:
        run.require_same_model(config, assembly.task.model)
    if weights:
        if not classes:
            _require_known_classes(config, assembly, weights)
        weights = assembly.task.adapt_weights(weights)
    if needs_weights and not (weights := weights or assembly.task.starting_weights()):
        what = f"--phase {request.phase}" if phase else "--evaluate"
        raise UserError(f"{what} needs weights, but {folder.location} has none and no --load_path was given.")
    if not phase:
        loader = job.cleanup.enter_context(closing(validation_loader(config, assembly.val_set, layout.device, batches)))
    trainer = job.cleanup.enter_context(closing(setup.trainer()))
    assembly.task.solver = SolverServices(config, assembly, trainer, job, folder.location, folder.location)
    if weights:
        load_whole(weights, trainer.state)
    work.begin()
    try:
        if phase and phase.work:
            phase.work(assembly.task)
        elif weights:
            if not folder.holds_a_run:
                work.describe(trainer, assembly, Progress())
            reporter = work.reporter(batches)
            metrics = Evaluator(trainer, loader, job, config.dataloader.max_unreadable_share).metrics()
            other_data = _other_data(config, assembly, folder.location) if folder.holds_a_run else None
            reporter.finish_evaluation(metrics, weights.origin, assembly.task.summary_entries(), other_data)
    except StopRequestedError:
        log.info("Stopped by a signal.")
        return False
    return True


def _other_data(config: Config, assembly: Assembly, run: Location) -> dict[str, Any] | None:
    """The validation set's settings and fingerprint, if the run was validated on other samples or in another way."""
    if not (run / CONFIG).exists() or not (own := saved_settings(run).get("dataloader", {}).get("val")):
        return None
    given, found = saved_tree(config)["dataloader"]["val"], json.loads(json.dumps(fingerprint(assembly.val_set)))
    facts = (saved_identity(run) or {}).get("facts", {})
    has_changed = any(facts.get(f"the validation set's {name}", value) != value for name, value in found.items())
    return given | {"fingerprint": found} if has_changed or given != own else None


def _require_known_classes(config: Config, assembly: Assembly, weights: Weights) -> None:
    """Bare weights do not say what their outputs stand for. A validation set tells only if it has every class."""
    names, outputs = assembly.inputs.classes, config.model.params.get("num_classes")
    if not (names and assembly.task.learns_classes) or "train" in assembly.given_sets:
        return
    if outputs and outputs > len(names) and names != [str(number) for number in range(len(names))]:
        raise UserError(
            f"dataloader.val: it has {len(names)} classes and the model {outputs}, so it is not known which outputs of "
            f"{weights.origin} they are. Give --load_path the run's folder, or dataloader.train its training set."
        )


def _for_inference(config: Config) -> Config:
    """Any number of ranks can evaluate, whatever the batch of the training."""
    config = config.model_copy(deep=True)
    loader, batch = config.dataloader, evaluation_batch(config.dataloader)
    batch += batch % 2  # a task may take its samples in pairs
    loader.global_batch_size, loader.micro_batch_size = batch * ranks.world_size(), "auto"
    config.solver.ema, config.solver.activation_checkpointing = None, "none"
    return config
