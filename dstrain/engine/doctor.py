"""Checks of an installation and its hardware. All ranks run them together."""

import os
import platform
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist

from dstrain import __version__
from dstrain.distributed import ranks
from dstrain.engine.precision import DTYPES, best_precision
from dstrain.engine.start import free_host_memory, this_device
from dstrain.errors import first_line

GIB = 2**30
LEAST_DISK, LEAST_SHARED_MEMORY = 5 * GIB, GIB
# The fp32 master copy, its gradient, and Adam's two moments.
OFFLOADED_BYTES_PER_PARAMETER = 16
EXTRAS = {
    "s3": ["s3fs"],
    "lm": ["transformers", "peft"],
    "fp8": ["torchao"],
    "meshes": ["trimesh", "h5py"],
    "metrics": ["torchmetrics"],
    "onnx": ["onnx", "onnxruntime", "onnxscript"],
    "wandb": ["wandb"],
    "mlflow": ["mlflow"],
}


@dataclass(frozen=True)
class Finding:
    state: Literal["ok", "note", "FAIL"]
    text: str
    remedy: str = ""


def check_everything(output: Path | None, tick: Callable[[], None]) -> list[tuple[str, Finding]]:
    """Runs the checks, and returns every rank's findings with their topics. One rank checks each machine."""
    device, machine = this_device(), socket.gethostname()
    checks: dict[str, Callable[[], Finding]] = {}
    if os.environ["LOCAL_RANK"] == "0":
        of_machine = {
            "versions": versions,
            "decoders": decoders,
            "extras": extras,
            "devices": lambda: devices(device),
            "disk": lambda: disk(output),
            "shared memory": lambda: shared_memory(device),
            "offload": offload,
            "NVMe offload": nvme_offload,
        }
        several = ranks.world_size() > ranks.local_ranks()
        checks |= {f"{machine} {topic}" if several else topic: check for topic, check in of_machine.items()}
    checks[f"rank {ranks.rank()} products"] = lambda: matrix_products(device)
    checks[f"rank {ranks.rank()} all-reduce"] = lambda: all_reduce(device)
    findings = []
    for topic, check in checks.items():
        try:
            findings.append((topic, check()))
        except (RuntimeError, OSError, ImportError) as error:
            remedy = "Install torch, torchvision and torchcodec in releases that fit each other and the driver."
            findings.append((topic, Finding("FAIL", first_line(error), remedy)))
        tick()
    return [found for of_rank in ranks.gather_objects(findings) for found in of_rank]


def versions() -> Finding:
    packages = [f"{name} {version(name)}" for name in ("torch", "deepspeed", "timm")]
    return Finding("ok", ", ".join([f"dstrain {__version__}", f"Python {platform.python_version()}", *packages]))


def decoders() -> Finding:
    for name in ("torchvision", "torchcodec.decoders"):
        import_module(name)
    return Finding("ok", f"torchvision {version('torchvision')}, torchcodec {version('torchcodec')}")


def extras() -> Finding:
    if lacking := [extra for extra, modules in EXTRAS.items() if not all(map(find_spec, modules))]:
        return Finding("note", f"not installed: {', '.join(lacking)}", f"pip install 'dstrain[{','.join(lacking)}]'")
    return Finding("ok", ", ".join(EXTRAS))


def devices(device: torch.device) -> Finding:
    precision = f"precision auto is {best_precision(device)}"
    if device.type == "cuda":
        cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        named = [f"{card.name} with {card.total_memory / GIB:.0f} GiB" for card in cards]
        listed = ", ".join(f"{named.count(name)} × {name}" for name in dict.fromkeys(named))
        return Finding("ok", f"{listed}, CUDA {torch.version.cuda}, {precision}")
    text = f"no GPU, {len(os.sched_getaffinity(0))} cores with {torch.backends.cpu.get_cpu_capability()}, {precision}"
    if not os.path.exists("/dev/nvidiactl"):
        return Finding("ok", text)
    remedy = "Check CUDA_VISIBLE_DEVICES and DS_ACCELERATOR, and that torch's CUDA is no newer than nvidia-smi's."
    return Finding("note", f"{text}; yet NVIDIA's driver is loaded", remedy)


def disk(output: Path | None) -> Finding:
    if output is None:
        return Finding("ok", "--output is a store, which a run checks at its start")
    folder = next(path for path in [output, *output.parents] if path.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return Finding("FAIL", f"cannot write to {folder}: {error.strerror}", "Give --output another folder.")
    text = f"{(free := shutil.disk_usage(folder).free) / GIB:,.1f} GiB free for {output}"
    remedy = "A checkpoint takes 12 bytes a parameter with Adam. Free some room, or give --output another disk."
    return Finding("ok", text) if free >= LEAST_DISK else Finding("note", text, remedy)


def shared_memory(device: torch.device) -> Finding:
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    text = f"{free / GIB:,.1f} GiB free in /dev/shm"
    if free >= LEAST_SHARED_MEMORY or device.type == "cpu":  # the loaders do without it
        return Finding("ok", text)
    return Finding("note", text, "NCCL needs more between GPUs. Start the container with --shm-size 8g.")


def offload() -> Finding:
    free = free_host_memory() * ranks.local_ranks()
    billions = free / OFFLOADED_BYTES_PER_PARAMETER / 1e9
    capacity = f"{billions:.1f} billion parameters at most"
    return Finding("ok", f"{free / GIB:,.1f} GiB of free memory hold Adam for {capacity}")


def nvme_offload() -> Finding:
    from deepspeed.ops.op_builder import AsyncIOBuilder

    if not shutil.which(os.environ.get("CXX", "c++")):
        return Finding("note", "no C++ compiler", "zero3_nvme and solver.compile need one: apt-get install g++")
    if not AsyncIOBuilder().is_compatible(verbose=False):
        return Finding("note", "no libaio", "zero3_nvme needs it: apt-get install libaio-dev")
    return Finding("ok", "a C++ compiler and libaio are there")


def matrix_products(device: torch.device) -> Finding:
    """Repeats a matrix product whose exact result is known, and measures its speed.

    Each row of one factor sums 64 rows of the other, which holds -1, 0 and 1, so the result is exact in any precision.
    """
    side, seconds = (8192, 5.0) if device.type == "cuda" else (512, 0.3)
    dtype = DTYPES[name := best_precision(device)]
    generator = torch.Generator(device).manual_seed(ranks.rank())
    values = torch.randint(-1, 2, (side, side), generator=generator, device=device).to(dtype)
    picks = torch.rand(side, side, generator=generator, device=device).topk(64).indices
    picker = torch.zeros_like(values).scatter_(1, picks, 1)
    expected = sum(values[column] for column in picks.T)
    began, products, wrong = time.perf_counter(), 0, 0
    while (elapsed := time.perf_counter() - began) < seconds or not products:
        wrong += not torch.equal(picker @ values, expected)  # type: ignore[arg-type]
        products += 1
    if wrong:
        remedy = "The device is faulty or overheats. Leave it out with CUDA_VISIBLE_DEVICES, and have it looked at."
        return Finding("FAIL", f"{wrong} of {products} were wrong on {device}", remedy)
    gigaflops = 2 * side**3 * products / elapsed / 1e9
    return Finding("ok", f"{products} exact on {device}, {gigaflops:,.0f} GFLOP/s in {name}")


def all_reduce(device: torch.device) -> Finding:
    pattern = torch.arange(2**26 if device.type == "cuda" else 2**21, device=device).remainder(101).float()
    expected, seconds = pattern * sum(range(1, ranks.world_size() + 1)), []
    for _ in range(3):
        total, began = pattern * (ranks.rank() + 1), time.perf_counter()
        dist.all_reduce(total)
        exact = torch.equal(total, expected)
        seconds.append(time.perf_counter() - began if exact else None)
    if None in seconds:
        remedy = "Try NCCL_P2P_DISABLE=1, then NCCL_IB_DISABLE=1, to find the faulty link."
        return Finding("FAIL", "the sums over the ranks were wrong", remedy)
    speed = f", {pattern.nbytes / min(filter(None, seconds)) / 1e9:.2f} GB/s" * (ranks.world_size() > 1)
    return Finding("ok", f"exact over {ranks.world_size()} by {dist.get_backend()}{speed}")
