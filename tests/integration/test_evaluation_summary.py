"""What --evaluate writes into a summary."""

import json

import pytest
from support.launch import VAL, Case, config, run_cases
from support.text import LLAMA, chat, publish, stock, write_lines


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    own = config(dataloader__val=VAL, solver__max_iterations=1)
    other = config(dataloader__val=VAL | {"params": {"size": 9, "seed": 2}})
    chats = write_lines(folder / "chats.jsonl", [chat("a", "b"), chat("a", "b" * 90)])
    text = config(
        task={"target": "lm", "params": {"sample_tokens": 0}},
        model={"target": f"hf:{publish(stock('llama', LLAMA), folder / 'base')}"},
        dataloader__train=None,
        dataloader__val={"target": "text", "params": {"files": chats, "cache_dir": str(folder / "cache")}},
    )
    cases = {
        "run": Case(own),
        "own": Case(own, ["--evaluate"], folder="run"),
        "other": Case(other, ["--evaluate"], folder="run"),
        "again": Case(other, ["--evaluate"], folder="run"),
        "text": Case(text, ["--evaluate"]),
    }
    found = run_cases(folder, 1, cases)
    assert not any(run.status for run in found.values()), json.dumps({name: run.error for name, run in found.items()})
    return found


def test_figures_on_other_data_are_kept_apart_from_the_runs_own(runs):
    summary = runs["run"].summary
    assert summary["metrics"]["count"] == 21 and summary["metrics"]["loss"] == runs["run"].rows("val")[-1]["loss"]
    (other,) = summary["other_data"]
    assert other["val"]["params"] == {"size": 9, "seed": 2} and other["metrics"]["count"] == 9
    assert summary["last_evaluate"] == other["metrics"]


def test_an_evaluation_records_what_was_cut_from_its_text(runs):
    assert runs["text"].summary["text"]["val"]["truncated"] == 1
