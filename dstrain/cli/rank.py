"""Sets up the process of one rank."""

import gc
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from dstrain.cli.flags import add_cwd_to_path
from dstrain.config.secrets import hide_in_text
from dstrain.distributed.launchers import rank_variables
from dstrain.errors import UserError

if TYPE_CHECKING:
    from dstrain.distributed.watchdog import JobMonitor


@contextmanager
def starting() -> Iterator[None]:
    """A context for reading the arguments and starting the job. A user's mistake ends the process with status 2."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Otherwise torch prints C++ stack traces when a rank is lost, and status lines when it profiles.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    gc.disable()  # until the imports are done, which make millions of objects and no garbage
    try:
        yield
    except UserError as error:
        if _first_on_this_machine():
            print(f"error: {hide_in_text(str(error))}", file=sys.stderr, flush=True)
        else:
            time.sleep(5)  # the launcher ends all ranks when the first exits, perhaps before the message is out
        os._exit(2)
    gc.freeze()
    gc.enable()


def start_job(*, owns_process: bool = True) -> "JobMonitor":
    """Joins the other ranks, starts DeepSpeed and logging, and returns this rank's monitor."""
    from dstrain.distributed.watchdog import JobMonitor
    from dstrain.engine.start import start_ranks
    from dstrain.report.console import start_logging

    add_cwd_to_path()
    start_ranks()
    start_logging()
    return JobMonitor(owns_process=owns_process)


def _first_on_this_machine() -> bool:
    with suppress(UserError):
        return rank_variables(os.environ)["LOCAL_RANK"] == "0"
    return True
