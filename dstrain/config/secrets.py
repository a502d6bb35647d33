"""Keeping credentials out of what a run writes."""

import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "<hidden>"
_SECRET_KEY = re.compile(
    r"(.*_)?(password|passwd|secret|credentials?|authorization|connection_string)"
    r"|(.*_)?(secret|api|access|account|private)_?key(_id)?"
    r"|(?!(.*_)?(pad|eos|bos|unk|sep|mask|cls|class|reg|start|end)_token$)(.*_)?token"
)
# A secret key may hold a slash, whereas after a host's colon comes a port. A name or a password may hold an @.
_URL_LOGIN = re.compile(r"(?<=://)([^/\s@:]+:(?!\d+/)[^\s@]+(?:@[^/\s@]*)*|[^/\s]+)(?=@)")
_URL_QUERY = re.compile(r"(://[^\s?]+\?)[^\s'\"]+")


def is_secret(key: Any) -> bool:
    return bool(_SECRET_KEY.fullmatch(str(key).lower().replace("-", "_")))


def hide_in_text(text: str) -> str:
    """Blank the login and the query, which may be a signature, of each address in `text`."""
    return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(HIDDEN, text))


def hide_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        # Beside `secret`, a plain `key` is the other half of an S3 login.
        secret = {key for key in value if is_secret(key) or (key == "key" and "secret" in value)}
        return {
            key: HIDDEN if key in secret and item and item is not True else hide_secrets(item)
            for key, item in value.items()
        }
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
