"""`dstrain export`: writes a checkpoint as plain safetensors, or a model as ONNX. It needs no GPU or launcher."""

import argparse
import os
import re
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dstrain.cli.flags import Parser, add_cwd_to_path
from dstrain.errors import RunError, UserError

if TYPE_CHECKING:
    from dstrain.checkpoint.location import Location


def main(arguments: Sequence[str]) -> None:
    parser = Parser("export", "Write a run's weights under the model's own state-dict names, or its model as ONNX.")
    add = parser.add_argument
    add("checkpoint", help="a checkpoint's folder, or a run's for its newest whole checkpoint")
    add("output", help="the .safetensors or .onnx file to write")
    add("--ema", action="store_true", help="write the moving average instead of the weights")
    add("--force", action="store_true", help="replace the output if it exists")
    add = parser.add_argument_group("for ONNX").add_argument
    add("--load_path", metavar="PATH", help="other weights. With it, a config may stand for the run")
    add("--trust_config", action="store_true", help="let a run in a store name any target")
    add(
        "--input", type=_input, action="append", metavar="SHAPE", help="such as 3x224x224 or 1x64x64:bool, per argument"
    )
    flags = parser.parse_args(arguments)

    from dstrain.checkpoint.export import weight_files
    from dstrain.checkpoint.location import Location
    from dstrain.report.console import LOGGER, start_logging

    start_logging()
    source, output = Location.parse(flags.checkpoint), Location.parse(flags.output)
    if not (to_onnx := output.name.lower().endswith(".onnx")) and not output.name.endswith(".safetensors"):
        raise UserError(f"{output} should end in .safetensors or .onnx.")
    # Above 2 GB, an ONNX model has its weights in a second file.
    names = [output, output.parent / f"{output.name}.data"] if to_onnx else weight_files(output)
    if (taken := [file for file in names if file.exists()]) and not flags.force:
        raise UserError(f"{taken[0]} exists. Choose another name, or add --force.")
    if to_onnx:
        difference = _write_onnx(source, output, flags)
        LOGGER.info(
            f"Wrote {output}. ONNX Runtime gives the model's outputs, to within {difference:.1g} of the largest."
        )
    elif flags.load_path or flags.input:
        raise UserError("--load_path and --input are for an output that ends in .onnx.")
    else:
        LOGGER.info(f"Wrote {output} from {_write_weights(source, output, flags.ema)}.")


def _write_weights(source: "Location", output: "Location", ema: bool) -> "Location":
    """Exports the newest undamaged checkpoint at `source`, and returns its folder."""
    from dstrain.checkpoint.export import export_weights
    from dstrain.checkpoint.manifest import DamagedError
    from dstrain.checkpoint.reader import Checkpoint
    from dstrain.checkpoint.store import checkpoints_at
    from dstrain.report.console import LOGGER, progress_bar

    if not (folders := checkpoints_at(source)):
        raise UserError(f"{source} {'holds no checkpoint' if source.exists() else 'does not exist'}.")
    for folder in folders:
        try:
            with progress_bar("Exporting") as progress:
                export_weights(Checkpoint(folder), output, ema=ema, progress=progress)
            return folder
        except DamagedError as error:
            LOGGER.warning(f"{folder} is damaged: {error}.")
    raise RunError(f"{source} has no whole checkpoint.")


def _write_onnx(source: "Location", output: "Location", flags: argparse.Namespace) -> float:
    """Exports the model, and returns the relative difference between its outputs and those of ONNX Runtime."""
    from dstrain.checkpoint.location import Location
    from dstrain.checkpoint.store import checkpoints_at
    from dstrain.inference.onnx_export import export_onnx
    from dstrain.inference.prediction import open_run

    add_cwd_to_path()
    run, weights = source, flags.load_path
    if checkpoints := checkpoints_at(source):
        run, weights = checkpoints[0].parent.parent, weights or flags.checkpoint
    elif source.name.endswith(".safetensors"):
        run, weights = source.parent, weights or flags.checkpoint
    with tempfile.TemporaryDirectory(prefix="dstrain-") as folder:
        if flags.ema:
            averaged = os.path.join(folder, "ema.safetensors")
            _write_weights(Location.parse(weights or flags.checkpoint), Location.parse(averaged), ema=True)
            weights = averaged
        _, task, trained_on = open_run(str(run), weights, flags.trust_config)
    return export_onnx(task.model, trained_on, flags.input or [], output)


def _input(text: str) -> tuple[tuple[int, ...], str]:
    if not (found := re.fullmatch(r"([1-9]\d*(?:[x,×][1-9]\d*)*)(?::(float32|bool|int64))?", text)):
        raise argparse.ArgumentTypeError(f"should be one sample's shape, such as 3x224x224 or 16:int64, not '{text}'")
    return tuple(map(int, re.findall(r"\d+", found[1]))), found[2] or "float32"
