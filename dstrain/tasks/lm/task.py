"""Next-token prediction with any of transformers' causal language models."""

import json
import logging
import math
import tempfile
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from torch import Tensor, nn
from transformers import GenerationMixin

from dstrain.checkpoint.weights import Weights, open_weights
from dstrain.config.schema import Count, Natural, NonNegative, Patterns
from dstrain.data.text.rows import PackedText, Rows, rows_of
from dstrain.data.text.sources import TextSource
from dstrain.errors import UserError
from dstrain.models.from_hf import Origin
from dstrain.ops import ranks
from dstrain.tasks.base import Loss, Step, Task
from dstrain.tasks.lm.attention import can_pack
from dstrain.tasks.lm.generation import encode_prompt, generate, in_batches, opening_of, position_limit, room_after
from dstrain.tasks.lm.lora import Adapters, Lora
from dstrain.tasks.lm.pretrained import as_weights, download, readers_for
from dstrain.tasks.lm.scoring import Scorer
from dstrain.tasks.lm.tokenizer import BYTES, load_tokenizer
from dstrain.tasks.services import Prediction

DEFAULT_LENGTH = 1024

log = logging.getLogger(__name__)


class LanguageModelling(Task):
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
        if self.model.config.model_type == "cpmant":
            raise UserError("lm cannot train cpmant: its loss would differ from the stock model's.")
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
        self.scorer = Scorer(model, self.packing)
        self.adapters = Adapters(model, lora) if lora else None

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._load_tokenizer()
        for settings in (self.model.config.get_text_config(), self.model.generation_config):
            for name in ("bos_token_id", "eos_token_id"):
                if getattr(settings, name, None) is None:
                    setattr(settings, name, getattr(tokenizer, name))
        return tokenizer

    def starting_weights(self) -> Weights | None:
        if not (self.origin and self.origin.pretrained):
            return None
        stored = download(self.origin)
        readers = readers_for(self.model, self._base_names, stored)
        return as_weights(stored.origin, self.adapters.around(readers) if self.adapters else readers)

    def training_data(self, dataset: Any) -> PackedText:
        text = self._rows(dataset)
        tokens, rows = text.notes["tokens"], f"{len(text):,} {'packed' if self.packing else 'padded'} rows"
        log.info(f"{tokens:,} tokens fill {tokens / (len(text) * text.length):.1%} of {rows} of {text.length}.")
        return text

    def validation_data(self, dataset: Any) -> PackedText:
        text = self._rows(dataset)
        given = [encode_prompt(self.tokenizer, prompt) for prompt in self.prompts or []]
        self._openings = [opening_of(text.documents(0)[0])] if self.prompts is None else given
        for prompt in self._openings:
            room_after(self.model, prompt, self.sample_tokens)  # refuse a long one before training
        return text

    def sample_batch(self, dataset: Any, count: int) -> Rows:
        """Full rows of one document each, which cost the most."""
        length = dataset.length if isinstance(dataset, PackedText) else self._length(dataset)
        return rows_of([[np.zeros(length + 1, np.int32)]] * count, length)

    def counts(self, batch: Rows) -> dict[str, float]:
        return {"tokens": batch.learned}

    def loss(self, batch: Rows, step: Step) -> Loss:
        return Loss(self.model(rows=batch[:4]), per="tokens")

    def evaluate(self, batch: Rows) -> dict[str, Tensor | float]:
        return {"count": len(batch.tokens), "tokens": batch.learned, "loss": self.model(rows=batch[:4])}

    def summarise(self, sums: dict[str, float]) -> dict[str, float]:
        loss = sums["loss"] / sums["tokens"]
        perplexity = math.exp(min(loss, 700))  # more would overflow
        return {"count": round(sums["count"]), "tokens": round(sums["tokens"]), "loss": loss, "perplexity": perplexity}

    def higher_is_better(self, metric: str) -> bool:
        return False

    def probe(self, batch: Rows) -> int:
        self.scorer.run_stock_operators(batch.tokens[:1])
        return 1

    def before_evaluation(self) -> None:
        was_training = self.model.training
        self.model.eval()
        write = partial(generate, self.model, self.tokenizer, device=self.solver.device, most=self.sample_tokens)
        for prompt in self._openings if self.sample_tokens else []:
            (text,) = self.solver.infer(partial(write, [prompt]))
            log.info(f"sample  {self.tokenizer.decode(prompt)[-200:]!r} → {text!r}")
        self.model.train(was_training)

    def after_training(self) -> None:
        """What `from_pretrained` needs beside the weights."""
        if ranks.rank():
            return
        with tempfile.TemporaryDirectory() as name:
            self.tokenizer.save_pretrained(folder := Path(name))
            if self.adapters and self.origin:
                trained = open_weights(self.solver.output / "model.safetensors")
                self.adapters.save(trained, folder, self.origin.name, self.origin.revision)
            else:
                self.model.config.architectures = [type(self.model).__name__]
                self.model.config.to_json_file(folder / "config.json")
                self.model.generation_config.to_json_file(folder / "generation_config.json")
            for file in filter(Path.is_file, folder.rglob("*")):
                (self.solver.output / str(file.relative_to(folder))).replace(file.read_bytes())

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
        """One JSON line for each prompt, with what the model wrote after it."""
        sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k} if temperature else {}
        if not sampling and (top_p < 1 or top_k):
            raise UserError("--top_p and --top_k need a --temperature above 0.")
        encoded = [encode_prompt(self.tokenizer, prompt, chat, system) for prompt in request.inputs]
        # What can be packed can be padded: it is plain attention, which heeds a mask, with positions that can be given.
        batches = in_batches(self.model, encoded, max_new_tokens, batch_size if self.packing else 1)
        write = partial(generate, self.model, self.tokenizer, device=request.device, most=max_new_tokens, **sampling)
        for prompt, text in zip(request.inputs, chain.from_iterable(map(write, batches)), strict=True):
            yield json.dumps({"prompt": prompt, "text": text}, ensure_ascii=False)

    def _length(self, dataset: Any) -> int:
        if not isinstance(dataset, TextSource):
            raise UserError(f"lm reads the target 'text' or another TextSource, not a {type(dataset).__name__}.")
        limit = position_limit(self.model) or math.inf
        if dataset.length and dataset.length > limit:
            raise UserError(f"params.length is {dataset.length}, but the model has only {limit} positions.")
        return dataset.length or int(min(DEFAULT_LENGTH, limit))

    def _rows(self, dataset: Any) -> PackedText:
        length = self._length(dataset)
        text = dataset.rows(self.tokenizer, length, self.packing)
        if text.notes["highest_token"] >= (known := self.model.config.get_text_config().vocab_size):
            raise UserError(
                f"the tokenizer has {len(self.tokenizer):,} tokens, but the model's vocab_size is {known:,}."
            )
        return text
