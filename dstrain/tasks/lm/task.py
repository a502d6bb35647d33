"""Next-token prediction with any of transformers' causal language models."""

import json
import logging
import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from torch import Tensor, nn
from transformers import GenerationMixin

from dstrain.checkpoint.weights import Weights
from dstrain.config.schema import Count, Natural, NonNegative, Patterns
from dstrain.data.text.chat import ChatFormat
from dstrain.data.text.display import LEGEND, Shown, bracketed, parts_of, show_records
from dstrain.data.text.rows import PackedText, Rows, rows_of
from dstrain.errors import UserError
from dstrain.models.from_hf import Origin
from dstrain.models.modes import evaluating
from dstrain.tasks.base import Loss, Step, Task
from dstrain.tasks.lm.adapting import adapted
from dstrain.tasks.lm.attention import can_pack
from dstrain.tasks.lm.balancing import BalancingLoss
from dstrain.tasks.lm.causality import require_causal
from dstrain.tasks.lm.data import longest_row, rows_for, summary_of
from dstrain.tasks.lm.export import Export
from dstrain.tasks.lm.generation import encode_prompt, generate, in_batches, opening_of, room_after, stop_tokens
from dstrain.tasks.lm.lora import Adapters, Lora
from dstrain.tasks.lm.pretrained import as_weights, download, readers_for
from dstrain.tasks.lm.scoring import Scorer
from dstrain.tasks.lm.tokenizer import BYTES, load_tokenizer, stop_at
from dstrain.tasks.services import Prediction

_LOGGED_CHARACTERS = 800
# These params say how a model is fetched or trained, and leave what it computes as published.
_TRAINING_PARAMS = re.compile(r"pretrained|revision|use_cache|.*drop.*|.*router_(aux|logits).*")

log = logging.getLogger(__name__)


class LanguageModelling(Task):
    """Trains a causal language model of transformers on text or chats.

    Args:
        tokenizer: A name on the hub, a folder, or "bytes". By default the model's own, or bytes for a bare
            architecture.
        chat_template: A Jinja template, its file, or "chatml". By default the tokenizer's.
        packing: Whether documents share rows. With "auto" they do if the model allows it.
        lora: Train LoRA adapters with these settings, and freeze the rest.
        prompts: Continued into the log at each evaluation. By default the start of the first validation document.
        sample_tokens: The length of those continuations. 0 turns them off.
    """

    model: Any

    def __init__(
        self,
        model: nn.Module,
        tokenizer: str | None = None,
        chat_template: str | None = None,
        packing: bool | Literal["auto"] = "auto",
        lora: Lora | None = None,
        prompts: Patterns | None = None,
        sample_tokens: Natural = 48,
    ) -> None:
        super().__init__(model)
        if not isinstance(model, GenerationMixin):
            raise UserError(f"lm needs a causal language model of transformers, not a {type(model).__name__}.")
        _require_pad_token(model)
        self.origin: Origin | None = getattr(model, "origin", None)
        if lora and not (self.origin and self.origin.pretrained):
            raise UserError("params.lora needs a pretrained model: hf: and a name on the hub, or a folder.")
        if packing is True and not can_pack(model):
            raise UserError(f"params.packing: in {type(model).__name__}, documents that share a row would mix.")
        self.packing = bool(packing) and can_pack(model)
        self.prompts, self.sample_tokens = prompts, sample_tokens
        own = (self.origin.name, self.origin.revision) if self.origin else (self.model.name_or_path or BYTES, None)
        name, revision = (tokenizer, None) if tokenizer else own
        self._load_tokenizer = partial(load_tokenizer, name, revision, chat_template)
        self._base_names = dict.fromkeys(model.state_dict(keep_vars=True), True)
        self._openings: list[list[int]] = []
        self._texts: dict[str, PackedText] = {}
        self._published_stops, self._is_causal = stop_tokens(model), False
        self.scorer, self.balancing = Scorer(model, self.packing), BalancingLoss.of(model)
        self.adapters = Adapters(model, lora) if lora else None

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._load_tokenizer()
        for settings in (self.model.config.get_text_config(), self.model.generation_config):
            for name in ("bos_token_id", "eos_token_id"):
                if getattr(settings, name, None) is None:
                    setattr(settings, name, getattr(tokenizer, name))
        stop_at(self.model, tokenizer, ChatFormat(tokenizer).usual_stops())
        return tokenizer

    def starting_weights(self) -> Weights | None:
        if not (self.origin and self.origin.pretrained):
            return None
        stored = download(self.origin)
        readers = readers_for(self.model, self._base_names, stored)
        return as_weights(stored.origin, self.adapters.around(readers) if self.adapters else readers)

    def adapt_weights(self, weights: Weights) -> Weights:
        return as_weights(weights.origin, adapted(weights, self.model, self._base_names, self.adapters))

    def training_data(self, dataset: Any) -> PackedText:
        text = self._rows(dataset, "train")
        stop_at(self.model, self.tokenizer, text.notes["stops"])
        tokens, rows = text.notes["tokens"], f"{len(text):,} {'packed' if self.packing else 'padded'} rows"
        log.info(f"{tokens:,} tokens fill {tokens / (len(text) * text.length):.1%} of {rows} of {text.length}.")
        sample = bracketed(parts_of(text.documents(0)[0], self.tokenizer), _LOGGED_CHARACTERS)
        log.info(f"A sample, in which {LEGEND}: {sample}")
        return text

    def validation_data(self, dataset: Any) -> PackedText:
        text = self._rows(dataset, "val")
        given = [encode_prompt(self.tokenizer, prompt) for prompt in self.prompts or []]
        self._openings = [opening_of(text.documents(0)[0])] if self.prompts is None else given
        for prompt in self._openings:
            room_after(self.model, prompt, self.sample_tokens)  # refuse a long one before training
        return text

    def show_records(self, dataset: Any) -> Iterator[Shown]:
        """Yields each record with the spans that are learned, for `dstrain inspect`."""
        return show_records(dataset, self.tokenizer, longest_row(dataset, self.model))

    def sample_batch(self, dataset: Any, count: int) -> Rows:
        """Returns full rows of one document each, which need the most memory."""
        length = dataset.length if isinstance(dataset, PackedText) else self._length(dataset)
        return rows_of([[np.zeros(length + 1, np.int32)]] * count, length)

    def counts(self, batch: Rows) -> dict[str, float]:
        return {"tokens": batch.learned}

    def loss(self, batch: Rows, step: Step) -> Loss:
        total = self.model(rows=batch)
        if not self.balancing:
            return Loss(total, per="tokens")
        # The plan's trial pass comes without `before_update`, and must not wait for other ranks.
        balancing = self.balancing(batch, step.kept.get("routed"), share_counts="routed" in step.kept)
        return Loss(total + balancing, per="tokens", terms={"balancing_loss": balancing})

    def before_update(self, micro_batches: Sequence[Rows], step: Step) -> None:
        if self.balancing:
            step.kept["routed"] = self.balancing.count_ahead(
                micro_batches, lambda batch: self.solver.infer(partial(self.scorer.route, batch))
            )

    def evaluate(self, batch: Rows) -> dict[str, Tensor | float]:
        return {"count": len(batch.tokens), "tokens": batch.learned, "loss": self.model(rows=batch)}

    def summarise(self, sums: dict[str, float]) -> dict[str, float]:
        loss = sums["loss"] / sums["tokens"]
        perplexity = math.exp(min(loss, 700))  # more would overflow
        return {"count": round(sums["count"]), "tokens": round(sums["tokens"]), "loss": loss, "perplexity": perplexity}

    def probe(self, batch: Rows) -> int:
        self.scorer.run_stock_operators(batch.tokens[:1])
        return 1

    def before_training(self) -> None:
        if not self._is_causal:
            with evaluating(self.model):
                self.solver.infer(partial(require_causal, self.model, self.solver.device))
            self._is_causal = True

    def before_evaluation(self) -> None:
        self.before_training()  # a run may only evaluate
        write = partial(generate, self.model, self.tokenizer, device=self.solver.device, most=self.sample_tokens)
        with evaluating(self.model):
            for prompt in self._openings if self.sample_tokens else []:
                (text,) = self.solver.infer(partial(write, [prompt]))
                log.info(f"sample  {self.tokenizer.decode(prompt)[-200:]!r} → {text!r}")

    @cached_property
    def _export(self) -> Export:
        return Export(self.model, self.tokenizer, self.adapters, self.solver)

    def output_files(self) -> list[str]:
        return self._export.names()

    def after_training(self) -> None:
        # transformers takes an adapter's configuration and stop tokens from its base model.
        learned = self.tokenizer.convert_tokens_to_ids(self._texts["train"].notes["stops"])
        has_own_params = not all(map(_TRAINING_PARAMS.fullmatch, self.solver.config.model.params))
        self._export.write(changes_base=has_own_params or not set(learned) <= set(self._published_stops))

    def summary_entries(self) -> dict[str, Any]:
        return {"text": {split: summary_of(text) for split, text in self._texts.items()}}

    def predict(
        self,
        request: Prediction,
        max_new_tokens: Count = 128,
        temperature: NonNegative = 0.0,
        top_p: Annotated[float, Field(gt=0, le=1)] = 1.0,
        top_k: Natural = 0,
        chat: bool | None = None,
        system: str | None = None,
        batch_size: Count = 16,
    ) -> Iterator[str]:
        """Yields one JSON line for each prompt, with its continuation."""
        sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k} if temperature else {}
        if not sampling and (top_p < 1 or top_k):
            raise UserError("--top_p and --top_k need a --temperature above 0.")
        encoded = [encode_prompt(self.tokenizer, prompt, chat, system) for prompt in request.inputs]
        # A model that can be packed also takes a padding mask and positions, so its prompts can share a batch.
        batches = in_batches(self.model, encoded, max_new_tokens, batch_size if self.packing else 1)
        write = partial(generate, self.model, self.tokenizer, device=request.device, most=max_new_tokens, **sampling)
        for prompt, text in zip(request.inputs, chain.from_iterable(map(write, batches)), strict=True):
            yield json.dumps({"prompt": prompt, "text": text}, ensure_ascii=False)

    def _length(self, dataset: Any) -> int:
        """Returns the row length for `dstrain plan`, which may run on a machine that lacks the text."""
        most = longest_row(dataset, self.model)
        try:
            return int(min(dataset.length or dataset.fitting_length(dataset.tokenise(self.tokenizer)), most))
        except UserError as error:
            log.info(f"{error}\nPlanning for rows of {(length := int(min(dataset.min_length, most)))} tokens.")
            return length

    def _rows(self, dataset: Any, split: str) -> PackedText:
        fact = f"the {'training' if split == 'train' else 'validation'} set's packing"
        begun_with = self.resumed_from.get("facts", {}).get(fact)
        self._texts[split] = rows_for(dataset, self.model, self.tokenizer, self.packing, begun_with)
        return self._texts[split]


def _require_pad_token(model: Any) -> None:
    """Refuses a model without a pad token if its forward pass looks for one, as those of XLM and RoBERTa do."""
    config, signs = model.config.get_text_config(), ("pad_index", "create_position_ids_from_input_ids")
    looks_for_padding = any(hasattr(module, sign) for module in model.modules() for sign in signs)
    if (looks_for_padding or config.model_type == "prophetnet") and getattr(config, "pad_token_id", None) is None:
        raise UserError(f"{config.model_type} needs model.params.pad_token_id. Give a token that the text never has.")
