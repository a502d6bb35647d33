"""Runs several subnets as a tree, so that the first layers which they have in common are computed once."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from torch import Tensor

from dstrain.models.supernet.plain import Network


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
    """Several subnets of one supernet.

    Layers with equal inputs and weights calibrate to equal statistics, so sharing them is exact. Of shared layers,
    those of the earliest network are used and calibrated.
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
