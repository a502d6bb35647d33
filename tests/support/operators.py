"""DeepSpeed's operators for NVMe offload. They take minutes to compile, so `make test` does that once, beforehand."""

import os
import shutil
import sys
from pathlib import Path

# A build holds the paths of its environment's headers, so each environment has its own.
OPERATORS = Path(sys.prefix, "operators")
CAN_BUILD = bool(shutil.which("g++")) and Path("/usr/include/libaio.h").exists()

if __name__ == "__main__" and CAN_BUILD:
    print("Compiling DeepSpeed's operators for the test of NVMe offload, which takes a few minutes.", flush=True)
    path = os.pathsep.join([os.environ["PATH"], os.path.dirname(sys.executable)])
    os.environ.update(TORCH_EXTENSIONS_DIR=str(OPERATORS), DS_ACCELERATOR="cpu", PATH=path)
    from deepspeed.ops.op_builder import AsyncIOBuilder

    AsyncIOBuilder().load(verbose=False)
