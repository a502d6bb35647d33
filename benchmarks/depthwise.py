"""Times `depthwise_conv2d` beside `conv2d`, forward and backward: python benchmarks/depthwise.py --help"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from dstrain.kernels.depthwise.choice import choose
from dstrain.kernels.depthwise.direct import conv2d
from dstrain.kernels.depthwise.problem import Problem
from dstrain.ops import depthwise_conv2d

# Channels, map and kernel: RepLKNet-31B's large and small branches, ConvNeXt-T's layers, and oblong ones.
SHAPES = [
    "128,56x56,31x31", "256,28x28,29x29", "512,14x14,27x27", "1024,7x7,13x13", "128,56x56,5x5", "512,14x14,5x5",
    "96,56x56,7x7", "384,14x14,7x7", "768,7x7,7x7", "96,56x56,51x5", "96,56x56,5x51", "64,40x96,13x13",
]  # fmt: skip
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LAYOUTS = {"channels_last": torch.channels_last, "contiguous": torch.contiguous_format}


def seconds(convolve: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor, backward: bool) -> float:
    synchronize = torch.get_device_module(x.device).synchronize
    synchronize()
    start = time.perf_counter()
    with torch.set_grad_enabled(backward), torch.autocast(x.device.type, x.dtype, enabled=x.dtype != torch.float32):
        y = convolve(x, weight)
    if backward:
        torch.autograd.grad(y, (x, weight), y)
    synchronize()
    return time.perf_counter() - start


def compare(shape: str, args: argparse.Namespace) -> str:
    channels, height, width, *kernel = map(int, shape.replace("x", ",").split(","))
    x = torch.randn(args.batch, channels, height, width, device=args.device, dtype=DTYPES[args.precision])
    x = x.contiguous(memory_format=LAYOUTS[args.layout]).requires_grad_()
    weight = torch.randn(channels, 1, *kernel, device=args.device, requires_grad=True)
    rounds = [
        [seconds(convolve, x, weight, not args.forward_only) for convolve in (conv2d, depthwise_conv2d)]
        for _ in range(1 + args.repeats)
    ]
    stock, ours = (1e3 * statistics.median(times) for times in zip(*rounds[1:], strict=True))
    methods = ", ".join(method.__name__.rpartition(".")[2] for method in choose(Problem.of(x, *kernel)))
    return f"| {shape} | {stock:.2f} | {ours:.2f} | {stock / ours:.2f} | {methods} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help="channels,map,kernel, such as 128,56x56,31x31")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--layout", choices=LAYOUTS, default="channels_last")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=5, help="alternating rounds, after one to warm up")
    parser.add_argument("--forward_only", action="store_true")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    print("| Channels, map, kernel | conv2d, ms | dstrain, ms | Ratio | Methods: map, weight gradient |")
    print("|---|---|---|---|---|")
    for shape in args.shapes:
        print(compare(shape, args), flush=True)


if __name__ == "__main__":
    main()
