"""What `dstrain inspect` prints."""

import json

import yaml
from support import text
from support.launch import ROOT, config
from support.text import chat

from dstrain.cli import inspect


def test_inspect_shows_what_is_learned(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("dstrain.report.console.start_logging", lambda quiet: None)
    monkeypatch.setattr("dstrain.report.console.LOGGER.handlers", [])  # an earlier test may have left some
    monkeypatch.setattr(inspect, "add_cwd_to_path", lambda: None)

    def printed(file, *arguments):
        inspect.main([str(file), *arguments])
        return capsys.readouterr().out.replace(text.END, "$").splitlines()

    records = [chat("q", "a", "r", "b"), {"text": "sea"}, chat("q", "a" * 20), {"prompt": "p", "completion": "c"}]
    tree = yaml.safe_load((ROOT / "model_configs/demo/lm.yaml").read_text())
    tree["task"]["params"]["chat_template"] = text.TEMPLATE
    source = {"files": text.write_lines(tmp_path / "a.jsonl", records), "length": 20}
    tree["dataloader"]["train"] = {"target": "text", "params": source}
    (file := tmp_path / "a.yaml").write_text(yaml.safe_dump(tree))
    assert list(map(json.loads, printed(file, "--json"))) == [
        {"text": "u:q$\na:a$\nu:r$\na:b$\n", "learned": ["a$", "b$"]},
        {"text": "sea$", "learned": ["ea$"]},
        {"text": "u:q$\na:" + "a" * 14, "learned": ["a" * 14], "lost_tokens": 7},
        {"text": "pc$", "learned": ["c$"]},
    ]
    assert printed(file, "--count", "1")[1:] == [r"  'u:q$\na:⟦a$⟧\nu:r$\na:⟦b$⟧\n'"]
    assert printed(file, "--json", "dataloader.train.params.part=[0.9,1]") == ['{"text": "pc$", "learned": ["c$"]}']

    file.write_text(yaml.safe_dump(config(dataloader__train={"target": "digits"}, model={"target": "convnet"})))
    first, second = map(json.loads, printed(file, "--json", "--count", "2"))
    assert first["name"] != second["name"] and any("float32 [1, 8, 8]" in field for field in first["fields"].values())
