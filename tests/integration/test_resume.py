"""A stopped run goes on as if it had not been stopped, on any layout."""

import itertools
import shutil
from pathlib import Path

import pytest
from support import plain
from support.launch import STAGES, VAL, Case, config, distance, run_cases

RESUME = ["--auto_resume", "--log_frequency", 3]
STOP = {"FAULT": "SIGTERM 0 update 5"}
# 48 samples make epochs of 4 updates, so update 5 is in the middle of one.
COMMON = {
    "dataloader__global_batch_size": 12,
    "dataloader__shuffle": True,
    "dataloader__train__params": {"noise": 0.3},
    "dataloader__val": VAL,
    "solver__max_iterations": 9,
    "solver__ema": {"decay": 0.7},
    "solver__freeze": ["head.bias"],
    "solver__scheduler": {"target": "cosine", "params": {"warmup_iterations": 2}},
}
# Saved on (layout, ranks), and resumed on (layout, ranks).
MOVES = [
    *[((a, 2), (b, 1)) for a, b in itertools.product(STAGES, STAGES)],
    *[((a, 1), (b, 2)) for a, b in itertools.product(STAGES, STAGES)],
    (("zero3", 2), ("zero2", 3)),
    (("zero1", 2), ("zero3", 3)),
    (("zero3", 3), ("zero1", 2)),
    (("zero0", 3), ("zero3_offload", 2)),
    (("zero2_offload", 2), ("zero3", 1)),
    (("zero3_offload", 1), ("zero2_offload", 2)),
]
BF16 = {stage: {"zero_optimization": {"stage": stage}, "bf16": {"enabled": True}} for stage in (1, 2, 3)}
FP16 = {"zero_optimization": {"stage": 2}, "fp16": {"enabled": True, "initial_scale_power": 19, "loss_scale_window": 3}}
PLATEAU = {"target": "plateau", "params": {"patience": 0, "gamma": 0.5, "threshold": 0.5}}
NOISY = COMMON | {"model": {"target": "support.zoo.NormNet", "params": {"dropout": 0.3}}}
IMAGES = {
    "target": "synthetic_images",
    "params": {
        "count": 48,
        "size": 16,
        "num_classes": 7,
        "augment": {"crop_scale": [0.3, 1], "flip": 0.5, "erase": 0.5},
    },
}
EXACT = {
    **{
        stage: config(stage, "adamw", **NOISY, dataloader__num_workers=2, dataloader__micro_batch_size=3)
        for stage in STAGES
    },
    "offload": config("zero3_offload", "lamb", **NOISY),
    "bf16": config(BF16[3], "adamw", **NOISY, solver__precision="auto"),
    "fp16": config(FP16, "sgd", **NOISY, solver__precision="auto"),
    "plateau": config("zero1", "lars", **NOISY | {"solver__scheduler": PLATEAU}, solver__eval_iterations=2),
    "precise": config("zero2", "sgd", **NOISY, solver__precise_bn_samples=24),
    "task-state": config("zero3", "sgd", **COMMON | {"dataloader__val": None}, task="support.zoo.Momentum"),
    "images": config(
        "zero2",
        "adamw",
        model={"target": "convnet", "params": {"widths": [4, 8], "dropout": 0.2}},
        **{key: value for key, value in COMMON.items() if key not in ("solver__freeze", "dataloader__val")}
        | {"dataloader__train": IMAGES, "dataloader__num_workers": 2, "dataloader__progressive_sizes": [8, 12, 16]},
        task__params={"mixup_alpha": 0.8, "cutmix_alpha": 1.0},
    ),
}
# This task knows no faults, so it is stopped by a shorter schedule, which a constant rate allows.
EXACT["task-state"]["solver"]["scheduler"] = "constant"


def label(*parts):
    return "-".join(str(word) for part in parts for word in (part if isinstance(part, tuple) else [part]))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")

    def reads(name):
        return {"TRAIN_READS": str(folder / f"{name}.reads")}

    def stopped(ranks):
        sources = {(source, optimizer) for source, _ in MOVES for optimizer in ("sgd", "adamw") if source[1] == ranks}
        return {label(*key): Case(config(key[0][0], key[1], **COMMON), RESUME, STOP) for key in sorted(sources)}

    def resumed(ranks, from_ranks):
        found = {}
        for (source, target), optimizer in itertools.product(MOVES, ("sgd", "adamw")):
            if target[1] == ranks and source[1] in from_ranks:
                name = label(source, target, optimizer)
                shutil.copytree(folder / label(source, optimizer), folder / name)
                changed = config(target[0], optimizer, **COMMON, dataloader__micro_batch_size=2)
                found[name] = Case(changed, RESUME, reads(name))
        return found

    first = stopped(2)
    for name, settings in EXACT.items():
        env = {"DSTRAIN_EMULATE_FP16": "1"}
        first[f"unbroken-{name}"] = Case(settings, RESUME, env)
        shorter = ["solver.max_iterations", 5] if name == "task-state" else []
        first[f"stopped-{name}"] = Case(settings, [*RESUME, *shorter], env | STOP, folder=f"resumed-{name}")
        first[f"resumed-{name}"] = Case(settings, RESUME, env)
    first["in-evaluation"] = Case(EXACT["zero3"], RESUME, {"FAULT": "SIGUSR1 1 evaluation 6"}, "after-evaluation")
    first["after-evaluation"] = Case(EXACT["zero3"], RESUME)
    half = COMMON | {"solver__precision": "auto"}
    first["bf16-unbroken"] = Case(config(BF16[2], "adamw", **half), RESUME)
    first["bf16-stopped"] = Case(config(BF16[2], "adamw", **half), RESUME, STOP, "bf16-moved")
    found = run_cases(folder, 2, first)
    unbroken = {name: Case(config("zero0", name, **COMMON), RESUME, reads(name)) for name in ("sgd", "adamw")}
    moved = {"bf16-moved": Case(config(BF16[3], "adamw", **half), RESUME)}
    found |= run_cases(folder, 1, unbroken | moved | stopped(1) | resumed(1, [2]))
    found |= run_cases(folder, 3, stopped(3) | resumed(3, [2]))
    return found | run_cases(folder, 2, resumed(2, [1, 3]))


def samples_read(run, ranks):
    """In the order of their positions: each rank takes one run of each global batch. The plan reads two first."""
    reads = [Path(f"{run.folder}.reads.{rank}").read_text().split()[2:] for rank in range(ranks)]
    share = 12 // ranks
    return [index for at in range(0, len(reads[0]), share) for own in reads for index in own[at : at + share]]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize(("source", "target"), MOVES, ids=label)
def test_any_layout_goes_on_from_any_other(runs, source, target, optimizer):
    stopped, resumed, unbroken = runs[label(source, optimizer)], runs[label(source, target, optimizer)], runs[optimizer]
    assert (stopped.status, stopped.summary["status"], stopped.steps[-1]) == (143, "stopped", 5)
    assert samples_read(resumed, target[1]) == samples_read(unbroken, 1)[5 * 12 :]
    for name in ("model", "ema", "best"):
        assert distance(resumed.weights(name), unbroken.weights(name)) < 1e-5


def test_each_epoch_is_a_new_order_of_all_samples(runs):
    order = [int(index) for index in samples_read(runs["sgd"], 1)]
    assert sorted(order[:48]) == sorted(order[48:96]) == list(range(48))
    assert order[:48] != order[48:96]


def learned(run):
    timeless = ("step", "split", "loss", "lr", "grad_norm", "top1", "ema_loss")
    return [{key: row.get(key) for key in timeless} for split in ("train", "val") for row in run.rows(split)]


@pytest.mark.parametrize("name", EXACT)
def test_the_same_layout_ends_bit_for_bit(runs, name):
    resumed, unbroken = runs[f"resumed-{name}"], runs[f"unbroken-{name}"]
    assert "step_5" in resumed.output
    for file in unbroken.folder.glob("*.safetensors"):
        assert (resumed.folder / file.name).read_bytes() == file.read_bytes()
    assert distance(resumed.weights(), resumed.weights("ema")) > 0
    assert resumed.summary["best"] == unbroken.summary["best"]
    assert name == "task-state" or learned(resumed) == learned(unbroken)


def test_the_plateau_and_the_loss_scale_did_change_in_those_runs(runs):
    assert len({row["lr"] for row in runs["unbroken-plateau"].rows("train")}) == 3
    assert runs["unbroken-fp16"].summary["skipped_updates"] > 0


def test_an_evaluation_that_a_signal_cut_short_is_made_up_for(runs):
    assert runs["in-evaluation"].status == 143
    assert "step_4" in runs["after-evaluation"].output
    assert learned(runs["after-evaluation"]) == learned(runs["unbroken-zero3"])
    assert distance(runs["after-evaluation"].weights(), runs["unbroken-zero3"].weights()) == 0


def test_bf16_weights_move_to_another_layout_with_their_fp32_masters(runs):
    moved, unbroken = runs["bf16-moved"].weights(), runs["bf16-unbroken"].weights()
    assert distance(moved, unbroken) < 0.15 * distance(unbroken, plain.fresh().state_dict())
    assert not moved["head.weight"].equal(moved["head.weight"].bfloat16().float())


@pytest.mark.gpu
def test_a_gpu_run_ends_bit_for_bit_in_deterministic_mode(tmp_path):
    cases = {}
    for name in ("zero0", "zero3", "offload", "images"):
        flags = [*RESUME, "solver.deterministic=true", "solver.precision=auto"]
        cases[f"unbroken-{name}"] = Case(EXACT[name], flags)
        cases[f"stopped-{name}"], cases[name] = Case(EXACT[name], flags, STOP, name), Case(EXACT[name], flags)
    runs = run_cases(tmp_path, 1, cases, gpu=True)
    for name in ("zero0", "zero3", "offload", "images"):
        assert runs[f"stopped-{name}"].status == 143
        assert distance(runs[name].weights("ema"), runs[f"unbroken-{name}"].weights("ema")) == 0
