"""A run's folder, its evaluation, and what it does about damage, changes and bad samples."""

import json
import os
import shutil

import pytest
from PIL import Image
from safetensors.torch import load_file
from support import plain, zoo
from support.launch import BIN, ROOT, VAL, Case, config, distance, finish, run_cases, start

RESUME = ["--auto_resume"]
SAVING = config("zero2", "adamw", dataloader__val=VAL, solver__save_iterations=2, solver__best_metric="loss")
FIXTURE = ROOT / "tests/fixtures/checkpoint_v1"


def shard(folder, step=6):
    return min(folder.glob(f"checkpoint/step_{step}/rank1-*.safetensors"))


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "truncated": lambda folder: os.truncate(shard(folder), 9000),
    "flipped": lambda folder: flip(shard(folder), -40),
    "flipped-header": lambda folder: flip(shard(folder), 60),
    "missing": lambda folder: shard(folder).unlink(),
    "flipped-manifest": lambda folder: flip(folder / "checkpoint/step_6/manifest.json", 31),
    "no-manifest": lambda folder: (folder / "checkpoint/step_6/manifest.json").unlink(),
}
CHANGES = {
    "width": (["model.params.width", 14], "model.params.width was absent and is 14"),
    "activation": (["model.params.activation", "ReLU"], "the model's count of ReLU was absent and is 1"),
    "samples": (["dataloader.train.params.size", 64], "the training set's samples was 48 and is 64"),
    "noise": (["dataloader.train.params.noise", 0.1], "dataloader.train.params.noise was absent and is 0.1"),
    "seed": (["--seed", 1], "seed was 0 and is 1"),
    "batch": (["dataloader.global_batch_size", 8], "dataloader.global_batch_size was 16 and is 8"),
    "optimizer": (["solver.optimizer.target", "adam"], "solver.optimizer.target was adamw and is adam"),
}
COUNTS = [(layout, size) for layout in ("zero0", "zero3") for size in (101, 1)]


def counting_cases(ranks):
    short = {"solver__max_iterations": 2, "dataloader__global_batch_size": 12, "dataloader__val": VAL}
    return {
        f"count-{layout}-{size}-{ranks}": Case(config(layout, **short, dataloader__val__params__size=size))
        for layout, size in COUNTS
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    ema = {"dataloader__val": VAL, "solver__ema": {"decay": 0.5}}
    unruly = {"solver__optimizer__params": {"lr": 0.2}, "solver__max_iterations": 18, "solver__best_metric": "loss"}
    first = {
        "whole": Case(SAVING),
        "ema": Case(config("zero3", **ema)),
        "best": Case(config(dataloader__val=VAL, **unruly, solver__keep_checkpoints=1)),
        "secret": Case(
            config(task={"target": "support.zoo.Remote", "params": {"api_key": "k3y", "url": "s3://me:pa55@x/y"}})
        ),
        "bad-sample": Case(config("zero3"), env={"TRAIN_UNREADABLE": "12"}),
        "bad-samples": Case(config(), env={"TRAIN_UNREADABLE": "1 12 20 30"}),
        "bad-val": Case(config("zero3", dataloader__val=VAL), env={"VAL_UNREADABLE": "20"}),
        "bad-vals": Case(config(dataloader__val=VAL), env={"VAL_UNREADABLE": "0 1 20"}),
        "streak": Case(
            config("zero2", solver__max_iterations=30, solver__max_skipped_updates=8, solver__save_iterations=1),
            env={"INFINITE_LOSS": " ".join(map(str, range(4, 31)))},
        ),
        "tiny-buffer": Case(SAVING, ["solver.save_buffer", "8KiB"]),
    }
    found = run_cases(folder, 3, counting_cases(3)) | run_cases(folder, 2, first | counting_cases(2))
    second = {}
    for name in [
        *DAMAGE,
        *CHANGES,
        "all-damaged",
        "longer",
        "accepted",
        "again",
        "refused",
        "by-name",
        "checkpoint-wins",
    ]:
        shutil.copytree(folder / "whole", folder / name)
        second[name] = Case(SAVING, [*RESUME, *CHANGES.get(name, [[]])[0]])
        DAMAGE.get(name, lambda folder: None)(folder / name)
    for step in found["whole"].steps:
        flip(shard(folder / "all-damaged", step), -40)
    second["longer"].flags += ["solver.max_iterations", 9, "solver.ema.decay", 0.5]
    second["accepted"].flags += ["--seed", 1, "--accept_changes", "solver.max_iterations", 7]
    second["refused"].flags = []
    second["by-name"] = Case({}, ["--resume_name", "by-name", "solver.max_iterations=9"])
    second["checkpoint-wins"].flags += ["--load_path", folder / "ema/model.safetensors"]
    second["secret-again"] = Case({}, ["--resume_name", "secret"], folder="secret")
    second["from-saved-config"] = Case({}, ["--config_file", folder / "whole/configs/config.yaml"])
    second["evaluate-file"] = Case(SAVING, ["--evaluate", "--load_path", folder / "ema/ema.safetensors"])
    second["evaluate-nothing"] = Case(SAVING, ["--evaluate"])
    second["evaluate-unfit"] = Case(SAVING, ["--evaluate", "--load_path", folder / "whole", "model.params.classes", 9])
    shutil.copytree(folder / "whole", folder / "evaluate-own")
    second["evaluate-own"] = Case(SAVING, ["--evaluate", "deepspeed", "zero3"])
    shutil.copytree(FIXTURE, folder / "version-1")
    second["version-1"] = Case(config("zero3", "adamw", solver__ema={"decay": 0.7}), RESUME)
    return found | run_cases(folder, 2, second)


def test_the_folder_has_all_its_parts(runs):
    run = runs["ema"]
    for name in ["configs/config.yaml", "configs/deepspeed.json", "configs/environment.json", "logs/log.txt"]:
        assert (run.folder / name).stat().st_size
    assert {path.name for path in run.folder.glob("*.safetensors")} == {
        f"{n}.safetensors" for n in ("model", "best", "ema")
    }
    assert Image.open(run.folder / "images/input_step_0.png").size == (32, 16)
    assert run.summary.items() >= {"status": "finished", "step": 6}.items()
    assert run.summary["samples_per_second"] > 0 < run.summary["peak_memory_bytes"]
    assert run.output.count("Finished") == 1
    assert "DeepSpeed" not in run.output


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(("layout", "size"), COUNTS)
def test_each_sample_counts_once_and_the_weights_reproduce_the_metrics(runs, layout, size, ranks):
    run = runs[f"count-{layout}-{size}-{ranks}"]
    expected = plain.metrics(zoo.Net(), run.weights(), zoo.Pictures(size, seed=1))
    assert run.summary["metrics"] == pytest.approx(expected, abs=1e-6)


def test_the_average_is_evaluated_too(runs):
    expected = plain.metrics(zoo.Net(), runs["ema"].weights("ema"), zoo.Pictures(**VAL["params"]))
    assert runs["ema"].summary["metrics"]["ema_loss"] == pytest.approx(expected["loss"], abs=1e-6)
    assert runs["evaluate-file"].summary["metrics"] == pytest.approx(expected, abs=1e-6)
    assert distance(runs["ema"].weights(), plain.train()) < 1e-5


def test_the_best_weights_and_their_checkpoint_are_kept(runs):
    run = runs["best"]
    best = min(run.rows("val"), key=lambda row: row["loss"])
    assert run.steps == [best["step"], 18]
    found = plain.metrics(zoo.Net(), run.weights("best"), zoo.Pictures(**VAL["params"]))
    assert found["loss"] == pytest.approx(best["loss"], rel=1e-5)


def test_evaluating_a_run_leaves_its_files_alone(runs):
    assert runs["evaluate-own"].summary["metrics"] == pytest.approx(runs["whole"].summary["metrics"], abs=1e-6)
    for name in ("configs/config.yaml", "logs/metrics.jsonl", "model.safetensors"):
        assert (runs["evaluate-own"].folder / name).read_bytes() == (runs["whole"].folder / name).read_bytes()


def test_evaluation_never_scores_made_up_weights(runs):
    assert "needs weights" in runs["evaluate-nothing"].error
    assert "it has no head.weight, head.bias" in runs["evaluate-unfit"].error


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_used(runs, name):
    assert "step_6 is damaged" in (runs[name].folder / "logs/log.txt").read_text()
    assert "step_4" in runs[name].output
    assert distance(runs[name].weights(), runs["whole"].weights()) == 0
    assert [row["step"] for row in runs[name].rows("val")] == [3, 6]


def test_with_no_whole_checkpoint_the_run_stops(runs):
    assert runs["all-damaged"].status == 1
    assert "No checkpoint" in runs["all-damaged"].error
    assert runs["all-damaged"].steps == runs["whole"].steps


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_refused_by_name(runs, name):
    assert runs[name].status == 2
    assert CHANGES[name][1] in runs[name].error
    assert runs[name].summary == runs["whole"].summary


def test_a_longer_schedule_is_allowed(runs):
    for name in ("longer", "by-name"):
        assert distance(runs[name].weights(), plain.train(optimizer="adamw", steps=9)) < 1e-5
    assert runs["accepted"].summary["step"] == 7


@pytest.mark.parametrize("name", ["again", "checkpoint-wins", "from-saved-config", "tiny-buffer"])
def test_runs_that_must_end_like_the_first(runs, name):
    assert distance(runs[name].weights(), runs["whole"].weights()) == 0


def test_a_small_save_buffer_gives_small_shards(runs):
    assert len(list(runs["tiny-buffer"].folder.glob("checkpoint/step_6/*.safetensors"))) > 6


def test_a_run_is_never_overwritten(runs):
    assert (runs["refused"].status, runs["refused"].summary) == (2, runs["whole"].summary)
    assert "--auto_resume" in runs["refused"].error


def test_credentials_reach_no_file(runs):
    written = b"".join(path.read_bytes() for path in runs["secret"].folder.rglob("*") if path.is_file())
    assert runs["secret"].status == 0
    assert b"k3y" not in written
    assert b"pa55" not in written
    assert "Give task.params.api_key, task.params.url on the command line" in runs["secret-again"].error


def test_an_unreadable_training_sample_is_named_counted_and_replaced(runs):
    assert runs["bad-sample"].summary.items() >= {"status": "finished", "unreadable_samples": 2}.items()
    assert "sample 12 is broken" in runs["bad-sample"].output
    assert runs["bad-samples"].status == 2
    assert "max_unreadable_share" in runs["bad-samples"].error


def test_an_unreadable_validation_sample_is_never_dropped_silently(runs):
    assert runs["bad-val"].summary["metrics"].items() >= {"count": 20, "unreadable": 1}.items()
    assert "sample 20 is broken" in runs["bad-val"].output
    assert (runs["bad-vals"].status, runs["bad-vals"].steps) == (2, [3])


def test_a_streak_of_skips_stops_the_run_with_its_checkpoints_intact(runs):
    assert (runs["streak"].status, runs["streak"].steps) == (1, [1, 2, 3])
    assert runs["streak"].summary["status"] == "failed"
    assert "The last 8 updates" in runs["streak"].error


def test_a_checkpoint_of_version_1_still_resumes(runs):
    assert json.loads((FIXTURE / "checkpoint/step_3/manifest.json").read_text())["format_version"] == 1
    assert "step_3" in runs["version-1"].output
    assert distance(runs["version-1"].weights(), plain.train(optimizer="adamw")) < 1e-5
    assert distance(runs["version-1"].weights("ema"), plain.train(optimizer="adamw", decay=0.7)) < 1e-5


def test_the_export_command_needs_no_launcher(runs, tmp_path):
    command = [BIN / "dstrain", "export", runs["ema"].folder, "average.safetensors", "--ema"]
    assert finish(start(command, tmp_path))[0] == 0
    assert distance(load_file(tmp_path / "average.safetensors"), runs["ema"].weights("ema")) == 0
    status, output = finish(start(command, tmp_path))
    assert (status, "--force" in output) == (2, True)
