"""Every benchmark runs to its end at a tiny size, on made-up data. Its figures are not judged."""

import json
import re
import subprocess
import sys

import pytest
import trimesh
import yaml
from support import text
from support.images import write_folder
from support.launch import ROOT, environment, finish

BENCHMARKS = ROOT / "benchmarks"
# Each script's arguments, and a pattern for the last of its figures.
TINY = {
    "activations": ("--models tiny --rounds 1 --eager", r"eager, half +holds +\d"),
    "checkpointing": ("--layers 1 --width 8 --rounds 1", r"load: dstrain takes \d"),
    "depthwise": ("8,14x14,13x13 --batch 2 --repeats 1", r"\| 8,14x14,13x13 \| \d"),
    "gpu_check": ("headline --tiny --output report.md", r"The report is in"),
    "inpainting": ("--size 64 --depth 1 --rounds 1 --repeats 1", r"\| sampling \| \d"),
    "language_model": (
        "--cases chat --model ./llama --against flattened --batch 2 --words 3 --length 64 --updates 1 --rounds 1",
        r"flattened +[\d,]+ tokens/s",
    ),
    "loading": ("--cases packed --rounds 1 --seconds 0.001", r"packed +\d"),
    "million_files": ("--files 128 --workers 1 --rounds 1", r"list: [\d.]+ s from"),
    "planning": ("prediction --models tiny --stages 0 --ranks 1", r"measured \d"),
    "registration": ("--batch 2 --repeats 1 --peers straightforward", r"\| straightforward \| \d"),
    "registration_accuracy": ("meshes --recipe omnet.yaml --pairs 1", r"\| held-out \| ICP on \d+ points \| \d"),
    "self_supervised": (
        "--root images --bank_rows 100 --negatives 8 --features 1000 --iterations 1 --rounds 1",
        r"clustering 1,000 features: \d",
    ),
    "self_supervised_knn": ("moco_v2 --configs .", r"moco_v2 +[\d.]+%"),
    "supernet": ("--config demo/bignas --subnets 2 --calibration 128 --validation 64 --repeats 1", r"ratio \d"),
    "tenfold": ("pack --usual_only", r"\| pack \|.* GiB"),
    "throughput": ("--cases tiny --rounds 1", r"deepspeed\+tuned +[\d.]+ images/s"),
    "time_to_accuracy": (
        "images --recipe finetune.yaml --seeds 0 --epochs 1 --contenders recipe-direct peer",
        r"peer: median \d",
    ),
}
STARTED_ELSEWHERE = {"kill_storm": "test_processes.py", "lm_peer": "gpu_check.py", "peer": "throughput.py"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The files that the arguments name."""
    folder = tmp_path_factory.mktemp("benchmarks")
    text.publish(text.stock("llama", text.LLAMA), folder / "llama")
    for split in ("train", "val", "test"):
        write_folder(folder / "images" / split, "jpg")
    (folder / "meshes").mkdir()
    for number in range(1, 4):
        trimesh.creation.box((1, 0.6, 0.1 * number)).export(folder / f"meshes/{number}.obj")
    finetune = yaml.safe_load((ROOT / "model_configs/classification/resnet18_finetune.yaml").read_text())
    finetune["model"] = {"target": "timm:test_resnet"}
    finetune["dataloader"]["global_batch_size"] = 3
    finetune["solver"]["optimizer"]["params"]["lr"] = 0.004  # PyYAML reads 4e-3 as text
    few_pairs = {split: {"params": {"pairs_per_shape": 16}} for split in ("train", "val")}
    short = {"solver": {"max_iterations": 1, "scheduler": {"params": {"warmup_iterations": 0}}}}
    recipes = {
        "finetune": finetune,
        "omnet": {"base": "registration/omnet_small", "dataloader": few_pairs} | short,
        "moco_v2": {"base": "demo/moco"} | short,
    }
    for name, recipe in recipes.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(recipe))
    return folder


@pytest.fixture(scope="module")
def python(folder):
    """A function from a Python command's arguments to its status and output."""
    command = [sys.executable, "-u", "-m", "support.warm_python"]
    variables = environment({"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen(command, cwd=folder, env=variables, start_new_session=True, **pipes)

    def run(*arguments):
        print(json.dumps(arguments), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    yield run
    finish(process)


@pytest.mark.parametrize("name", TINY)
def test_a_benchmark_prints_its_figures(python, name):
    arguments, figure = TINY[name]
    status, output = python(str(BENCHMARKS / f"{name}.py"), *arguments.split())
    assert status == 0 and re.search(figure, output), output


def test_every_file_is_started_or_is_imported_by_a_benchmark():
    sources = {file.stem: file.read_text() for file in BENCHMARKS.rglob("*.py")}
    imported = set(re.findall(r"^from (\w+) import", "".join(sources.values()), re.MULTILINE))
    scripts = {name for name, source in sources.items() if "__main__" in source or name not in imported}
    assert scripts == TINY.keys() | STARTED_ELSEWHERE.keys(), "Give the new benchmark a tiny form in TINY."
