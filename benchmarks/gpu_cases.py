"""The jobs that the GPU report times. Each config leaves every setting that bears on speed at its default."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from loading import make_jpegs

# A run is as long as a real one, because `compile: auto` looks at that. It is stopped once it has been timed.
UPDATES = 100_000
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
# A quarter of Llama 3 8B's layers and of its vocabulary, so that the blocks have their share of the work.
LLAMA_8B_WIDTHS = LLAMA_1B | {
    "vocab_size": 32064,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 8,
    "tie_word_embeddings": False,
}
TINY_LLAMA = LLAMA_1B | {"vocab_size": 272, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
TINY_LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}


@dataclass(frozen=True)
class Case:
    title: str
    config: dict[str, Any]
    warmup: int
    """Updates that are not timed. With files they must outlast the batches that workers read ahead."""
    log_frequency: int = 10
    make_data: Callable[[], None] = lambda: None
    tokens_per_sample: int | None = None
    flops_per_sample: float | None = None

    @property
    def batch(self) -> int:
        return self.config["dataloader"]["global_batch_size"]


def _config(model: Any, source: str, params: dict[str, Any], batch: int, **solver: Any) -> dict[str, Any]:
    optimizer = {"target": "adamw", "params": {"lr": 5e-5, "weight_decay": 0.05}}
    return {
        "model": model,
        "dataloader": {"train": {"target": source, "params": params}, "global_batch_size": batch},
        "solver": {"max_iterations": UPDATES, "save_iterations": UPDATES, "optimizer": optimizer, **solver},
    }


def _llama(title: str, sizes: dict[str, Any], length: int, batch: int, folder: Path) -> Case:
    """The text is one long document, so all the attention that is counted is needed."""
    file = folder / "long.txt"
    source = {"files": str(file), "length": length, "cache_dir": str(folder)}
    config = _config({"target": "hf:llama", "params": sizes}, "text", source, batch, clip_grad_norm=1)
    config["task"] = {"target": "lm", "params": {"tokenizer": "bytes"}}
    width, layers = sizes["hidden_size"], sizes["num_hidden_layers"]
    keys = width * sizes["num_key_value_heads"] // sizes["num_attention_heads"]
    weights = width * (layers * (2 * width + 2 * keys + 3 * sizes["intermediate_size"]) + sizes["vocab_size"])
    flops = length * (6 * weights + 12 * layers * width * length)
    write = partial(file.write_text, " ".join(topics.values()) * (1 + length // 512), "utf-8")
    return Case(f"{title}, {batch} rows of {length:,}", config, 4, 2, write, length, flops)


def _make_files(root: Path, total: int) -> None:
    """Links make a few hundred JPEGs into an epoch long enough for the whole measurement."""
    make_jpegs(root, min(total, 256))
    originals = sorted(root.rglob("*.jpg"))
    for index in range(len(originals), total):
        original = originals[index % len(originals)]
        original.with_name(f"{index}.jpg").hardlink_to(original)


def cases(folder: Path, tiny: bool) -> dict[str, Case]:
    """`tiny` keeps the kinds of job, at sizes that a CPU gets through."""

    def pick(real: Any, small: Any) -> Any:
        return small if tiny else real

    small_replknet = {"widths": [8], "depths": [1], "kernels": [13]}
    replknet = pick({"target": "replknet31b"}, {"target": "dstrain.models.replknet.RepLKNet", "params": small_replknet})
    made_up = {"count": pick(3200, 16), "size": pick(224, 32), "num_classes": 1000}
    cifar = {"count": pick(50_000, 16), "size": 32, "num_classes": 10, "augment": {"pad_crop": 4, "flip": 0.5}}
    augment = {"crop_scale": [0.08, 1], "flip": 0.5, "rand_augment": {"magnitude": 9}}
    # As for a set that is too large for any cache.
    files = {"root": str(folder / "jpegs"), "cache": False, "augment": augment}
    vit = {"target": pick("timm:vit_small_patch16_224", "timm:test_vit")}
    length, rows = pick((2048, 32), (32, 2))
    return {
        "llama": _llama("Llama 1.2B", pick(LLAMA_1B, TINY_LLAMA), length, rows, folder),
        "llama_8b": _llama("8 layers at Llama 8B's widths", pick(LLAMA_8B_WIDTHS, TINY_LLAMA), length, rows, folder),
        "replknet": Case(
            "RepLKNet-31B at 224², batch 64", _config(replknet, "synthetic_images", made_up, pick(64, 4)), 10, 5
        ),
        "vit": Case(
            "ViT-S from JPEG files with RandAugment, batch 256",
            _config(vit, "image_folder", files, pick(256, 2)),
            pick(50, 10),
            make_data=partial(_make_files, folder / "jpegs", pick(256 * 600, 16)),
        ),
        "resnet18": Case(
            "ResNet-18 at 32², batch 256",
            _config({"target": "timm:resnet18"}, "synthetic_images", cifar, pick(256, 4)),
            pick(100, 10),
        ),
    }
