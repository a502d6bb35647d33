"""The format by itself: what is saved in any pieces reads back in any ranges."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.manifest import DamagedError, Manifest
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.saver import Saver, Slot
from dstrain.checkpoint.store import CheckpointStore
from dstrain.errors import RunError, UserError

TYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.uint8]


def save(folder, slots, step=1, buffer=2**20, **callbacks):
    store = CheckpointStore(Location.parse(folder))
    saver = Saver(store, buffer, tick=lambda: None)
    saver.save(step, slots, {}, {}, **callbacks)
    saver.finish()
    saver.close()
    return store


def whole(name, tensor):
    return Slot(name, tensor.shape, 0, tensor.flatten())


def read(store, name, step=1):
    checkpoint = Checkpoint(store.folder(step))
    checkpoint.check_shards()
    out = torch.empty(checkpoint.shapes[name], dtype=checkpoint.dtype(name))
    checkpoint.read_into(name, 0, out.view(-1))
    return out


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(TYPES), st.integers(0, 3000)), min_size=1, max_size=4), st.randoms())
def test_any_range_reads_back_and_shards_are_ordinary_safetensors(kinds, random):
    tensors = {f"t{n}": (torch.arange(size) % 251).to(dtype) for n, (dtype, size) in enumerate(kinds)}
    slots = []
    for name, tensor in tensors.items():
        cut = random.randint(0, len(tensor))
        slots += [Slot(name, tensor.shape, cut, tensor[cut:]), Slot(name, tensor.shape, 0, tensor[:cut])]
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Checkpoint(save(folder, slots, buffer=random.choice([0, 10_000, 2**20])).folder(1))
        for name, tensor in tensors.items():
            low, high = sorted(random.randint(0, len(tensor)) for _ in range(2))
            checkpoint.read_into(name, low, out := torch.empty(high - low, dtype=tensor.dtype))
            assert out.equal(tensor[low:high])
        for file in Path(folder).rglob("*.safetensors"):
            for key, piece in load_file(file).items():
                name, start = key.split("@")
                assert piece.equal(tensors[name][int(start) : int(start) + len(piece)])


def test_every_flipped_byte_is_noticed(tmp_path):
    store = save(tmp_path, [whole("w", torch.arange(6.0))])
    for file in tmp_path.rglob("*.*"):
        content = file.read_bytes()
        for place in range(len(content)):
            file.write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
            with pytest.raises(DamagedError):
                read(store, "w")
        file.write_bytes(content)


def test_the_state_is_copied_before_training_goes_on(tmp_path):
    store, live = CheckpointStore(Location.parse(tmp_path)), torch.ones(100_000)
    saver = Saver(store, 2**20, tick=lambda: None)
    saver.save(1, [whole("w", live)], {}, {})
    live.zero_()
    saver.finish()
    assert read(store, "w").all()


def test_saving_a_step_again_never_destroys_the_first(tmp_path):
    def fail():
        raise OSError("the disk went away")

    store = save(tmp_path, [whole("w", torch.zeros(3))])
    with pytest.raises(RunError, match="the disk went away"):
        save(tmp_path, [whole("w", torch.ones(3))], before_commit=fail)
    assert read(store, "w").tolist() == [0, 0, 0]
    assert read(save(tmp_path, [whole("w", torch.ones(3))]), "w").tolist() == [1, 1, 1]
    assert len(list(tmp_path.rglob("*.safetensors"))) == 1


def test_a_damaged_checkpoint_does_not_count_among_those_kept(tmp_path):
    for step in range(1, 7):
        store = save(tmp_path, [whole("w", torch.zeros(3))], step)
    store.damaged = {4, 6}
    store.prune(newest=5, keep=2, protected=[1])
    assert store.steps() == [6, 5, 4, 3, 1]


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    folder = save(tmp_path, [whole("w", torch.zeros(3))]).folder(1)
    manifest = Manifest.model_validate(json.loads((folder / "manifest.json").read()) | {"format_version": 99})
    (folder / "manifest.json").replace(manifest.to_bytes())
    with pytest.raises(UserError, match="format version 99"):
        Checkpoint(folder)
