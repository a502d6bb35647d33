"""One run from start to end: which work it is, and the folder that it holds meanwhile."""

import os
from dataclasses import replace

import torch

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.saved_config import CONFIG, saved_settings
from dstrain.checkpoint.shelf import checkpoints_at
from dstrain.config.schema import Config
from dstrain.config.secrets import hide_secrets
from dstrain.config.targets import resolve
from dstrain.engine.layout import choose_layout
from dstrain.engine.start import this_device
from dstrain.errors import UserError
from dstrain.job import Job
from dstrain.ops import ranks
from dstrain.report.folder import RunFolder
from dstrain.solver.batches import batch_layout
from dstrain.solver.examining import examine
from dstrain.solver.optimizers import Part, parts_of
from dstrain.solver.schedules import SCHEDULES
from dstrain.solver.training import train
from dstrain.solver.work import Request, Work
from dstrain.tasks import TASKS, Phase

# Downloading a model or listing a large data set shows no progress.
SET_UP_SECONDS = 3600


def run(request: Request, job: Job) -> bool:
    """Returns False if a signal stopped the run. After an error nothing is cleaned up here: the ranks may be out of
    step, and the job ends the process."""
    config = request.config
    job.watch(max(config.solver.stall_timeout, SET_UP_SECONDS))
    layout = choose_layout(config, this_device())
    job.cleanup.callback(layout.close)
    job.on_failure(lambda _: layout.close())
    _tune_kernels(config.solver.deterministic)
    phase = None if request.phase == "eval" else _find_phase(config, request.phase)
    if request.load_path and _own_weights_win(request, phase):
        request = replace(request, load_path=None)
    if phase and phase.trains:
        parts, folder = require_trainable(config), _claim(request.folder / request.phase, job)
        request = replace(request, load_path=request.load_path or request.folder)
        finished = train(Work(request, parts, layout, folder, job), phase)
    elif phase and not phase.work:
        parts, folder = require_trainable(config), _claim(request.folder, job)
        request = replace(request, load_path=Location.parse(config.load_path) if config.load_path else None)
        finished = train(Work(request, parts, layout, folder, job), phase)
    elif phase or config.dataloader.val:
        finished = examine(Work(request, parts_of(config.solver), layout, _claim(request.folder, job), job), phase)
    else:
        raise UserError("dataloader.val: is required for --evaluate.")
    ranks.barrier()
    with job.cleanup:
        job.relax()
    return finished


def _own_weights_win(request: Request, phase: Phase | None) -> bool:
    """Evaluation and phases are often started with the training's own command, whose --load_path only began the run."""
    if not (checkpoints_at(request.folder) and (request.folder / CONFIG).exists()):
        return False
    if request.auto_resume and not (phase and phase.trains):  # such a phase resumes in a folder of its own
        return True
    began_from = saved_settings(request.folder).get("load_path")
    return bool(phase and phase.work) and began_from == hide_secrets(request.config.load_path)


def _claim(location: Location, job: Job) -> RunFolder:
    folder = RunFolder(location)
    job.cleanup.callback(folder.close)
    job.on_failure(folder.record_failure)
    return folder


def _find_phase(config: Config, name: str) -> Phase:
    phases = {"train": Phase()} | getattr(resolve("task", config.task, TASKS, 1).factory, "phases", {})
    if name not in phases:
        raise UserError(f"--phase: {config.task.target} has no phase '{name}'. It has eval, {', '.join(phases)}.")
    return phases[name]


def require_trainable(config: Config) -> dict[str, Part]:
    """What can be checked before anything is built or written."""
    solver, loader = config.solver, config.dataloader
    if not loader.train:
        raise UserError("dataloader.train: is required.")
    if not (solver.max_epochs or solver.max_iterations):
        raise UserError("solver: give max_epochs or max_iterations.")
    batch_layout(loader)
    for part in (parts := parts_of(solver)).values():
        resolve(f"{part.key}.scheduler", part.settings.scheduler, SCHEDULES, positional=1)
    return parts


def _tune_kernels(deterministic: bool) -> None:
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
