"""Ends the whole job, with one message, when any rank raises an error, dies or stalls.

The ranks communicate through the rendezvous store from background threads, because the training thread may be stuck in
a collective. When one raises the alarm, each posts a report, rank 0 diagnoses the failure, and all exit.
"""

import json
import logging
import mmap
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Any, NoReturn

import torch.distributed as dist

from dstrain.distributed import ranks
from dstrain.distributed.failure import Failure, RankReport, diagnose, report_error
from dstrain.distributed.signals import StopRequests
from dstrain.errors import StopRequestedError

POLL_SECONDS = 0.25
ANSWER_SECONDS = 5.0
# A failed job ends after this time at the latest, even if the store is unreachable or threads are stuck.
ENDING_SECONDS = 45
_RESERVE_BYTES = 16 * 2**20
# One counter in the store holds the heartbeats of all ranks and, in its high bits, the alarm.
_ALARM = 2**40

log = logging.getLogger(__name__)


def exit_now(status: int) -> NoReturn:
    """Exits without the interpreter's shutdown, during which the threads of DeepSpeed and gloo sometimes abort."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status)


class JobMonitor:
    """Watches this rank for errors, stalls and requests to stop. Each rank has one."""

    def __init__(self, *, owns_process: bool = True) -> None:
        """With `owns_process=False`, as in a notebook, no thread is started and the process is never ended."""
        self.stop_requests = StopRequests(interactive=not owns_process)
        self.cleanup = ExitStack()
        """Closes what a run has opened. After an error it is used only if the process lives on."""
        self._ticks = self._idle_polls = 0
        self._stall_seconds: float | None = None
        self._report: RankReport | None = None
        self._failure_callbacks: list[Callable[[Failure], None]] = []
        self._ending = threading.Lock()
        self._has_diagnosis = self._done = False
        self._failure: Failure | None = None
        if owns_process:
            self._store = _own_store()
            # Freed on a failure, so that a process that is out of memory can still report it.
            self._reserve = mmap.mmap(-1, _RESERVE_BYTES, flags=mmap.MAP_PRIVATE)
            for loop in (self._detect_stalls, self._exchange_heartbeats):
                threading.Thread(target=self._run_or_end, args=[loop], daemon=True).start()

    @property
    def stop_requested(self) -> bool:
        return self.stop_requests.requested

    def tick(self) -> None:
        """Reports progress. Any thread may call it."""
        self._ticks += 1

    def tick_together(self) -> None:
        """Reports progress at a point that all ranks pass. If any rank was asked to stop, all raise here."""
        self.tick()
        if ranks.sum_numbers({"stop": self.stop_requested})["stop"]:
            raise StopRequestedError

    def watch(self, stall_seconds: float) -> None:
        """From now on, ends the job if no rank reports progress for `stall_seconds`."""
        self._idle_polls, self._stall_seconds = 0, stall_seconds

    def reset(self) -> None:
        """Stops watching for stalls, and forgets the finished run's callbacks."""
        self._stall_seconds, self._failure_callbacks, self.cleanup = None, [], ExitStack()

    def on_failure(self, callback: Callable[[Failure], None]) -> Callable[[], None]:
        """Registers a callback for when the job fails. Returns a function that removes it."""
        self._failure_callbacks.append(callback)
        return partial(self._failure_callbacks.remove, callback)

    def run_failure_callbacks(self, failure: Failure) -> None:
        for callback in reversed(self._failure_callbacks):
            with suppress(Exception):
                callback(failure)

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        """A context in which any error is reported once and ends all ranks."""
        try:
            yield
        except BaseException as error:
            self.fail(error)

    def fail(self, error: BaseException) -> NoReturn:
        """Reports the main thread's error and waits for the background threads to end the process, or else ends it."""
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            self._prepare_to_end()
            self.stop_requests.listen()  # the launcher's SIGTERM must not cut the message off
            self._report = report_error(error)
            _wait_for(lambda: self.stop_requests.last_signal is not None, ENDING_SECONDS - 3 * ANSWER_SECONDS)
            time.sleep(2 * ANSWER_SECONDS)
            if not self._failure:
                log.log(logging.CRITICAL, self._report.text)
        finally:
            exit_now(self._failure.status if self._failure else 1)

    def exit(self, status: int) -> NoReturn:
        self._done = True
        with suppress(RuntimeError):
            ranks.barrier()
        exit_now(status)

    def _prepare_to_end(self) -> None:
        """Frees the reserved memory and sets a timer. SIGALRM ends the process without needing memory or the GIL."""
        if not self._reserve.closed:
            self._reserve.close()
            signal.alarm(ENDING_SECONDS)

    def _run_or_end(self, loop: Callable[[], None]) -> None:
        """Runs a background loop, and ends the process if it crashes: nothing else would end a failed job."""
        try:
            loop()
        except Exception as error:
            try:
                self._prepare_to_end()
                self._end(diagnose({ranks.rank(): self._report or report_error(error)}, 0, 0), log_message=True)
            finally:
                exit_now(1)

    def _detect_stalls(self) -> None:
        """Looks for stalls and dead processes. Counting polls keeps a suspended job from seeming stalled."""
        unanswered = 0.0
        while not self._done:
            time.sleep(POLL_SECONDS)
            self.stop_requests.check_launchers()
            self._idle_polls += 1
            stalled = self._stall_seconds and self._idle_polls * POLL_SECONDS > self._stall_seconds
            if stalled or (self.stop_requests.sibling_is_gone() and not self._done):
                self._report = self._report or _stack_report()
            unanswered += POLL_SECONDS if self._report and not self._has_diagnosis else 0
            if unanswered > 3 * ANSWER_SECONDS:
                self._end_without_first_rank()

    def _exchange_heartbeats(self) -> None:
        """Shares this rank's progress and errors through the store, until some rank raises the alarm."""
        seen_ticks = heartbeats = 0
        try:
            while heartbeats < _ALARM:
                time.sleep(POLL_SECONDS)
                beat, seen_ticks = int(self._ticks != seen_ticks), self._ticks
                if (latest := self._store.add("heartbeats", _ALARM if self._report else beat)) != heartbeats:
                    self._idle_polls, heartbeats = 0, latest
            self._exchange_reports()
        except RuntimeError:  # the store lives in rank 0
            if not self._done:
                self._end_without_first_rank()

    def _exchange_reports(self) -> None:
        """Posts this rank's report, and exits with the diagnosis that rank 0 makes from all reports."""
        keys = [f"report/{rank}" for rank in range(ranks.world_size())]
        self._store.set(keys[ranks.rank()], json.dumps(asdict(self._report or _stack_report())))
        if ranks.rank() == 0:
            _wait_for(lambda: self._store.check(keys), ANSWER_SECONDS)
            answers = {rank: self._store.get(key) for rank, key in enumerate(keys) if self._store.check([key])}
            reports = {rank: RankReport(**json.loads(answer)) for rank, answer in answers.items()}
            self._store.set("failure", json.dumps(asdict(diagnose(reports, len(keys), self._stall_seconds or 0))))
        if not _wait_for(lambda: self._store.check(["failure"]), 2 * ANSWER_SECONDS):
            self._end_without_first_rank()
        self._has_diagnosis = True
        failure = Failure(**json.loads(self._store.get("failure")))
        self._end(failure, log_message=ranks.rank() == 0)

    def _end_without_first_rank(self) -> NoReturn:
        """Ends the process when rank 0, which holds the store, does not answer."""
        reports = {rank: RankReport("waiting", "") for rank in range(1, ranks.world_size())}
        own = {ranks.rank(): self._report} if self._report else {}
        failure = diagnose(reports | own, ranks.world_size(), 0)
        self._end(failure, log_message=os.environ.get("LOCAL_RANK") == "0" or ranks.rank() == 1)

    def _end(self, failure: Failure, *, log_message: bool) -> NoReturn:
        self._ending.acquire()
        self._failure = failure
        try:
            self._prepare_to_end()
            if log_message:
                log.log(logging.CRITICAL, failure.message)
            self._run_failure_callbacks_with_timeout(failure)
            if self._has_diagnosis:
                self._store.add("ended", 1)
            if self._has_diagnosis and ranks.rank() == 0:  # the store dies with rank 0, so it exits last
                _wait_for(lambda: self._store.add("ended", 0) == ranks.world_size(), 4 * POLL_SECONDS)
        finally:
            exit_now(failure.status)

    def _run_failure_callbacks_with_timeout(self, failure: Failure) -> None:
        """Runs the callbacks in a thread with a timeout, because the disk or store that they write to may hang."""
        thread = threading.Thread(target=self.run_failure_callbacks, args=[failure], daemon=True)
        try:
            thread.start()
        except RuntimeError:  # there is no memory for its stack
            self.run_failure_callbacks(failure)
        else:
            thread.join(failure.grace_seconds + ANSWER_SECONDS)


def _own_store() -> Any:
    if ranks.world_size() == 1:
        return dist.HashStore()
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
    return dist.PrefixStore(f"dstrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _stack_report() -> RankReport:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return RankReport("waiting", "".join(traceback.format_stack(frame, limit=8)), ranks.collectives_started())


def _wait_for(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return met
