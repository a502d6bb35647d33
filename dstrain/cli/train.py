"""`dstrain train`."""

import argparse
import os
from collections.abc import Sequence
from typing import NoReturn

from dstrain.cli.doctor import check_installation
from dstrain.cli.launch import STOPPED, launch_ranks, visible_gpus
from dstrain.cli.rank import start_job, starting
from dstrain.cli.request import read_config, read_flags, request_from


def main(arguments: Sequence[str]) -> NoReturn:
    with starting():
        flags, overrides = read_flags(arguments)
        request, config = request_from(flags), None
        if request.config_file or request.resume_name or not flags.test_gpu:
            request, config = read_config(request, overrides)
        if config and config.solver.memory_limit:
            # Such a run hands freed memory back, and huge pages make taking it again cheaper. torch reads this once.
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        launch_ranks(flags, ["train", *arguments], every_gpu=not config)
        job = start_job()
        from dstrain.solver.run import run  # it imports DeepSpeed, which must first be told the device

    with job.ending_on_error():
        _log_hints(flags)
        if flags.test_gpu:
            check_installation(str(request.output), job)
        finished = not config or run(request, config, job)[1]
    job.exit(0 if finished else STOPPED)


def _log_hints(flags: argparse.Namespace) -> None:
    from dstrain.report.console import LOGGER

    for note in flags.notes:
        LOGGER.info(note)
    if os.environ["WORLD_SIZE"] == "1" and flags.gpu is None and (count := visible_gpus()) > 1:
        LOGGER.info(f"This run uses one GPU. `dstrain train --num_gpus {count}` uses them all.")
    if flags.resume_name and flags.config_file:
        LOGGER.warning("--resume_name takes the run's saved config, not --config_file. --auto_resume takes the file.")
