"""Running a command under a time limit, and taking its steady speed from the lines that it prints."""

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from harness import ROOT

STEP_LINE = re.compile(r"step (\d+)/")
LEAST_INTERVALS = 3


@dataclass(frozen=True)
class Ending:
    output: str
    problem: str | None


def watch(
    command: list[str], environment: dict[str, str], limit: float, enough: Callable[[str], bool] = lambda _: False
) -> Ending:
    """Runs until the command ends, its time is up, or `enough` accepts a line. No process of it is left."""
    lines, satisfied, began = [], False, time.monotonic()
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **pipe) as process:

        def kill() -> None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        (timer := threading.Timer(limit, kill)).start()
        try:
            for line in process.stdout:
                lines.append(line)
                if satisfied := enough(line):
                    break
            else:
                process.wait()
        finally:
            timer.cancel()
            kill()
    if satisfied or process.returncode == 0:
        return Ending("".join(lines), None)
    timed_out = time.monotonic() - began >= limit
    problem = f"timed out after {limit:.0f} s" if timed_out else f"failed with status {process.returncode}"
    return Ending("".join(lines), problem)


@dataclass
class Stopwatch:
    """Every contender prints `step N/` once that update has ended on the device. One clock thus times them all."""

    warmup: int
    seconds: float
    marks: list[tuple[int, float]] = field(default_factory=list)

    def note(self, line: str) -> bool:
        if (found := STEP_LINE.match(line)) and int(found[1]) >= self.warmup:
            self.marks.append((int(found[1]), time.perf_counter()))
        return self.done

    @property
    def done(self) -> bool:
        return len(self.marks) > LEAST_INTERVALS and self.marks[-1][1] - self.marks[0][1] >= self.seconds

    @property
    def updates_per_second(self) -> float:
        (first, began), (last, ended) = self.marks[0], self.marks[-1]
        return (last - first) / (ended - began)
