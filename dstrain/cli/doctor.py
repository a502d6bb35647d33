"""`dstrain doctor`: check the installation, the devices and the links between ranks."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from dstrain.cli.flags import Parser
from dstrain.cli.launch import add_launch_flags, launch_ranks
from dstrain.cli.rank import start_job, starting
from dstrain.errors import RunError

if TYPE_CHECKING:
    from dstrain.distributed.watchdog import JobMonitor

STALL_SECONDS = 180


def main(arguments: Sequence[str]) -> NoReturn:
    with starting():
        parser = Parser("doctor", "Check the installation, each GPU, and the links between ranks.", "%(prog)s [flags]")
        parser.add_argument("--output", default="OUTPUT", metavar="DIR", help="the parent of run folders")
        add_launch_flags(parser)
        flags = parser.parse_args(arguments)
        launch_ranks(flags, ["doctor", *arguments], every_gpu=True)
        job = start_job()
    with job.ending_on_error():
        check_installation(flags.output, job)
    job.exit(0)


def check_installation(output: str, job: "JobMonitor") -> None:
    from dstrain.engine.doctor import check_everything
    from dstrain.report.console import LOGGER

    job.watch(STALL_SECONDS)
    findings = check_everything(None if "://" in output else Path(output).expanduser().absolute(), job.tick)
    width = max(len(topic) for topic, _ in findings)
    for topic, finding in findings:
        LOGGER.info(f"{finding.state:5} {topic:{width}}  {finding.text}")
        if finding.remedy:
            LOGGER.info(f"{'':{width + 8}}{finding.remedy}")
    if failed := [topic for topic, finding in findings if finding.state == "FAIL"]:
        raise RunError(f"These checks failed: {', '.join(failed)}.")
