"""Turns the ranks' reports into one explanation of why a job failed."""

import errno
import re
import traceback
from dataclasses import dataclass
from typing import Literal

import torch

from dstrain.config.secrets import hide_in_text
from dstrain.distributed import ranks
from dstrain.errors import RunError, UserError, first_line

SAVE_GRACE_SECONDS = 15.0
_LOST_PEER = re.compile(r"gloo|nccl|Connection (closed|reset)|Broken pipe", re.IGNORECASE)
_NO_HOST_MEMORY = re.compile(r"can(no|')t allocate memory|std::bad_alloc|can't start new thread", re.IGNORECASE)


@dataclass(frozen=True)
class RankReport:
    """What one rank knows when a job fails."""

    kind: Literal["user error", "run error", "crash", "lost peer", "waiting"]
    text: str
    """The error's message or, for a rank without an error, its current stack."""
    collectives: int = 0


@dataclass(frozen=True)
class Failure:
    """Why a job ends, and with which exit status."""

    message: str
    status: int = 1
    grace_seconds: float = 0.0
    """How long a running save may continue. It is 0 if a rank is gone, because a save needs all ranks."""


def report_error(error: BaseException) -> RankReport:
    """Classifies an exception. Errors with a known cause are reported without a traceback."""
    if isinstance(error, UserError):
        return RankReport("user error", hide_in_text(str(error)))
    if isinstance(error, RunError) or (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)):
        return RankReport("run error", hide_in_text(str(error)))
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _NO_HOST_MEMORY.search(str(error)):
        return RankReport("run error", _out_of_memory(error))
    from_network = isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))
    trace = hide_in_text("".join(traceback.format_exception(error)))
    return RankReport("lost peer" if from_network else "crash", trace)


def _out_of_memory(error: BaseException) -> str:
    on_gpu = isinstance(error, torch.OutOfMemoryError) and not _NO_HOST_MEMORY.search(str(error))
    outside_torch = [frame for frame in traceback.extract_tb(error.__traceback__) if "/torch/" not in frame.filename]
    place = "".join(f" at {frame.filename}, line {frame.lineno}" for frame in outside_torch[-1:])
    return (
        f"Rank {ranks.rank()} ran out of {'GPU' if on_gpu else 'host'} memory{place}: {first_line(error)}\n"
        "Lower dataloader.micro_batch_size, or leave it at auto and set solver.memory_limit. "
        "`dstrain plan` shows what each layout needs."
    )


def diagnose(reports: dict[int, RankReport], world_size: int, stall_seconds: float) -> Failure:
    """Picks the most likely cause: a known error, then a crash, a dead rank, a lost connection, and last a stall."""
    silent = [rank for rank in range(world_size) if rank not in reports]
    grace = 0.0 if silent else SAVE_GRACE_SECONDS
    by_kind = {report.kind: (rank, report) for rank, report in sorted(reports.items(), reverse=True)}
    for kind, status in [("user error", 2), ("run error", 1)]:
        if kind in by_kind:
            return Failure(by_kind[kind][1].text, status, grace)
    if silent and "crash" not in by_kind:
        lost = ", ".join(map(str, silent))
        return Failure(f"Rank {lost} died or froze. Out of memory is the usual cause of a death.")
    if raised := by_kind.get("crash") or by_kind.get("lost peer"):
        return Failure(f"Rank {raised[0]} failed:\n{raised[1].text.rstrip()}", 1, grace)
    rank, last = min(reports.items(), key=lambda item: item[1].collectives)
    return Failure(
        f"The job stalled: no rank made progress for {stall_seconds:g} s (solver.stall_timeout). "
        f"Rank {rank} is furthest behind, at:\n{last.text.rstrip()}"
    )
