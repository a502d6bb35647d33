from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from dstrain.kernels import gpu_attention
from dstrain.kernels import head_loss as head
from dstrain.kernels.document_attention import document_attention

BOUNDS = [0, 1, 140, 147, 150, 300]


def made_up(*shapes, device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def plain_attention(query, key, value, window, cap):
    outputs = []
    for start, stop in pairwise(BOUNDS):
        q, k, v = (x[start:stop].repeat_interleave(4 // x.shape[1], dim=1).double() for x in (query, key, value))
        scores = torch.einsum("qhd,khd->hqk", q, k) * 0.4
        scores = cap * torch.tanh(scores / cap) if cap else scores
        back = (steps := torch.arange(len(q), device=q.device))[:, None] - steps
        scores = scores.masked_fill((back < 0) | (back >= (window or len(q))), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    return torch.cat(outputs).float()


def assert_alike(ours, plain, inputs, tolerance):
    weights = torch.randn_like(plain)
    found, expected = ([y.float(), *torch.autograd.grad((y * weights).sum(), inputs)] for y in (ours, plain))
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() <= tolerance * other.norm()


def check_attention(device, half, window, cap):
    inputs = made_up((300, 4, 16), (300, 2, 16), (300, 2, 16), device=device)
    bounds = torch.tensor(BOUNDS, dtype=torch.int32, device=device)
    with torch.autocast(device, torch.bfloat16, enabled=half):
        ours = document_attention(*inputs, bounds, 150, 0.4, window=window, cap=cap)
    assert_alike(ours, plain_attention(*inputs, window, cap), inputs, 2e-2 if half else 1e-5)


def check_head(device, half, scale, cap, **options):
    inputs = made_up((3, 20, 8), (50, 8), (50,), device=device)
    targets = torch.randint(50, (3, 20), device=device)
    targets[:, ::3] = head.IGNORED
    with torch.autocast(device, torch.bfloat16, enabled=half):
        ours = head.head_loss(*inputs, targets, (targets.flatten() >= 0).nonzero()[:, 0], scale, cap, **options)
    logits = F.linear(*inputs) * scale
    logits = cap * torch.tanh(logits / cap) if cap else logits
    plain = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    assert_alike(ours, plain, inputs, 2e-2 if half else 1e-5)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(("window", "cap"), [(0, 0.0), (5, 0.0), (0, 2.0), (130, 2.0)])
def test_attention_is_that_of_each_document_alone(half, window, cap):
    check_attention("cpu", half, window, cap)


def test_attention_drops_the_same_weights_in_backward():
    query, key, value = made_up((12, 2, 12), (12, 2, 12), (12, 2, 12))
    bounds = torch.tensor([0, 12], dtype=torch.int32)

    def attend(value):
        torch.manual_seed(1)
        return document_attention(query, key, value, bounds, 12, 1.0, dropout=0.25)

    kept = attend(torch.eye(12)[:, None].expand(12, 2, 12)).transpose(0, 1) != 0
    causal = torch.ones(12, 12, dtype=torch.bool).tril()
    assert 0.6 < kept[:, causal].float().mean() < 0.9
    weights = torch.einsum("qhd,khd->hqk", query, key).masked_fill(~causal, -torch.inf).softmax(-1) * kept / 0.75
    assert_alike(attend(value), torch.einsum("hqk,khd->qhd", weights, value), [query, key, value], 1e-5)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, 0.0), (0.25, 0.0), (2.0, 3.0)])
def test_the_chunked_loss_is_cross_entropy(half, scale, cap, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 7 * 50)
    monkeypatch.setattr(head, "_IN_CACHE", 3 * 50)
    check_head("cpu", half, scale, cap)


def test_the_loss_holds_one_chunk_of_logits(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 2**16)
    hidden, weight = made_up((1024, 4), (1024, 4))
    with torch.profiler.profile(profile_memory=True) as profile:
        head.head_loss(hidden, weight, None, torch.arange(1024), torch.arange(1024)).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 4 * 2**16


@pytest.mark.parametrize(("window", "cap"), [(0, 0.0), (5, 0.0), (130, 2.0)])
def test_the_masks_for_a_gpu_are_those_of_each_document_alone(window, cap):
    inputs, bounds = made_up((300, 4, 16), (300, 2, 16), (300, 2, 16)), torch.tensor(BOUNDS, dtype=torch.int32)
    expected = plain_attention(*inputs, window, cap)
    with torch.no_grad():  # on a CPU, FlexAttention has no backward pass
        flexed = gpu_attention.by_flex(*(each.detach() for each in inputs), bounds, 150, 0.4, window, cap or 1e4)
        torch.testing.assert_close(flexed, expected, atol=1e-4, rtol=0)
    assert_alike(gpu_attention.by_mask(*inputs, bounds, 150, 0.4, 0.0, window, cap), expected, inputs, 1e-5)


@pytest.mark.parametrize("window", [0, 5])
def test_torch_takes_the_arguments_for_flash_attention(window):
    with FakeTensorMode():
        query, key = (torch.empty(300, heads, 16, dtype=torch.bfloat16, device="cuda") for heads in (4, 2))
        bounds = torch.empty(6, dtype=torch.int32, device="cuda")
        assert gpu_attention.by_varlen(query, key, key, bounds, 150, 0.4, window).shape == query.shape


@pytest.mark.gpu
@pytest.mark.parametrize("half", [False, True])
def test_both_operators_on_a_gpu(half):
    for window, cap in [(0, 0.0), (5, 0.0), (0, 2.0)]:
        check_attention("cuda", half, window, cap)
    for compiled in (False, True):
        check_head("cuda", half, 2.0, 3.0, compiled=compiled)
