import random
import subprocess
import sys
from collections import Counter, namedtuple
from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest
import torch
from support.images import CPU, EVERYTHING, evaluate, same, train, write_folder
from torch.utils.data import TensorDataset

from dstrain.config.schema import Config
from dstrain.data.images.folder import ImageFolder
from dstrain.data.images.small import Digits
from dstrain.data.images.synthetic import SyntheticImages
from dstrain.data.loader import BatchLayout, TrainLoader, auto_workers, fingerprint
from dstrain.data.sampler import Sampler, SampleRng, shuffled
from dstrain.data.transfer import map_tensors
from dstrain.errors import UserError
from dstrain.solver.batches import run_length


class Noisy:
    """A user's data set that draws from every global generator."""

    def __init__(self, count=30, broken=()):
        self.count, self.broken, self.read = count, broken, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read.append(index)
        if index in self.broken:
            raise ValueError("bad record")
        return index, torch.rand(()), np.random.rand(), random.random()


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 101, 1000])
def test_each_epoch_is_a_permutation(count):
    assert sorted(shuffled(range(count), count, seed=3, epoch=5)) == list(range(count))


def test_the_shuffle_is_even_and_mixes_neighbours():
    counts = Counter(pair for epoch in range(2000) for pair in enumerate(shuffled(range(10), 10, 0, epoch)))
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 140  # χ², 81 degrees of freedom
    order = shuffled(range(10_000), 10_000, 0, 0)
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.04
    assert abs(np.corrcoef(order, range(10_000))[0, 1]) < 0.04


def test_draws_have_their_distributions():
    values = np.array([[(draws := SampleRng(n)).uniform(), draws.normal(9, 0.5)] for n in range(5000)])
    assert values.mean(0) == pytest.approx([0.5, 9], abs=0.02)
    assert values.std(0) == pytest.approx([12**-0.5, 0.5], abs=0.02)
    assert abs(np.corrcoef(values.T)[0, 1]) < 0.05


@pytest.mark.parametrize("kind", ["user", "small", "large", "grey"])
def test_samples_depend_on_position_alone(kind, folder):
    def make(cache=False):
        if kind == "user":
            return Noisy(broken={7})
        if kind == "grey":
            return Digits(augment=EVERYTHING)
        return ImageFolder(root=folder, size=17 if kind == "small" else 77, augment=EVERYTHING, cache=cache)

    expected, _ = train(make(), 0, 5)
    for layout in ({"micro": 1}, {"ranks": 3, "micro": 2}, {"ranks": 2, "micro": 3, "workers": 2}):
        assert same(train(make(cache=True), 0, 5, **layout)[0], expected), layout
    assert same(train(make(), 3, 5)[0], [field[36:] for field in expected])
    assert not same(train(make(), 0, 5, seed=1)[0], expected)


def test_epochs_differ_and_have_whole_batches():
    (indices, *noise), _ = train(Noisy(30), 0, 4)
    first, second = indices.view(2, 24).tolist()
    assert len(set(first)) == len(set(second)) == 24 and first != second
    assert len(torch.cat(noise).unique()) == 3 * 48
    assert train(Noisy(30), 1, 3, shuffle=False, ranks=2)[0][0].tolist() == [*range(12, 30), *range(6)]


def test_the_shuffle_is_that_of_released_runs():
    assert shuffled(range(8), 1000, seed=3, epoch=5) == [904, 848, 778, 276, 722, 574, 350, 429]
    assert shuffled(range(2), 2**63 - 1, seed=3, epoch=5) == [6229217992023635462, 6306027966260171459]


@pytest.mark.parametrize("kind", ["unshuffled", "own order"])
def test_no_sample_is_left_out_of_an_ordered_run(kind):
    for seed, (count, batch) in enumerate(product(range(1, 40), [1, 2, 7, 16])):
        order = np.arange(count)[::-1] if kind == "own order" else None
        for epochs in (1, 2) if count >= batch else ():
            settings = {
                "model": "x",
                "dataloader": {"global_batch_size": batch, "shuffle": False},
                "solver": {"max_epochs": epochs},
            }
            length = batch * run_length(Config.model_validate(settings), count)[0]
            sampler = Sampler(count, length, seed, False)
            read = [sampler.indices(epoch, range(length), order) for epoch in range(epochs)]
            assert set().union(*read) == set(range(count)) and abs(length - count) < batch
            assert all(len(set(epoch)) == min(length, count) for epoch in read)
            assert order is None or all(epoch[:count] == sorted(set(epoch), reverse=True) for epoch in read)


def test_a_single_epoch_ends_with_its_leftover_samples():
    (indices, *_), _ = train(Noisy(30), 0, 3, ranks=2, steps_per_epoch=3)
    assert sorted(indices[:30].tolist()) == list(range(30)) and torch.equal(indices[30:], indices[:6])


def test_no_skipped_sample_is_read():
    dataset = Noisy(120)
    (indices, *_), _ = train(dataset, 1007, 1009)
    assert dataset.read == indices.tolist()


@pytest.mark.parametrize("workers", [0, 1])
def test_the_models_generators_are_left_alone(workers, folder):
    def draws_after(action):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        action()
        return torch.rand(()).item(), np.random.rand(), random.random()

    for dataset in (Noisy(), ImageFolder(root=folder, size=16, augment=EVERYTHING)):
        used = draws_after(lambda d=dataset: (train(d, workers=workers), evaluate(d, workers=workers)))
        assert used == draws_after(lambda: None)


def test_a_wrapped_image_set_is_augmented_anew_each_epoch(folder):
    class Relabelled(ImageFolder):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], 7

    dataset = Relabelled(root=folder, size=16, augment=EVERYTHING)
    (images, labels), _ = train(dataset, 0, 2, shuffle=False)
    assert labels.tolist() == [7] * 24 and not torch.equal(images[:12], images[12:])
    assert torch.equal(train(dataset, 1, 2, shuffle=False, micro=3, workers=1)[0][0], images[12:])


def test_a_micro_batch_can_be_taken_twice(folder):
    dataset = ImageFolder(root=folder, size=16, augment=EVERYTHING)
    (update,) = TrainLoader(dataset, BatchLayout(0, 1, 12, 4), seed=0, device=CPU, num_workers=0).updates(0, 1)
    images, labels = update.micro_batches[-1]
    assert len(update.micro_batches) == 3 and same((images, labels), list(update.micro_batches)[2])
    assert (images.dtype, labels.dtype, images.shape) == (torch.float32, torch.int64, (4, 3, 16, 16))
    assert images.is_contiguous(memory_format=torch.channels_last)


def test_progressive_resizing(folder):
    options = {"seed": 0, "device": CPU, "num_workers": 1, "image_size": lambda update: 8 + 4 * update}
    loader = TrainLoader(ImageFolder(root=folder), BatchLayout(0, 1, 4, 4), **options)
    assert [update.micro_batches[0][0].shape[2:] for update in loader.updates(2, 4)] == [(16, 16), (20, 20)]
    loader.close()
    with pytest.raises(UserError, match="Progressive resizing needs"):
        TrainLoader(Noisy(), BatchLayout(0, 1, 4, 4), **options)


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("count", [1, 2, 17, 101])
def test_evaluation_counts_each_sample_once(count, ranks):
    per_rank = [evaluate(Noisy(count), rank=rank, ranks=ranks) for rank in range(ranks)]
    assert len({len(batches) for batches in per_rank}) == 1
    batches = [batch for batches in per_rank for batch in batches]
    assert all(1 <= len(batch.batch[0]) <= 8 for batch in batches)
    assert [index for batch in batches if batch.counts for index in batch.batch[0].tolist()] == list(range(count))


def test_evaluation_names_what_it_leaves_out():
    batches = evaluate(Noisy(6, broken={0, 1, 4}), batch=2, workers=1)
    assert [batch.batch[0].tolist() for batch in batches if batch.counts] == [[2, 3], [5]]
    assert [line.split(":")[0] for batch in batches for line in batch.unreadable] == [f"sample {n}" for n in (0, 1, 4)]


def test_a_truncated_jpeg_is_named_and_replaced(tmp_path):
    root = write_folder(tmp_path / "images", "jpg")
    victim = root / "bee" / "05.jpg"
    victim.write_bytes(victim.read_bytes()[:-60])
    (images, labels), unreadable = train(ImageFolder(root=root, size=8), 0, 1, shuffle=False)
    assert len(unreadable) == 1 and unreadable[0].startswith(f"{victim}: ")
    (twin,) = [index for index in range(12) if index != 5 and torch.equal(images[index], images[5])]
    assert labels[5] == labels[twin]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_set_that_cannot_be_read_shows_where_it_raised(workers):
    with pytest.raises(UserError, match=r"ValueError: bad record \(at .*test_loader.py:\d+\)"):
        train(Noisy(broken=range(30)), workers=workers)


def test_unusable_sets_are_refused():
    with pytest.raises(UserError, match="5 samples, fewer than one batch of 12"):
        train(Noisy(5))
    with pytest.raises(UserError, match="map-style"):
        train(iter([1]))
    with pytest.raises(UserError, match="empty"):
        evaluate([])
    with pytest.raises(UserError, match="collate"):
        evaluate([torch.zeros(1), torch.zeros(2)])


Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    values: object


class Nested(list):
    def collate(self, samples):
        grid = torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
        odd = [torch.tensor(True), torch.ones(0, 3), torch.ones(2, dtype=torch.bfloat16), grid]
        return {"pair": Pair(torch.tensor(samples), "text"), "record": Record(odd)}


def test_any_nesting_survives_a_worker_and_reaches_the_device():
    dataset = Nested([1, 2])
    expected, batch = dataset.collate([1, 2]), evaluate(dataset, workers=1)[0].batch

    def described(tensor):
        return tensor.tolist(), tensor.dtype, tensor.stride()

    assert map_tensors(described, batch) == map_tensors(described, expected)
    moved = evaluate(dataset, device=torch.device("meta"))[0].batch
    assert moved["pair"].left.is_meta and moved["pair"].right == "text" and moved["record"].values[3].is_meta


def test_auto_workers(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(32))
    cuda = torch.device("cuda")
    assert [auto_workers(Noisy(), device, 2) for device in (CPU, cuda)] == [2, 15]
    assert auto_workers(Digits(), CPU, 1) == 0


def test_a_users_set_is_told_by_its_length():
    assert fingerprint(TensorDataset(torch.zeros(7))) == {"samples": 7}


def test_heavy_libraries_stay_unimported():
    code = "import sys, dstrain.data.loader, dstrain.data.images.small as s; s.Digits()[0]; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"timm", "torchvision", "sklearn", "torchcodec", "deepspeed"} & set(modules)


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 3])
def test_the_gpu_gives_the_cpus_images(workers):
    dataset = SyntheticImages(size=96, augment=EVERYTHING.model_copy(update={"erase": 0}))
    (images, labels), _ = train(dataset, 0, 20, micro=4, workers=workers, device=torch.device("cuda"))
    (expected, expected_labels), _ = train(dataset, 0, 20)
    assert images.is_cuda and torch.equal(labels.cpu(), expected_labels)
    assert (images.cpu() - expected).abs().mean() < 1e-3


@pytest.mark.gpu
def test_gpu_samples_depend_on_position_alone():
    dataset, cuda = SyntheticImages(size=96, augment=EVERYTHING), torch.device("cuda")
    assert same(train(dataset, device=cuda)[0], train(dataset, ranks=2, micro=2, workers=2, device=cuda)[0])
