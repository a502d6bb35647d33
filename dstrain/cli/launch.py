"""Starts the ranks for `--num_gpus` and `--num_node`, through torchrun's process manager."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from dstrain.cli.flags import Parser, natural, positive
from dstrain.distributed.launchers import DEFAULT_PORT, LOOPBACK, adopt_launcher, local_ranks
from dstrain.errors import STOP_SIGNALS, UserError

STOPPED = 143


def add_launch_flags(parser: Parser) -> None:
    add = parser.add_argument_group("without a launcher").add_argument
    add("--num_gpus", type=positive, metavar="N", help="ranks to start on this machine, on a CPU too")
    add("--num_node", type=positive, metavar="N", help="machines, each of which runs this command")
    add("--node_rank", type=natural, metavar="N", help="this machine's index")
    add("--dist_url", metavar="URL", help="where the machines meet: tcp://FIRST_NODE:PORT")
    add("--port", type=positive, help=argparse.SUPPRESS)
    add("--gpu", type=natural, help=argparse.SUPPRESS)
    add("--local_rank", "--local-rank", type=natural, help=argparse.SUPPRESS)


def launch_ranks(flags: argparse.Namespace, command: Sequence[str], *, every_gpu: bool = False) -> None:
    """Starts the ranks if the flags ask for it and no launcher has done so.

    It returns in a process that is a rank. A process that starts ranks runs `command` in each, waits, and exits. With
    `every_gpu`, the default is a rank for each GPU instead of a single rank.
    """
    if flags.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", str(flags.local_rank))
    launched = "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ
    node = int(os.environ.get("RANK", 0))
    if not launched:
        os.environ.update(_rendezvous_variables(flags))
    adopt_launcher()
    if flags.gpu is not None:
        _keep_one_gpu(flags)
    if flags.gpu is not None or not (flags.num_gpus or flags.num_node or every_gpu):
        return
    here = local_ranks()
    started = int(os.environ["WORLD_SIZE"])
    if launched or here > 1:
        if flags.num_gpus not in (None, here):
            problem = f"--num_gpus is {flags.num_gpus}, but the launcher has started {here} here."
            raise UserError(f"{problem} Give the number to the launcher instead.")
        return
    # Slurm or MPI may have started one process for each machine.
    node = int(os.environ["RANK"]) if started > 1 else node
    node = node if flags.node_rank is None else flags.node_rank
    _start_ranks(command, flags.num_gpus or max(visible_gpus(), 1), flags.num_node or started, node)


def visible_gpus() -> int:
    import torch

    return 0 if os.environ.get("DS_ACCELERATOR") == "cpu" else torch.cuda.device_count()


def _rendezvous_variables(flags: argparse.Namespace) -> dict[str, str]:
    """Returns MASTER_ADDR and MASTER_PORT, as far as the flags give them."""
    host, port = None, flags.port
    if flags.dist_url not in (None, "auto", "env://"):
        with suppress(ValueError):
            url = urlsplit(flags.dist_url if "://" in flags.dist_url else f"tcp://{flags.dist_url}")
            host, port = url.hostname if url.scheme == "tcp" else None, url.port or port or DEFAULT_PORT
        if not host:
            raise UserError(f"--dist_url should be auto, env:// or tcp://HOST:PORT, not {flags.dist_url}.")
    if port and int(port) >= 2**16:
        raise UserError(f"--port should be below {2**16}.")
    return {name: str(value) for name, value in {"MASTER_ADDR": host, "MASTER_PORT": port}.items() if value}


def _keep_one_gpu(flags: argparse.Namespace) -> None:
    if os.environ["WORLD_SIZE"] != "1" or (flags.num_gpus or 1) * (flags.num_node or 1) > 1:
        raise UserError("--gpu is the index of the one GPU to use. For several, set CUDA_VISIBLE_DEVICES.")
    if flags.gpu >= (count := visible_gpus()):
        raise UserError(f"--gpu {flags.gpu} is an index, and this machine shows {count} GPUs. --num_gpus is a count.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[flags.gpu] if visible else str(flags.gpu)


def _start_ranks(command: Sequence[str], count: int, nodes: int, node: int) -> None:
    if node >= nodes > 1:
        raise UserError(f"--node_rank is {node}, but {nodes} machines count from 0 to {nodes - 1}.")
    if nodes > 1 and "MASTER_ADDR" not in os.environ:
        raise UserError("--num_node needs --dist_url tcp://FIRST_NODE:PORT, the same on every machine.")
    os.environ.setdefault("MASTER_ADDR", LOOPBACK)
    os.environ.update(WORLD_SIZE=str(count * nodes), LOCAL_WORLD_SIZE=str(count))
    first = node * count if nodes > 1 else 0
    if nodes > 1:
        os.environ.setdefault("MASTER_PORT", DEFAULT_PORT)
        print(f"Machine {node} of {nodes} meets the others at {os.environ['MASTER_ADDR']}.", flush=True)
    if count == 1:
        os.environ["RANK"] = str(first)
    else:
        _supervise(command, range(first, first + count))


def _supervise(command: Sequence[str], ranks: range) -> NoReturn:
    """Runs the ranks and exits with their status. Unlike the torchrun command, it sets no time limit on a save."""
    from torch.distributed import TCPStore
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

    from dstrain.distributed.signals import handle_stop_signals

    if 0 < (gpus := visible_gpus()) < len(ranks):
        raise UserError(f"--num_gpus is {len(ranks)}, but this machine shows {gpus} GPUs.")
    if "MASTER_PORT" not in os.environ:
        # This process keeps the port open, so that no other job can take it while the ranks start.
        store = TCPStore(os.environ["MASTER_ADDR"], 0, is_master=True, wait_for_workers=False)
        os.environ.update(MASTER_PORT=str(store.port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ.update(TORCHELASTIC_RUN_ID="dstrain", TORCHELASTIC_RESTART_COUNT="0")
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGTERM"
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    # The ranks run this very copy of dstrain, whatever the working directory holds.
    root = str(Path(__file__).parents[2])
    program = f"import sys; sys.path.append({root!r}); from dstrain.cli.main import main; main()"
    context = start_processes(
        "dstrain",
        sys.executable,
        args=dict.fromkeys(range(len(ranks)), ("-u", "-P", "-c", program, *command)),
        envs={local: {"RANK": str(rank), "LOCAL_RANK": str(local)} for local, rank in enumerate(ranks)},
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
    )

    def pass_on(*arguments: object) -> None:
        for pid in context.pids().values():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    handle_stop_signals(pass_on)
    result = context.wait(period=0.1)
    statuses = {failure.exitcode for failure in result.failures.values()} if result else set()
    if killed := sorted(-status for status in statuses if status < 0 and -status not in STOP_SIGNALS):
        print(f"error: a rank was ended by {signal.Signals(killed[0]).name}.", file=sys.stderr, flush=True)
    os._exit(0 if not statuses else 2 if 2 in statuses else STOPPED if statuses <= {STOPPED, -signal.SIGTERM} else 1)
