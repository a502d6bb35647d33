"""Runs the GPU tests and benchmarks on data that they make, and writes one Markdown report as it goes.

The parts, in their order:
  headline  dstrain and its main peers on each speed target, within eight minutes
  tests     the `gpu` tests
  demos     every demo
  peers     the compiled and the default peers, FP8, and whatever the headline had no time for
  others    the benchmarks of single operators and tasks
  rounds    two more rounds of every speed
"""

import argparse
import json
import math
import os
import signal
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import torch
import yaml
from gpu_cases import cases
from gpu_report import Report, Result
from harness import ROOT, deepspeed_command, machine
from watching import Stopwatch, watch

from dstrain import __version__
from dstrain.report.flops import peak_flops

PARTS = ("headline", "tests", "demos", "peers", "others", "rounds")
HEADLINE_SECONDS = 470
JOB_SECONDS = 400
TIMED_SECONDS = 6
CORES = 16
OUTPUT_CHARACTERS = 5000
HEADLINE = {
    "llama": ["dstrain", "trainer", "liger", "plain"],
    "resnet18": ["dstrain", "timm+tuned"],
    "vit": ["dstrain", "timm+tuned"],
    "replknet": ["dstrain", "timm+tuned"],
}
FURTHER = {
    "llama_8b": ["dstrain", "dstrain+fp8"],
    "replknet": ["timm+tuned+planar", "timm+tuned+compiled", "timm"],
    "vit": ["timm+tuned+compiled", "timm"],
    "resnet18": ["timm+tuned+compiled", "timm"],
}
# Each script's arguments, and those for a tiny run.
OTHERS = {
    "depthwise": ("--precision bf16 --batch 64", "8,14x14,13x13 --batch 2 --repeats 1"),
    "activations": ("", "--models tiny --rounds 1 --eager"),
    "registration": ("", "--batch 2 --repeats 1 --peers straightforward"),
    "inpainting": ("", "--size 64 --depth 1 --rounds 1 --repeats 1"),
    "self_supervised": ("", "clustering --features 2000 --iterations 1 --rounds 1"),
    "language_model": ("--cases offload", "--help"),
}
DEMOS = ROOT / "model_configs/demo"


class Check:
    """Each of PARTS is a method."""

    def __init__(self, output: Path, scratch: Path, tiny: bool, add: bool) -> None:
        self.output, self.scratch, self.tiny, self.with_data = output, scratch, tiny, set()
        paths = os.pathsep.join(map(os.path.abspath, os.getenv("PYTHONPATH", "").split(os.pathsep)))  # jobs run in ROOT
        self.all_gpus = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        self.one_gpu = self.all_gpus | {"CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
        heading = f"dstrain {__version__} on {machine()}, {time.strftime('%Y-%m-%d')}."
        heading += " **All sizes are tiny, so the figures mean nothing.**" * tiny
        demos = sorted((file.stem for file in DEMOS.glob("*.yaml")), key=lambda name: (name == "put", name))
        peak = peak_flops(torch.device("cuda" if torch.cuda.is_available() else "cpu"), "bf16")
        self.report = Report(heading, cases(scratch, tiny), demos, peak, judged=not tiny)
        if add:
            self.report.results = [Result(**each) for each in json.loads(output.with_suffix(".json").read_text())]
        self._write()

    def headline(self) -> None:
        deadline = math.inf if self.tiny else time.monotonic() + HEADLINE_SECONDS
        for case, contender in _pairs(HEADLINE):
            # No one job may use up the others' time.
            if (left := min(deadline - time.monotonic(), JOB_SECONDS / 2)) > 2 * TIMED_SECONDS:
                self._time(case, contender, left)

    def tests(self) -> None:
        workers = [] if self.tiny else ["-n", "4"]
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", *workers]
        self._run("tests", "gpu", command, self.all_gpus, 570)

    def demos(self) -> None:
        for name in self.report.demos:
            arguments = ["--config_file", DEMOS / f"{name}.yaml", "--output", self.scratch / "demos", "--name", name]
            arguments += [f"task.params.codec={self.scratch / 'demos/pvqvae'}"] * (name == "put")
            arguments += ["solver.max_iterations=2"] * self.tiny
            # Starting the launcher takes longer than most demos, so one stands for all.
            command = deepspeed_command(1, *arguments) if name == "classification" else _train_command(*arguments)
            self._run("demos", name, command, self.one_gpu, JOB_SECONDS / 2, show=False)

    def peers(self) -> None:
        for case, contender in [*_pairs(HEADLINE), *_pairs(FURTHER)]:
            if all(result.problem and "timed out" in result.problem for result in self.report.of(case, contender)):
                self._time(case, contender, JOB_SECONDS)

    def others(self) -> None:
        for name, arguments in OTHERS.items():
            command = [sys.executable, str(ROOT / f"benchmarks/{name}.py"), *arguments[self.tiny].split()]
            self._run("others", name, command, self.one_gpu, JOB_SECONDS)

    def rounds(self) -> None:
        jobs = sorted([*_pairs(HEADLINE), *_pairs(FURTHER)], key=lambda job: job[0])
        for case, contender in [] if self.tiny else 2 * jobs:
            if self.report.rates(case, contender):
                self._time(case, contender, JOB_SECONDS)

    def _time(self, name: str, contender: str, limit: float) -> None:
        case, began = self.report.cases[name], time.monotonic()
        if name not in self.with_data:
            case.make_data()
            self.with_data.add(name)
        loop, *switches = contender.split("+")
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            (file := Path(folder, "run.yaml")).write_text(yaml.safe_dump(case.config))
            if loop == "dstrain":
                command = _train_command(
                    "--config_file", file, "--output", folder, "--log_frequency", case.log_frequency
                )
                command += [f"solver.precision={precision}" for precision in switches]
            else:
                script = ROOT / "benchmarks" / ("lm_peer.py" if case.tokens_per_sample else "peer.py")
                command = [sys.executable, str(script), str(file), loop, "--progress", str(case.log_frequency)]
                command += [f"--{switch}" for switch in switches]
            stopwatch = Stopwatch(case.warmup, 0 if self.tiny else TIMED_SECONDS)
            ending = watch(command, self.one_gpu | {"TMPDIR": str(self.scratch)}, limit, stopwatch.note)
            result = Result(name, contender, time.monotonic() - began)
            if stopwatch.done:
                result.samples_per_second = case.batch * stopwatch.updates_per_second
                if loop == "dstrain":
                    result.predicted_peak, result.measured_peak = _peaks(Path(folder, "run"))
                    result.output = ending.output.partition("\nstep ")[0][-OUTPUT_CHARACTERS:]  # what it chose to do
            else:
                result.problem, result.output = ending.problem or "ended too early", ending.output[-OUTPUT_CHARACTERS:]
        self._add(result)

    def _run(
        self, group: str, name: str, command: list[str], environment: dict[str, str], limit: float, show: bool = True
    ) -> None:
        began = time.monotonic()
        ending = watch(command, environment, limit)
        output = ending.output[-OUTPUT_CHARACTERS:] if show or ending.problem else ""
        self._add(Result(group, name, time.monotonic() - began, ending.problem, output))

    def _add(self, result: Result) -> None:
        print(f"{result.group}: {result.name}: {result.problem or 'done'} ({result.seconds:.0f} s)", flush=True)
        self.report.results.append(result)
        self._write()

    def _write(self) -> None:
        self.output.parent.mkdir(parents=True, exist_ok=True)
        self.output.with_suffix(".json").write_text(json.dumps([asdict(result) for result in self.report.results]))
        self.output.write_text(self.report.markdown(), "utf-8")


def _pairs(contenders: dict[str, list[str]]) -> list[tuple[str, str]]:
    """Liger's kernels need a GPU, so a tiny run on a CPU leaves it out."""
    absent = () if torch.cuda.is_available() else ("liger",)
    return [(case, name) for case, names in contenders.items() for name in names if name not in absent]


def _train_command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "dstrain", "train", *map(str, arguments)]


def _peaks(run: Path) -> tuple[int, int]:
    """The planned and the measured peak. The run was killed, so its last line of metrics may be incomplete."""
    rows = [json.loads(line) for line in (run / "logs/metrics.jsonl").read_text().split("\n")[:-1]]
    plan = json.loads((run / "configs/plan.json").read_text())
    return plan["chosen"]["peak"], max(row.get("memory_bytes", 0) for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser("gpu_check.sh", None, __doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all")
    parser.add_argument("--output", type=Path, default=ROOT / "OUTPUT/gpu_report.md", help="its data goes beside it")
    parser.add_argument("--add", action="store_true", help="keep the results that the report has")
    parser.add_argument("--tiny", action="store_true", help="only see that every job starts; a CPU will do")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part '{unknown[0]}'. Known: {', '.join(PARTS)}.")
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("PyTorch finds no CUDA device. --tiny runs without one.")
    if options.output.suffix != ".md":
        parser.error("--output should end in .md.")
    if options.add and not options.output.with_suffix(".json").is_file():
        parser.error(f"--add needs the earlier report's {options.output.with_suffix('.json')}.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the job under way is ended too
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(options.output, Path(scratch), options.tiny, options.add)
        for part in options.parts or PARTS:
            getattr(check, part)()
    print(f"The report is in {options.output}")
    sys.exit(any(result.problem for result in check.report.results))


if __name__ == "__main__":
    main()
