"""What the loaders need of a data set."""

from typing import Any

from dstrain.data.sampler import SampleRng


class Source:
    """Workers call `sample` and `stack`. `finish` runs on the device, just before the batch is used."""

    in_memory = False
    """Whether a sample is so cheap that workers gain little."""
    resizable = False
    """Whether `sample` follows `side`, as progressive resizing needs."""

    def __len__(self) -> int:
        raise NotImplementedError

    def sample(self, index: int, draws: SampleRng, side: int | None = None) -> Any:
        """All that is random about a sample comes from `draws`."""
        raise NotImplementedError

    def stack(self, samples: list[Any]) -> Any:
        raise NotImplementedError

    def finish(self, batch: Any) -> Any:
        return batch

    def name(self, index: int) -> str:
        return f"sample {index}"

    def prepare(self, local_ranks: int) -> None:
        """Set up what workers share. A loader calls this before it forks them."""

    def fingerprint(self) -> dict[str, str | int]:
        """What a checkpoint stores to tell whether the data set has changed."""
        return {"samples": len(self)}


class Derived(Source):
    """A source whose samples a task makes from those of another, such as two views of each image."""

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
