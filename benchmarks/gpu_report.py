"""The GPU report's Markdown, made anew from all results so far."""

import statistics
from dataclasses import dataclass, field

from gpu_cases import Case

GIB = 2**30
PLAN_TOLERANCE = 0.15
LEAST_MFU = 0.5
# A case, the contender, its peers of which the fastest counts, the least ratio, and what the row is called.
RATIOS = [
    ("llama", "dstrain", ["trainer"], 2, "Llama 1.2B against the default Trainer"),
    ("llama", "dstrain", ["liger"], 1.25, "Llama 1.2B against the Trainer with Liger"),
    ("llama", "dstrain", ["plain"], 1, "Llama 1.2B against the compiled plain loop"),
    ("llama_8b", "dstrain+fp8", ["dstrain"], 1.2, "FP8 against bf16 at an 8B model's widths"),
    (
        "replknet",
        "dstrain",
        ["timm+tuned", "timm+tuned+planar", "timm+tuned+compiled"],
        3,
        "RepLKNet-31B against the best peer",
    ),
    ("vit", "dstrain", ["timm+tuned", "timm+tuned+compiled"], 2, "ViT-S from JPEG files against timm's loop"),
    ("resnet18", "dstrain", ["timm+tuned"], 3, "ResNet-18 at 32² against the tuned eager loop"),
]
METHOD = """\
Every contender has its own process, on one GPU and the same cores, and they take turns. One clock outside them times
whole updates after a warm-up, so start-up, compiling and saving are not counted. A speed is the median of its rounds.

- `dstrain` has its default settings, and always runs its loader. The JPEG files have `cache: false`, as for a set too
  large to cache. On made-up images the peers get a batch that is ready on the GPU, and do not augment it.
- `timm` is timm's model and loader in a plain loop. `tuned` adds bf16, channels_last, fused AdamW and cuDNN's
  autotuning, `planar` leaves out channels_last, and `compiled` adds `torch.compile`. Their RepLKNet uses `conv2d`.
- `trainer` is the Hugging Face Trainer with `bf16=True` over fp32 weights, and `liger` adds `use_liger_kernel=True`.
  `plain` has bf16 weights with no master copy, fused AdamW, and compiled blocks and loss.
- MFU counts 6 FLOPs per weight and token, and attention over the whole row, against the dense bf16 peak."""


@dataclass
class Result:
    """One run of a job: a contender on a case, or a test, demo or other benchmark by its name."""

    group: str
    name: str
    seconds: float
    problem: str | None = None
    output: str = ""
    samples_per_second: float | None = None
    predicted_peak: int | None = None
    measured_peak: int | None = None


@dataclass
class Report:
    heading: str
    cases: dict[str, Case]
    demos: list[str]
    peak_flops: float | None
    judged: bool
    """Whether the sizes are those that the targets speak of."""
    results: list[Result] = field(default_factory=list)

    def markdown(self) -> str:
        targets = [self._tests(), self._demos(), self._plans(), self._mfu(), *(self._ratio(*row) for row in RATIOS)]
        verdicts = {True: "yes", False: "**no**", None: "not measured"}
        rows = [[*cells, verdicts[met if self.judged else None]] for *cells, met in targets]
        sections = ["# GPU report", self.heading, _table(["What", "Figure", "Target", "Met"], rows)]
        sections += ["## Speeds", self._speeds(), METHOD, "## Peak memory", self._peaks()]
        sections += ["## Every job", self._jobs(), "## Output"]
        for result in self.results:
            if result.output:
                title = f"### {result.group}: {result.name}{f' ({result.problem})' if result.problem else ''}"
                sections += [title, f"````\n{result.output.strip()}\n````"]
        return "\n\n".join(sections) + "\n"

    def of(self, group: str, name: str) -> list[Result]:
        return [result for result in self.results if (result.group, result.name) == (group, name)]

    def rates(self, case: str, contender: str) -> list[float]:
        return [result.samples_per_second for result in self.of(case, contender) if result.samples_per_second]

    def _rate(self, case: str, contender: str) -> float | None:
        return statistics.median(self.rates(case, contender) or [0]) or None

    def _lacking(self, group: str, names: list[str]) -> str:
        """Why there is no result for each of `names`."""
        return "; ".join(f"{n}: {found[-1].problem if (found := self.of(group, n)) else 'not run'}" for n in names)

    def _tests(self) -> tuple[str, str, str, bool | None]:
        if not (found := self.of("tests", "gpu")):
            return "The `gpu` tests", "not run", "all pass", None
        last_line = found[-1].output.strip().rpartition("\n")[2]
        figure = "; ".join(filter(None, [found[-1].problem, last_line]))
        return "The `gpu` tests", figure, "all pass", not found[-1].problem and "passed" in last_line

    def _demos(self) -> tuple[str, str, str, bool | None]:
        last = {name: found[-1] for name in self.demos if (found := self.of("demos", name))}
        failed = [name for name, result in last.items() if result.problem]
        figure = f"{len(last) - len(failed)} of {len(self.demos)} pass. {self._lacking('demos', failed)}"
        return "The demos", figure, "all pass", _verdict(not failed, len(last) == len(self.demos))

    def _plans(self) -> tuple[str, str, str, bool | None]:
        planned = [result for result in self.results if result.predicted_peak and result.measured_peak]
        what, target = "The plan's peak against the measured one", f"within {PLAN_TOLERANCE:.0%}"
        if not planned:
            return what, "no run", target, None
        error, case = max(((r.predicted_peak / r.measured_peak - 1, r.group) for r in planned), key=lambda e: abs(e[0]))
        covered = {result.group for result in planned}
        figure = f"{error:+.0%} at worst ({case}), in {len(covered)} of {len(self.cases)} cases"
        return what, figure, target, _verdict(abs(error) <= PLAN_TOLERANCE, covered == self.cases.keys())

    def _mfu(self) -> tuple[str, str, str, bool | None]:
        what, target = "Llama 1.2B's MFU", f"{LEAST_MFU:.0%}"
        if not (rate := self._rate("llama", "dstrain")):
            return what, self._lacking("llama", ["dstrain"]), target, None
        if not self.peak_flops:
            return what, "the device's peak is not known", target, None
        mfu = rate * self.cases["llama"].flops_per_sample / self.peak_flops
        return what, f"{mfu:.1%}", target, mfu >= LEAST_MFU

    def _ratio(
        self, case: str, ours: str, peers: list[str], least: float, what: str
    ) -> tuple[str, str, str, bool | None]:
        rates = {name: rate for name in [ours, *peers] if (rate := self._rate(case, name))}
        lacking = self._lacking(case, [name for name in [ours, *peers] if name not in rates])
        if not (own := rates.pop(ours, None)) or not rates:
            return what, lacking, f"{least}×", None
        best = max(rates, key=rates.__getitem__)
        figure = f"{own / rates[best]:.2f}×" + f" {best}" * (len(peers) > 1) + f" ({lacking})" * bool(lacking)
        return what, figure, f"{least}×", _verdict(own / rates[best] >= least, not lacking)

    def _speeds(self) -> str:
        rows = []
        for key, case in self.cases.items():
            each, unit = (case.tokens_per_sample, "tokens/s") if case.tokens_per_sample else (1, "images/s")
            for name in dict.fromkeys(result.name for result in self.results if result.group == key):
                if not (rates := self.rates(key, name)):
                    rows.append([case.title, name, self.of(key, name)[-1].problem, "", ""])
                    continue
                rate, rounds = statistics.median(rates), ", ".join(f"{each * rate:,.0f}" for rate in rates)
                mfu = f"{rate * case.flops_per_sample / self.peak_flops:.1%}" if each > 1 and self.peak_flops else ""
                rows.append([case.title, name, f"{each * rate:,.0f} {unit}", rounds, mfu])
        return _table(["Case", "Contender", "Speed", "Rounds", "MFU"], rows)

    def _peaks(self) -> str:
        last = {(r.group, r.name): (r.predicted_peak, r.measured_peak) for r in self.results if r.measured_peak}
        rows = [[*job, f"{a / GIB:.2f}", f"{b / GIB:.2f}", f"{a / b - 1:+.0%}"] for job, (a, b) in last.items()]
        return _table(["Case", "Contender", "Planned, GiB", "Measured, GiB", "Error"], rows)

    def _jobs(self) -> str:
        rows = [[r.group, r.name, f"{r.seconds:.0f}", r.problem or "done"] for r in self.results]
        return _table(["Group", "Job", "Seconds", "Outcome"], rows)


def _verdict(met_so_far: bool, complete: bool) -> bool | None:
    return None if met_so_far and not complete else met_so_far


def _table(titles: list[str], rows: list[list[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join(f"| {' | '.join(cell.replace('|', '/') for cell in line)} |" for line in lines)
