"""Times the methods on a GPU, once for each problem, and keeps the results in the user's cache."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from xxhash import xxh3_64_hexdigest

from dstrain import __version__
from dstrain.kernels.depthwise import direct, planar, spectral, toeplitz
from dstrain.kernels.depthwise.problem import Choice, Problem

METHODS = {"spectral": spectral, "toeplitz": toeplitz, "planar": planar, "direct": direct}
# Its matrices grow with the square of the pixels.
MOST_TOEPLITZ_PIXELS = 32 * 32
ROUNDS = 3
CALLS_PER_ROUND = 3
# A method that is this many times slower than the best so far is not timed again.
HOPELESS = 2


def measured(problem: Problem) -> Choice:
    """Returns the fastest method for each pass, from the cache file or by timing them."""
    file = _cache_file(problem)
    with suppress(OSError, KeyError, TypeError, UnicodeError):  # absent, or half written by another rank
        return Choice(*(METHODS[name] for name in file.read_text().split()))
    layout = torch.channels_last if problem.channels_last else torch.contiguous_format
    x = torch.empty(problem[:4], dtype=problem.dtype, device=problem.device, memory_format=layout).fill_(0.5)
    weight = x.new_full((problem.channels, 1, problem.kernel_height, problem.kernel_width), 0.01)
    methods = _candidates(problem)
    passes = (
        _seconds({name: partial(method.convolve, x, weight, problem) for name, method in methods.items()}, x.device),
        _seconds({name: partial(method.weight_gradient, x, x, problem) for name, method in methods.items()}, x.device),
    )
    names = [min(seconds, key=seconds.__getitem__) for seconds in passes]
    if all(math.inf not in seconds.values() for seconds in passes):  # another run may have more memory
        with suppress(OSError):  # a read-only home only costs the next start these timings
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(" ".join(names))
    return Choice(*(METHODS[name] for name in names))


def _candidates(problem: Problem) -> dict[str, ModuleType]:
    suits = {"toeplitz": problem.pixels <= MOST_TOEPLITZ_PIXELS, "planar": problem.channels_last}
    return {name: method for name, method in METHODS.items() if suits.get(name, True)}


def _seconds(calls: dict[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    """Returns the time of each call's best round, or infinity if it runs out of memory."""
    synchronize, seconds = torch.get_device_module(device).synchronize, dict.fromkeys(calls, math.inf)
    for name, call in calls.items():
        with suppress(torch.OutOfMemoryError):
            call()  # loads its kernels, and lets cuDNN choose among its own
            for _ in range(ROUNDS):
                synchronize()
                began = time.perf_counter()
                for _ in range(CALLS_PER_ROUND):
                    call()
                synchronize()
                seconds[name] = min(seconds[name], time.perf_counter() - began)
                if seconds[name] > HOPELESS * min(seconds.values()):
                    break
    return seconds


def _cache_file(problem: Problem) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return cache / "dstrain" / "depthwise" / xxh3_64_hexdigest(repr((_setting(), problem)).encode())


def _setting() -> tuple[object, ...]:
    """Returns what the timings depend on besides the problem."""
    cudnn = torch.backends.cudnn
    return torch.cuda.get_device_name(), __version__, torch.__version__, cudnn.version(), cudnn.enabled, cudnn.benchmark
