"""Useful tokens per second and peak memory: dstrain through its command line, beside the Hugging Face Trainer.

Every contender has its own process, and they take turns. All fine-tune the same weights on the same records, in bf16
where the hardware has it. The Trainer takes `--batch` records per update, and dstrain as many tokens on average. A
useful token is a record's input, so neither padding nor its last token. Peak memory includes the final save.

The case `offload` needs a GPU with 80 GB, and has no peer.
"""

import argparse
import json
import random
import re
import resource
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import yaml
from harness import ROOT, deepspeed_command, machine, run

from dstrain.engine.precision import best_precision

ON_GPU = torch.cuda.is_available()
BF16 = best_precision(torch.device("cuda" if ON_GPU else "cpu")) == "bf16"
MODELS = {"text": "distilbert/distilgpt2", "chat": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PEERS = ("padded", "grouped", "flattened")
WARMUP = 3 if ON_GPU else 2  # the first update makes the optimizer's state, so the second still takes new memory
GROUPED_BATCHES = 50  # the Trainer sorts the records of this many batches by length


def write_records(file: Path, case: str, options: argparse.Namespace) -> float:
    """Records of log-normal length, as instruction data has. Returns their mean number of useful tokens."""
    from transformers import AutoTokenizer

    tokenizer, draw = AutoTokenizer.from_pretrained(options.model or MODELS[case]), random.Random(0)
    words = re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values()))
    lengths = []
    with file.with_suffix(".jsonl").open("w") as records, file.with_suffix(".ids").open("w") as encoded:
        while len(lengths) < 4 * GROUPED_BATCHES * options.batch:
            start, size = draw.randrange(len(words) - 9999), round(draw.lognormvariate(0, 0.8) * options.words) + 2
            text = words[start : start + size]
            if case == "text":
                record: Any = {"text": " ".join(text)}
                labels = ids = [*tokenizer(record["text"], verbose=False).input_ids, tokenizer.eos_token_id]
            else:
                turns = {"user": text[: size // 3 + 1], "assistant": text[size // 3 + 1 :]}
                record = {"messages": [{"role": role, "content": " ".join(part)} for role, part in turns.items()]}
                ids = tokenizer.apply_chat_template(record["messages"]).input_ids[:-1]
                asked = len(tokenizer.apply_chat_template(record["messages"][:1], add_generation_prompt=True).input_ids)
                labels = [-100] * asked + ids[asked:]
            if len(ids) <= options.length:
                print(json.dumps(record), file=records)
                print(json.dumps({"input_ids": ids, "labels": labels}), file=encoded)
                lengths.append(len(ids) - 1)
    return statistics.mean(lengths)


def run_trainer(mode: str, model_name: str, file: str, batch: int, updates: int) -> None:
    """`padded` is the Trainer as it comes. All three use its fused AdamW."""
    import transformers as hf

    records = [json.loads(line) for line in Path(file).read_text().splitlines()]
    tokenizer = hf.AutoTokenizer.from_pretrained(model_name)
    tokenizer.pad_token = tokenizer.eos_token
    collate = hf.DataCollatorWithFlattening() if mode == "flattened" else hf.DataCollatorForSeq2Seq(tokenizer)
    useful, moments = [], []

    class Trainer(hf.Trainer):
        def _get_train_sampler(self, *arguments: Any) -> Any:
            """An even spread of its own batches: with grouping, the first few would all be long."""
            order = list(super()._get_train_sampler(*arguments))
            timed = [int((number + 0.5) * GROUPED_BATCHES / updates) for number in range(updates)]
            batches = [order[number * batch : (number + 1) * batch] for number in [*range(WARMUP), *timed]]
            useful.extend(sum(len(records[index]["input_ids"]) - 1 for index in each) for each in batches)
            return [index for each in batches for index in each]

    class Clock(hf.TrainerCallback):
        def on_step_end(self, *arguments: Any, **others: Any) -> None:
            if ON_GPU:
                torch.cuda.synchronize()
            moments.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as scratch:
        settings = hf.TrainingArguments(
            scratch,
            per_device_train_batch_size=batch,
            max_steps=WARMUP + updates,
            optim="adamw_torch_fused",
            bf16=BF16,
            use_cpu=not ON_GPU,
            train_sampling_strategy="group_by_length" if mode == "grouped" else "random",
            report_to=[],
            disable_tqdm=True,
        )
        flash = mode == "flattened" and hf.utils.is_flash_attn_2_available()
        attention = "flash_attention_2" if flash else "sdpa"
        model = hf.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32, attn_implementation=attention)
        Trainer(model, settings, collate, records, callbacks=[Clock()]).train()
    seconds = sum(later - earlier for earlier, later in pairwise(moments[WARMUP - 1 :]))
    peak = torch.cuda.max_memory_allocated() if ON_GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print("\nRESULT", json.dumps([sum(useful[WARMUP:]) / seconds, peak]))


def run_dstrain(config: dict[str, Any]) -> tuple[float, int, list[dict[str, Any]]]:
    """Useful tokens per second after the warm-up, peak memory, and the logged updates."""
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "run.yaml")).write_text(yaml.safe_dump(config))
        output = run(deepspeed_command(1, "--config_file", file, "--output", scratch, "--log_frequency", 1))
        rows = [json.loads(line) for line in Path(scratch, "run/logs/metrics.jsonl").read_text().splitlines()][WARMUP:]
        peak = json.loads(Path(scratch, "run/summary.json").read_text())["peak_memory_bytes"]
    tokens, samples = re.findall(r"([\d,]+) tokens fill \S+ of ([\d,]+)", output.replace(",", ""))[0]
    return statistics.harmonic_mean(row["samples_per_second"] for row in rows) * int(tokens) / int(samples), peak, rows


def compare(case: str, options: argparse.Namespace, folder: Path) -> None:
    model, mean = options.model or MODELS[case], write_records(file := folder / case, case, options)
    rows = max(round(mean * options.batch / options.length), 1)
    source = {"files": f"{file}.jsonl", "length": options.length, "cache_dir": str(folder)}
    config = {
        "task": "lm",
        "model": f"hf:{model}",
        "dataloader": {"train": {"target": "text", "params": source}, "global_batch_size": rows},
        "solver": {
            "max_iterations": WARMUP + options.updates,
            "precision": "bf16" if BF16 else "fp32",
            "clip_grad_norm": 1,
            "optimizer": {"target": "adamw", "params": {"lr": 5e-5, "weight_decay": 0}},
        },
    }
    results: dict[str, list[Any]] = {contender: [] for contender in ["dstrain", *options.against]}
    for _ in range(options.rounds):
        results["dstrain"].append(run_dstrain(config)[:2])
        for peer in options.against:
            job = json.dumps([peer, model, f"{file}.ids", options.batch, options.updates])
            output = run([sys.executable, __file__, "--as_trainer", job])
            results[peer].append(json.loads(output.rpartition("\nRESULT")[2].splitlines()[0]))
    print(f"\n{model}, {config['solver']['precision']}, {case} records of {mean:.0f} tokens on average")
    print(f"An update is {options.batch} records ({mean * options.batch:.0f} tokens), or {rows} × {options.length}")
    medians = {name: [statistics.median(each) for each in zip(*found, strict=True)] for name, found in results.items()}
    for name, (rate, peak) in medians.items():
        ratio = medians["dstrain"][0] / rate
        print(f"  {name:10} {rate:9,.0f} tokens/s  {peak / 2**30:5.2f} GiB  dstrain is {ratio:.2f}×", flush=True)


def train_offloaded(folder: Path) -> None:
    """5.4 billion parameters, whose 87 GB of training state exceed the card."""
    (file := folder / "long.txt").write_text(" ".join(topics.values()))
    source = {"files": str(file), "length": 2048, "cache_dir": str(folder)}
    solver = {"max_iterations": WARMUP + 1, "compile": False, "activation_checkpointing": "full"}
    config = {
        "base": str(ROOT / "model_configs/lm/llama_1b_pretrain.yaml"),
        "task": {"params": {"tokenizer": "bytes"}},
        "model": {"params": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 23}},
        "dataloader": {"train": {"params": source}, "val": None, "global_batch_size": 4, "micro_batch_size": 4},
        "solver": solver | {"scheduler": {"params": {"warmup_iterations": 1}}},
        "deepspeed": "zero3_offload",
    }
    rate, peak, rows = run_dstrain(config)
    mfu = f"MFU {statistics.median(row['mfu'] for row in rows):.1%}" if "mfu" in rows[0] else "MFU unknown"
    print(f"\noffload: {rate:,.0f} tokens/s  {peak / 2**30:.1f} GiB  {mfu}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*MODELS, "offload"], default=["text"])
    parser.add_argument("--model", help="a name on the hub or a folder, in place of the case's model")
    parser.add_argument("--against", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3 if ON_GPU else 1)
    parser.add_argument("--updates", type=int, default=25 if ON_GPU else 5, help="that are timed")
    parser.add_argument("--batch", type=int, default=32 if ON_GPU else 8)
    parser.add_argument("--words", type=int, default=88, help="in a record of median length")
    parser.add_argument("--length", type=int, default=512, help="of a row, and of the longest record")
    parser.add_argument("--as_trainer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_trainer:
        run_trainer(*json.loads(options.as_trainer))
        return
    if not ON_GPU and set(options.cases) - MODELS.keys():
        parser.error("offload needs a GPU.")
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        for case in options.cases:
            if case in MODELS:
                compare(case, options, Path(folder))
            else:
                train_offloaded(Path(folder))


if __name__ == "__main__":
    main()
