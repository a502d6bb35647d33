"""`dstrain pack`: decode a data set once into memory-mapped shards."""

from collections.abc import Sequence
from pathlib import Path

from dstrain.cli.flags import Parser, positive


def main(arguments: Sequence[str]) -> None:
    parser = Parser("pack", "Decode images once, for the `packed` source to read.")
    parser.add_argument("source", type=Path, help="class folders, a list file, or tar shards")
    parser.add_argument("output", type=Path, help="the pack's folder")
    parser.add_argument("--root", type=Path, help="the folder of a list file's images (default: the file's own)")
    parser.add_argument("--max_side", type=positive, help="shrink images whose longer side exceeds this")
    parser.add_argument("--num_workers", type=positive, help="decoding processes (default: one per core)")
    flags = parser.parse_args(arguments)

    from dstrain.data.images.base import ImageSet
    from dstrain.data.images.folder import ImageFolder
    from dstrain.data.images.list_file import ImageList
    from dstrain.data.images.pack import pack
    from dstrain.data.images.tar import WebDataset
    from dstrain.report.console import LOGGER, progress_bar, start_logging

    start_logging()
    source: Path = flags.source
    images: ImageSet
    if source.suffix.lower() == ".tar" or (source.is_dir() and any(source.glob("*.tar"))):
        images = WebDataset(root=source)
    elif source.is_file():
        images = ImageList(file=source, root=flags.root)
    else:
        images = ImageFolder(root=source)
    with progress_bar(f"Packing {len(images):,} images") as progress:
        unreadable = pack(
            images, flags.output, max_side=flags.max_side, workers=flags.num_workers or "auto", progress=progress
        )
    for line in unreadable:
        LOGGER.warning(f"Unreadable, and marked so in the pack: {line}")
    size = sum(file.stat().st_size for file in flags.output.expanduser().iterdir())
    LOGGER.info(f"Packed {len(images) - len(unreadable):,} images into {flags.output} ({size / 2**20:,.0f} MiB).")
