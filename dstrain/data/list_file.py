"""Images named in a text file, with a path and a label on each line."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from dstrain.data.decode import IMAGE_SUFFIXES
from dstrain.data.folder import ListedImages, existing_folder
from dstrain.data.listing import Listing, number_labels, remembered
from dstrain.errors import UserError

MAX_LINE_CHARACTERS = 8192
FILES_CHECKED = 100
MISSING_LABELS = {"#N/A", "NaN", "nan", "NULL", "null"}

_SUFFIX = "(?i:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")"
# The image's suffix marks the end of the path, so that a path may hold any separator.
ROW = re.compile(rf'(?:"(.*{_SUFFIX})\s*"|([^"].*{_SUFFIX}))(?:\s*+[,;|]|\s)\s*(\S.*)')
# A quoted label, or one that is neither several columns nor several numbers. Empty columns may follow.
LABEL = re.compile(r'(?:"((?:[^"]|"")*+)"|(?![-\d.]+\s[-\d.\s]+$)([^"\t,;|][^\t,;|]*+))[\s,;|]*')


@dataclass(kw_only=True, eq=False)
class ImageList(ListedImages):
    """Paths are relative to `root`, by default the folder of `file`. A label is a class's number or name."""

    file: Path
    root: Path | None = None

    def __post_init__(self) -> None:
        self.file = file = Path(self.file).expanduser().absolute()
        if not file.is_file():
            raise UserError(f"The list file {file} {'is a folder' if file.is_dir() else 'does not exist'}.")
        listing = remembered(("list", file.resolve()), lambda: (_parse(file), [str(file.resolve())]))
        self.use_listing(existing_folder(self.root or file.parent), listing)
        if not any(os.path.isfile(self.name(index)) for index in range(0, len(self), len(self) // FILES_CHECKED + 1)):
            raise UserError(
                f"The images listed in {file} are not there; the first would be {self.name(0)}. "
                "Set 'root' to the folder that the paths start from."
            )

    def location(self) -> dict[str, Path]:
        return {"file": self.file, "root": self.folder}


def _parse(file: Path) -> Listing:
    paths: list[str] = []
    texts: list[str] = []
    line_numbers: list[int] = []
    labels: dict[str, str | None] = {}
    header = None
    for number, line in enumerate(_lines(file), 1):
        if line.startswith("#"):
            continue
        if row := ROW.fullmatch(line):
            quoted, bare, rest = row.groups()
            if (label := labels.get(rest) or labels.setdefault(rest, _label(rest))) is None:
                raise UserError(
                    f"{file}:{number}: expected one label after the path, but found {rest!r}. "
                    "Remove other columns, and put a label that holds a separator in double quotes."
                )
            paths.append((bare or quoted.replace('""', '"')).replace("\\", "/"))
            texts.append(label)
            line_numbers.append(number)
        elif not line.strip(",;|\t "):
            continue
        elif not paths and header is None and not re.search(r"[./\\\d]", line):
            header = line
        else:
            raise UserError(
                f"{file}:{number}: expected an image's path and then its label, such as 'cats/1.jpg cat', "
                f"but found {line[:100]!r}."
            )
    if not paths:
        raise UserError(f"{file} lists no images.")
    return Listing.of(paths, *number_labels(texts, lambda index: f"{file}:{line_numbers[index]}"))


def _label(text: str) -> str | None:
    if not (match := LABEL.fullmatch(text)):
        return None
    label = (match[2] or match[1].replace('""', '"')).strip()
    return label if label and label not in MISSING_LABELS else None


def _lines(file: Path) -> list[str]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{file}:{number}: this is not UTF-8 text. Save the file as UTF-8.") from error
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from error
    if "\0" in text:
        raise UserError(f"{file} is not UTF-8 text: it holds zero bytes. Save the file as UTF-8.")
    lines = [line.strip() for line in text.split("\n")]
    if len(longest := max(lines, key=len)) > MAX_LINE_CHARACTERS:
        raise UserError(f"{file}:{lines.index(longest) + 1}: the line has over {MAX_LINE_CHARACTERS} characters.")
    return lines
