"""Runs a job inside the user's own process, such as a notebook, which must live on afterwards."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from dstrain.cli.rank import start_job
from dstrain.config import given
from dstrain.distributed import ranks
from dstrain.distributed.failure import SAVE_GRACE_SECONDS, Failure, report_error
from dstrain.distributed.watchdog import JobMonitor
from dstrain.errors import StopRequestedError
from dstrain.heap import keep_freed_memory
from dstrain.report.console import LOGGER

_OWN_THREADS = ("checkpoint", "dstrain-")
# A command that is started from the notebook later would take itself for a rank.
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")


@contextmanager
def embedded_job(factories: dict[str, Callable[..., Any]]) -> Iterator[JobMonitor]:
    """Starts a job, and afterwards restores the process's settings. The process group stays for the next job."""
    with ExitStack() as undo:
        _restore_settings_with(undo)
        given.FACTORIES.update(factories)
        undo.callback(given.FACTORIES.clear)
        job = start_job(owns_process=False)
        undo.callback(_await_threads)
        undo.callback(job.stop_requests.stop_listening)
        try:
            yield job
        except StopRequestedError as stop:
            if job.stop_requests.last_signal == signal.SIGINT:
                raise KeyboardInterrupt(str(stop)) from None
            raise
        except BaseException as error:
            job.run_failure_callbacks(Failure(report_error(error).text, grace_seconds=SAVE_GRACE_SECONDS))
            if ranks.world_size() == 1:  # several ranks may be out of step, and their launcher ends them
                with suppress(Exception):
                    job.cleanup.close()
            raise


def _restore_settings_with(undo: ExitStack) -> None:
    cudnn = torch.backends.cudnn
    for owner, name in [(cudnn, "enabled"), (cudnn, "benchmark"), (LOGGER, "handlers"), (LOGGER, "propagate")]:
        undo.callback(setattr, owner, name, getattr(owner, name))
    undo.callback(LOGGER.setLevel, LOGGER.level)
    undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
    undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
    undo.callback(keep_freed_memory, False)
    for name in _RANK_VARIABLES:
        if name not in os.environ:
            undo.callback(os.environ.pop, name, None)


def _await_threads() -> None:
    for thread in threading.enumerate():
        if thread.name.startswith(_OWN_THREADS):
            thread.join(SAVE_GRACE_SECONDS)
