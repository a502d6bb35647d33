"""Keeping credentials out of what a run writes."""

import re
from collections.abc import Iterator
from typing import Any

from dstrain.config.secret_names import is_secret

HIDDEN = "<hidden>"
_SHORTEST_REMEMBERED = 6

# A secret key may hold a slash, whereas after a host's colon comes a port. A name or a password may hold an @.
_LOGIN = re.compile(r"(?<=://)[^/\s@:?'\"{}\\]*:(?!\d+[/?])(?:(?!://)[^\s@])+(?:@[^/\s@]*)*(?=@)")
# A name alone may be a token, except where it is an account of ssh's or a container of Azure's.
_LONE_NAME = re.compile(r"(?<!ssh)(?<!sftp)(?<!abfs)(?<!abfss)(?<!wasb)(?<!wasbs)(://)[^/\s?'\"{}\\]+(?=@)")
_QUERY = re.compile(r"(://(?:(?!://)[^\s?])+\?)([^\s'\"]+)")
_SIGNING_PARAMETER = re.compile(r"(.*[-_])?(key|sig|signature)", re.IGNORECASE)
_RANDOM_TEXT = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w%+/=.~-]{12,}")
_HARMLESS_PARAMETERS = ("id", "ref", "rev", "revision", "version", "versionid", "file", "filename", "name", "path")
_KNOWN_FORMS = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|sk-(?=[\w-]{0,200}[A-Za-z0-9]{16})[\w-]{20,}|gh[opsu]_\w{30,}|github_pat_\w{20,}|glpat-[\w-]{20,}"
    r"|xox[abprs]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}\b|AIza[\w-]{35}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(-----END [A-Z ]*PRIVATE KEY-----)?"
    r"|(?<=[Bb]earer )(?=[\w.~+/-]*[\d_-])[\w.~+/-]{6,}=*"
    r"|(?<=Basic )(?=[A-Za-z+/]*[\d=])[A-Za-z\d+/]{12,}=*"
    r"|(?:(?<=\s-u )|(?<=\s--user ))[^\s:'\"]+:(?!\d+\b)[^\s'\"]+"  # a login as curl takes it
    r"|(?<=hooks\.slack\.com/)[\w/-]+|(?<=/api/webhooks/)[\w/-]+|(?<=api\.telegram\.org/bot)[\w:-]+"
)
_QUOTED = r"\"[^\"\n]*\"|'[^'\n]*'"
# A name and its value within a text: as in a connection string, a command line, JSON, and an HTTP header.
_NAMED_VALUES = [
    re.compile(rf"(?<![\w/-])([\w-]{{1,64}})=(?=({_QUOTED}|\{{[^}}\n]*\}}|[^\s;&'\"]{{1,2000}}))"),
    re.compile(rf"(?<![\w-])--([\w-]{{1,64}}) +(?=({_QUOTED}|[^\s-]\S*))"),
    re.compile(rf"[\"']([\w-]{{1,64}})[\"']: *(?=({_QUOTED}))"),
    re.compile(r"\b(Authorization|Cookie(?=: *[\w-]+=)|X-[\w-]{1,64}): *(?=([^\n'\"]+))", re.IGNORECASE),
    re.compile(r"^([\w-]{1,64}): ?(?=([^\s'\"/]\S*)$)"),
]

_HEADERS = ("Authorization", "Cookie")

_remembered: set[str] = set()


def hide_in_address(text: str, *, cautious: bool = True) -> str:
    """Hides the login and any signed query of each URL in `text`.

    If `cautious`, a query also counts as signed when one of its values looks random.
    """

    def is_signature(name: str, _: str, value: str) -> bool:
        looks_random = _RANDOM_TEXT.fullmatch(value or name) and name.lower() not in _HARMLESS_PARAMETERS
        return bool(is_secret(name, value) or _SIGNING_PARAMETER.fullmatch(name) or (cautious and looks_random))

    def query(found: re.Match[str]) -> str:
        signed = any(is_signature(*parameter.partition("=")) for parameter in re.split("[&;]", found[2]))
        return found[1] + HIDDEN if signed else found[0]

    return _QUERY.sub(query, _LONE_NAME.sub(rf"\1{HIDDEN}", _LOGIN.sub(HIDDEN, text)))


def hide_in_text(text: str) -> str:
    """Hides credentials in a log line or an error message, including any that the loaded config holds."""
    for secret in sorted(_remembered, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _hide_named_values(_KNOWN_FORMS.sub(HIDDEN, hide_in_address(text)))


def hide_secrets(value: Any) -> Any:
    """Returns a copy of a config's tree with `<hidden>` in place of each credential."""
    if isinstance(value, dict):
        return {
            hide_secrets(key): HIDDEN if _is_secret_entry(key, value) else hide_secrets(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [
            HIDDEN if _follows_secret_name(place, value) else hide_secrets(item) for place, item in enumerate(value)
        ]
    if not isinstance(value, str):
        return value
    is_template = "{{" in value or "{%" in value
    is_prose = is_template or " " in value.strip()
    text = _KNOWN_FORMS.sub(HIDDEN, hide_in_address(value, cautious=not is_prose))
    return text if is_template else _hide_named_values(text)


def has_hidden(value: Any) -> bool:
    """Whether `value` has a part that `hide_secrets` hid. A chat template's own <hidden></hidden> does not count."""
    return HIDDEN in str(value) and "</hidden>" not in str(value)


def remember_secrets(value: Any) -> None:
    """Registers the credentials in a tree for `hide_in_text`. Short ones are skipped, as they occur inside words."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            secret = _is_secret_entry(key, value) if isinstance(value, dict) else _follows_secret_name(key, value)
            for part in (item if isinstance(item, list) else [item]) if secret else []:
                _remember(part)
            remember_secrets(item)
    elif isinstance(value, str):
        for login in _LOGIN.findall(value):
            _remember(login.partition(":")[2])
        for start, stop in _named_secrets(value) if "{%" not in value else []:
            _remember(value[start:stop].strip("'\""))


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value of nested mappings with its dotted key."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def _remember(value: Any) -> None:
    if isinstance(value, str | int) and len(text := str(value)) >= _SHORTEST_REMEMBERED and text not in HIDDEN:
        _remembered.add(text)


def _is_secret_entry(key: Any, mapping: dict[Any, Any]) -> bool:
    if key == "key" and mapping.keys() & {"secret", "token", "endpoint_url"}:  # the other half of an S3 login
        return bool(mapping[key])
    return is_secret(mapping.get("name", mapping.get("key")) if key == "value" else key, mapping[key])


def _follows_secret_name(place: int, items: list[Any]) -> bool:
    """Whether an item follows a credential's name, as in ["--password", "x"] or ["Authorization", "x"]."""
    name = items[place - 1] if place and isinstance(items[place - 1], str) else ""
    is_header = len(items) == 2 and name[:1].isupper() and (name.isupper() or "-" in name or name in _HEADERS)
    return (name.startswith("--") or is_header) and "=" not in name and is_secret(name, items[place])


def _named_secrets(text: str) -> list[tuple[int, int]]:
    found = (match for pattern in _NAMED_VALUES for match in pattern.finditer(text))
    return sorted(match.span(2) for match in found if is_secret(match[1], match[2].strip("'\"")))


def _hide_named_values(text: str) -> str:
    parts, done = [], 0
    for start, stop in _named_secrets(text):
        parts += [text[done:start], HIDDEN] if start >= done else []
        done = max(done, stop)
    return "".join([*parts, text[done:]])
