"""Images named in a text file, with a path and a label on each line."""

import csv
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from dstrain.data.images.decode import IMAGE_SUFFIXES
from dstrain.data.images.folder import ListedImages, existing_folder
from dstrain.data.images.labels import number_labels
from dstrain.data.listing import Listing, cached_listing
from dstrain.errors import UserError

MAX_LINE_CHARACTERS = 8192
FILES_CHECKED = 100
MISSING_LABELS = {"", "#N/A", "NaN", "nan", "NULL", "null"}
PATH_COLUMNS = ("path", "filepath", "imagepath", "file", "filename", "image")
LABEL_COLUMNS = ("label", "class", "classname", "category", "target")

_SUFFIX = "(?i:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")"
# The image's suffix marks the end of the path, so that a path may hold any separator.
ROW = re.compile(rf'(?:"(.*{_SUFFIX})\s*"|([^"].*{_SUFFIX}))(?:\s*+[,;|]|\s)\s*(\S.*)')
# A quoted label, or one that is neither several columns nor several numbers. Empty columns may follow.
LABEL = re.compile(r'(?:"((?:[^"]|"")*+)"|(?![-\d.]+\s[-\d.\s]+$)([^"\t,;|][^\t,;|]*+))[\s,;|]*')


@dataclass(kw_only=True, eq=False)
class ImageList(ListedImages):
    """Images that a text file lists. It also takes the arguments of `ImageSet`.

    Args:
        file: A UTF-8 file with a path and a label on each line. A label is a class's number or name.
        root: The folder that the paths are relative to. By default the folder of `file`.
    """

    file: Path
    root: Path | None = None

    def __post_init__(self) -> None:
        self.file = file = Path(self.file).expanduser().absolute()
        if not file.is_file():
            raise UserError(f"The list file {file} {'is a folder' if file.is_dir() else 'does not exist'}.")
        listing = cached_listing(("list", file.resolve()), lambda: (_parse(file), [str(file.resolve())]))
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
    labels: list[str] = []
    line_numbers: list[int] = []
    split: Callable[[str], tuple[str, str]] = _split_after_path
    for number, line in enumerate(_lines(file), 1):
        if not line.strip(",;|\t ") or line.startswith("#"):
            continue
        if not paths and split is _split_after_path and (_splitter_for(line) or not re.search(r"[./\\\d]", line)):
            split = _splitter_for(line) or split  # a title, or the header
            continue
        try:
            path, label = split(line)
            if label in MISSING_LABELS:
                raise ValueError("the label is missing")
        except (ValueError, csv.Error) as error:
            raise UserError(f"{file}:{number}: {error}. The line is {line[:200]!r}.") from None
        paths.append(path.replace("\\", "/"))
        labels.append(label)
        line_numbers.append(number)
    if not paths:
        raise UserError(f"{file} lists no images.")
    return Listing.of(paths, *number_labels(labels, lambda index: f"{file}:{line_numbers[index]}"))


def _split_after_path(line: str) -> tuple[str, str]:
    if not (row := ROW.fullmatch(line.strip())):
        raise ValueError("expected an image's path and then its label, such as 'cats/1.jpg cat'")
    quoted, bare, rest = row.groups()
    return bare or quoted.replace('""', '"'), _label(rest)


@lru_cache(2**15)
def _label(text: str) -> str:
    if not (match := LABEL.fullmatch(text)):
        raise ValueError(
            "expected one label after the path. Put a label that holds a separator in double quotes; "
            "with more columns, add a first line that names two of them 'path' and 'label'"
        )
    return (match[2] or match[1].replace('""', '"')).strip()


def _splitter_for(header: str) -> Callable[[str], tuple[str, str]] | None:
    """Returns a parser for the columns that `header` names, or None if it names none or just a path and a label."""
    separator = max("\t;,|", key=header.count)
    names = [re.sub("[^a-z]", "", name.lower()) for name in header.split(separator)]
    path, label = (next((names.index(n) for n in known if n in names), None) for known in (PATH_COLUMNS, LABEL_COLUMNS))
    if path is None or label is None or (path, label, len(names)) == (0, 1, 2):
        return None
    return partial(_split_columns, separator, len(names), path, label)


def _split_columns(separator: str, count: int, path: int, label: int, line: str) -> tuple[str, str]:
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    if len(cells) <= max(path, label) or any(cells[count:]) or not cells[path]:
        raise ValueError(f"expected the {count} columns that the first line names")
    return cells[path], cells[label]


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
    lines = [line.strip(" \ufeff") for line in text.split("\n")]  # concatenated files keep their byte order marks
    if len(longest := max(lines, key=len)) > MAX_LINE_CHARACTERS:
        raise UserError(f"{file}:{lines.index(longest) + 1}: the line has over {MAX_LINE_CHARACTERS} characters.")
    return lines
