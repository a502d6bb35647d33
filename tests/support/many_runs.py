"""The script that a launcher starts to go through many runs, each by dstrain's own command line."""

import json
import os
import sys
from pathlib import Path

from dstrain.cli.rank import start_job
from dstrain.distributed import ranks
from dstrain.distributed.failure import Failure
from dstrain.errors import RunError, UserError
from support.request import read_request

job = start_job()
from dstrain.solver.callbacks import logging  # noqa: E402
from dstrain.solver.run import run  # noqa: E402

logging.draw_curves = lambda rows, path: None  # it takes longer than these runs
plan = Path(sys.argv[-1])
results = {}
for name, (arguments, environment) in json.loads(plan.read_text()).items():
    print(f"=== {name}", flush=True)
    os.environ.update(environment)
    try:
        results[name] = {"status": 0 if run(*read_request(arguments), job)[1] else 143}
    except (UserError, RunError) as error:
        results[name] = {"status": 2 if isinstance(error, UserError) else 1, "error": str(error)}
        job.run_failure_callbacks(Failure(str(error), grace_seconds=15))
        job.reset()
    except Exception as error:
        job.fail(error)
    for key in environment:
        del os.environ[key]
    ranks.barrier()
    job.stop_requests.requested = False
if ranks.rank() == 0:
    plan.with_suffix(".results").write_text(json.dumps(results))
job.exit(0)
