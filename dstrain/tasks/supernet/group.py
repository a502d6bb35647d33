"""Several plain subnets that run as a tree: the first layers that they have in common are computed once."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from dstrain.models.supernet.plain import Network
from dstrain.ops.batch_norm import batch_norms


class _Node:
    def __init__(self, step: Callable[[Tensor], Tensor]) -> None:
        self.step = step
        self.children: dict[Hashable, _Node] = {}
        self.ends: list[int] = []

    def outputs(self, x: Tensor) -> Iterator[tuple[int, Tensor]]:
        node, x = self, self.step(x)
        while len(node.children) == 1:  # without a fork, no earlier activation needs keeping
            (node,) = node.children.values()
            x = node.step(x)
        yield from ((number, x) for number in node.ends)
        for child in node.children.values():
            yield from child.outputs(x)


class Group:
    """Subnets of one supernet. Layers with equal inputs and weights calibrate alike, so sharing them is exact.

    Where layers are shared, those of the earliest network are used and calibrated.
    """

    def __init__(self, networks: Sequence[Network]) -> None:
        self.networks = networks
        self._root = _Node(lambda images: images)
        for number, network in enumerate(networks):
            node = self._root
            for key, step in network.steps():
                node = node.children.setdefault(key, _Node(step))
            node.ends.append(number)

    def logits(self, images: Tensor) -> list[Tensor]:
        found = dict(self._root.outputs(images))
        return [found[number] for number in range(len(self.networks))]

    @contextmanager
    def calibrating(self) -> Iterator[Callable[[Tensor], None]]:
        """Gives a function to call on each batch. The statistics become the batches' mean, weighted by their sizes."""
        norms = [norm.train() for network in self.networks for norm in batch_norms(network)]
        seen = 0

        def observe(images: Tensor) -> None:
            nonlocal seen
            if len(images) > 1:  # one image may have no variance
                seen += len(images)
                for norm in norms:
                    norm.momentum = len(images) / seen
                self.logits(images)

        momenta = [norm.momentum for norm in norms]
        yield observe
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.eval().momentum = momentum
