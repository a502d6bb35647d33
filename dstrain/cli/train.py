"""`dstrain train`, and the process of one rank from its start to its exit status."""

import argparse
import gc
import os
import signal
import sys
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from dstrain.cli.flags import Parser, positive
from dstrain.errors import UserError

if TYPE_CHECKING:
    from dstrain.config.schema import Config
    from dstrain.job import Job

STOPPED = 143


def parser() -> Parser:
    usage = "%(prog)s --config_file FILE [flags] [dotted.key value | dotted.key=value ...]"
    parser = Parser("train", "Train or evaluate a model as a YAML file describes.", usage)
    add = parser.add_argument
    add("--config_file", metavar="FILE", help="the YAML config")
    add("--output", default="OUTPUT", help="the parent of run folders, or an address such as s3://bucket/runs")
    add("--name", help="the run's folder (default: the config's name)")
    add("--timestamp", action="store_true", help="put the date and time before the name")
    add("--load_path", metavar="PATH", help="start from the weights of a run, a checkpoint or a file")
    add("--auto_resume", action="store_true", help="continue from the newest checkpoint, if there is one")
    add("--resume_name", metavar="NAME", help="continue that run with its saved config")
    add("--accept_changes", action="store_true", help="continue although the data, seed or batch size has changed")
    add("--evaluate", action="store_true", help="only evaluate the run's weights, or those of --load_path")
    add("--phase", default="train", help="train, eval, or a phase of the task")
    add("--seed", type=int, help="sets seed")
    add("--amp", action="store_true", help="mixed precision: bf16, or fp16 on a GPU without it")
    add("--sync_bn", action="store_true", help="BatchNorm over the samples of all ranks")
    add("--log_frequency", type=positive, default=10, metavar="N", help="updates between logged points (default: 10)")
    add("--tensorboard", action="store_true", help="write TensorBoard events")
    add("--profile", action="store_true", help="trace a few updates and show where their time goes")
    add("--debug", action="store_true", help="a 20-update trial without workers, in a new debug folder")
    add("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)
    return parser


def main(arguments: Sequence[str]) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Otherwise the loss of a rank is told with C++ stack traces, and profiling with chatter.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    gc.disable()  # until the imports are done, which make millions of objects and no garbage
    try:
        flags, config = read_request(arguments)
        job = start_job()
    except UserError as error:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"error: {error}", file=sys.stderr, flush=True)
        else:
            time.sleep(5)  # the launcher ends all ranks when the first exits, perhaps before the message is out
        os._exit(2)
    try:
        finished = execute(flags, config, job)
    except BaseException as error:
        job.fail(error)
    job.exit(0 if finished else STOPPED)


def read_request(arguments: Sequence[str]) -> tuple[argparse.Namespace, "Config"]:
    """Flags and config are checked before torch is imported, so that a typo is told at once."""
    flags, overrides = parser().parse_with_overrides(arguments)
    if flags.timestamp and (flags.auto_resume or flags.resume_name):
        raise UserError("--timestamp makes a new folder each time, so there is never a run to resume in it.")
    if flags.resume_name and flags.name not in (None, flags.resume_name):
        raise UserError("--resume_name and --name give different runs. To branch off from one, use --load_path.")
    if not (flags.config_file or flags.resume_name):
        raise UserError("give --config_file, or --resume_name to continue a run.")
    flags.evaluate |= flags.phase == "eval"
    overrides += _overrides_from(flags)

    from dstrain.config.loading import finish_config, load_config
    from dstrain.config.yaml_text import parse_yaml

    if not flags.resume_name:
        return flags, load_config(Path(flags.config_file), overrides)

    from dstrain.checkpoint.location import Location

    saved = Location.parse(flags.output) / flags.resume_name / "configs/config.yaml"
    try:
        text = saved.read().decode()
    except Exception as error:  # each store's client has errors of its own
        cause = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be read: {error}"
        raise UserError(f"--resume_name: {saved} {cause}.") from None
    return flags, finish_config(parse_yaml(text, str(saved)), overrides, str(saved))


def start_job() -> "Job":
    from dstrain.engine.start import keep_freed_memory, start_ranks
    from dstrain.job import Job
    from dstrain.report.console import start_logging

    sys.path.insert(0, os.getcwd())  # for the user's targets
    start_logging()
    keep_freed_memory()
    start_ranks()
    return Job()


def execute(flags: argparse.Namespace, config: "Config", job: "Job") -> bool:
    from dstrain.checkpoint.location import Location
    from dstrain.engine.precision import best_precision
    from dstrain.engine.start import this_device
    from dstrain.ops import ranks
    from dstrain.report.console import LOGGER
    from dstrain.report.reporter import ReportOptions
    from dstrain.solver.run import Request, run

    gc.freeze()
    gc.enable()
    if flags.amp and config.solver.precision in ("auto", "fp32"):
        config.solver.precision = "fp16" if best_precision(this_device()) == "fp16" else "bf16"
    name = flags.resume_name or flags.name or Path(flags.config_file).stem
    if flags.timestamp or flags.debug:
        now = ranks.from_first(datetime.now().strftime("%Y-%m-%d-%H-%M-%S"))
        name = f"debug/{now}-{name}" if flags.debug else f"{now}-{name}"
    if flags.resume_name and flags.config_file:
        LOGGER.warning("--resume_name takes the run's saved config, not --config_file. --auto_resume takes the file.")
    request = Request(
        config,
        Location.parse(flags.output) / name,
        load_path=Location.parse(flags.load_path) if flags.load_path else None,
        resume=bool(flags.auto_resume or flags.resume_name),
        auto_resume=flags.auto_resume,
        accept_changes=flags.accept_changes,
        phase="eval" if flags.evaluate else flags.phase,
        report=ReportOptions(1 if flags.debug else flags.log_frequency, flags.tensorboard, flags.profile),
    )
    return run(request, job)


def _overrides_from(flags: argparse.Namespace) -> list[tuple[str, Any]]:
    overrides: list[tuple[str, Any]] = [] if flags.seed is None else [("seed", flags.seed)]
    if flags.load_path and not flags.evaluate:
        overrides.append(("load_path", flags.load_path))
    if flags.sync_bn:
        overrides.append(("solver.sync_bn", True))
    if flags.debug:
        overrides += [("solver.max_iterations", 20), ("dataloader.num_workers", 0)]
    return overrides
