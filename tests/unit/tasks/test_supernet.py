"""Search spaces, weight sharing, costs and calibration, without a launcher."""

import copy
from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest
import torch
from support import supernet as reference
from support.launch import ROOT
from torch.optim.swa_utils import update_bn
from torch.utils.flop_counter import FlopCounterMode

from dstrain.config.loading import load_config
from dstrain.config.schema import Component
from dstrain.config.targets import resolve
from dstrain.config.yaml_text import dump_yaml, parse_yaml
from dstrain.errors import UserError
from dstrain.kernels.batch_norm import averaging_statistics, batch_norms
from dstrain.models import MODELS
from dstrain.models.convnet import ConvNet
from dstrain.models.supernet.naming import find, name_of
from dstrain.tasks import TASKS, Step
from dstrain.tasks.supernet.group import Group
from dstrain.tasks.supernet.ranking import pareto_front
from dstrain.tasks.supernet.sampling import Candidates, flops_of
from dstrain.tasks.supernet.sandwich import subnets_of
from dstrain.tasks.supernet.settings import Sandwich

STEM = {"width": [8, 16], "kernel": [3, 5], "stride": 1}
STAGE = {"depth": [1, 2, 3], "width": [16, 32], "kernel": [1, 3, 5], "expansion": [0.5, 1, 2]}
GROUPED = STAGE | {"group_width": [1, 4, 8]}
PER_BLOCK = dict.fromkeys(("width", "kernel", "expansion", "group_width"), "block")
SPACES = {
    "regnet": ("regnet_supernet", {"stages": [GROUPED | {"stride": 1}, GROUPED]}, {}),
    "per-block": ("regnet_supernet", {"stages": [GROUPED, GROUPED], "vary": PER_BLOCK, "ordered": ["width"]}, {}),
    "basic": ("resnet_supernet", {"stages": [STAGE, STAGE], "vary": {"kernel": "network"}}, {}),
    "bottleneck": ("resnet_supernet", {"stem": STEM | {"pool": True}, "stages": [STAGE]}, {"block": "bottleneck"}),
}
SMALL = {"size": 8, "stem": {"width": 8}, "stages": [{"depth": [1, 2], "width": [8, 16]}]}


def build(target, **params):
    return resolve("model", Component(target=target, params=params), MODELS).build()


def fresh(name):
    torch.manual_seed(0)
    target, space, params = SPACES[name]
    net = build(target, space={"size": [9, 12], "stem": STEM} | space, num_classes=5, **params)
    for tensor in net.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1)
    return net.eval()


def some_subnets(space, count=8):
    random = np.random.default_rng(0)
    return [space.named("smallest"), space.named("largest"), *map(space.at, random.random((count, len(space.knobs))))]


def counted(network, side):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network(torch.zeros(1, 3, side, side))
    return counter.get_total_flops() // 2, sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize("name", SPACES)
@torch.no_grad()
def test_a_subnet_is_the_same_shared_extracted_rebuilt_and_written_out(name):
    net, images = fresh(name), torch.randn(3, 3, 12, 12)
    for design in some_subnets(net.space):
        expected = reference.logits(net.state_dict(), design, images, net.block == "bottleneck")
        extracted = net.extract(design)
        rebuilt = build("subnet", block=net.block, num_classes=5, **parse_yaml(dump_yaml(asdict(design)), "saved"))
        rebuilt.load_state_dict(extracted.state_dict())
        for found in (net(images, design), extracted(images), rebuilt.eval()(images)):
            torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
        cost = net.blueprint_of(design).cost()
        assert (cost.flops, cost.parameters) == counted(extracted, 12)
        assert find(parse_yaml(name_of(design, net.space), "name"), net.space) == design


def test_the_shared_weights_hold_subnets_whose_groups_round_the_width_up():
    stage = {"depth": 1, "width": [20, 40], "group_width": [16, 32], "stride": 1}
    net = build("regnet_supernet", space={"size": 4, "stem": {"width": 40}, "stages": [stage]}).eval()
    inner = set()
    for design in map(net.space.numbered, range(net.space.combinations)):
        images, extracted = torch.randn(2, 3, 4, 4), net.extract(design)
        torch.testing.assert_close(net(images, design), extracted(images))
        inner.add(extracted.stages[0][0].units[1].conv.out_channels)
    assert inner == {16, 20, 32, 48}


def test_the_published_space_holds_regnetx_800mf():
    config = load_config(ROOT / "model_configs/supernet/regnet_imagenet.yaml")
    with torch.device("meta"):
        net = build(config.model.target, **config.model.params)
    assert len(set(map(net.space.numbered, range(net.space.combinations)))) == 11_340
    stages = [{"depth": depth, "width": width} for depth, width in [(1, 64), (3, 128), (7, 288), (5, 672)]]
    cost = net.blueprint_of(find({"stages": stages}, net.space)).cost()
    assert (round(cost.flops, -7), cost.parameters) == (800_000_000, 7_259_656)  # as torchvision lists them


def test_draws_are_uniform_and_keep_to_the_spaces_rules():
    drawn = some_subnets(fresh("basic").space, 600)
    assert all(design.stages[0].kernel == design.stages[1].kernel for design in drawn)
    depths = Counter((design.stages[0].depth, design.stages[1].depth) for design in drawn)
    assert len(depths) == 9 and min(depths.values()) > 40
    drawn = some_subnets(fresh("per-block").space, 100)
    assert any(isinstance(design.stages[0].kernel, tuple) for design in drawn)
    for design in drawn:
        widths = [width for stage in design.stages for width in stage.of_blocks("width")]
        assert widths == sorted(widths)


def test_the_draws_of_a_huge_space_reach_both_of_its_ends():
    net = fresh("per-block")
    candidates = Candidates(net, seed=0, count=10)
    costs = {flops_of(net, candidates[number]) for number in range(candidates.count - 500, candidates.count)}
    assert not candidates.listed
    assert {flops_of(net, net.space.named(end)) for end in ("smallest", "largest")} <= costs


def test_updates_take_turns_through_the_sandwich():
    space = fresh("regnet").space
    turns = [subnets_of(Step(index, 0, 0), Sandwich(per_update=1), space)[0] for index in range(8)]
    assert [role for role, _ in turns] == ["largest", "random", "random", "smallest"] * 2
    assert len({design for _, design in turns}) == 6


@torch.no_grad()
def test_a_group_calibrates_each_subnet_as_if_it_were_alone_and_shares_work():
    net = fresh("regnet")
    random, common = np.random.default_rng(0), len(net.space.knobs) // 2
    positions = random.random((6, len(net.space.knobs)))
    positions[:4, :common] = 0.9
    designs, batches = [*map(net.space.at, positions)], list(torch.randn(3, 8, 3, 12, 12))
    before, group = copy.deepcopy(net.state_dict()), Group([net.extract(design) for design in designs])
    with averaging_statistics([norm for network in group.networks for norm in batch_norms(network)]) as weigh:
        for batch in batches:
            weigh(len(batch))
            group.logits(batch)
    for design, found in zip(designs, group.logits(batches[0]), strict=True):
        update_bn(batches, alone := net.extract(design))
        torch.testing.assert_close(found, alone(batches[0]), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)
    shared = net.stem.norm.running_mean
    calibrated = [network.stem.norm.running_mean for network in group.networks[:4]]
    assert [not mean.equal(shared[: len(mean)]) for mean in calibrated] == [True, False, False, False]


def test_the_pareto_front_is_what_nothing_beats():
    rows = [{"flops": f, "top1": t} for f, t in np.unique(np.random.default_rng(0).integers(20, size=(60, 2)), axis=0)]
    unbeaten = [
        a for a in rows if not any(b != a and b["flops"] <= a["flops"] and b["top1"] >= a["top1"] for b in rows)
    ]
    assert pareto_front(rows[::-1]) == unbeaten


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"size": []}, "space.size: should have at least one choice"),
        ({"size": {"min": 8, "max": 13, "step": 2}}, "up to exactly max"),
        ({"size": {"min": 1, "max": 10**12}}, "fewer than 1000 steps"),
        ({"size": {"min": 8, "max": 12, "stride": 2}}, "step: 8"),
        ({"stem": {"width": 8, "kernel": [3, 4]}}, "space.stem.kernel.1: should be odd"),
        ({"stages": [{"depth": 1, "widht": 8}]}, "Did you mean 'width'"),
        ({"stages": [{"depth": 1, "width": 8, "group_width": 4}]}, "basic blocks have no group_width"),
        ({"stages": [{"depth": 1, "width": 16}, {"depth": 1, "width": 8}], "ordered": ["width"]}, "cannot be ordered"),
        ({"stages": [STAGE, STAGE | {"depth": [1, 2]}], "vary": {"depth": "network"}}, "equally many choices"),
    ],
)
def test_a_faulty_space_is_named(changes, told):
    with pytest.raises(UserError, match=told):
        build("resnet_supernet", space=SMALL | changes)


@pytest.mark.parametrize(
    ("params", "told"),
    [
        ({"search": {"flops_range": ["1G", "2G"]}}, r"to 2,000,000,000\. The subnets cost from 16,320 "),
        ({"search": {"flops_range": ["2k", "1k"]}}, "lower bound first"),
        ({"search": {"budget": "2.5 K"}}, r"as little as 2,500\. The subnets cost from"),
        ({"search": {"budget": "much"}}, "such as 600M"),
        ({"subnet": {"stages": [{"depth": 1, "width": 12}]}}, r"stages\.0\.width is 12, but the space offers 8, 16"),
        ({"subnet": {"stages": [{"width": 8}]}}, r"stages\.0\.depth is missing, but the space offers 1, 2"),
        ({"subnet": {"stages": [{}, {}]}}, r"list of 1 stages.*\nThe largest subnet is \{stages: \[\{depth: 2, width"),
        ({"subnet": {"stages": [{"depth": 2, "width": [8, 16]}]}}, r"is \[8, 16\], but the space offers"),
        ({"subnet": {"stage": []}}, "Did you mean 'stages'"),
        ({"subnet": "tiny"}, "'best', 'smallest', 'middle' or 'largest'"),
        ({"export": {"name": "../elsewhere"}}, "export.name"),
    ],
)
def test_what_the_space_cannot_give_is_refused_before_training(params, told):
    with pytest.raises(UserError, match=told):
        resolve("task", Component(target="bignas", params=params), TASKS, 1).build(
            build("resnet_supernet", space=SMALL)
        )


def test_a_subnet_that_breaks_a_rule_of_the_space_is_refused():
    stage = {"depth": 1, "width": 16, "kernel": 3, "expansion": 1}
    given = {"size": 9, "stem": {"width": 8, "kernel": 3}, "stages": [stage | {"width": 32, "kernel": 5}, stage]}
    with pytest.raises(UserError, match="same place in their lists for the kernel"):
        find(given, fresh("basic").space)
    with pytest.raises(UserError, match=r"width never gets smaller, but its blocks have \[32, 16\]"):
        find(given | {"stages": [s | {"group_width": 4} for s in given["stages"]]}, fresh("per-block").space)
    with pytest.raises(UserError, match="needs a supernet"):
        resolve("task", Component(target="bignas"), TASKS, 1).build(ConvNet())
