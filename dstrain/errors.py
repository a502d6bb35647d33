"""The errors that dstrain reports in a few lines, without a traceback, and helpers for their messages."""

import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class UserError(Exception):
    """A mistake in flags, config or data. The run ends with exit status 2."""


class EvaluationError(UserError):
    """A mistake that every rank finds at the same point, so that they can still save the run together."""


class RunError(Exception):
    """A fault with a known cause, such as a full disk. The run ends with exit status 1."""


class StopRequestedError(Exception):
    """A signal asked the run to stop. Every rank raises this at the same point."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that names the choice closest to `word`, or else lists the choices."""
    known = sorted(choices)
    if close := get_close_matches(word, known, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Known: {', '.join(known)}." if 0 < len(known) <= 25 else ""


def name_some(names: Sequence[str], most: int = 4) -> str:
    """Joins the first few names, and counts the rest."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """A context for importing an optional dependency. If that is missing, the error says which extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(f"{error.name} is not installed. Add it with: pip install 'dstrain[{extra}]'") from None
