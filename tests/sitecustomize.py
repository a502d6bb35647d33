"""Python loads this in each process that the tests launch. It only saves time."""

import atexit
import gc
import os
import sys

# With more ranks than cores, a thread that wakes up would otherwise displace the one that it is about to wait for.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

if any(word.endswith(("/deepspeed", "deepspeed.launcher.launch")) for word in sys.orig_argv[1:4]):
    gc.disable()
    atexit.register(gc.freeze)
    sys.modules["mlflow"] = None  # only DeepSpeed's autotuner would use it
