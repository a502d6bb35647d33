"""From labels as text to class numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

from dstrain.errors import UserError

MAX_CLASSES = 2**22
NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]\d+)?")


def class_name(text: str) -> str:
    """Normalises a name, since macOS encodes accents differently from Linux and Windows."""
    return unicodedata.normalize("NFC", text)


def number_labels(texts: Sequence[str], place: Callable[[int], str]) -> tuple[list[int], list[str]]:
    """Returns the labels and the class names. Numbers are used as they are, and names are numbered in sorted order.

    `place(index)` tells where a text was read, for error messages.
    """

    def refusal(text: str, cause: str) -> UserError:
        return UserError(f"{place(texts.index(text))}: the label '{text}' {cause}.")

    counts = Counter(texts)
    values = {text: float(text) for text in counts if NUMBER.fullmatch(text)}
    if 2 * sum(counts[text] for text in values) > len(texts):
        for text in counts:
            if text not in values:
                raise refusal(text, "is no number, as most others are. Use numbers or names throughout")
            if not (0 <= values[text] < MAX_CLASSES and values[text].is_integer()):
                raise refusal(text, f"is not a whole number from 0 to {MAX_CLASSES - 1}")
        numbers = {text: int(value) for text, value in values.items()}
        return [numbers[text] for text in texts], [str(number) for number in range(max(numbers.values()) + 1)]

    spellings: dict[str, str] = {}
    for text, _ in counts.most_common():
        name = class_name(text)
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        # Single letters may well be classes in both cases.
        if len(name) > 1 and (usual := spellings.setdefault(plain, name)) != name:
            raise refusal(text, f"is nearly '{usual}'. Spell them alike, or give the classes clearly different names")
    by_name = {name: number for number, name in enumerate(sorted(set(map(class_name, counts))))}
    numbers = {text: by_name[class_name(text)] for text in counts}
    return [numbers[text] for text in texts], list(by_name)
