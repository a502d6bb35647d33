"""Keeping credentials out of what a run writes."""

import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "<hidden>"
_SECRET_KEY = re.compile(
    r"(.*_)?(password|passwd|secret|secret_key|api_?key|access_key|access_key_id|credentials?|authorization)"
    r"|((.*_)?(hf|hub|auth|access|api|session|security|bearer|sas)_)?token",
    re.IGNORECASE,
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_URL_QUERY = re.compile(r"(://[^\s?]+\?)[^\s'\"]+")


def is_secret(key: Any) -> bool:
    return bool(_SECRET_KEY.fullmatch(str(key)))


def hide_in_text(text: str) -> str:
    """Blank the login and the query, which may be a signature, of each address in `text`."""
    return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(HIDDEN, text))


def hide_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: HIDDEN if is_secret(key) and isinstance(v, str) else hide_secrets(v) for key, v in value.items()}
    if isinstance(value, list):
        return [hide_secrets(item) for item in value]
    return hide_in_text(value) if isinstance(value, str) else value


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of nested mappings, under its dotted key."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value
