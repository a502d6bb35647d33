import copy
import pickle
import time
from functools import partial
from types import SimpleNamespace

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from dstrain.kernels.depthwise import choice, direct, function, measuring, planar, problem, spectral, strips, toeplitz
from dstrain.kernels.depthwise.choice import choose
from dstrain.kernels.depthwise.problem import Choice, Problem
from dstrain.models.replknet import RepLKNet
from dstrain.ops import accelerate_depthwise, depthwise_conv2d

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
CHOICES = {
    "direct": Choice(direct, direct),
    "planar": Choice(planar, planar),
    "strips": Choice(direct, strips),
    "spectral": Choice(spectral, spectral),
    "toeplitz": Choice(toeplitz, toeplitz),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "strided": lambda x: x.repeat_interleave(2, dim=1)[:, ::2],
}


@pytest.fixture(autouse=True)
def full_precision_cudnn():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(params=CHOICES)
def every_method(request, monkeypatch):
    monkeypatch.setattr(function, "choose", lambda _: CHOICES[request.param])


def reference(x, weight):
    return F.conv2d(x, weight, padding="same", groups=len(weight))


def draw(shape, kernel, device="cpu"):
    """An input with a mean, as after a ReLU, a weight, and a gradient for the output."""
    generator = torch.Generator().manual_seed(0)
    x, weight, grad = (torch.randn(each, generator=generator) for each in (shape, (shape[1], 1, *kernel), shape))
    return (x + 0.5).to(device), weight.to(device), grad.to(device)


def output_and_gradients(convolve, x, weight, grad):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = convolve(x, weight)
    return y, *torch.autograd.grad(y, (x, weight), grad.to(y.dtype))


def assert_near(got, expected, tolerance=1e-5):
    for one, other in zip(got, expected, strict=True):
        assert one.shape == other.shape
        assert (one.double() - other).norm() <= tolerance * other.norm()


def assert_matches_conv2d(convolve, x, weight, grad, tolerance=1e-5):
    got = output_and_gradients(convolve, x, weight, grad)
    assert_near(got, output_and_gradients(reference, x.double(), weight.double(), grad), tolerance)
    return got


odd = st.integers(0, 9).map(lambda radius: 2 * radius + 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", CHOICES)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    shape=st.tuples(st.integers(2, 5), st.integers(1, 9), st.integers(1, 12), st.integers(1, 12)),
    kernel=st.tuples(odd, odd),
    layout=st.sampled_from(list(LAYOUTS)),
    piece=st.sampled_from([1, 2000, 2**20]),
)
def test_each_method_matches_conv2d_on_any_shape(device, method, shape, kernel, layout, piece):
    x, weight, grad = draw(shape, kernel, device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(function, "choose", lambda _: CHOICES[method])
        patch.setitem(problem.PIECE_ELEMENTS, device, piece)
        assert_matches_conv2d(depthwise_conv2d, LAYOUTS[layout](x), weight, LAYOUTS[layout](grad))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(("size", "kernel"), [(56, 31), (28, 29), (14, 27), (7, 13), (56, 5), (9, 3)])
def test_replknet_shapes_match_and_keep_their_layout(device, layout, size, kernel):
    x, weight, grad = draw((2, 8, size, size), (kernel, kernel), device)
    x = LAYOUTS[layout](x)
    y, _, _ = assert_matches_conv2d(depthwise_conv2d, x, weight, grad)
    assert y.stride() == x.stride()


@pytest.mark.usefixtures("every_method")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [True, False])
def test_half_precision(device, dtype, autocast):
    x, weight, grad = draw((3, 8, 10, 9), (13, 11), device)
    if not autocast:
        x, weight = x.to(dtype), weight.to(dtype)
    with torch.autocast(device, dtype, enabled=autocast):
        y, x_grad, weight_grad = assert_matches_conv2d(depthwise_conv2d, x, weight, grad, TOLERANCE[dtype])
    assert (y.dtype, x_grad.dtype, weight_grad.dtype) == (dtype, x.dtype, weight.dtype)


@pytest.mark.parametrize("method", [spectral, toeplitz])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_arithmetic_meant_for_tensor_cores_is_accurate(method, dtype):
    x, weight, grad = draw((3, 4, 14, 14), (27, 27))
    x, grad = x.to(dtype), grad.to(dtype)
    on_gpu = Problem.of(x, 27, 27)._replace(device="cuda")
    y, _, weight_grad = output_and_gradients(reference, x.double(), weight.double(), grad)
    got = method.convolve(x, weight, on_gpu), method.weight_gradient(x, grad, on_gpu)
    assert_near(got, (y, weight_grad), TOLERANCE[dtype])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_without_timing_large_kernels_get_a_fast_method_and_tiny_work_stays_direct(device, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert choose(Problem(64, 128, 56, 56, 31, 31, torch.float32, device)) == (spectral, spectral)
    assert direct not in choose(Problem(64, 512, 14, 14, 27, 27, torch.bfloat16, device))
    assert choose(Problem(1, 4, 9, 9, 9, 9, torch.float32, device)) == (direct, direct)


def test_the_fastest_method_of_each_pass_is_measured_once_for_each_device(monkeypatch, tmp_path):
    now, calls = [0.0], []

    def method(*seconds):
        def work(took, *_):
            calls.append(took)
            if took is None:
                raise torch.OutOfMemoryError
            now[0] += took

        return SimpleNamespace(convolve=partial(work, seconds[0]), weight_gradient=partial(work, seconds[1]))

    methods = {"spectral": method(2, 2), "toeplitz": method(1, 9), "planar": method(0, 0), "direct": method(3, 1)}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(measuring, "METHODS", methods)
    monkeypatch.setattr(measuring, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    small, expected = Problem(2, 4, 9, 9, 9, 9, torch.float32, "cpu"), (methods["toeplitz"], methods["direct"])

    def is_timed(device, expected):
        monkeypatch.setattr(measuring, "_setting", lambda: device)
        calls.clear()
        assert measuring.measured(small) == expected
        return bool(calls)

    assert [is_timed(device, expected) for device in "aaba"] == [True, False, True, False]
    for file in tmp_path.glob("dstrain/depthwise/*"):
        file.write_text("toeplitz")
    assert is_timed("a", expected)
    methods["toeplitz"] = method(None, None)
    assert all(is_timed("c", (methods["spectral"], methods["direct"])) for _ in range(2))


def test_the_real_methods_can_be_timed_without_drawing_random_numbers(monkeypatch):
    monkeypatch.setattr(measuring, "_setting", time.time_ns)
    state = torch.get_rng_state()
    assert set(measuring.measured(Problem(2, 4, 9, 7, 9, 5, torch.bfloat16, "cpu", True))) <= {
        *measuring.METHODS.values()
    }
    assert torch.equal(torch.get_rng_state(), state)


def test_nothing_is_timed_on_fake_tensors_or_in_a_capture(monkeypatch):
    monkeypatch.setattr(choice, "measured", pytest.fail)
    with FakeTensorMode():
        y = depthwise_conv2d(torch.empty(2, 8, 20, 20, device="cuda"), torch.empty(8, 1, 13, 13, device="cuda"))
    assert y.is_cuda and y.shape == (2, 8, 20, 20)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert choose(Problem(2, 8, 20, 21, 13, 13, torch.float32, "cuda")) == (spectral, spectral)


@pytest.mark.gpu
def test_a_gpu_is_timed_once_even_within_compiled_cuda_graphs(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(choice, "_measured", {})
    compiled = torch.compile(lambda x, weight: depthwise_conv2d(x * 2, weight) / 2, mode="reduce-overhead")
    for _ in range(4):
        assert_matches_conv2d(compiled, *draw((4, 16, 22, 22), (21, 21), "cuda"))
    assert len(choice._measured) == len(list(tmp_path.glob("dstrain/depthwise/*"))) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_replknets_blocks_compile_without_a_break(device, dtype):
    torch.manual_seed(0)
    torch.compiler.reset()
    eager = RepLKNet(widths=[8], depths=[2], kernels=[13], num_classes=3).to(device, dtype)
    compiled, x = copy.deepcopy(eager), torch.randn(4, 3, 48, 48, device=device, dtype=dtype)
    for block in compiled.stages[0].blocks:
        block.forward = torch.compile(block.forward, fullgraph=True, backend="aot_eager")

    def results(model):
        y = model(x)
        return y, torch.cat([each.flatten() for each in torch.autograd.grad(y.square().sum(), [*model.parameters()])])

    assert_near(results(compiled), [each.double() for each in results(eager)], 10 * TOLERANCE[dtype])


@pytest.mark.usefixtures("every_method")
@pytest.mark.parametrize("device", DEVICES)
def test_recomputation_gives_the_same_bits(device):
    tensors = draw((4, 8, 9, 9), (11, 11), device)
    plain = output_and_gradients(depthwise_conv2d, *tensors)
    again = output_and_gradients(lambda *args: checkpoint(depthwise_conv2d, *args, use_reentrant=False), *tensors)
    assert all(map(torch.equal, plain, again))


@pytest.mark.usefixtures("every_method")
def test_the_weight_may_be_freed_between_the_passes_as_zero3_does():
    x, values, grad = draw((2, 8, 9, 9), (11, 11))
    weight, x = nn.Parameter(values.clone()), x.requires_grad_()
    y = depthwise_conv2d(x, weight)
    weight.data.fill_(torch.nan)
    weight.data = values
    y.backward(grad)
    assert_near((y, x.grad, weight.grad), output_and_gradients(reference, x.double(), values.double(), grad))


@pytest.mark.usefixtures("every_method")
def test_second_derivatives():
    def penalty_gradients(convolve, x, weight):
        tensors = x.requires_grad_(), weight.requires_grad_()
        first = torch.autograd.grad(convolve(*tensors).square().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), tensors)

    x, weight, _ = draw((2, 4, 6, 5), (13, 7))
    expected = penalty_gradients(reference, x.double(), weight.double())
    assert_near(penalty_gradients(depthwise_conv2d, x, weight), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_compiles_as_one_graph_for_changing_shapes(device):
    compiled = torch.compile(depthwise_conv2d, fullgraph=True, backend="aot_eager")
    for shape in [(2, 16, 20, 20), (3, 16, 9, 12)]:
        assert_matches_conv2d(compiled, *draw(shape, (21, 21), device))


@pytest.mark.usefixtures("every_method")
def test_counts_the_nominal_flops():
    x, weight, grad = draw((2, 8, 9, 9), (11, 11))
    with FlopCounterMode(display=False) as counter:
        output_and_gradients(depthwise_conv2d, x, weight, grad)
    assert counter.get_total_flops() == 3 * 2 * x.numel() * 11 * 11


def test_function_transforms():
    x, weight, grad = draw((2, 16, 20, 20), (21, 21))
    per_sample = torch.func.grad(lambda w, sample, g: (depthwise_conv2d(sample, w) * g).sum())
    total = torch.func.vmap(per_sample, (None, 0, 0))(weight, x, grad).sum(0)
    assert_near([total], output_and_gradients(reference, x.double(), weight.double(), grad)[2:])


def test_an_empty_batch_gives_a_zero_weight_gradient():
    y, x_grad, weight_grad = output_and_gradients(depthwise_conv2d, *draw((0, 4, 8, 8), (13, 13)))
    assert y.shape == x_grad.shape == (0, 4, 8, 8)
    assert torch.equal(weight_grad, torch.zeros(4, 1, 13, 13))


@pytest.mark.parametrize(
    ("weight", "message"), [((4, 1, 6, 7), "odd"), ((3, 1, 7, 7), "channels"), ((4, 2, 7, 7), "channels")]
)
def test_a_wrong_weight_is_refused(weight, message):
    with pytest.raises(ValueError, match=message):
        depthwise_conv2d(torch.zeros(1, 4, 8, 8), torch.zeros(weight))


class Labelled(nn.Conv2d):
    label = "kept"


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


def test_accelerates_only_layers_that_compute_the_same_function():
    layers = {
        "large": nn.Conv2d(16, 16, 21, padding=10, groups=16),
        "oblong": nn.Conv2d(16, 16, (5, 21), padding="same", groups=16, bias=False),
        "subclass": Labelled(16, 16, 7, padding=3, groups=16),
        "own_forward": Doubled(16, 16, 7, padding=3, groups=16),
        "small": nn.Conv2d(16, 16, 3, padding=1, groups=16),
        "even": nn.Conv2d(16, 16, 6, padding=3, groups=16),
        "strided": nn.Conv2d(16, 16, 7, 2, padding=3, groups=16),
        "dilated": nn.Conv2d(16, 16, 7, padding="same", dilation=2, groups=16),
        "unpadded": nn.Conv2d(16, 16, 7, groups=16),
        "reflected": nn.Conv2d(16, 16, 7, padding=3, groups=16, padding_mode="reflect"),
        "grouped": nn.Conv2d(16, 16, 7, padding=3, groups=8),
        "multiplied": nn.Conv2d(16, 32, 7, padding=3, groups=16),
    }
    model = nn.ModuleDict(layers)
    stock, parameters = copy.deepcopy(model).double(), list(model.parameters())

    assert accelerate_depthwise(model) == ["large", "oblong", "subclass"]
    assert accelerate_depthwise(model) == []
    assert all(before is after for before, after in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == list(stock.state_dict())
    assert model.subclass.label == "kept"
    x = draw((2, 16, 24, 24), (1, 1))[0]
    for variant in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        for sample in (x, x[0]):
            assert_near([variant[name](sample) for name in layers], [stock[name](sample.double()) for name in layers])
        with FlopCounterMode(display=False) as counter:
            variant.large(x)
        assert list(counter.get_flop_counts()["Global"]) == [torch.ops.dstrain.depthwise_conv2d]


def test_an_accelerated_timm_model_has_the_same_gradients():
    torch.manual_seed(0)
    model = timm.create_model("convnext_atto", depths=(1, 1, 1, 1), num_classes=3, ls_init_value=1.0)
    stock, x = copy.deepcopy(model).double(), torch.randn(2, 3, 64, 64)
    assert len(accelerate_depthwise(model)) == 4
    got = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    assert_near(got, torch.autograd.grad(stock(x.double()).square().sum(), list(stock.parameters())), 1e-4)


def test_an_exported_layer_needs_no_registered_operator():
    layer, x = nn.Conv2d(16, 16, 21, padding=10, groups=16), draw((2, 16, 20, 20), (1, 1))[0]
    accelerate_depthwise(layer)
    program = torch.export.export(layer, (x,))
    assert [node.target for node in program.graph.nodes if node.op == "call_function"] == [
        torch.ops.aten.conv2d.default
    ]
