"""Ending the whole job, with one message, when any rank raises, dies or stalls.

The ranks talk through the rendezvous store, from threads of their own, because the training thread may be stuck in a
collective. On an alarm each rank posts what it knows, rank 0 draws the conclusion, and all exit with its status.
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
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial
from typing import Any, NoReturn

import torch.distributed as dist

from dstrain.distributed import ranks
from dstrain.distributed.failure import Failure, RankReport, judge, report_error
from dstrain.distributed.signals import StopRequests
from dstrain.errors import StopRequestedError

POLL_SECONDS = 0.25
ANSWER_SECONDS = 5.0
# A failed job ends after this time at the latest, even if the ranks cannot confer or its threads are stuck.
ENDING_SECONDS = 45
_RESERVE_BYTES = 16 * 2**20
# One counter carries both the pulse of all ranks and, in its high bits, the alarm.
_ALARM = 2**40

log = logging.getLogger(__name__)


def exit_now(status: int) -> NoReturn:
    """Skip the interpreter's shutdown, during which the threads of DeepSpeed and gloo sometimes abort."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status)


class Job:
    def __init__(self, *, owns_process: bool = True) -> None:
        """In a process that is the user's, such as a notebook's, nothing is watched and nothing exits."""
        self.stop_requests = StopRequests(interactive=not owns_process)
        self.cleanup = ExitStack()
        """What a run has opened. After an error only a process that lives on needs it closed."""
        self._ticks = self._idle_polls = 0
        self._stall_seconds: float | None = None
        self._testimony: RankReport | None = None
        self._last_words: list[Callable[[Failure], None]] = []
        self._ending = threading.Lock()
        self._heard = self._done = False
        self._verdict: Failure | None = None
        if owns_process:
            self._store = _own_store()
            # Given back on a failure, so that a process that is out of memory can still report it.
            self._reserve = mmap.mmap(-1, _RESERVE_BYTES, flags=mmap.MAP_PRIVATE)
            for work in (self._keep_time, self._keep_in_touch):
                threading.Thread(target=self._run_or_end, args=[work], daemon=True).start()

    @property
    def stop_requested(self) -> bool:
        return self.stop_requests.requested

    def tick(self) -> None:
        """Report progress, from any thread."""
        self._ticks += 1

    def tick_together(self) -> None:
        """Report progress at a point that all ranks pass. After a signal to any of them, all stop here."""
        self.tick()
        if ranks.sum_numbers({"stop": self.stop_requested})["stop"]:
            raise StopRequestedError

    def watch(self, stall_seconds: float) -> None:
        """From now on, a standstill of this length ends the job."""
        self._idle_polls, self._stall_seconds = 0, stall_seconds

    def relax(self) -> None:
        """A run is over."""
        self._stall_seconds, self._last_words, self.cleanup = None, [], ExitStack()

    def on_failure(self, action: Callable[[Failure], None]) -> Callable[[], None]:
        """Returns the function that takes the action back."""
        self._last_words.append(action)
        return partial(self._last_words.remove, action)

    def say_last_words(self, failure: Failure) -> None:
        for action in reversed(self._last_words):
            with suppress(Exception):
                action(failure)

    def fail(self, error: BaseException) -> NoReturn:
        """Report the main thread's error. The watchdog's threads end the process; if they do not, this does."""
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            self._prepare_to_end()
            self.stop_requests.listen()  # the launcher's SIGTERM must not cut the message off
            self._testimony = report_error(error)
            _await(lambda: self.stop_requests.last_signal is not None, ENDING_SECONDS - 3 * ANSWER_SECONDS)
            time.sleep(2 * ANSWER_SECONDS)
            if not self._verdict:
                log.log(logging.CRITICAL, self._testimony.text)
        finally:
            exit_now(self._verdict.status if self._verdict else 1)

    def exit(self, status: int) -> NoReturn:
        self._done = True
        with suppress(RuntimeError):
            ranks.barrier()
        exit_now(status)

    def _prepare_to_end(self) -> None:
        """The kernel ends the process at the alarm, which needs neither memory nor the interpreter's lock."""
        if not self._reserve.closed:
            self._reserve.close()
            signal.alarm(ENDING_SECONDS)

    def _run_or_end(self, work: Callable[[], None]) -> None:
        """Without one of its threads, nothing would end a failed job."""
        try:
            work()
        except Exception as error:
            try:
                self._prepare_to_end()
                self._end(judge({ranks.rank(): self._testimony or report_error(error)}, 0, 0), tell=True)
            finally:
                exit_now(1)

    def _keep_time(self) -> None:
        """It counts polls, not seconds, so that a job that was suspended as a whole does not seem stalled."""
        unanswered = 0.0
        while not self._done:
            time.sleep(POLL_SECONDS)
            self.stop_requests.check_launchers()
            self._idle_polls += 1
            stalled = self._stall_seconds and self._idle_polls * POLL_SECONDS > self._stall_seconds
            if stalled or (self.stop_requests.sibling_is_gone() and not self._done):
                self._testimony = self._testimony or _whereabouts()
            unanswered += POLL_SECONDS if self._testimony and not self._heard else 0
            if unanswered > 3 * ANSWER_SECONDS:
                self._end_without_first_rank()

    def _keep_in_touch(self) -> None:
        seen_ticks = pulse = 0
        try:
            while pulse < _ALARM:
                time.sleep(POLL_SECONDS)
                beat, seen_ticks = int(self._ticks != seen_ticks), self._ticks
                if (latest := self._store.add("pulse", _ALARM if self._testimony else beat)) != pulse:
                    self._idle_polls, pulse = 0, latest
            self._confer()
        except RuntimeError:  # the store lives in rank 0
            if not self._done:
                self._end_without_first_rank()

    def _confer(self) -> None:
        keys = [f"testimony/{rank}" for rank in range(ranks.world_size())]
        self._store.set(keys[ranks.rank()], json.dumps(asdict(self._testimony or _whereabouts())))
        if ranks.rank() == 0:
            _await(lambda: self._store.check(keys), ANSWER_SECONDS)
            answers = {rank: self._store.get(key) for rank, key in enumerate(keys) if self._store.check([key])}
            testimonies = {rank: RankReport(**json.loads(answer)) for rank, answer in answers.items()}
            self._store.set("verdict", json.dumps(asdict(judge(testimonies, len(keys), self._stall_seconds or 0))))
        if not _await(lambda: self._store.check(["verdict"]), 2 * ANSWER_SECONDS):
            self._end_without_first_rank()
        self._heard = True
        failure = Failure(**json.loads(self._store.get("verdict")))
        self._end(failure, tell=ranks.rank() == 0)

    def _end_without_first_rank(self) -> NoReturn:
        own = {ranks.rank(): self._testimony} if self._testimony else {}
        failure = judge(
            {rank: RankReport("waiting", "") for rank in range(1, ranks.world_size())} | own, ranks.world_size(), 0
        )
        self._end(failure, tell=os.environ.get("LOCAL_RANK") == "0" or ranks.rank() == 1)

    def _end(self, failure: Failure, *, tell: bool) -> NoReturn:
        self._ending.acquire()
        self._verdict = failure
        try:
            self._prepare_to_end()
            if tell:
                log.log(logging.CRITICAL, failure.message)
            self._say_last_words_in_time(failure)
            if self._heard:
                self._store.add("ended", 1)
            if self._heard and ranks.rank() == 0:  # the store goes with it
                _await(lambda: self._store.add("ended", 0) == ranks.world_size(), 4 * POLL_SECONDS)
        finally:
            exit_now(failure.status)

    def _say_last_words_in_time(self, failure: Failure) -> None:
        """In a thread, since the disk or store that they write to may be what hangs."""
        speaker = threading.Thread(target=self.say_last_words, args=[failure], daemon=True)
        try:
            speaker.start()
        except RuntimeError:  # there is no memory for its stack
            self.say_last_words(failure)
        else:
            speaker.join(failure.grace_seconds + ANSWER_SECONDS)


def _own_store() -> Any:
    if ranks.world_size() == 1:
        return dist.HashStore()
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
    return dist.PrefixStore(f"dstrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _whereabouts() -> RankReport:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return RankReport("waiting", "".join(traceback.format_stack(frame, limit=8)), ranks.collectives_started())


def _await(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return met
