"""`dstrain plan`: predicts the memory of each layout, for this machine or for a cluster that the flags describe."""

import os
from collections.abc import Sequence
from dataclasses import replace

from dstrain.cli.flags import Parser, add_cwd_to_path, positive
from dstrain.cli.request import parse_with_config


def main(arguments: Sequence[str]) -> None:
    usage = "%(prog)s --config_file FILE [--gpus N --gpu_memory SIZE] [dotted.key value ...]"
    parser = Parser("plan", "Show the layout, micro-batch and recomputation that a run would choose.", usage)
    parser.add_argument("--gpus", type=positive, metavar="N", help="in the whole cluster (default: this machine's)")
    parser.add_argument("--gpu_memory", type=size, metavar="SIZE", help="of each GPU, such as 80GiB")
    parser.add_argument("--host_memory", type=size, metavar="SIZE", help="for each GPU (default: twice its own)")
    parser.add_argument("--cpu_ranks", type=positive, default=1, metavar="N", help="on this machine, if it has no GPU")
    flags, config = parse_with_config(parser, arguments)

    os.environ["DS_ACCELERATOR"] = "cpu"  # nothing runs on a GPU, and DeepSpeed would announce what it finds
    import torch

    from dstrain.report.console import start_logging
    from dstrain.solver.planning.forecast import describe, forecast
    from dstrain.solver.planning.hardware import imagined_hardware, this_hardware

    add_cwd_to_path()
    start_logging()
    here, limit = torch.cuda.device_count(), config.solver.memory_limit
    if flags.gpus or flags.gpu_memory or here:
        if not (memory := flags.gpu_memory or (here and torch.cuda.get_device_properties(0).total_memory)):
            parser.error("--gpus needs --gpu_memory, such as 80GiB, since this machine has no GPU to go by.")
        hardware = imagined_hardware(flags.gpus or here or 1, memory, flags.host_memory or 2 * memory, limit)
    else:
        found, count = this_hardware(torch.device("cpu"), None), flags.cpu_ranks
        memory = min(limit or found.memory, found.memory // count)
        hardware = replace(found, ranks=count, memory=memory, host_memory=found.host_memory // count)
    print(describe(forecast(config, hardware)))


def size(text: str) -> int:
    from dstrain.config.sizes import read_size

    return read_size(text)
