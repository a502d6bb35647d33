"""The interface between data sets and loaders."""

from typing import Any

from dstrain.data.sampler import SampleRng


class Source:
    """A data set as the loaders see it.

    Workers call `sample` and `stack`. `finish` runs on the device, just before the batch is used.
    """

    in_memory = False
    """Whether samples are so cheap to read that workers gain little."""
    resizable = False
    """Whether `sample` honours `side`, as progressive resizing needs."""

    def __len__(self) -> int:
        raise NotImplementedError

    def sample(self, index: int, rng: SampleRng, side: int | None = None) -> Any:
        """Returns one sample, taking all randomness from `rng`. `side` is the image side under progressive resizing."""
        raise NotImplementedError

    def stack(self, samples: list[Any]) -> Any:
        """Collates samples into a batch."""
        raise NotImplementedError

    def finish(self, batch: Any) -> Any:
        """Turns a batch that is on the device into the model's input."""
        return batch

    def name(self, index: int) -> str:
        """Names a sample in error messages."""
        return f"sample {index}"

    def prepare(self, local_ranks: int) -> None:
        """Sets up what the workers share. A loader calls this before it forks them."""

    def fingerprint(self) -> dict[str, str | int]:
        """Returns the facts that a checkpoint stores to detect a changed data set."""
        return {"samples": len(self)}


class SourceWrapper(Source):
    """Base class of sources that make their samples from another source's, such as two views of each image."""

    def __init__(self, base: Any) -> None:
        self.base = base
        self.in_memory, self.resizable = base.in_memory, base.resizable

    def __len__(self) -> int:
        return len(self.base)

    def stack(self, samples: list[Any]) -> Any:
        return self.base.stack(samples)

    def finish(self, batch: Any) -> Any:
        return self.base.finish(batch)

    def name(self, index: int) -> str:
        return str(self.base.name(index))

    def prepare(self, local_ranks: int) -> None:
        self.base.prepare(local_ranks)

    def fingerprint(self) -> dict[str, str | int]:
        return dict(self.base.fingerprint())
