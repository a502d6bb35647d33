"""A failed job ends, even without memory or with its last words stuck."""

import signal
import sys
import time

from support.launch import Case, config, finish, start, train

GREEDY = """
import resource, psutil, torch
from support.zoo import Troubled

class Greedy(Troubled):
    def before_update(self, micro_batches, step):
        if not step.index:  # a first update would be tried again with a leaner plan
            return
        limit = psutil.Process().memory_info().vms + 2**26
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        self.kept = []
        while True:
            self.kept.append(torch.empty(2**16))
"""

STUCK = """
import time
from dstrain.errors import UserError
from dstrain.distributed import watchdog
from dstrain.report.console import start_logging

start_logging()
watchdog.ANSWER_SECONDS = 0.5
job = watchdog.JobMonitor()
job.on_failure(lambda failure: time.sleep(600))
job.fail(UserError("a mistake"))
"""


def test_a_job_that_has_used_up_its_memory_says_so_and_exits(tmp_path):
    (tmp_path / "greedy.py").write_text(GREEDY)
    run = train(tmp_path, "run", Case(config(task__target="greedy.Greedy", dataloader__num_workers=0)))
    assert (run.status, run.summary["status"]) == (1, "failed")
    assert "ran out of host memory at" in run.output and "greedy.py" in run.output
    assert "Traceback" not in run.output


def test_sigterm_ends_a_failed_job_before_its_grace_is_over(tmp_path):
    process = start([sys.executable, "-c", STUCK], tmp_path)
    assert process.stdout.readline() == "error: a mistake\n"
    process.send_signal(signal.SIGTERM)
    sent = time.monotonic()
    assert finish(process)[0] == 2
    assert time.monotonic() - sent < 10
