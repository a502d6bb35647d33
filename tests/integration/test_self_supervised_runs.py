"""Pre-training through the launcher: on every stage, across stops, and on into classification."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support.images import write_folder
from support.launch import ROOT, STAGES, Case, distance, run_cases
from support.self_supervised import AUGMENT, IMAGES, METHODS, Maps, built, saved_state, settings, train_plainly

from dstrain.data.images.folder import ImageFolder
from dstrain.data.images.synthetic import SyntheticImages
from dstrain.inference.prediction import predict

RESUME = ["--auto_resume", "--log_frequency", 1]
VAL = {"target": "synthetic_images", "params": IMAGES | {"count": 13, "split": "val"}}
CONVNET = {"target": "convnet", "params": {"widths": [4, 6]}}
HALF = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}
SYNCHRONISED = ["npid", "simclr", "odc"]
STOPS = {"deepcluster": ["update 2", "clustering 2"], "odc": ["clustering 1", "update 2"]}


def noisy(method):
    return settings(method, "zero2", noisy=True, dataloader__micro_batch_size=4)


def interrupted(name, method, tree, flags=RESUME):
    stops = STOPS.get(method, ["update 2"])
    return {f"{name}-{when.split()[0]}": Case(tree, flags, {"STOP": when}, name) for when in stops} | {
        name: Case(tree, flags)
    }


def on_two_ranks():
    cases = {}
    for method in METHODS:
        for stage in STAGES:
            # ODC's neck has a BatchNorm, which sees one micro-batch of each rank.
            changes = {"dataloader__micro_batch_size": 2 if stage == "zero2" and method != "odc" else 4}
            changes |= {"solver__save_iterations": 2 if stage == "zero3" else 9}
            cases[f"{method}-{stage}"] = Case(settings(method, stage, **changes), RESUME)
        demo = {"base": str(ROOT / f"model_configs/demo/{method}.yaml"), "deepspeed": "zero3"}
        shorter = ["solver.max_epochs=null", "solver.max_iterations=2", "dataloader.val=null"]
        cases[f"{method}-demo"] = Case(demo, [*shorter, "dataloader.eval_batch_size=1024"])
    cases |= {f"{method}-norms-split": Case(settings(method, "zero1", model=CONVNET)) for method in SYNCHRONISED}
    judged = cases["npid-zero3"].config
    judged["dataloader"]["val"], judged["solver"]["eval_epochs"] = VAL, 2
    cases["extract"] = Case(judged, ["--phase", "extract"], folder="npid-zero3")
    return cases | interrupted("two-ranks", "deepcluster", cases["deepcluster-zero1"].config)


def on_one_rank(folder):
    cases = {}
    for method in METHODS:
        cases[method] = Case(settings(method, dataloader__val=VAL if method == "npid" else None), RESUME)
        for kept in ("checkpoint/step_2", "configs", "logs"):  # as a kill after the second update leaves them
            shutil.copytree(folder / f"{method}-zero3" / kept, folder / f"{method}-moved" / kept)
        cases[f"{method}-moved"] = Case(settings(method, "zero1"), RESUME)
        cases[f"{method}-unbroken"] = Case(noisy(method), RESUME)
        cases |= interrupted(f"{method}-resumed", method, noisy(method))
    cases |= {f"{method}-norms": Case(settings(method, model=CONVNET)) for method in SYNCHRONISED}
    cases["extract-again"] = Case(cases["npid"].config, ["--phase", "extract"], folder="npid-zero3")
    probe = settings("linear_probe", "zero3", noisy=True, dataloader__val=VAL)
    cases["probe"] = Case(probe, ["--load_path", folder / "moco-unbroken/model.safetensors"])
    for method in ("moco", "odc"):
        cases[f"{method}-half"] = Case(settings(method, HALF, noisy=True, solver__precision="auto"))
    start = ["--load_path", folder / "moco/model.safetensors", "task.params.momentum=1"]
    cases["loaded"] = Case(settings("moco"), start)
    pictures = write_folder(folder / "pictures")
    (pictures / "bee/broken.png").write_bytes(b"no picture")
    labelled = {"target": "image_folder", "params": {"root": str(write_folder(folder / "labelled")), "size": 8}}
    unlabelled = {"target": "images", "params": {"root": str(pictures), "size": 8, "augment": AUGMENT}}
    common = {"model": CONVNET, "dataloader__global_batch_size": 4, "dataloader__val": labelled}
    cases["unlabelled"] = Case(
        settings("deepcluster", **common, dataloader__train=unlabelled, solver__precise_bn_samples=4),
        ["dataloader.max_unreadable_share=0.5"],
    )
    cases["too-few"] = Case(cases["unlabelled"].config, ["--phase", "extract"], folder="unlabelled")
    for task in ("classification", "linear_probe"):
        cases[task] = Case(settings(task, **common, dataloader__train=labelled), ["--load_path", folder / "unlabelled"])
    return cases


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("self_supervised")
    found = run_cases(folder, 2, on_two_ranks(), seconds=240)
    return found | run_cases(folder, 1, on_one_rank(folder), seconds=240)


@pytest.mark.parametrize("method", ["moco", "simclr", "npid"])
def test_a_contrastive_run_learns_what_a_plain_loop_does(runs, method):
    expected, losses = train_plainly(method)
    state = saved_state(runs[method])
    assert distance({name: state[name] for name in expected}, expected) < 1e-5
    for run in (runs[method], runs[f"{method}-zero2"]):
        assert [row["loss"] for row in run.rows("train")] == pytest.approx(losses, abs=1e-5)


@pytest.mark.parametrize("other", [*STAGES, "moved"])
@pytest.mark.parametrize("method", METHODS)
def test_every_layout_gives_the_one_rank_state(runs, method, other):
    run, start = runs[f"{method}-{other}"], built(settings(method)).task.model.state_dict()
    assert distance(saved_state(run), saved_state(runs[method])) < 1e-5
    assert distance(run.weights(), start) > 1e-3
    assert other != "moved" or "step_2" in run.output


@pytest.mark.parametrize("method", SYNCHRONISED)
def test_a_backbone_with_batch_norms_learns_alike_on_two_ranks(runs, method):
    assert distance(runs[f"{method}-norms-split"].weights(), runs[f"{method}-norms"].weights()) < 1e-4


def test_features_are_not_written_with_too_many_left_out(runs):
    assert runs["too-few"].status == 2 and "1 of 13 samples are unreadable" in runs["too-few"].error


@pytest.mark.parametrize(
    ("name", "unbroken"), [*((f"{m}-resumed", f"{m}-unbroken") for m in METHODS), ("two-ranks", "deepcluster-zero1")]
)
def test_a_stopped_run_ends_bit_for_bit(runs, name, unbroken):
    assert runs[f"{name}-update"].status == 143
    assert f"step_{3 if 'deepcluster' in unbroken else 2}" in runs[name].output
    assert distance(saved_state(runs[name]), saved_state(runs[unbroken])) == 0


def test_signals_did_come_in_the_middle_of_a_clustering(runs):
    for name in ("deepcluster-resumed", "two-ranks"):
        stopped = runs[f"{name}-clustering"]
        assert stopped.status == 143 and "step_2" in stopped.output and "Clustered" not in stopped.output
        assert "Clustered for epoch 2" in runs[name].output
    assert runs["odc-resumed-clustering"].status == 143 and "step 1/" not in runs["odc-resumed-clustering"].output


@pytest.mark.parametrize(
    ("method", "names"), [("moco", ["queue", "key.neck.0.weight"]), ("odc", ["bank", "centroids"])]
)
def test_the_state_stays_fp32_under_half_precision_weights(runs, method, names):
    state = saved_state(runs[f"{method}-half"])
    for tensor in (state[name] for name in names):
        assert tensor.dtype == torch.float32 and not tensor.equal(tensor.bfloat16().float())


def test_the_key_encoder_starts_from_loaded_weights(runs):
    state, loaded = saved_state(runs["loaded"]), runs["moco"].weights()
    assert distance({name: state[f"key.model.{name}"] for name in loaded}, loaded) < 1e-7


@pytest.mark.parametrize("method", METHODS)
def test_the_demos_run_on_stage_3(runs, method):
    assert runs[f"{method}-demo"].summary["step"] == 2
    assert not any(name.startswith("head") for name in runs[f"{method}-demo"].weights())


def features_of(model, weights, images):
    model.load_state_dict(weights)
    with torch.no_grad():
        output = model.eval()(torch.stack([images[index][0] for index in range(len(images))]))
    return output.mean((2, 3)) if output.ndim == 4 else output


def voted(cosines, labels, neighbours=20):
    closest, rows = cosines.topk(neighbours)
    return (F.one_hot(labels[rows]) * (closest / 0.07).exp()[..., None]).sum(1).argmax(1)


def test_extracted_features_and_knn_accuracy_are_those_of_the_weights(runs):
    run, found = runs["extract"], {}
    for split, images in [("train", SyntheticImages(**IMAGES)), ("val", SyntheticImages(**VAL["params"]))]:
        found[split] = file = load_file(run.folder / f"features/{split}.safetensors")
        torch.testing.assert_close(file["features"], features_of(Maps(), run.weights(), images))
        assert (file["labels"].tolist(), file["indices"].tolist()) == (images.labels.tolist(), [*range(len(images))])
        assert len((run.folder / f"features/{split}.txt").read_text().splitlines()) == len(images)
    train, val = (F.normalize(found[split]["features"]) for split in ("train", "val"))
    hits = voted(val @ train.T, found["train"]["labels"]) == found["val"]["labels"]
    for metrics in (run.summary["metrics"], runs["npid"].summary["metrics"]):
        assert (metrics["count"], metrics["knn_top1"]) == (13, pytest.approx(hits.double().mean().item()))
    assert runs["extract-again"].status == 2 and "exists already" in runs["extract-again"].error


def test_an_unlabelled_folder_trains_and_its_validation_images_judge_each_other(runs, tmp_path):
    run = runs["unlabelled"]
    root = run.folder.parent / "labelled"
    images, backbone = ImageFolder(root=root, size=8), built(settings("npid", model=CONVNET)).task.model
    features, labels = features_of(backbone, run.weights(), images), torch.from_numpy(images.labels).long()
    cosines = (F.normalize(features) @ F.normalize(features).T).fill_diagonal_(-2)
    assert run.summary["metrics"]["knn_top1"] == pytest.approx((voted(cosines, labels, 11) == labels).double().mean())
    assert (saved_state(run)["labels"] < 0).nonzero().tolist() == [[8]]
    lines = [json.loads(line) for line in predict(str(run.folder), None, [str(root)], tmp_path, {})]
    assert [line["file"] for line in lines] == [images.name(index) for index in range(12)]
    torch.testing.assert_close(torch.tensor([line["features"] for line in lines]), features)


@pytest.mark.parametrize(
    ("probe", "source", "head"), [("probe", "moco-unbroken", "linear_probe"), ("linear_probe", "unlabelled", "head")]
)
def test_a_linear_probe_changes_only_its_own_layer(runs, probe, source, head):
    weights, backbone = runs[probe].weights(), runs[source].weights()
    assert weights.keys() - backbone.keys() == {f"{head}.weight", f"{head}.bias"}
    assert distance({name: weights[name] for name in backbone}, backbone) == 0
    assert saved_state(runs[probe])[f"optimizer/momentum_buffer/model.{head}.weight"].any()


def test_the_backbone_loads_into_classification(runs):
    assert f"Loaded {len(runs['unlabelled'].weights())} tensors" in runs["classification"].output
    assert runs["classification"].summary["metrics"]["count"] == 12


@pytest.mark.gpu
def test_each_method_resumes_bit_for_bit_on_a_gpu(tmp_path):
    cases, flags = {}, [*RESUME, "solver.deterministic=true", "solver.precision=auto"]
    for method in METHODS:
        tree = noisy(method)
        tree["dataloader"]["val"] = VAL
        cases[f"{method}-unbroken"] = Case(tree, flags)
        cases |= interrupted(method, method, tree, flags)
    runs = run_cases(tmp_path, 1, cases, gpu=True)
    for method in METHODS:
        assert runs[f"{method}-update"].status == 143
        assert distance(saved_state(runs[method]), saved_state(runs[f"{method}-unbroken"])) == 0
