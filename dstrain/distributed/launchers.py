"""Translates the environment variables of Slurm, MPI and the `deepspeed` command into torch.distributed's."""

import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress

import psutil

from dstrain.errors import UserError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = "29500"
# These lie below the ephemeral ports, which the system may give to any program.
_JOB_PORTS = range(10_000, 29_000)
_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_MPI_NAMES = [
    [f"{prefix}_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    for prefix in ("OMPI", "MV2")
] + [["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]]

Environment = Mapping[str, str]


def adopt_launcher() -> None:
    """Sets this rank's environment variables as torchrun would. Without a launcher it is the only rank."""
    os.environ.update(rank_variables(os.environ))


def rank_variables(env: Environment) -> dict[str, str]:
    if "RANK" in env and "WORLD_SIZE" in env:
        return {"LOCAL_RANK": env.get("LOCAL_RANK", "0")} | _port_of_deepspeed_job(env)
    try:
        return _from_mpi(env) or _from_slurm(env) or {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    except (ValueError, IndexError, ZeroDivisionError) as error:
        raise UserError(f"The launcher's variables make no sense: {error}.") from None


def local_ranks() -> int:
    """The number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def first_host(node_list: str) -> str:
    """Returns the first host of a Slurm node list, such as gpu07 for gpu[07-09,12],login1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _from_mpi(env: Environment) -> dict[str, str] | None:
    for rank, size, local_rank, local_size in _MPI_NAMES:
        # srun sets the PMI_ pair too, but says where its tasks are in variables of its own.
        if rank in env and size in env and (local_rank in env or "SLURM_PROCID" not in env):
            here = int(env.get(local_size, env[size]))
            numbers = [int(env[rank]), int(env[size]), int(env.get(local_rank, int(env[rank]) % here)), here]
            job = _first_of(env, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_JOBID", "PMI_KVSNAME")
            one_node = here == int(env[size])
            return _variables(env, numbers, LOOPBACK if one_node else None, job or str(one_node and os.getppid()))
    return None


def _from_slurm(env: Environment) -> dict[str, str] | None:
    size = _first_of(env, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")
    step = _first_of(env, "SLURM_STEP_ID", "SLURM_STEPID")
    # A batch script has a task's variables too, though nobody has started the other tasks.
    if not size or "SLURM_PROCID" not in env or ("SLURM_TASK_PID" in env and not step):
        return None
    rank = int(env["SLURM_PROCID"])
    hosts = _first_of(env, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    if runs := re.findall(r"(\d+)(?:\(x(\d+)\))?", _first_of(env, "SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE")):
        here = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))][int(env.get("SLURM_NODEID", 0))]
    else:
        here = int(size) // int(_first_of(env, "SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES") or 1)
    numbers = [rank, int(size), int(env.get("SLURM_LOCALID", rank % here)), min(here, int(size))]
    first = LOOPBACK if here >= int(size) else first_host(hosts)
    return _variables(env, numbers, first, f"{_first_of(env, 'SLURM_JOB_ID', 'SLURM_JOBID')}.{step}")


def _variables(env: Environment, numbers: list[int], first_node: str | None, job: str) -> dict[str, str]:
    if not (address := env.get("MASTER_ADDR") or first_node):
        raise UserError("The launcher does not say where rank 0 is. Give --dist_url tcp://FIRST_NODE:PORT.")
    meeting = {"MASTER_ADDR": address, "MASTER_PORT": env.get("MASTER_PORT") or _port_of(job)}
    return dict(zip(_NAMES, map(str, numbers), strict=True)) | meeting


def _port_of_deepspeed_job(env: Environment) -> dict[str, str]:
    """Replaces the `deepspeed` command's default port, which two jobs on one machine would otherwise share."""
    if env.get("CROSS_SIZE") == "1" and env.get("MASTER_PORT") == DEFAULT_PORT:
        with suppress(psutil.Error):
            for ancestor in psutil.Process().parents():
                if "deepspeed.launcher.launch" in ancestor.cmdline():
                    return {"MASTER_PORT": str(_JOB_PORTS[ancestor.pid % len(_JOB_PORTS)])}
    return {}


def _port_of(job: str) -> str:
    return str(_JOB_PORTS[zlib.crc32(job.encode()) % len(_JOB_PORTS)])


def _first_of(env: Environment, *names: str) -> str:
    return next((env[name] for name in names if env.get(name)), "")
