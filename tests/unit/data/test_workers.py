import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from dstrain.data.workers import STOP_SIGNALS, WorkerPool
from dstrain.errors import RunError


def results(pool, jobs):
    return [result for result, _ in pool.map(jobs)]


def test_results_keep_their_order_and_work_ahead_is_bounded():
    taken = []
    with closing(WorkerPool(lambda job: time.sleep(0.01 * (job % 3 == 0)) or job * job, 3)) as pool:
        assert results(pool, range(20)) == [job * job for job in range(20)]
        assert next(pool.map(taken.append(job) or job for job in range(1000)))[0] == 0
        assert len(taken) == 6
        assert results(pool, [5]) == [25]


def test_workers_ignore_the_signals_that_stop_a_run():
    with closing(WorkerPool(lambda _: os.getpid(), 1)) as pool:
        (pid,) = results(pool, [0])
        for number in STOP_SIGNALS:
            os.kill(pid, number)
        assert results(pool, [0, 0]) == [pid, pid]
    assert not psutil.pid_exists(pid)
    assert not set(STOP_SIGNALS) & signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_a_killed_worker_raises():
    pool = WorkerPool(lambda job: job == 3 and os.kill(os.getpid(), signal.SIGKILL), 2)
    with closing(pool), pytest.raises(RunError, match=r"Data worker \d+ died"):
        results(pool, range(10))


def test_an_error_in_a_worker_shows_its_traceback():
    with closing(WorkerPool(lambda job: 1 / job, 1)) as pool, pytest.raises(RunError, match="ZeroDivisionError"):
        results(pool, [0])


BUSY_WORKER = """
import os, time
from dstrain.data.workers import WorkerPool
list(WorkerPool(lambda _: print(os.getpid(), flush=True) or time.sleep(60), 1).map([0]))
"""


def test_a_busy_worker_dies_with_the_main_process():
    with subprocess.Popen([sys.executable, "-c", BUSY_WORKER], stdout=subprocess.PIPE) as main:
        assert psutil.Process(int(main.stdout.readline())).ppid() == main.pid
        main.kill()
        assert main.communicate(timeout=20)[0] == b""  # the pipe closes only once the worker is gone too
