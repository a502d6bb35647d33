"""The memory that a rank may use, and round figures for its speed."""

import platform
from dataclasses import dataclass

import psutil
import torch

from dstrain.distributed import ranks
from dstrain.engine.start import free_host_memory

# CUDA's context, NCCL's buffers and the libraries' workspaces.
_GPU_RESERVE = 2 * 2**30


@dataclass(frozen=True)
class Hardware:
    name: str
    ranks: int
    on_gpu: bool
    memory: int
    """Per rank. On a CPU it is that of the whole process."""
    host_memory: int
    in_use: int = 0
    """The part of `memory` that data takes, and on a CPU the interpreter and libraries."""

    def flops(self, precision: str) -> float:
        return (4e13 if precision == "fp32" else 4e14) if self.on_gpu else 1e11

    @property
    def bandwidth(self) -> float:
        return 2e12 if self.on_gpu else 2e10


def this_hardware(device: torch.device, limit: int | None, weight_bytes: int = 0) -> Hardware:
    """The least of all ranks. `weight_bytes` are in host memory already, and count as free."""
    host, in_use = free_host_memory() + weight_bytes, 0
    if device.type == "cuda":
        name, memory = torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)[0] - _GPU_RESERVE // 2
    else:
        in_use = max(psutil.Process().memory_info().rss - weight_bytes, 0)
        name, memory = f"{platform.machine()}, {round(psutil.virtual_memory().total / 2**30)} GiB", host + in_use
    memories, hosts, used = zip(*ranks.gather_objects((memory, host, in_use)), strict=True)
    on_gpu = device.type == "cuda"
    return Hardware(name, ranks.world_size(), on_gpu, min(limit or min(memories), *memories), min(hosts), max(used))


def imagined_hardware(gpus: int, gpu_memory: int, host_memory: int, limit: int | None) -> Hardware:
    return Hardware("GPU", gpus, True, min(limit or gpu_memory, gpu_memory - _GPU_RESERVE), host_memory)
