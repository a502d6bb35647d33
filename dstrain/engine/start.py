"""Starts the process group and DeepSpeed."""

import logging
import os
import resource
import socket
import sys
import warnings
from typing import Any

import psutil
import torch
import torch.distributed as dist

from dstrain.distributed import ranks
from dstrain.distributed.launchers import adopt_launcher
from dstrain.errors import UserError, first_line


def start_ranks() -> None:
    """Join the ranks that the launcher's environment describes. Without a launcher this process is the only rank."""
    adopt_launcher()
    if not dist.is_initialized():
        if interface := _interface_to_first_node():
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if "OMP_NUM_THREADS" not in os.environ and ranks.local_ranks() > 1:
            torch.set_num_threads(_own_threads())
        _join(this_device())
    if ranks.world_size() > 1:
        ranks.host_group(ranks.TRAINING)
    _start_deepspeed()


def this_device() -> torch.device:
    if not torch.cuda.is_available() or os.environ.get("DS_ACCELERATOR") == "cpu":
        return torch.device("cpu")
    index = int(os.environ["LOCAL_RANK"])
    if max(index + 1, ranks.local_ranks()) > torch.cuda.device_count():
        problem = f"{ranks.local_ranks()} ranks were started here, on {torch.cuda.device_count()} GPUs."
        hint = " Each task must see all of its node's: ask for --gpus-per-node." * ("SLURM_PROCID" in os.environ)
        raise UserError(problem + hint)
    return torch.device("cuda", index)


def free_host_memory() -> int:
    """Returns this rank's share of the free host memory, within the limits of a container and of `ulimit -v`."""
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    free = int(CPU_Accelerator().available_memory()) // ranks.local_ranks()
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) == resource.RLIM_INFINITY:
        return free
    return min(free, max(limit - psutil.Process().memory_info().vms, 0))


def _own_threads() -> int:
    """Returns this rank's share of the cores. Slurm and mpirun may already have bound it to cores of its own."""
    own = len(os.sched_getaffinity(0))
    shared_by = max(ranks.local_ranks() * own // len(os.sched_getaffinity(os.getppid())), 1)
    return max(min(torch.get_num_threads(), own) // shared_by, 1)


def _interface_to_first_node() -> str | None:
    """Returns the network interface for gloo, whose default, from the host's name, is often unreachable for others."""
    one_node = int(os.environ["WORLD_SIZE"]) == ranks.local_ranks()
    first_node = "127.0.0.1" if one_node else os.environ.get("MASTER_ADDR", "127.0.0.1")
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((first_node, 9))  # this only looks up the route, and sends nothing
            own = probe.getsockname()[0]
    except OSError:
        return None
    if own.startswith("127.") and not first_node.startswith(("127.", "localhost")):
        return None
    return next((name for name, found in psutil.net_if_addrs().items() if own in [a.address for a in found]), None)


def _join(device: torch.device) -> None:
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if world_size > 1 and (lacking := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]):
        raise UserError(f"WORLD_SIZE is {world_size}, but {lacking[0]} is not set. Give --dist_url tcp://HOST:PORT.")
    try:
        # One rank needs no port, so any number of such runs can share a machine.
        store = dist.HashStore() if world_size == 1 else next(dist.rendezvous("env://"))[0]
    except dist.DistNetworkError as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise UserError(f"The ranks cannot meet at {address}. Try another port.\n{first_line(error)}") from None
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=world_size,
        timeout=ranks.TIMEOUT,
        device_id=device if on_gpu else None,
    )


def _start_deepspeed() -> None:
    os.environ.setdefault("DS_ACCELERATOR", this_device().type)
    # DeepSpeed builds offload's operators with the ninja that it installed, which an inactive venv hides.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(sys.executable)])
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # Left to find its shared-memory operator compatible, DeepSpeed compiles it for a minute.
    deepspeed.ops.__compatible_ops__ = {}
    _make_compilable(deepspeed.runtime.zero.linear)
    deepspeed.init_distributed(dist.get_backend(), timeout=ranks.TIMEOUT)


def _make_compilable(linear: Any) -> None:
    """Patches ZeRO-3's linear layer so that torch 2.11 can compile it.

    The compiler cannot trace the check for autocast support, which CPUs and GPUs pass anyway. And reading a weight's
    `ds_id` would give each block its own graph, although a compiled block's weights are always gathered.
    """
    linear._get_autocast_device_type = lambda tensor: tensor.device.type
    linear.is_zero_param = lambda weight: not torch.compiler.is_compiling() and hasattr(weight, "ds_id")
