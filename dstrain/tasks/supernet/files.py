"""The files that the phases leave for each other. Rank 0 reads and writes them, and broadcasts what it reads."""

import csv
import io
import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from dstrain.checkpoint.location import Location
from dstrain.data.hashing import digest
from dstrain.distributed import ranks
from dstrain.errors import UserError

T = TypeVar("T")
log = logging.getLogger(__name__)


def exists(file: Location) -> bool:
    return ranks.from_first(ranks.rank() == 0 and file.exists())


def read_record(file: Location, *required: str) -> dict[str, Any] | None:
    if (content := ranks.from_first(file.read() if ranks.rank() == 0 and file.exists() else None)) is None:
        return None
    try:
        record = json.loads(content)
    except ValueError as error:
        raise UserError(f"{file} is damaged: {error}. Remove it, and run its phase again.") from None
    if not isinstance(record, dict) or not record.keys() >= set(required):
        raise UserError(f"{file} should hold {', '.join(required)}. Remove it, and run its phase again.")
    return record


def write_record(file: Location, record: dict[str, Any]) -> None:
    if ranks.rank() == 0:
        file.replace((json.dumps(record, indent=2) + "\n").encode())
    ranks.barrier()


def write_table(file: Location, rows: Sequence[dict[str, Any]]) -> None:
    if ranks.rank() == 0:
        writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        file.replace(text.getvalue().encode())


def digest_of_facts(facts: Any) -> str:
    return digest(json.dumps(facts, sort_keys=True).encode())


class Journal:
    """Stores results as they are found, so that a killed phase can continue.

    The folder is named by a digest of `facts`, which must hold all that the results depend on.
    """

    def __init__(self, phase_folder: Location, facts: dict[str, Any]) -> None:
        self._folder = phase_folder / "journal" / digest_of_facts(facts)
        self.results: dict[str, Any] = ranks.from_first(dict(self._read()) if ranks.rank() == 0 else {})

    def add(self, own: dict[str, Any]) -> None:
        """Gathers the results that each rank has found, and writes them to one new file."""
        found = {key: value for results in ranks.gather_objects(own) for key, value in results.items()}
        if ranks.rank() == 0:
            (self._folder / f"{digest_of_facts(list(found))}.json").replace(json.dumps(found).encode())
        self.results |= found

    def _read(self) -> Iterator[tuple[str, Any]]:
        for file in self._folder.children():
            if file.name.endswith(".json") and not file.name.startswith("."):
                try:
                    yield from json.loads(file.read()).items()
                except (ValueError, AttributeError):
                    log.warning(f"{file} is damaged, so its part of the work is done again.")
