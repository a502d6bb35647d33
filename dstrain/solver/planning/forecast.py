"""The plan for this machine or for an imagined cluster, without allocating the model."""

import logging
from dataclasses import fields

import torch

from dstrain.config.schema import Component, Config
from dstrain.config.sizes import in_units
from dstrain.config.targets import resolve
from dstrain.data import DATASETS
from dstrain.data.images.base import ImageSet
from dstrain.distributed.parallel_dims import ParallelDims
from dstrain.engine.layout import resolve_layout
from dstrain.engine.parameters import freeze_parts
from dstrain.errors import UserError
from dstrain.solver.batches import largest_micro_batch
from dstrain.solver.planning.decision import tell_of_failed_trial
from dstrain.solver.planning.hardware import Hardware
from dstrain.solver.planning.planner import Planner, shortfall, table
from dstrain.solver.task_and_data import build_task_and_data
from dstrain.tensors import parameters_on_meta

log = logging.getLogger(__name__)


def forecast(config: Config, hardware: Hardware) -> Planner:
    if not (train := config.dataloader.train):
        raise UserError("dataloader.train: is required.")
    dims = ParallelDims(hardware.ranks)
    config, layout = resolve_layout(config, torch.device("cpu"), dims, imagined=hardware.on_gpu)
    largest_micro_batch(config.dataloader, dims)
    config = config.changed({"dataloader.train": _available(train), "dataloader.val": None})
    data = build_task_and_data(config, pretrained=False, building=parameters_on_meta, only_planning=True)
    freeze_parts(data.task, config.solver)
    return Planner(config, data, layout, hardware)


def describe(planner: Planner) -> str:
    hardware, options = planner.hardware, planner.options(every_layout=True)
    parameters = sum(parameter.numel() for parameter in planner.data.task.parameters())
    ranks = f"{hardware.ranks} {'GPU' if hardware.on_gpu else 'CPU'} rank{'s' * (hardware.ranks > 1)}"
    precision = planner.layout_of(options[0]).precision
    title = f"{parameters:,} parameters in {precision} on {ranks}, with {in_units(hardware.memory)} each"
    tell_of_failed_trial(planner, options[0])
    verdict = "A run takes the first line." if options[0].fits else f"Nothing fits: {shortfall(options[0], hardware)}."
    return f"{title} to use:\n{table(options)}\n{verdict}"


def _available(train: Component) -> Component:
    """Images that lie on the cluster are replaced by made-up ones with the same settings."""
    target = resolve("dataloader.train", train, DATASETS)
    if not (isinstance(target.factory, type) and issubclass(target.factory, ImageSet)):
        return train
    try:
        target.build()
    except UserError as error:
        log.info(f"{error}\nPlanning with made-up images in its place.")
        settings = {field.name: train.params[field.name] for field in fields(ImageSet) if field.name in train.params}
        return Component(target="dstrain.data.images.synthetic.AbsentPhotos", params=settings)
    return train
