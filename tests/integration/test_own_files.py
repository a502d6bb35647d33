"""A run replaces and removes no file that it did not make."""

import json
import signal

import pytest
from support import zoo
from support.launch import config

import dstrain
from dstrain.checkpoint.ledger import LEDGER
from dstrain.errors import UserError

MINE = b'{"mine": true}'


class Exporting(zoo.Troubled):
    def output_files(self):
        return ["config.json", "extra/*.txt"]

    def after_training(self):
        for name in ("config.json", "extra/a.txt", "undeclared.txt"):
            (self.solver.output / name).replace(b"the run's")
        (self.solver.output / "notes.txt").remove()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setattr("dstrain.solver.callbacks.logging.draw_curves", lambda rows, path: path.write_bytes(b"curves"))
    return tmp_path / "run"


def train(folder, steps=2, task=Exporting, **changes):
    settings = config(solver__max_iterations=steps, dataloader__num_workers=0, **changes)
    return dstrain.train(settings, task=task, output=folder.parent, name=folder.name, auto_resume=True)


def put(folder, name):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(MINE)
    return folder / name


def visible_files(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    "name",
    [
        *("config.json", "extra/b.txt", "extra", "summary.json", "logs/log.txt", "logs", ".lock"),
        *("curves.png", "images/samples_step_2.png"),
        *("configs/environment.json", "configs/plan.json", "configs/classes.json", "configs/inputs.json"),
    ],
)
def test_a_file_in_the_way_is_refused_before_anything_is_written(folder, name):
    file = put(folder, name)
    before = visible_files(folder)
    with pytest.raises(UserError, match=name):
        train(folder)
    assert visible_files(folder) == before
    assert file.read_bytes() == MINE


def test_a_run_replaces_its_own_files_and_keeps_all_others(folder):
    others = [put(folder, name) for name in ("notes.txt", "logs/mine.txt", "checkpoint/download.partial")]
    train(folder, 2, solver__save_iterations=1)
    others.append(put(folder, "checkpoint/step_2/merged.safetensors"))
    assert train(folder, 5, solver__save_iterations=1, solver__keep_checkpoints=1).summary["step"] == 5
    assert [file.read_bytes() for file in others] == [MINE] * 4
    assert sorted(path.name for path in folder.glob("checkpoint/step_*")) == ["step_2", "step_5"]


def test_an_undeclared_file_is_kept_too_and_the_training_is_not_lost(folder):
    file = put(folder, "undeclared.txt")
    with pytest.raises(UserError, match=r"undeclared\.txt.*--auto_resume"):
        train(folder)
    assert file.read_bytes() == MINE
    file.unlink()
    assert train(folder).summary["status"] == "finished"
    assert (folder / "logs/log.txt").read_text().count("step 2/2") == 1


@pytest.mark.parametrize("has_ledger", [True, False])
def test_a_file_that_came_while_the_run_was_stopped_is_refused(folder, has_ledger, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Exporting, "after_update", lambda *_: signal.raise_signal(signal.SIGINT))
        train(folder, 3)
    if not has_ledger:
        (folder / LEDGER).unlink()
    file = put(folder, "config.json")
    with pytest.raises(UserError, match=r"would overwrite config\.json"):
        train(folder, 3)
    file.unlink()
    assert train(folder, 3).summary["step"] == 3


def test_a_finished_run_without_a_ledger_goes_on(folder):
    train(folder)
    (folder / LEDGER).unlink()
    assert train(folder, 3).summary["step"] == 3
    assert "config.json" in json.loads((folder / LEDGER).read_text())
