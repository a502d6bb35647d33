"""What comes with dstrain: recipes, DeepSpeed configs, the wheel, and the generated parts of the manual."""

import runpy
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
import torch
from support.launch import ROOT
from support.request import read_request

from dstrain.cli import recipes as recipes_command
from dstrain.cli.main import COMMANDS
from dstrain.config.bundled import recipes
from dstrain.config.files import ConfigFiles
from dstrain.config.loading import load_config, read_tree
from dstrain.config.schema import Config
from dstrain.distributed.parallel_dims import ParallelDims
from dstrain.engine.doctor import EXTRAS
from dstrain.engine.layout import resolve_layout
from dstrain.errors import UserError
from dstrain.solver.batches import require_trainable
from dstrain.solver.task_and_data import resolve_targets

MODEL_CONFIGS = sorted(path for path in (ROOT / "model_configs").rglob("*") if path.is_file())
DS_CONFIGS = sorted((ROOT / "ds_configs").iterdir())
CPU = torch.device("cpu")


def bases_of(path):
    with ConfigFiles().opened(str(path), "inherit from") as own:
        bases = own.get("base", [])
    return [(path.parent / base).resolve() for base in ([bases] if isinstance(bases, str) else bases)]


@pytest.mark.parametrize("path", MODEL_CONFIGS, ids=lambda path: str(path.relative_to(ROOT / "model_configs")))
def test_each_file_is_a_whole_recipe_or_the_base_of_one(path):
    if path not in recipes().values():
        assert read_tree(str(path)).keys() <= Config.model_fields.keys()
        assert any(path in bases_of(recipe) for recipe in MODEL_CONFIGS)
        return
    config = load_config(path, [("solver.precision", "fp32")])  # whatever this machine has
    require_trainable(resolve_layout(config, CPU, ParallelDims())[0], ParallelDims())
    assert set(resolve_targets(config, pretrained=False)) >= {"train", "task", "model"}


@pytest.mark.parametrize("path", DS_CONFIGS, ids=lambda path: path.stem)
def test_each_deepspeed_config_is_what_its_name_says(path):
    stage, _, offload = path.stem.removeprefix("zero").partition("_")
    layout = resolve_layout(load_config("demo", [("deepspeed", path.stem)]), CPU, ParallelDims())[1]
    devices = {section["device"] for key, section in layout.zero.items() if key.startswith("offload_")}
    assert (layout.stage, devices) == (int(stage), {"": set(), "offload": {"cpu"}, "nvme": {"nvme"}}[offload])


@pytest.mark.parametrize(
    "words",
    [
        "demo",
        "demo/classification",
        "--config_file demo/classification",
        "--config_file model_configs/demo/classification.yaml",
        "configs/ignored.py --model_type CLASSIFICATION",
    ],
)
def test_a_recipe_is_found_by_name_from_anywhere(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags, config = read_request(words.split())
    assert (flags.name, config) == ("classification", load_config(ROOT / "model_configs/demo/classification.yaml"))


def test_a_recipe_can_be_a_base_or_be_printed(tmp_path, capsys):
    recipes_command.main(["resnet50_imagenet"])
    (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    (tmp_path / "child.yaml").write_text("base: classification/resnet50_imagenet")
    whole = load_config(ROOT / "model_configs/classification/resnet50_imagenet.yaml")
    assert load_config(tmp_path / "printed.yaml") == load_config(tmp_path / "child.yaml") == whole
    with pytest.raises(UserError, match="Did you mean 'resnet50_imagenet'"):
        load_config("resnet50_imagnet")


def test_the_wheel_holds_the_code_and_every_config_inside_one_package(tmp_path):
    for name in ("dstrain", "model_configs", "ds_configs"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    expected = {str(path.relative_to(ROOT)) for path in (ROOT / "dstrain").rglob("*.py")}
    expected |= {f"dstrain/{path.relative_to(ROOT)}" for path in MODEL_CONFIGS + DS_CONFIGS}
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_doctor_knows_every_extra():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert EXTRAS.keys() == extras.keys() - {"bench", "dev"}


def test_help_imports_nothing_slow():
    script = f"""
import contextlib, importlib, sys
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        importlib.import_module(f"dstrain.cli.{{command}}").main(["--help"])
sys.exit(", ".join({{"torch", "numpy", "pydantic", "fsspec", "rich"}} & sys.modules.keys()) or 0)"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage: dstrain") == len(COMMANDS)


def test_the_generated_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "Run: python docs/generate.py"
