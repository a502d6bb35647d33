"""Console output: log messages and progress bars."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from dstrain.config.secrets import hide_in_text

LOGGER = logging.getLogger("dstrain")


class Formatter(logging.Formatter):
    """Labels warnings and errors, and hides credentials."""

    def format(self, record: logging.LogRecord) -> str:
        record.label = {logging.WARNING: "warning: ", logging.CRITICAL: "error: "}.get(record.levelno, "")
        return hide_in_text(super().format(record))


class _ConsoleHandler(logging.Handler):
    """Prints to the current `sys.stdout` or `sys.stderr`, which a progress bar replaces while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "shown_by_bar", False):
            return
        with suppress(OSError):  # a closed terminal or pipe must not stop a save
            print(self.format(record), file=sys.stderr if record.levelno >= logging.WARNING else sys.stdout, flush=True)


def start_logging(quiet: bool = False) -> None:
    """Sends dstrain's log to the console. Ranks other than 0 print only the error that ends a job."""
    handler = _ConsoleHandler()
    handler.setFormatter(Formatter("%(label)s%(message)s"))
    LOGGER.handlers, LOGGER.propagate = [handler], False
    level = logging.WARNING if quiet else logging.INFO
    LOGGER.setLevel(level if os.environ.get("RANK", "0") == "0" else logging.CRITICAL)
    # If torchao is installed, transformers imports it, and torch warns there of something that no user can change.
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)


def training_bar() -> Progress:
    figures = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
    hidden = not _on_a_terminal()
    return Progress(BarColumn(bar_width=None), figures, transient=True, refresh_per_second=2, disable=hidden)


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Shows a progress bar. Yields a function to call with the amount done and the total."""
    shown = _on_a_terminal() and os.environ.get("RANK", "0") == "0"
    columns = [TextColumn(description, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()]
    with Progress(*columns, console=Console(), transient=True, disable=not shown) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _on_a_terminal() -> bool:
    """Whether output goes to a terminal. mpirun gives each rank one even when its own output goes to a file."""
    return sys.stdout.isatty() and "OMPI_COMM_WORLD_RANK" not in os.environ
