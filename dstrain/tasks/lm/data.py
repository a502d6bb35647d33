"""Turns a text source into rows for one model, and reports what was cut or left out."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dstrain.data.text.rows import PackedText
from dstrain.data.text.sources import TextSource
from dstrain.errors import UserError
from dstrain.tasks.lm.generation import position_limit

_OMISSIONS = ("skipped", "unprinted", "truncated", "dropped", "lost_tokens")

log = logging.getLogger(__name__)


def longest_row(source: Any, model: Any) -> float:
    """Returns the row length that the source asks for, or else the model's limit, which may be infinite."""
    if not isinstance(source, TextSource):
        raise UserError(f"lm reads the target 'text' or another TextSource, not a {type(source).__name__}.")
    limit = position_limit(model) or math.inf
    if source.length and source.length > limit:
        raise UserError(f"params.length is {source.length}, but the model has only {limit} positions.")
    return source.length or limit


def rows_for(
    source: TextSource, model: Any, tokenizer: Any, packing: bool, begun_with: str | None = None
) -> PackedText:
    """Tokenises and packs the source. In a resumed run, `begun_with` is the fingerprint of the run's packing."""
    most = longest_row(source, model)
    corpus = source.tokenise(tokenizer)
    if corpus.notes["highest_token"] >= (known := model.config.get_text_config().vocab_size):
        raise UserError(f"the tokenizer has {len(tokenizer):,} tokens, but the model's vocab_size is {known:,}.")
    text = source.pack(corpus, source.length or int(min(source.fitting_length(corpus), most)), packing)
    if begun_with and not source.length and text.fingerprint()["packing"] != begun_with:
        # Earlier versions always used min_length, and a resumed run must keep its rows.
        with suppress(UserError):
            earlier = source.pack(corpus, int(min(source.min_length, most)), packing)
            text = earlier if earlier.fingerprint()["packing"] == begun_with else text
    _log_omissions(text, is_at_limit=text.length == position_limit(model))
    return text


def summary_of(text: PackedText) -> Mapping[str, int]:
    return {"length": text.length} | {key: text.notes.get(key, 0) for key in ("documents", "tokens", *_OMISSIONS)}


def _log_omissions(text: PackedText, is_at_limit: bool) -> None:
    counts = summary_of(text)
    if counts["skipped"]:
        log.info(f"{counts['skipped']:,} records have nothing to learn, as by their label or weight, and are left out.")
    if counts["unprinted"]:
        log.info(f"{counts['unprinted']:,} messages have a part that the chat template does not print.")
    if counts["lost_tokens"]:
        log.warning(
            f"Of the chats longer than {text.length} tokens, {counts['truncated']:,} lose their end, and "
            f"{counts['dropped']:,} are left out since no reply begins by then. "
            + ("The model takes no more." if is_at_limit else "Raise params.length.")
        )
