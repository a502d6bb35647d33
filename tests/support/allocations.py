"""A count of the bytes that tensors hold, which shares no code with dstrain's estimate."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dstrain.tasks.classification import Classification


class Alive(TorchDispatchMode):
    """The bytes that operators have allocated and that are still alive, by a count of its own."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        given = {StorageWeakRef(t.untyped_storage()) for t in tree_leaves([args, kwargs]) if torch.is_tensor(t)}
        result = operator(*args, **(kwargs or {}))
        for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
            if StorageWeakRef(storage) not in given:
                self.sizes[StorageWeakRef(storage)] = storage.nbytes()
        return result

    def now(self):
        return sum(size for storage, size in self.sizes.items() if not storage.expired())


class Measured(Classification):
    """Prints the bytes that are alive after the forward pass of the second update."""

    def loss(self, batch, step):
        if step.index != 1:
            return super().loss(batch, step)
        with Alive() as alive:
            loss = super().loss(batch, step)
        print(f"<{alive.now()} bytes alive>", flush=True)
        return loss
