"""Loads a model's tokenizer or makes one of bytes, and sets the tokens at which generation stops."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from dstrain.data.text.chatml import CHATML
from dstrain.errors import UserError
from dstrain.models.from_hf import fetching
from dstrain.tasks.lm.generation import stop_tokens

BYTES = "bytes"
_END = "<|endoftext|>"


def load_tokenizer(name: str, revision: str | None, chat_template: str | None) -> Any:
    tokenizer = byte_tokenizer() if name == BYTES else _published(name, revision)
    if chat_template == "chatml":
        tokenizer.chat_template = CHATML
    elif chat_template:
        tokenizer.chat_template = chat_template if "{" in chat_template else _read_template(chat_template)
    return tokenizer


def stop_at(model: Any, tokenizer: Any, stops: Iterable[str]) -> None:
    """Adds `stops` and the tokenizer's end token to the tokens at which `generate` stops."""
    wanted = [*stop_tokens(model), tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(list(stops))]
    # Under another tokenizer than the model's own, an old stop token may be a piece of a word.
    tokens = [token for token in dict.fromkeys(wanted) if token in tokenizer.added_tokens_decoder] or stop_tokens(model)
    model.generation_config.eos_token_id = tokens[0] if len(tokens) == 1 else tokens or None


def byte_tokenizer() -> Any:
    """Returns a tokenizer with 257 tokens: one for each byte, and one that ends a document."""
    levels = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {symbol: number for number, symbol in enumerate(sorted(levels.alphabet()))}
    rules = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    rules.pre_tokenizer, rules.decoder = levels(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=rules, eos_token=_END)


def _published(name: str, revision: str | None) -> Any:
    remedy = f"Name one in task.params.tokenizer, or '{BYTES}'."
    try:
        with fetching(f"the tokenizer of {name}"):
            tokenizer = AutoTokenizer.from_pretrained(
                os.path.expanduser(name), revision=revision, trust_remote_code=False
            )
    except UserError as error:
        raise UserError(f"{error}\n{remedy}") from None
    # For a folder without its files, transformers makes up a tokenizer that knows only the special tokens.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"{name} has no tokenizer that the tokenizers library can read. {remedy}")
    return tokenizer


def _read_template(file: str) -> str:
    try:
        return Path(file).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"task.params.chat_template is neither a template nor a readable file: {error}") from None
