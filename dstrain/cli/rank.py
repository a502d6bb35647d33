"""The process of one rank, from its start to its exit status."""

import gc
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from dstrain.cli.flags import find_targets_here
from dstrain.config.launchers import rank_variables
from dstrain.config.secrets import hide_in_text
from dstrain.errors import UserError

if TYPE_CHECKING:
    from dstrain.job import Job

Work = Callable[["Job"], int]


def live(prepare: Callable[[], Work]) -> NoReturn:
    """`prepare` reads the arguments, and gives the work that follows once the ranks have met."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Otherwise the loss of a rank is told with C++ stack traces, and profiling with chatter.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    gc.disable()  # until the imports are done, which make millions of objects and no garbage
    try:
        work = prepare()
        job = start_job()
    except UserError as error:
        if _first_on_this_machine():
            print(f"error: {hide_in_text(str(error))}", file=sys.stderr, flush=True)
        else:
            time.sleep(5)  # the launcher ends all ranks when the first exits, perhaps before the message is out
        os._exit(2)
    try:
        status = work(job)
    except BaseException as error:
        job.fail(error)
    job.exit(status)


def start_job(*, owns_process: bool = True) -> "Job":
    from dstrain.engine.heap import keep_freed_memory
    from dstrain.engine.start import start_ranks
    from dstrain.job import Job
    from dstrain.report.console import start_logging

    find_targets_here()
    keep_freed_memory()
    start_ranks()
    start_logging()
    return Job(owns_process=owns_process)


def _first_on_this_machine() -> bool:
    with suppress(UserError):
        return rank_variables(os.environ)["LOCAL_RANK"] == "0"
    return True
