"""The plan for this machine or for an imagined cluster, without allocating the model."""

import logging
from dataclasses import fields

import torch

from dstrain.config.schema import Component, Config
from dstrain.config.sizes import in_units
from dstrain.config.targets import resolve
from dstrain.data import DATASETS
from dstrain.data.images import ImageSet
from dstrain.engine.layout import choose_layout
from dstrain.errors import UserError
from dstrain.ops.tensors import parameters_on_meta
from dstrain.solver.assembly import assemble
from dstrain.solver.batches import batch_layout
from dstrain.solver.optimizers import parts_of
from dstrain.solver.planning.decision import tell_of_failed_trial
from dstrain.solver.planning.hardware import Hardware
from dstrain.solver.planning.planner import Planner, shortfall, table
from dstrain.solver.setup import prepare

log = logging.getLogger(__name__)


def forecast(config: Config, hardware: Hardware) -> Planner:
    if not config.dataloader.train:
        raise UserError("dataloader.train: is required.")
    device = torch.device("cpu")
    layout = choose_layout(config, device, hardware.ranks if hardware.on_gpu else None)
    batch_layout(config.dataloader, world_size=hardware.ranks)
    parts = parts_of(config.solver)
    config.dataloader.train, config.dataloader.val = _at_hand(config.dataloader.train), None
    assembly = assemble(config, pretrained=False, building=parameters_on_meta, only_planning=True)
    prepare(assembly.task, parts)
    return Planner(config, assembly, parts, layout, hardware)


def describe(planner: Planner) -> str:
    hardware, options = planner.hardware, planner.options(every_layout=True)
    parameters = sum(parameter.numel() for parameter in planner.assembly.task.parameters())
    ranks = f"{hardware.ranks} {'GPU' if hardware.on_gpu else 'CPU'} rank{'s' * (hardware.ranks > 1)}"
    precision = planner.layout_of(options[0]).precision
    title = f"{parameters:,} parameters in {precision} on {ranks}, with {in_units(hardware.memory)} each"
    tell_of_failed_trial(planner, options[0])
    verdict = "A run takes the first line." if options[0].fits else f"Nothing fits: {shortfall(options[0], hardware)}."
    return f"{title} to use:\n{table(options)}\n{verdict}"


def _at_hand(train: Component) -> Component:
    """Images that lie on the cluster are replaced by made-up ones with the same settings."""
    recipe = resolve("dataloader.train", train, DATASETS)
    if not (isinstance(recipe.factory, type) and issubclass(recipe.factory, ImageSet)):
        return train
    try:
        recipe.build()
    except UserError as error:
        log.info(f"{error}\nPlanning with made-up images in its place.")
        settings = {field.name: train.params[field.name] for field in fields(ImageSet) if field.name in train.params}
        return Component(target="dstrain.data.synthetic.AbsentPhotos", params=settings)
    return train
