"""Exports a trained model to ONNX, and checks the file with ONNX Runtime before writing it."""

import contextlib
import dataclasses
import inspect
import io
import json
import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dstrain.checkpoint.location import Location
from dstrain.errors import RunError, UserError, first_line, needing_extra
from dstrain.tasks.services import Inputs

TOLERANCE = 1e-3
"""The difference that is allowed, relative to an output's largest value."""
_TRACED_BATCH, _CHECKED_BATCHES = 2, (1, 3)

Input = tuple[tuple[int, ...], str]
"""One sample's shape, and the name of its type."""


class _Flat(nn.Module):
    """Wraps a model so that it returns a flat tuple of tensors."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor for _, tensor in _named(self.model(*inputs), "output"))


def export_onnx(model: nn.Module, trained_on: Inputs, inputs: Sequence[Input], output: Location) -> float:
    """Writes the model to `output`, and returns the largest relative difference between the two's outputs."""
    with needing_extra("onnx"):
        import onnxruntime
        import onnxscript  # noqa: F401
    inputs = inputs or _image_input(trained_on)
    trials = [_random(inputs, batch) for batch in _CHECKED_BATCHES]
    try:
        with torch.no_grad():
            expected = [dict(_named(model.eval()(*trial), "output")) for trial in trials]
    except (TypeError, RuntimeError, ValueError, IndexError, AssertionError) as error:
        given = " and ".join("x".join(map(str, shape)) for shape, _ in inputs)
        cause = first_line(error)
        raise UserError(f"The model does not take {given}: {cause}\nGive --input once for each argument.") from None
    if not expected[0]:
        raise UserError("The model returns no tensors.")
    if hasattr(model, "reparameterize") and "fold_batch_norms" in inspect.signature(model.reparameterize).parameters:  # type: ignore[arg-type]
        model.reparameterize(fold_batch_norms=True)  # type: ignore[operator]
    names = ["input"] if len(inputs) == 1 else [f"input.{number}" for number in range(len(inputs))]
    program = _convert(model, _random(inputs, _TRACED_BATCH), names, list(expected[0]))
    described = dataclasses.asdict(trained_on)
    program.model.metadata_props.update(
        {key: json.dumps(described[key]) for key in ("classes", "preprocessing") if described[key]}
    )
    with tempfile.TemporaryDirectory(prefix="dstrain-") as folder:
        program.save(draft := Path(folder, output.name))  # above 2 GB, with the weights in a second file
        session = onnxruntime.InferenceSession(draft, providers=["CPUExecutionProvider"])
        differences: list[float] = []
        for trial, wanted in zip(trials, expected, strict=True):
            found = session.run(None, {name: tensor.numpy() for name, tensor in zip(names, trial, strict=True)})
            differences += map(_difference, map(torch.from_numpy, found), wanted.values())
        if not (worst := torch.tensor(differences).max().item()) <= TOLERANCE:
            raise RunError(f"ONNX Runtime's outputs differ from the model's by {worst:.2g}, so nothing was written.")
        for path in sorted(Path(folder).iterdir(), key=lambda path: path == draft):
            with open(path, "rb") as file:
                (output.parent / path.name).replace(iter(partial(file.read, 2**24), b""))
    return worst


def _image_input(trained_on: Inputs) -> list[Input]:
    if not (images := trained_on.preprocessing):
        raise UserError("This run read no built-in image set. Give one sample's shape, such as --input 3x224x224.")
    return [((len(images.mean), *images.size), "float32")]


def _random(inputs: Sequence[Input], batch: int) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(batch)
    drawn = [(torch.randn(batch, *shape, generator=generator), kind) for shape, kind in inputs]
    return tuple(values if kind == "float32" else (values > -2).to(getattr(torch, kind)) for values, kind in drawn)


def _convert(model: nn.Module, example: tuple[Tensor, ...], inputs: list[str], outputs: list[str]) -> Any:
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            shapes = (tuple({0: "batch"} for _ in example),)
            return torch.onnx.export(
                _Flat(model).eval(),
                example,
                input_names=inputs,
                output_names=outputs,
                dynamic_shapes=shapes,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise RunError(f"PyTorch cannot turn this model into ONNX: {cause}") from None


def _named(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors within a model's output, each with a dotted name."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, list | tuple):
        value = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, Tensor):
        yield name, value
    for key, item in value.items() if isinstance(value, Mapping) else []:
        yield from _named(item, f"{name}.{key}")


def _difference(found: Tensor, wanted: Tensor) -> float:
    if found.shape != wanted.shape:
        return torch.inf
    return float((found.double() - wanted.double()).abs().max() / wanted.double().abs().max().clamp(min=1e-6))
