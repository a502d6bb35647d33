"""A user's callback and early stopping, through stops, a kill and resumes."""

import re

import pytest
import yaml
from support import plain
from support.launch import ROOT, VAL, Case, config, distance, run_cases, train

MANUAL = (ROOT / "docs/callbacks.md").read_text()
OFTEN = {"dataloader__val": VAL, "solver__eval_iterations": 2, "solver__max_iterations": 20}


def block(language):
    return re.search(f"```{language}\n(.*?)```", MANUAL, re.DOTALL)[1]


def test_the_manuals_callback_keeps_its_count_through_a_kill(tmp_path):
    """Any score counts, so the third evaluation ends the run. Had the count been lost, it would be the fifth."""
    assert len(block("python").splitlines()) < 20
    (tmp_path / "my_callbacks.py").write_text(block("python"))
    tree = config("zero2", "sgd", solver__save_iterations=2, **OFTEN) | yaml.safe_load(block("yaml"))
    flags = ["--auto_resume", "callbacks.0.params.score=0"]
    killed = train(tmp_path, "run", Case(tree, flags, {"FAULT": "SIGKILL 0 update 6", "SLOW": "0.5"}))
    assert killed.status != 0 and killed.steps[-1] == 4
    run = run_cases(tmp_path, 2, {"run": Case(tree, flags)})["run"]
    assert "Resumed from" in run.output
    assert (run.summary["status"], run.summary["step"], run.summary["stopped_early"]) == ("finished", 6, True)
    assert distance(run.weights(), plain.train(optimizer="sgd", steps=6)) < 1e-5


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def patient(**settings):
        return config("zero1", "sgd", solver__early_stopping=settings, solver__best_metric="loss", **OFTEN)

    resume, never_enough = ["--auto_resume"], patient(patience=3, min_delta=100)
    cases = {
        "whole": Case(config("zero1", "sgd", **OFTEN)),
        "patient": Case(patient(patience=2)),
        "interrupted": Case(never_enough, resume, {"FAULT": "SIGTERM 1 update 5"}, "resumed"),
        "resumed": Case(never_enough, resume),
        "again": Case(never_enough, resume, folder="resumed"),
        "stopped": Case(never_enough, folder="continued"),
        "continued": Case(never_enough, [*resume, "--accept_changes"]),
        "asking": Case(config("zero2", callbacks=["support.zoo.SavingOnRequest"], solver__save_iterations=100)),
        "no-validation": Case(config(solver__early_stopping={})),
        "no-callback": Case(config(callbacks=["support.zoo.Net"])),
    }
    return run_cases(tmp_path_factory.mktemp("callbacks"), 2, cases)


def test_a_run_stops_when_its_patience_is_used_up(runs):
    losses = [row["loss"] for row in runs["whole"].rows("val")]
    evaluations = next(n for n in range(3, len(losses)) if min(losses[n - 2 : n]) >= min(losses[: n - 2]))
    assert runs["patient"].summary["step"] == 2 * evaluations
    assert distance(runs["patient"].weights(), plain.train(optimizer="sgd", steps=2 * evaluations)) < 1e-5


def test_patience_outlasts_a_resume_and_a_stopped_run_stays_finished(runs):
    assert runs["interrupted"].status == 143
    assert runs["again"].status == 0 and runs["again"].summary["step"] == 8
    assert [row["step"] for row in runs["again"].rows("val")] == [2, 4, 6, 8]


def test_a_run_that_is_told_to_go_on_has_its_patience_again(runs):
    assert runs["continued"].summary["step"] == 14


def test_one_rank_may_ask_for_a_checkpoint(runs):
    assert (runs["asking"].status, runs["asking"].steps) == (0, [3, 6])


@pytest.mark.parametrize(
    ("name", "cause"), [("no-validation", "dataloader.val"), ("no-callback", "callbacks.0.target")]
)
def test_a_mistake_names_its_key(runs, name, cause):
    assert runs[name].status == 2 and cause in runs[name].error
