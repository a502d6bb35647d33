"""`dstrain train`."""

import argparse
import gc
import os
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, NoReturn

from dstrain.cli.launch import STOPPED, become_a_rank
from dstrain.cli.rank import Work, live
from dstrain.cli.request import TRACKERS, read_config, read_flags

if TYPE_CHECKING:
    from dstrain.config.schema import Config
    from dstrain.job import Job
    from dstrain.solver.work import Request


def main(arguments: Sequence[str]) -> NoReturn:
    def prepare() -> Work:
        flags, overrides = read_flags(arguments)
        only_checks = flags.test_gpu and not (flags.config_file or flags.resume_name)
        config = None if only_checks else read_config(flags, overrides)
        if config and config.solver.memory_limit:
            # Such a run hands freed memory back, and huge pages make taking it again cheaper. torch reads this once.
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        become_a_rank(flags, ["train", *arguments], every_gpu=only_checks)

        def work(job: "Job") -> int:
            if flags.test_gpu:
                from dstrain.cli.doctor import examine

                examine(flags.output, job)
            return 0 if config is None or execute(flags, config, job) else STOPPED

        return work

    live(prepare)


def execute(flags: argparse.Namespace, config: "Config", job: "Job") -> bool:
    """Returns False if a signal stopped the run."""
    from dstrain.solver.run import run

    gc.freeze()
    gc.enable()
    return run(request_for(flags, config), job)


def request_for(flags: argparse.Namespace, config: "Config") -> "Request":
    import torch

    from dstrain.checkpoint.location import Location
    from dstrain.engine.precision import best_precision
    from dstrain.engine.start import this_device
    from dstrain.ops import ranks
    from dstrain.report.console import LOGGER
    from dstrain.report.reporter import ReportOptions
    from dstrain.solver.work import Request

    for note in flags.notes:
        LOGGER.info(note)
    if ranks.world_size() == 1 and flags.gpu is None and this_device().type == "cuda" and torch.cuda.device_count() > 1:
        LOGGER.info(f"This run uses one GPU. `dstrain train --num_gpus {torch.cuda.device_count()}` uses them all.")
    if flags.resume_name and flags.config_file:
        LOGGER.warning("--resume_name takes the run's saved config, not --config_file. --auto_resume takes the file.")
    if flags.nocudnn:
        torch.backends.cudnn.enabled = False
    if flags.amp and config.solver.precision in ("auto", "fp32"):
        config.solver.precision = "fp16" if best_precision(this_device()) == "fp16" else "bf16"
    name = flags.resume_name or flags.name
    if flags.timestamp or flags.debug:
        now = ranks.from_first(datetime.now().strftime("%Y-%m-%d-%H-%M-%S"))
        name = f"debug/{now}-{name}" if flags.debug else f"{now}-{name}"
    trackers = tuple(tracker for tracker in TRACKERS if getattr(flags, tracker))
    return Request(
        config,
        Location.parse(flags.output) / name,
        load_path=Location.parse(flags.load_path) if flags.load_path else None,
        resume=bool(flags.auto_resume or flags.resume_name),
        auto_resume=flags.auto_resume,
        accept_changes=flags.accept_changes,
        phase="eval" if flags.evaluate else flags.phase,
        report=ReportOptions(1 if flags.debug else flags.log_frequency, flags.tensorboard, flags.profile, trackers),
    )
