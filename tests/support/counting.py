"""Tasks that count, for each update, what would cost time on a GPU: graphs, gathers, bytes and reads of tensors."""

import json
import os
import sys
from collections import Counter
from pathlib import Path

import psutil
import torch
from deepspeed.comm.torch import TorchBackend

from dstrain.tasks.classification import Classification
from dstrain.tasks.lm.task import LanguageModelling
from support import zoo

counts = Counter()
reads = []
_compile = torch.compile


def compile_without_kernels(function, options=None, **settings):
    """Graphs and their breaks are settled before any kernel is generated, which would take minutes."""
    return _compile(function, backend="aot_eager", **settings)


def count_calls(owner, name, note):
    original = getattr(owner, name)

    def counted(*args, **kwargs):
        note()
        return original(*args, **kwargs)

    setattr(owner, name, counted)


def note_reader():
    frame = sys._getframe(2)
    while "/torch/" in frame.f_code.co_filename:
        frame = frame.f_back
    file = frame.f_code.co_filename
    reads.append("deepspeed" if "/deepspeed/" in file else f"{Path(file).name}:{frame.f_code.co_name}")


torch.compile = compile_without_kernels
for method in ("all_gather", "all_gather_into_tensor", "all_gather_coalesced"):
    count_calls(TorchBackend, method, lambda: counts.update(["gathers"]))
for method in ("item", "tolist", "nonzero", "cpu", "numpy", "__bool__", "__float__", "__int__", "__index__"):
    count_calls(torch.Tensor, method, note_reader)


class Counting:
    """Before each update, adds a line of the counts so far to the file COUNTS."""

    def before_update(self, micro_batches, step):
        found = torch._dynamo.utils.counters
        line = {
            "graphs": found["stats"]["unique_graphs"],
            "breaks": sum(found["graph_break"].values()),
            "gathers": counts["gathers"],
            "bytes": psutil.Process().io_counters().write_chars,
            "reads": list(reads),
            "documents": [len(batch.bounds) for batch in micro_batches if hasattr(batch, "bounds")],
        }
        if zoo.rank() == 0:
            with open(os.environ["COUNTS"], "a") as file:
                print(json.dumps(line), file=file)
        reads.clear()


class CountingClassification(Counting, Classification):
    pass


class CountingLanguageModelling(Counting, LanguageModelling):
    pass
