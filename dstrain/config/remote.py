"""Configs at a URL: fetching them, and what they may ask for unless the user trusts them."""

import re
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NoReturn
from urllib.parse import quote, unquote, urljoin, urlsplit

from dstrain.config.secrets import hide_in_text
from dstrain.errors import UserError

FETCH_SECONDS = 20

_TARGET_KEY = re.compile(
    r"(.*\.)?target|task|model|dataloader\.(train|val)|solver\.(parts\..*\.)?(optimizer|scheduler)", re.DOTALL
)
# A bare name is only ever looked up among the built-ins. timm's names with a second colon mean a repository or folder.
_BUILT_IN = re.compile(r"\w+|timm:[\w.-]+")
# Through these, a library would read a file of its own choice, or fetch code.
_LOADING_KEY = re.compile(r"trust_remote_code|\w+_implementation|checkpoint_path|pretrained_cfg\w*|cache_dir|nvme_path")
# The other sections include monitors, which send data out and write files.
_DEEPSPEED_KEY = re.compile(
    r"zero_\w+|bf16|bfloat16|fp16|torch_autocast|data_types|optimizer|scheduler|train_\w+|gradient_\w+|aio"
    r"|steps_per_print|wall_clock_breakdown|prescale_gradients|communication_data_type"
)


class Fetched(str):
    """A string that came from a URL. Its type keeps it recognisable through includes, merges and overrides."""

    url: str


def fetched(text: str, url: str) -> Fetched:
    marked = Fetched(text)
    marked.url = url
    return marked


def is_url(origin: str) -> bool:
    return origin.lower().startswith(("http://", "https://"))


def beside(url: str, name: str) -> str:
    """Resolves `name` against `url`, and raises if the result is not on the same server."""
    with suppress(ValueError):
        found = urljoin(url, name)
        if urlsplit(found)[:2] == urlsplit(url)[:2]:
            return found
    raise UserError(hide_in_text(f"{url} names {name}, but may refer only to files on its own server."))


def fetch(url: str, most_bytes: int) -> bytes:
    """Downloads `url`, and stops reading soon after `most_bytes`."""
    from http.client import HTTPException
    from urllib.request import Request, urlopen

    body, deadline = bytearray(), time.monotonic() + FETCH_SECONDS
    try:
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        request = Request(parts._replace(netloc=host, path=quote(parts.path, safe="/%:@+,;=")).geturl())
        if login:
            request.add_unredirected_header("Authorization", f"Basic {b64encode(unquote(login).encode()).decode()}")
        with urlopen(request, timeout=FETCH_SECONDS) as response:
            while len(body) <= most_bytes and (chunk := response.read1(2**16)):
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
                body += chunk
            if len(body) <= most_bytes and response.length:
                raise OSError("the answer broke off")
    except (OSError, ValueError, HTTPException) as error:
        cause = "it is not a valid address" if isinstance(error, ValueError) else getattr(error, "reason", error)
        raise UserError(f"Cannot fetch {hide_in_text(url)}: {cause}.") from None
    if body.lstrip()[:14].lower().startswith((b"<!doctype html", b"<html")):
        raise UserError(f"{hide_in_text(url)} is a web page. Give the address of the raw file.")
    return bytes(body)


def require_harmless(tree: dict[str, Any]) -> None:
    """Refuse fetched text that would import code, hand arguments to such code, or reach another server."""
    for key, name, value in _walk(tree):
        if isinstance(value, Fetched) and _TARGET_KEY.fullmatch(key) and not _BUILT_IN.fullmatch(value):
            refuse(value, f"{key} is {value}, which is not built in")
        if isinstance(value, Fetched) and "://" in value:
            refuse(value, f"{key} is an address")
        if isinstance(name, Fetched) and _LOADING_KEY.fullmatch(name) and value:
            refuse(name, f"it sets {key}")
        if isinstance(name, Fetched) and key == f"deepspeed.{name}" and not _DEEPSPEED_KEY.fullmatch(name):
            refuse(name, f"it sets {key}")
        if isinstance(value, dict) and not _BUILT_IN.fullmatch(str(value.get("target", "default"))):
            for _, *texts in _walk(value.get("params")):
                for text in texts:
                    if isinstance(text, Fetched):
                        refuse(text, f"it gives params to {value['target']}, which is not built in")


def refuse(text: Fetched, cause: str) -> NoReturn:
    message = hide_in_text(f"{text.url} is not trusted, and {cause}")
    raise UserError(f"{message}. Read the file, and add --trust_config if it is safe.")


def marked(tree: Any, url: str) -> Any:
    """Returns a copy of `tree` with every string marked as coming from `url`."""
    return _map_text(tree, lambda text: fetched(text, url))


def unmarked(tree: Any) -> Any:
    """Returns a copy of `tree` with plain strings in place of `Fetched` ones."""
    return _map_text(tree, lambda text: str(text) if isinstance(text, Fetched) else text)


def _map_text(value: Any, convert: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_map_text(name, convert): _map_text(item, convert) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, convert) for item in value]
    return convert(value) if isinstance(value, str) else value


def _walk(node: Any, above: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yields the dotted key, the last name and the value of everything below `node`."""
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else []
    for name, value in children:
        yield f"{above}{name}", name, value
        yield from _walk(value, f"{above}{name}.")
