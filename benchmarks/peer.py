"""The peers: a plain timm loop, Lightning and a bare DeepSpeed loop, trained as a dstrain config says.

It prints one JSON line with the seconds of each update and the final top-1. No setting of dstrain's is applied here.
"""

import argparse
import json
import math
import os
import time
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
import yaml
from harness import print_step
from timm.data import create_dataset, create_loader, resolve_data_config
from torch import nn

Batch = tuple[torch.Tensor, torch.Tensor]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Peer:
    def __init__(self, config: dict[str, Any], options: argparse.Namespace) -> None:
        self.config, self.solver, self.progress = config, config["solver"], options.progress
        tuned, self.tuned, self.workers, self.planar = options.tuned, options.tuned, options.workers, options.planar
        self.batch_size = config["dataloader"]["global_batch_size"]
        self.source = config["dataloader"]["train"]
        has_bf16 = DEVICE.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
        self.bf16 = tuned and has_bf16
        self.layout = torch.channels_last if tuned and not self.planar else torch.contiguous_format
        torch.backends.cudnn.benchmark = tuned
        torch.manual_seed(config.get("seed", 0))
        self.model = self._model().to(DEVICE, memory_format=self.layout)
        self.loader = self._loader(self.source, training=True)
        self.steps = self.solver.get("max_iterations") or self.solver["max_epochs"] * len(self.loader)
        self.frozen = [self.model.get_submodule(name).requires_grad_(False) for name in self.solver.get("freeze", [])]
        self.optimizer = torch.optim.AdamW(self._groups(), **self.solver["optimizer"]["params"], fused=tuned or None)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, self._rate)
        if options.compiled:
            self.model.compile()
        self.moments: list[float] = []

    def batches(self) -> Iterator[Batch]:
        """It notes the moment at which each update begins, and the last one ends."""
        self.model.train()
        for module in self.frozen:
            module.eval()
        self._note_moment()
        for batch in islice(chain.from_iterable(self.loader for _ in count()), self.steps):
            yield batch
            self._note_moment()

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        smoothing = self.config.get("task", {}).get("params", {}).get("label_smoothing", 0)
        return F.cross_entropy(self._logits(model, batch[0]), batch[1], label_smoothing=smoothing)

    @torch.no_grad()
    def top1(self) -> float | None:
        if not (source := self.config["dataloader"].get("val")):
            return None
        self.model.eval()
        hits = [self._logits(self.model, images).argmax(1) == labels for images, labels in self._loader(source, False)]
        return torch.cat(hits).float().mean().item()

    def _note_moment(self) -> None:
        if self.progress:
            print_step(len(self.moments), self.progress)
        elif DEVICE.type == "cuda" and self.source["target"] != "image_folder":
            torch.cuda.synchronize()
        self.moments.append(time.perf_counter())

    def _logits(self, model: nn.Module, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, self.bf16):
            return model(images.contiguous(memory_format=self.layout)).float()

    def _model(self) -> nn.Module:
        target, params = self.config["model"]["target"], self.config["model"].get("params", {})
        classes = self.source["params"].get("num_classes") or len(os.listdir(self.source["params"]["root"]))
        if target.startswith("timm:"):
            return timm.create_model(target.removeprefix("timm:"), num_classes=classes, **params)
        from dstrain.models import replknet

        model = getattr(replknet, target.rpartition(".")[2])(num_classes=classes, **params)
        for layer in model.modules():
            vars(layer).pop("_conv_forward", None)  # stock conv2d throughout
        if self.planar:  # the model itself asks for channels_last
            model.stem.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        return model

    def _loader(self, source: dict[str, Any], training: bool) -> Any:
        params = source["params"]
        if source["target"] == "synthetic_images":  # a batch that is ready on the device: the peer pays for no loading
            images = torch.randn(self.batch_size, 3, params["size"], params["size"], device=DEVICE)
            labels = torch.randint(params["num_classes"], (self.batch_size,), device=DEVICE)
            return [(images.contiguous(memory_format=self.layout), labels)]
        augment = params.get("augment", {})
        settings = resolve_data_config({"img_size": params.get("size")}, model=self.model)
        return create_loader(
            create_dataset("", params["root"], search_split=False),
            batch_size=self.batch_size,
            is_training=training,
            scale=augment.get("crop_scale"),
            hflip=augment.get("flip", 0),
            color_jitter=None,
            auto_augment="rand-m9-mstd0.5-inc1" if "rand_augment" in augment else None,
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
            pin_memory=DEVICE.type == "cuda",
            device=DEVICE,
            **settings,
        )

    def _groups(self) -> Iterable[dict[str, Any]]:
        optimizer, groups = self.solver["optimizer"], {}
        for name, parameter in self.model.named_parameters():
            settings: dict[str, float] = {}
            for rule in optimizer.get("rules", []):
                if name.startswith(rule.get("match", "")) and parameter.ndim <= rule.get("max_ndim", math.inf):
                    settings = {key: rule[key] for key in ("lr_scale", "weight_decay") if key in rule} | settings
            settings["lr"] = optimizer["params"]["lr"] * settings.pop("lr_scale", 1)
            if parameter.requires_grad:
                groups.setdefault(str(settings), settings | {"params": []})["params"].append(parameter)
        return list(groups.values())

    def _rate(self, step: int) -> float:
        if "scheduler" not in self.solver:
            return 1
        warmup = round(self.solver["scheduler"]["params"]["warmup_epochs"] * len(self.loader))
        return (
            (step + 1) / warmup
            if step < warmup
            else (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2
        )


def plain_loop(peer: Peer) -> None:
    for batch in peer.batches():
        peer.loss(peer.model, batch).backward()
        peer.optimizer.step()
        peer.optimizer.zero_grad()
        peer.schedule.step()


def bare_deepspeed(peer: Peer) -> None:
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # nothing to compile for one rank
    torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    for parameter in peer.model.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)  # DeepSpeed refuses others
    settings = {"train_batch_size": peer.batch_size, "gradient_clipping": 0}
    engine = deepspeed.initialize(
        model=peer.model,
        optimizer=peer.optimizer,
        lr_scheduler=peer.schedule,
        config=settings | ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}} if peer.bf16 else {}),
    )[0]
    for batch in peer.batches():
        engine.backward(peer.loss(engine, batch))
        engine.step()


def with_lightning(peer: Peer) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = peer.model

        def training_step(self, batch: Batch, index: int) -> torch.Tensor:
            return peer.loss(self.model, batch)

        def configure_optimizers(self) -> Any:
            return [peer.optimizer], [{"scheduler": peer.schedule, "interval": "step"}]

    class Batches:
        """With a length, Lightning fetches no batch ahead."""

        def __len__(self) -> int:
            return peer.steps + 1

        def __iter__(self) -> Iterator[Batch]:
            return peer.batches()

    lightning.Trainer(max_epochs=1, devices=1, barebones=peer.tuned, logger=False, enable_checkpointing=False).fit(
        Module(), Batches()
    )


def main() -> None:
    loops = {"timm": plain_loop, "lightning": with_lightning, "deepspeed": bare_deepspeed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("loop", choices=loops)
    parser.add_argument("--tuned", action="store_true", help="channels_last, fused AdamW, and bf16 where it is native")
    parser.add_argument("--planar", action="store_true", help="without channels_last")
    parser.add_argument("--progress", type=int, help="print a line, and wait for the GPU, every so many updates")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--workers", type=int, default=max(len(os.sched_getaffinity(0)) - 1, 1))
    options = parser.parse_args()
    peer = Peer(yaml.safe_load(options.config.read_text()), options)
    loops[options.loop](peer)
    seconds = [end - start for start, end in zip(peer.moments, peer.moments[1:], strict=False)]
    print("\nRESULT", json.dumps({"seconds": seconds, "top1": peer.top1()}), flush=True)


if __name__ == "__main__":
    main()
