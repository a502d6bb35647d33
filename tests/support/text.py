"""Tiny language models, a mixed corpus, and the stock model's loss on one document at a time."""

import json
import random

import numpy as np
import torch
import transformers

from dstrain.models.from_hf import hf_target
from dstrain.tasks.lm.task import LanguageModelling
from dstrain.tasks.lm.tokenizer import byte_tokenizer

END = "<|endoftext|>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
# Large first weights make the attention sharp and the logits wide, so that a wrong mask or cap shows.
SIZES = {
    "vocab_size": 257,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
}
LLAMA = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2}
ENCODER = SIZES | {"intermediate_size": 24, "initializer_range": 0.02}


def chat_tokenizer(template=TEMPLATE):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def build(name, params=None, **task_params):
    torch.manual_seed(0)
    return LanguageModelling(hf_target("model", str(name), params or {}).build(), **task_params)


def stock(architecture, params):
    torch.manual_seed(0)
    special = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    config = transformers.AutoConfig.for_model(architecture, **special, **params)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def publish(model, folder, **options):
    model.save_pretrained(folder, **options)
    chat_tokenizer().save_pretrained(folder)
    return folder


def chat(*contents):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]}


def write_lines(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(file)


def mixed_records(count):
    draw = random.Random(0)

    def words(most):
        return " ".join(draw.choices(["sea", "whale", "ship", "é"], k=draw.randint(1, most)))

    kinds = [lambda: {"text": words(14)}, lambda: chat(words(2), words(3)), lambda: {"text": words(2)}]
    return [kinds[number % 3]() for number in range(count)]


def stock_loss(model, documents):
    """The mean over all learned tokens of documents in the cache's form, by the model's own loss."""
    total = count = 0
    for stored in documents:
        tokens = torch.from_numpy(np.where(stored < 0, -1 - stored, stored)).long()[None]
        labels = torch.where(torch.from_numpy(stored < 0), -100, tokens)
        learned = int((labels[:, 1:] >= 0).sum())
        total, count = total + model(input_ids=tokens, labels=labels).loss * learned, count + learned
    return total / count
