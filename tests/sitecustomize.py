"""Python loads this in each process that the tests launch. It halves the time that DeepSpeed's launchers take."""

import atexit
import gc
import sys

if any(word.endswith(("/deepspeed", "deepspeed.launcher.launch")) for word in sys.orig_argv[1:4]):
    gc.disable()
    atexit.register(gc.freeze)
    sys.modules["mlflow"] = None  # only DeepSpeed's autotuner would use it
