"""The parts of self-supervised training, each against its plain form."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.launch import ROOT, distance
from support.self_supervised import METHODS, built, info_nce, nt_xent, settings, updates
from torch import nn

from dstrain.config.loading import load_config
from dstrain.distributed.parallel_dims import ParallelDims
from dstrain.errors import UserError
from dstrain.models.convnet import ConvNet
from dstrain.models.replknet import RepLKNet
from dstrain.solver.task_and_data import resolve_targets
from dstrain.tasks import Step
from dstrain.tasks.self_supervised import backbone, clustering, losses
from dstrain.tasks.self_supervised.deepcluster import equally_frequent
from dstrain.tasks.self_supervised.knn import KnnSettings, Voters, places
from dstrain.tasks.self_supervised.linear_probe import LinearProbe
from dstrain.tasks.self_supervised.memory import write_rows
from dstrain.tasks.self_supervised.odc import refill_small_clusters
from dstrain.tensors import parameters_on_meta

ALONE = SimpleNamespace(
    device=torch.device("cpu"), dims=ParallelDims(), sync_bn=False, infer=lambda work: torch.no_grad()(work)()
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rows(count, width=6):
    return F.normalize(torch.randn(count, width))


def assert_same_with_gradient(found, expected, leaf):
    torch.testing.assert_close(found, expected)
    weights = torch.rand(found.shape)
    gradients = [torch.autograd.grad((loss * weights).sum(), leaf)[0] for loss in (found, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("size", [30, 40_000], ids=["one product", "streamed"])
def test_the_bank_loss(size, monkeypatch):
    monkeypatch.setattr(losses, "_CACHED_VALUES", 6 * 7)
    queries, bank, indices = rows(4).requires_grad_(), rows(size), torch.tensor([3, 0, 29, 3])
    negatives = torch.randint(size, (4, 23))
    expected = [info_nce(queries[n], bank[indices[n]], bank[negatives[n]], 0.07) for n in range(4)]
    with torch.autocast("cpu"):
        found = losses.bank_loss(queries, indices, negatives, bank, 0.07)
    assert_same_with_gradient(found, torch.stack(expected), queries)


def test_the_queue_loss_and_the_pair_loss():
    queries, keys, queue = rows(4).requires_grad_(), rows(4), rows(9)
    expected = torch.stack([info_nce(q, k, queue, 0.2) for q, k in zip(queries, keys, strict=True)])
    assert_same_with_gradient(losses.queue_loss(queries, keys, queue, 0.2), expected, queries)
    pairs = rows(10).requires_grad_()
    assert_same_with_gradient(losses.pair_loss(pairs, 0.1).mean(), nt_xent(pairs[::2], pairs[1::2], 0.1), pairs)


def test_accumulating_simclr_keeps_all_negatives_the_dropout_and_the_statistics():
    data = built(settings("simclr", noisy=True))
    task, plain, (batches,) = data.task, copy.deepcopy(data.task), updates(data, 1, micro=2)
    torch.manual_seed(1)
    views = torch.cat([plain.model(batch.images).mean((2, 3)).view(2, 2, -1) for batch in batches], dim=1)
    nt_xent(*F.normalize(plain.neck(views.flatten(0, 1))).chunk(2), 0.5).backward()
    torch.manual_seed(1)
    task.solver, kept = ALONE, {}
    task.before_update(batches, Step(0, 0, 0, kept=kept))
    for number, batch in enumerate(batches):
        (task.loss(batch, Step(0, 0, 0, kept=kept, micro_batch=number)).total / 8).backward()
    assert distance(*({name: p.grad for name, p in one.named_parameters()} for one in (task, plain))) < 1e-4
    assert distance(task.state_dict(), plain.state_dict()) == 0


def test_on_one_device_a_key_and_its_query_are_normalised_in_different_company():
    data = built(settings("moco", model={"target": "convnet", "params": {"widths": [8]}}, task__params={}))
    task, ((batch,),) = data.task, updates(data, 1, batch=24, micro=24)
    task.solver, queries = ALONE, []
    task.neck.register_forward_hook(lambda module, inputs, output: queries.append(output))

    def embedded(images):
        step, changed = Step(0, 0, 0), batch._replace(images=images)
        task.before_update([changed], step)
        task.loss(changed, step)
        return torch.stack([queries.pop(), step.kept["all_keys"]])

    before, company = embedded(batch.images), []
    for sample in range(24):
        images = batch.images.clone()
        images[[sample, 24 + sample]] += 1
        company.append((embedded(images) != before).any(2))
    of_query, of_key = torch.stack(company, dim=1)
    assert of_query.diagonal().all() and of_key.diagonal().all()
    assert set(of_query.sum(1).tolist()) == set(of_key.sum(1).tolist()) == {3}
    assert (of_query & of_key).sum() - 24 < 0.25 * 48


def test_npid_draws_uniformly_and_can_leave_out_the_sample_itself():
    data = built(settings("npid", task__params={"negatives": 4600, "exclude_self": True}))
    ((batch,),) = updates(data, 1)
    counts = F.one_hot(data.task.draw_negatives(batch), 24).sum(1)
    assert (counts == 0).nonzero()[:, 1].equal(batch.indices)
    assert 140 < counts[counts > 0].min() <= counts.max() < 260


@pytest.mark.parametrize("method", METHODS)
def test_a_loss_needs_no_hook_and_changes_no_state(method):
    data = built(settings(method))
    before, ((batch,),) = copy.deepcopy(dict(data.task.named_buffers(recurse=False))), updates(data, 1, 2, 2)
    assert data.task.loss(batch, Step(0, 0, 0)).total.isfinite()
    assert all(data.task.get_buffer(name).equal(values) for name, values in before.items())


def test_deepclusters_loss_and_epoch():
    data = built(settings("deepcluster"))
    task, ((batch,),) = data.task, updates(data, 1)
    task.labels.copy_(torch.arange(24) % 4)
    chances = task.head(task.model(batch.images).mean((2, 3))).softmax(1)
    expected = -sum(chances[row, index % 4].log() for row, index in enumerate(batch.indices))
    torch.testing.assert_close(task.loss(batch, Step(0, 0, 0)).total, expected)
    labels = np.random.default_rng(0).permutation([-1] * 5 + [0] * 80 + [2] * 2 + [7] * 13)
    order = equally_frequent(labels, np.random.default_rng(0))
    clusters, counts = np.unique(labels[order], return_counts=True)
    assert len(order) == 100 and clusters.tolist() == [0, 2, 7] and counts.min() >= 32
    assert len(set(order[labels[order] == 0])) == counts[0]


def test_one_update_of_odc():
    data = built(settings("odc", task__params=METHODS["odc"] | {"dropout": 0, "min_cluster_size": 1}))
    task, ((batch,),), step = data.task, updates(data, 1), Step(1, 0, 0)
    bank, labels, centroids = rows(24, 7), torch.tensor([0] * 9 + [1] * 3 + [2, 3] * 6), rows(4, 7)
    task.load_state_dict({"bank": bank, "labels": labels, "centroids": centroids, "sizes": labels.bincount()}, False)
    hidden = F.batch_norm(task.neck.first(task.model(batch.images).mean((2, 3))), None, None, training=True)
    features = task.neck.second(hidden.relu()).relu()
    expected = F.cross_entropy(task.head(features), labels[batch.indices], (labels.bincount() + 1e-5) ** -0.5)
    torch.testing.assert_close(task.loss(batch, step).total / task.counts(batch)["weight"], expected)
    task.after_update(step, None)
    bank[batch.indices] = F.normalize(bank[batch.indices] + F.normalize(features.detach()))
    labels[batch.indices] = (bank[batch.indices] @ centroids.T).argmax(1)
    torch.testing.assert_close((task.bank, task.labels, task.sizes), (bank, labels, labels.bincount()))
    torch.testing.assert_close(task.centroids, torch.stack([bank[labels == k].mean(0) for k in range(4)]))


def test_a_small_cluster_is_dissolved_and_takes_half_of_the_largest():
    bank = F.normalize(torch.eye(3).repeat_interleave(5, 0) + 0.01 * torch.randn(15, 3))
    labels, centroids = torch.tensor([0] * 10 + [1] * 4 + [2]), torch.tensor([[0.5, 0.5, 0], [0, 0, 1], [0, 0, 1]])
    refill_small_clusters(bank, labels, centroids, torch.tensor([False, False, True]), np.random.default_rng(0))
    assert labels.view(3, 5).tolist() in ([[0] * 5, [2] * 5, [1] * 5], [[2] * 5, [0] * 5, [1] * 5])
    torch.testing.assert_close(centroids[labels[[0, 5]]], bank.view(3, 5, 3).mean(1)[:2])


def test_of_two_writes_to_one_row_the_first_counts():
    write_rows(table := torch.zeros(4), torch.tensor([2, 0, 2, 0, 3]), torch.arange(1.0, 6))
    assert table.tolist() == [2, 0, 1, 5]


@pytest.mark.parametrize("seed", range(3))
def test_kmeans_is_lloyds_algorithm(seed, monkeypatch):
    monkeypatch.setitem(clustering._CHUNK_VALUES, "cpu", 100)
    points = torch.randn(200, 4)
    centroids = points[np.random.default_rng(seed).choice(200, 7, replace=False)]
    for _ in range(6):
        expected = (points[:, None] - centroids).norm(dim=2).argmin(1)
        centroids = torch.stack([points[expected == k].mean(0) for k in range(7)])
    assert clustering.kmeans(points, 7, 5, np.random.default_rng(seed), spread=True).equal(expected)


def test_whitening_is_in_place_and_survives_equal_points(monkeypatch):
    monkeypatch.setitem(clustering._CHUNK_VALUES, "cpu", 100)
    points = torch.randn(90, 8) @ torch.randn(8, 8) + 3
    expected = F.normalize(torch.linalg.svd(points - points.mean(0)).U[:, :3])
    found = clustering.whiten_(points, 3)
    assert found.data_ptr() == points.data_ptr()
    torch.testing.assert_close(found @ found.T, expected @ expected.T, atol=1e-3, rtol=0)
    equal = clustering.whiten_(torch.ones(9, 4), 256)
    assert equal.isfinite().all() and not clustering.kmeans(equal, 3, 5, np.random.default_rng(0), spread=True).any()


def test_near_neighbours_outvote_more_that_are_far():
    angles = torch.tensor([0.1, 0.6, 0.6, 3.0])
    voters = Voters(torch.stack([angles.cos(), angles.sin()], dim=1), torch.tensor([1, 0, 0, 2]))
    judged = torch.tensor([[1.0, 0]] * 4), torch.arange(4), torch.arange(4), voters
    assert places(*judged, KnnSettings(neighbours=3)).tolist() == [1, 0, torch.inf, torch.inf]
    assert places(*judged, KnnSettings(temperature=1)).tolist() == [0, 1, 2, torch.inf]


def test_sobel():
    images, kernel = torch.randn(2, 3, 5, 6), torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])
    expected = F.conv2d(images.mean(1, keepdim=True), torch.stack([kernel, kernel.T])[:, None], padding=1)
    torch.testing.assert_close(backbone.sobel(images), expected)


def test_any_backbone_gives_vectors():
    replknet = RepLKNet(widths=[4], depths=[1], kernels=[5], small_kernel=3)
    backbone.drop_classifier(replknet)
    assert backbone.feature_width(replknet, torch.randn(1, 3, 8, 8)) == 4 and replknet.training
    with parameters_on_meta():
        assert backbone.feature_width(ConvNet(num_classes=0), torch.randn(1, 3, 8, 8)) == 64
    tokens, maps = torch.randn(2, 5, 3), torch.randn(2, 3, 4, 4)
    torch.testing.assert_close(backbone.pooled(tokens), tokens.mean(1))
    torch.testing.assert_close(backbone.pooled([tokens, maps]), maps.mean((2, 3)))


def test_a_sequence_is_probed_too():
    task = LinearProbe(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)), num_classes=5)
    task.training_data([(torch.randn(3, 2, 2), 0)])
    assert task.train().model(torch.randn(2, 3, 2, 2)).shape == (2, 5) and not task.model[1].training


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("deepcluster", {"task__params": {}}, "clusters is 10000, but 24 samples"),
        ("odc", {"task__params": {"clusters": 2}}, "fill only 1 clusters"),
        ("deepcluster", {"task__params": {"sobel": True}}, "in_chans to 2"),
        ("moco", {"task__params": {"knn": {"neighbors": 3}}}, "neighbours"),
        ("moco", {"model": {"target": "convnet", "params": {"in_chans": 1}}}, r"images of shape \[3, 8, 8\]"),
        ("npid", {"dataloader__train__params__augment": {"color_jitter": {"hue": 0.7}}}, "color_jitter.hue"),
        ("npid", {"dataloader__train__params__augment": {"color_jitter": -1}}, "color_jitter: .*at least 0"),
    ],
)
def test_mistakes_are_told_before_training(method, changes, message):
    with pytest.raises(UserError, match=message):
        built(settings(method, **changes))


def test_the_fashion_mnist_configs_share_one_backbone_and_data_set():
    configs = [load_config(path) for path in (ROOT / "model_configs/self_supervised/fashion_mnist").glob("*.yaml")]
    recipes = [resolve_targets(config, pretrained=False) for config in configs]
    shared = [(r["model"], r["val"], r["train"].params["count"], r["task"].params.get("knn")) for r in recipes]
    assert shared == [shared[0]] * 6
