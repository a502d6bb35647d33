"""Includes, JSON configs, and configs at a URL, on a server of the test's own."""

import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from support.request import read_request

from dstrain.config.loading import finish_config, load_config
from dstrain.config.yaml_text import parse_yaml
from dstrain.errors import UserError

SMALLEST = "model: convnet\ndataloader: {global_batch_size: 8}\n"


@pytest.fixture
def write(tmp_path):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())
        return tmp_path / next(iter(files))

    return write


@pytest.fixture
def server(tmp_path, monkeypatch):
    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            running.logins.append(self.headers["Authorization"])

        def log_error(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as running:
        running.logins, running.url = [], f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.shutdown()


PIECES = {
    "my été/Main.YAML": "\ufeff"
    + SMALLEST.replace("\n", "\r\n\r\n")
    + "seed: !include sub/a.yaml//numbers.1\n"
    + "solver:\n  <<: !include sub/a.yaml//solver\n  max_epochs: 3\n"
    + "deepspeed: !include sub/ds.JSON\n",
    "my été/sub/a.yaml": "numbers: [4, 5]\nsolver: {max_epochs: 9, optimizer: !include b.yml}",
    "my été/sub/b.yml": "\ufefftarget: sgd\r\nparams: {lr: 1e-2}\r\n",
    "my été/sub/ds.JSON": '{\n\t"zero_optimization":{"stage":2}\n}',
}
WHOLE = SMALLEST + (
    "seed: 5\nsolver: {max_epochs: 3, optimizer: {target: sgd, params: {lr: 0.01}}}\n"
    "deepspeed: {zero_optimization: {stage: 2}}"
)


def test_includes_give_what_one_clean_file_does_on_a_disk_and_at_a_url(write, server):
    whole = load_config(write({"whole.yaml": WHOLE}))
    assert load_config(write(PIECES)) == whole
    flags, config = read_request([f"{server.url}/my été/Main.YAML?raw=1"])
    assert (flags.name, config) == ("Main", whole)
    assert type(config.solver.optimizer.target) is type(next(iter(config.solver.optimizer.params))) is str


def test_an_override_of_an_included_part_spares_its_twin(write):
    main = write({"a.yaml": SMALLEST + "task: {params: {x: !include b.yaml, y: !include b.yaml}}", "b.yaml": "[1]"})
    assert load_config(main, [("task.params.x.0", 2)]).task.params == {"x": [2], "y": [1]}


def chain(text, length):
    return {f"{n}.yaml": text.format(f"!include {n + 1}.yaml") for n in range(length)} | {f"{length}.yaml": "1"}


@pytest.mark.parametrize(
    ("files", "told"),
    [
        ({"a.yaml": "x: !include b.yaml", "b.yaml": "\ny: !include a.yaml"}, "b.yaml, line 2: the files include each"),
        ({"a.yaml": "\n\nx: !include absent.yaml"}, "a.yaml, line 3: Cannot read .*absent.yaml"),
        ({"a.yaml": "x: !include b.yaml//y.2", "b.yaml": "y: [0, 1]"}, "a.yaml, line 1: .*b.yaml has no y.2"),
        ({"a.yaml": "x: !include b.yaml", "b.yaml": "y: 1\ny: 2"}, "b.yaml, line 2: the key 'y' already stands"),
        ({"a.json": '{"seed": 1,\n"seed": 2}'}, "a.json, line 2: the key 'seed' already stands"),
        (chain("[{0}, {0}, {0}]", 20), r"\d.yaml, line 1: more than 200,000 values"),
        (chain("[[[[{}]]]]", 20), r"\d.yaml, line 1: nested deeper than 64"),
        ({f"{n}.yaml": f"base: {n + 1}.yaml" for n in range(70)}, "0.yaml is made of more than 64 files"),
        ({"a.yaml": " " * 5_000_000}, "larger than the 4 MiB"),
        ({"a.py": "raise SystemExit"}, "a config is YAML, and is never run"),
    ],
)
def test_a_fault_in_a_file_is_told_with_its_place(write, files, told):
    with pytest.raises(UserError, match=told):
        load_config(write(files))


def test_a_url_may_use_built_ins_recipes_and_files_beside_it(write, server):
    write({"a.yaml": "base: [demo/classification, b.yaml]\ndeepspeed: ds.json", "ds.json": '{"train_batch_size": 64}'})
    write({"b.yaml": "model: {target: 'timm:resnet18.a1_in1k', params: {pretrained: true}}"})
    config = load_config(f"{server.url}/a.yaml", [("task", "my_project.Task")])
    assert (config.model.params, config.deepspeed) == ({"pretrained": True}, {"train_batch_size": 64})
    assert (config.task.target, config.dataloader.train.target) == ("my_project.Task", "digits")


@pytest.mark.parametrize(
    "text",
    [
        "task: my_project.Task",
        "model: {target: 'my_project:Net'}",
        "model: 'hf:someone/model'",
        "model: 'timm:hf-hub:someone/model'",
        "model: {target: 'timm:resnet18', params: {checkpoint_path: a.pth}}",
        "dataloader: {val: my_project.Set}",
        "dataloader: {train: {target: image_folder, params: {root: 's3://bucket/images'}}}",
        "solver: {optimizer: my_project.Sgd}",
        "solver: {parts: {critic: {scheduler: my_project.Schedule}}}",
        "solver: {optimizer: {target: !include name.yaml}}",
        "base: base.yaml",
        "deepspeed: {csv_monitor: {enabled: true}}",
    ],
)
def test_a_url_needs_trust_for_anything_else(write, server, text):
    write({"name.yaml": "my_project.Sgd", "base.yaml": "task: my_project.Task", "small.yaml": SMALLEST})
    write({"own.yaml": text, "a.yaml": "base: [small.yaml, own.yaml]"})
    through_a_local_file = str(write({"local.yaml": f"base: {server.url}/a.yaml"}))
    for source in (f"{server.url}/a.yaml", through_a_local_file):
        with pytest.raises(UserError, match=r"is not trusted, .* --trust_config"):
            read_request([source])
    assert read_request([f"{server.url}/a.yaml", "--trust_config"])[1].dataloader.global_batch_size == 8


def test_a_url_gives_no_params_to_a_target_that_is_not_built_in(write, server):
    write({"a.yaml": "model: {params: {width: 1}}"})
    with pytest.raises(UserError, match=r"gives params to my_project\.Net"):
        load_config(write({"local.yaml": f"base: {server.url}/a.yaml\nmodel: {{target: my_project.Net}}"}))


def test_a_saved_config_at_a_url_is_not_trusted_either():
    for text in ("task: my_project.Task", "deepspeed: local.json"):
        with pytest.raises(UserError, match="is not trusted"):
            finish_config(parse_yaml(SMALLEST + text, origin := "http://127.0.0.1/run/configs/config.yaml"), [], origin)


def test_a_url_never_reads_a_local_file(write, server):
    local = write({"local.yaml": "3"})
    write({"a.yaml": f"{SMALLEST}seed: !include {local}", "b.yaml": f"{SMALLEST}seed: !include file://{local}"})
    with pytest.raises(UserError, match="Cannot fetch"):
        load_config(f"{server.url}/a.yaml", trusted=True)
    with pytest.raises(UserError, match="only to files on its own server"):
        load_config(f"{server.url}/b.yaml", trusted=True)


@pytest.mark.parametrize(
    ("name", "told"),
    [("absent.yaml", "not found"), ("page.yaml", "a web page"), ("bad.yaml", "line 1"), ("typo.yaml", "unknown key")],
)
def test_a_login_is_sent_and_never_shown(write, server, name, told):
    write({"page.yaml": "<!DOCTYPE html>", "bad.yaml": "a: b: c", "typo.yaml": SMALLEST + "sed: 1"})
    with pytest.raises(UserError, match=told) as error:
        load_config(f"{server.url.replace('//', '//ann:hunter2@')}/{name}?token=hunter2")
    assert "hunter2" not in str(error.value)
    assert server.logins == ["Basic YW5uOmh1bnRlcjI="]
