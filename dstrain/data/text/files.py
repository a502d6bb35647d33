"""Finds the files of a text data set, and refuses formats that are not supported."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from dstrain.data.listing import files_below
from dstrain.errors import UserError

JSON = (".jsonl", ".ndjson", ".json")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
_MARKUP = (".md", ".rst")
_TEXT = (".txt", ".text", *_MARKUP)
# Data in these formats would be learned as raw text if it is named, or be missed if it lies in a folder.
_OTHER_FORMATS = (
    *(".parquet", ".pq", ".arrow", ".feather", ".orc", ".avro", ".csv", ".tsv", ".psv", ".xls", ".xlsx", ".ods"),
    *(".zst", ".zstd", ".lz4", ".zip", ".7z", ".tar", ".tgz"),
)
_ENDINGS = tuple(kind + compression for kind in JSON + _TEXT + _OTHER_FORMATS for compression in ("", *COMPRESSIONS))
# Names such as "source" count only in capitals, since source.txt may well be the data.
_DESCRIPTION = re.compile(
    r"(?i:(readme|licen[cs]e)(([-_.]\w+)?\.(md|rst|txt))?|dataset_(infos?|dict)\.json|requirements\.txt)"
    r"|(AUTHORS|CHANGELOG|CITATION|CONTRIBUTING|COPYING|DATASHEET|DATA(SET)?_?CARD|NOTICE|SOURCES?)(\.(md|rst|txt))?"
)


def find_files(patterns: Sequence[str]) -> list[Path]:
    """Returns the data files that `patterns` name. Each is a file, a folder or a shell-style pattern."""
    files: list[Path] = []
    for pattern in map(os.path.expanduser, patterns):
        if not (matches := [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))):
            raise UserError(f"{pattern} does not exist.")
        found = [
            file for path in map(Path, matches) for file in (files_below(path, _ENDINGS) if path.is_dir() else [path])
        ]
        for file in found:
            if kind_of(file) in _OTHER_FORMATS:
                raise UserError(
                    f"{file} is a {kind_of(file)} file, which is not read. Convert it to JSON Lines or, if it is no "
                    "part of the data, give params.files a pattern that leaves it out."
                )
        if not (found := found if os.path.isfile(pattern) else _without_descriptions(found)):
            raise UserError(f"{pattern} holds no data in a file that ends in {', '.join(_TEXT + JSON)}.")
        files += found
    return list(dict.fromkeys(file.absolute() for file in files))


def kind_of(file: Path) -> str:
    """Returns the file's suffix, ignoring a compression suffix such as .gz."""
    return (file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file).suffix.lower()


def _without_descriptions(files: list[Path]) -> list[Path]:
    """Leaves out READMEs and licences, unless the data is itself a collection of Markdown or reST pages."""
    data = [file for file in files if not _DESCRIPTION.fullmatch(file.name)]
    kinds = set(map(kind_of, data))
    return files if kinds.intersection(_MARKUP) and kinds.isdisjoint(JSON) else data
