"""The language-model peers, which train the Llama of a dstrain config on full rows of one document each.

`trainer` is the Hugging Face Trainer with bf16=True over fp32 weights, and `liger` adds use_liger_kernel=True. `plain`
is a loop with bf16 weights and no master copy, fused AdamW, and each block and the loss compiled.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
import yaml
from harness import print_step
from torch import Tensor

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# Rows in a pass. The Trainer holds all logits in fp32, so on a card of 80 GB it has room for fewer.
MICRO_BATCHES = {"trainer": 4, "liger": 8, "plain": 8}


def with_trainer(model: Any, rows: Tensor, micro: int, accumulation: int, options: argparse.Namespace) -> None:
    class Progress(hf.TrainerCallback):
        def on_step_end(self, settings: Any, state: Any, *_: Any, **__: Any) -> None:
            print_step(state.global_step, options.progress)

    with tempfile.TemporaryDirectory() as scratch:
        settings = hf.TrainingArguments(
            scratch,
            per_device_train_batch_size=micro,
            gradient_accumulation_steps=accumulation,
            max_steps=options.steps,
            bf16=ON_GPU,
            use_cpu=not ON_GPU,
            use_liger_kernel=options.loop == "liger",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        records = [{"input_ids": row, "labels": row} for row in rows]
        hf.Trainer(model, settings, train_dataset=records, callbacks=[Progress()]).train()


def plain_loop(model: Any, rows: Tensor, micro: int, accumulation: int, options: argparse.Namespace) -> None:
    model.bfloat16().train()
    for block in model.model.layers:
        block.compile()

    @torch.compile
    def loss(hidden: Tensor, ids: Tensor) -> Tensor:
        targets = F.pad(ids[:, 1:], (0, 1), value=-100)
        return F.cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), targets.flatten()) / accumulation

    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    updates = rows.to(DEVICE).unflatten(0, (-1, accumulation, micro))
    for step in range(options.steps):
        for ids in updates[step % len(updates)]:
            loss(model.model(ids, use_cache=False).last_hidden_state, ids).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print_step(step + 1, options.progress)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("loop", choices=MICRO_BATCHES)
    parser.add_argument("--progress", type=int, default=1, help="updates between the lines that it prints")
    options = parser.parse_args()
    config = yaml.safe_load(options.config.read_text())
    loader, options.steps = config["dataloader"], config["solver"]["max_iterations"]
    torch.manual_seed(0)
    with DEVICE:
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**config["model"]["params"]))
    batch = loader["global_batch_size"]
    rows = torch.randint(256, (64 * batch, loader["train"]["params"]["length"]))  # bytes, as dstrain gets
    micro = min(MICRO_BATCHES[options.loop], batch)
    (plain_loop if options.loop == "plain" else with_trainer)(model, rows, micro, batch // micro, options)


if __name__ == "__main__":
    main()
