"""Runs Python commands without paying for the imports each time.

It reads a command from each line of its input, as JSON, and answers with a line that has the status and the output.
Every Python process that a command starts, down to DeepSpeed's launchers and ranks, is a fork of its parent, in which
torch and the other large libraries are already imported. Each still has its own state, arguments and environment.
"""

import gc
import importlib
import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import traceback
from functools import partial

LIBRARIES = ("deepspeed", "lightning", "sklearn.datasets", "timm", "transformers.trainer", "dstrain.solver.run")
SECONDS = 200


def run_as_main(arguments, environment):
    """Takes the place of `exec` in a forked child, and never returns."""
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # Popen waits until one of these is closed
    gc.enable()
    if environment is not None:
        os.environ.clear()
        os.environ.update(environment)
    arguments, status = [str(word) for word in arguments if word != "-u"], 0
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[0] = arguments, os.path.dirname(arguments[0])
            runpy.run_path(arguments[0], run_name="__main__")
    except BaseException as error:
        if status := int(not isinstance(error, SystemExit) or bool(error.code)):
            traceback.print_exc()
    finally:
        for child in multiprocessing.active_children():  # as Python does with daemons when it exits
            child.kill()
        sys.stdout.flush()
        os._exit(status)


class ForkingPopen(subprocess.Popen):
    def __init__(self, args, **options):
        if args[0] == sys.executable and args[1] != "-c":
            environment = options.get("env")
            options["preexec_fn"] = partial(run_as_main, args[1:], environment and dict(environment))
        super().__init__(args, **options)


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print while they are imported
    for library in LIBRARIES:
        importlib.import_module(library)
    gc.freeze()
    forking = multiprocessing.get_context("fork")
    subprocess.Popen, multiprocessing.get_context = ForkingPopen, lambda method=None: forking
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    for line in sys.stdin:
        done = subprocess.run([sys.executable, *json.loads(line)], timeout=SECONDS, **pipes)
        print(json.dumps([done.returncode, done.stdout]), file=answers, flush=True)


if __name__ == "__main__":
    main()
