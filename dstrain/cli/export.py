"""`dstrain export`: a checkpoint as plain safetensors, with no GPU or launcher."""

from collections.abc import Sequence

from dstrain.cli.flags import Parser
from dstrain.errors import RunError, UserError


def main(arguments: Sequence[str]) -> None:
    parser = Parser("export", "Write a checkpoint's weights under the model's own state-dict names.")
    parser.add_argument("checkpoint", help="a checkpoint's folder, or a run's for its newest whole checkpoint")
    parser.add_argument("output", help="the .safetensors file to write")
    parser.add_argument("--ema", action="store_true", help="write the moving average instead of the weights")
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    flags = parser.parse_args(arguments)

    from dstrain.checkpoint.export import export_weights, weight_files
    from dstrain.checkpoint.location import Location
    from dstrain.checkpoint.manifest import DamagedError
    from dstrain.checkpoint.reader import Checkpoint
    from dstrain.checkpoint.shelf import checkpoints_at
    from dstrain.report.console import LOGGER, start_logging, work_bar

    start_logging()
    source, output = Location.parse(flags.checkpoint), Location.parse(flags.output)
    if not output.name.endswith(".safetensors"):
        raise UserError(f"{output} should end in .safetensors.")
    if weight_files(output) and not flags.force:
        raise UserError(f"{output} exists. Choose another name, or add --force.")
    if not (folders := checkpoints_at(source)):
        raise UserError(f"{source} {'holds no checkpoint' if source.exists() else 'does not exist'}.")
    for folder in folders:
        try:
            with work_bar("Exporting") as progress:
                export_weights(Checkpoint(folder), output, ema=flags.ema, progress=progress)
        except DamagedError as error:
            LOGGER.warning(f"{folder} is damaged: {error}.")
        else:
            LOGGER.info(f"Wrote {output} from {folder}.")
            return
    raise RunError(f"{source} has no whole checkpoint.")
