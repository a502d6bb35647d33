"""Cropping and decoding on the device, against what workers make of the same samples."""

import io
import tarfile
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from support.images import CPU, EVERYTHING, picture, same, train, write_folder
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dstrain.checkpoint.location import Location
from dstrain.config.schema import Config
from dstrain.data import transfer
from dstrain.data.images import augment, batch_crop, crop, gpu_jpeg
from dstrain.data.images.augment import Augment
from dstrain.data.images.batch_crop import Crops
from dstrain.data.images.folder import ImageFolder, UnlabelledImages
from dstrain.data.images.gpu_jpeg import GpuJpegReader, plain_jpeg
from dstrain.data.images.resident import ResidentImages, ResidentReader
from dstrain.data.images.small import Digits
from dstrain.data.images.synthetic import SyntheticImages
from dstrain.data.images.tar import WebDataset
from dstrain.data.images.views import BuiltInImages, Views
from dstrain.data.loader import BatchLayout, EvalLoader, MicroBatches, TrainLoader
from dstrain.data.reading import BatchRequest, Reader
from dstrain.data.sampler import SampleRng
from dstrain.data.transfer import map_tensors, upload
from dstrain.distributed.parallel_dims import ParallelDims
from dstrain.solver import image_loading
from dstrain.solver.loaders import Loaders
from dstrain.tasks.classification import cutmix, mixup

DEVICES = [CPU, pytest.param(torch.device("cuda", 0), marks=pytest.mark.gpu, id="cuda")]
CUDA = torch.device("cuda", 0)
JITTER = {"brightness": 0.4, "saturation": 0.3, "hue": 0.1, "probability": 0.8}
ALL = Augment(**EVERYTHING.model_dump() | {"rotate": 5, "color_jitter": JITTER, "grey": 0.2, "blur": {}})
AUGMENTS = {
    "none": None,
    "pad_crop": Augment(pad_crop=3, flip=0.5, color_jitter=0),
    "no box fits": Augment(crop_scale=(0.9, 1), crop_ratio=(2, 3)),
    "all": ALL,
}


def resident(dataset, device=CPU, workers=0):
    built_in = BuiltInImages.of(dataset)
    return partial(ResidentReader, built_in, ResidentImages.load(built_in.images, device, workers))


def decoding(dataset, share=1.0):
    return partial(GpuJpegReader, BuiltInImages.of(dataset), share)


def described(dataset, reader=Reader, device=CPU, workers=0, **options):
    """Three training updates and an evaluation, as plain lists."""
    common = {"device": device, "num_workers": workers, "reader": reader}
    with closing(TrainLoader(dataset, BatchLayout(0, 1, 12, 6), seed=3, **common, **options)) as loader:
        found = [(list(update.micro_batches), update.unreadable) for update in loader.updates(0, 3)]
    with closing(EvalLoader(dataset, batch_size=max(len(dataset) // 4, 1), **common)) as loader:
        found += [next(iter(loader))] if len(dataset) > 100 else list(loader)
    return map_tensors(lambda tensor: (tensor.dtype, tensor.shape, tensor.cpu().numpy().tobytes()), found)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_a_batch_is_cut_to_the_pixels_of_single_images(device, interpolation, monkeypatch):
    random = np.random.default_rng(0)
    for trial in range(30):
        monkeypatch.setattr(batch_crop, "PIECE_VALUES", 2 ** int(random.integers(12, 22)))
        size, channels = tuple(random.integers(1, 90, 2).tolist()), 1 + 2 * (trial % 2)
        shapes = np.exp(random.uniform(0, 6.3, (6, 2))).astype(np.int64)
        images = [random.integers(256, size=(*shape, channels), dtype=np.uint8) for shape in shapes]
        cuts = []
        for number, image in enumerate(images):
            draws, shape = SampleRng(trial, number), image.shape[:2]
            cut = crop.random_cut(shape, size, (0.08, 1), (0.75, 1.33), draws)
            cut = crop.centre_cut(shape, size, 0.875, number == 0) if number < 3 else cut
            cuts.append(crop.shifted(cut, number % 3, draws))
        flat = torch.from_numpy(np.concatenate([image.transpose(2, 0, 1).ravel() for image in images]))
        starts = np.cumsum([0] + [image.size for image in images])[:-1]
        crops = upload(Crops.of(starts, shapes, np.array(cuts), channels, size, interpolation), device)
        with torch.autocast(device.type, torch.bfloat16):
            found = crops.cut(flat.to(device)).cpu().numpy()
        assert np.array_equal(
            found, [crop.apply(*pair, size, interpolation) for pair in zip(images, cuts, strict=True)]
        )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", AUGMENTS)
def test_a_resident_set_gives_the_workers_batches(device, name, folder):
    settings = {"augment": AUGMENTS[name]}
    unlabelled = UnlabelledImages(root=folder, size=(9, 14), crop_mode="squash", **settings)
    for dataset in (ImageFolder(root=folder, size=17, **settings), Digits(**settings), Views(unlabelled, 2)):
        for options in ({}, {"image_size": lambda update: 8 + 4 * update}):
            expected = described(dataset, device=device, **options)
            assert described(dataset, resident(dataset, device), device, **options) == expected


def test_many_samples_get_the_same_draws_in_a_batch_as_alone():
    dataset = Digits(augment=ALL)
    assert same(train(dataset, 0, 2, batch=1400, reader=resident(dataset))[0], train(dataset, 0, 2, batch=1400)[0])


def test_unreadable_files_of_a_resident_set_are_named_and_replaced(folder):
    for name in ("ant/00", "ant/01", "ant/02", "bee/05"):
        (folder / f"{name}.png").write_bytes(b"no image")
    dataset = ImageFolder(root=folder, size=17, augment=ALL)
    expected = described(dataset)
    assert len(expected[0][1]) == 4 and not expected[3].counts
    assert described(dataset, resident(dataset, workers=1)) == expected


def test_a_set_that_outgrows_its_estimate_is_not_kept(folder):
    dataset = ImageFolder(root=folder)
    dataset.decoded_bytes /= 2
    assert ResidentImages.load(dataset, CPU, 0) is None


def test_a_set_with_its_own_way_of_sampling_is_left_to_the_workers():
    class Own(Digits):
        def sample(self, index, draws, side=None):
            return super().sample(0, draws, side)

    assert BuiltInImages.of(Digits()) and not any(map(BuiltInImages.of, [Own(), Views(Own()), [1, 2], None]))


def write_odd_jpegs(root):
    """Samples 0 to 4 are plain JPEGs. The others are not."""
    files = sorted(write_folder(root, "jpg").rglob("*.jpg"))
    for seed, file in enumerate(files[:5]):  # decoders differ most in how they enlarge subsampled colours
        picture(seed, 40 + seed, 64 - seed).save(file, subsampling=0)
    (exif := Image.Exif())[274] = 2
    picture(5).save(files[5], exif=exif)
    picture(6).convert("CMYK").save(files[6])
    picture(7).save(files[7], progressive=True)
    picture(8).save(files[8], "PNG")
    picture(9).save(files[9], keep_rgb=True)
    files[10].write_bytes(files[10].read_bytes()[:-60])
    files[11].write_bytes((whole := files[11].read_bytes())[:-60] + b"\xff\xc8" + whole[-58:])
    return files


def test_only_plain_jpegs_are_left_to_the_device(tmp_path):
    files = write_odd_jpegs(tmp_path / "images")
    with tarfile.open(tmp_path / "all.tar", "w") as shard:
        for file in files:
            shard.add(file, file.name)
            (label := tarfile.TarInfo(f"{file.stem}.cls")).size = 1
            shard.addfile(label, io.BytesIO(b"0"))
    for dataset in (ImageFolder(root=tmp_path / "images"), WebDataset(root=tmp_path / "all.tar")):
        found = [plain_jpeg(dataset, index) for index in range(12)]
        assert [jpeg.data for jpeg in found[:5]] == [file.read_bytes() for file in files[:5]] and not any(found[5:])


@pytest.mark.parametrize("method", ["decode", "with_alpha"])
def test_a_subclass_with_its_own_decoding_keeps_it(tmp_path, method):
    own = type("Own", (ImageFolder,), {method: lambda self, index: np.zeros((8, 8, 3), np.uint8)})
    assert plain_jpeg(ImageFolder(root=write_folder(tmp_path, "jpg")), 0) and not plain_jpeg(own(root=tmp_path), 0)


@pytest.mark.parametrize(("views", "share", "workers"), [(0, 1.0, 0), (0, 0.5, 1), (2, 1.0, 1)])
def test_with_the_same_decoder_the_device_gives_the_workers_batches(tmp_path, monkeypatch, views, share, workers):
    monkeypatch.setattr(gpu_jpeg, "GROUP_BYTES", 10_000)
    write_odd_jpegs(tmp_path)
    images = ImageFolder(root=tmp_path, size=17, augment=ALL, cache=False)
    dataset = Views(images, views) if views else images
    assert described(dataset, decoding(dataset, share), workers=workers) == described(dataset)


def test_a_file_that_the_device_refuses_is_read_on_the_host(tmp_path, monkeypatch):
    refused, real = write_odd_jpegs(tmp_path)[2].read_bytes(), gpu_jpeg.decode_jpeg

    def inverting_decoder(files, device):
        if any(file.numpy().tobytes() == refused for file in files):
            raise RuntimeError("not supported")
        return [~image for image in real(files)]

    monkeypatch.setattr(gpu_jpeg, "decode_jpeg", inverting_decoder)
    dataset = ImageFolder(root=tmp_path, size=17, cache=False)
    (found, _), (expected, _) = (train(dataset, 0, 1, shuffle=False, reader=r)[0] for r in (decoding(dataset), Reader))
    assert [index for index in range(10) if not torch.equal(found[index], expected[index])] == [0, 1, 3, 4]


@pytest.mark.gpu
def test_nvjpeg_gives_nearly_the_workers_images_whatever_the_batch(tmp_path):
    write_odd_jpegs(tmp_path)
    dataset = ImageFolder(root=tmp_path, size=24, augment=Augment(crop_scale=(0.3, 1)), cache=False)
    assert gpu_jpeg.decodes_on(dataset, CUDA)
    options = {"device": CUDA, "reader": decoding(dataset)}
    (images, labels), unreadable = train(dataset, workers=2, **options)
    (expected, expected_labels), expected_unreadable = train(dataset)
    assert torch.equal(labels.cpu(), expected_labels) and unreadable == expected_unreadable
    assert (images.cpu() - expected).abs().mean(dim=(1, 2, 3)).max() < 0.1  # 6 of 255 levels
    assert same(train(dataset, micro=2, **options)[0], (images, labels))


def test_erasing_at_once_fills_the_same_boxes_with_noise_that_follows_from_the_seed():
    erasures = torch.tensor([[0, 2, 30, 5, 40, 2**62 + 7], [2, 0, 32, 1, 48, 99]])
    batch, reference, alone = torch.zeros(3, 32, 48, 3), torch.zeros(3, 32, 48, 3), torch.zeros(3, 32, 48, 3)
    augment.erase_at_once(batch, erasures)
    augment.erase_one_by_one(reference, erasures)
    augment.erase_at_once(alone, erasures[1:])
    assert torch.equal(batch != 0, reference != 0) and torch.equal(batch[2], alone[2])
    assert (batch[batch != 0].mean(), batch[batch != 0].std()) == pytest.approx((0, 1), abs=0.05)


class NothingFromTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not any(isinstance(x, torch.Tensor) and x.is_cpu for x in tree_leaves((args, kwargs))), func
        return func(*args, **(kwargs or {}))


def test_finishing_and_mixing_neither_read_from_the_device_nor_upload():
    """A meta tensor has no values, so any read of one raises."""
    dataset, meta = SyntheticImages(count=256, augment=ALL), torch.device("meta")
    reader = resident(dataset, meta)(dataset, 0)
    ((host, _),) = reader.map([BatchRequest(0, range(256), range(256))])
    assert {op for op, _ in host.batch[0].groups} == set(augment.OPS)
    reader.finish(batch := host.to(meta))  # makes the constants
    with NothingFromTheHost():
        images, _ = reader.finish(batch)
        assert all(mix(images, 0.3, np.random.default_rng(0))[0].shape == (256, 3, 32, 32) for mix in (mixup, cutmix))


@pytest.mark.gpu
def test_no_batch_makes_the_host_wait_for_the_gpu():
    dataset = SyntheticImages(count=256, augment=ALL)
    for reader in (Reader, resident(dataset, CUDA)):
        loader = TrainLoader(dataset, BatchLayout(0, 1, 256, 128), seed=0, device=CUDA, num_workers=0, reader=reader)
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert all(images.is_cuda for update in loader.updates(0, 3) for images, _ in update.micro_batches)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize(("values", "uploads"), [(8, 2), (2**24, 4)])
def test_small_micro_batches_are_uploaded_once(monkeypatch, values, uploads):
    calls = []
    monkeypatch.setattr(transfer, "upload", lambda *arguments: calls.append(1) or upload(*arguments))
    reader, hosts = Reader(Digits(), 0, 0, CUDA, 1), [transfer.HostBatch(torch.ones(values), []) for _ in range(2)]
    reader.finish = lambda batch: batch
    batches = MicroBatches(reader, hosts, None)
    assert [float(batch.sum()) for _ in range(2) for batch in batches] == [values] * 4 and len(calls) == uploads


@pytest.fixture
def as_if_a_gpu(monkeypatch):
    """The CPU takes the part of a card of 1 MB with a JPEG engine, beside two cores."""
    monkeypatch.setattr(image_loading, "_memory", lambda *_: 10**6)
    monkeypatch.setattr(image_loading, "_has_jpeg_engine", lambda _: True)
    monkeypatch.setattr(image_loading, "auto_workers", lambda *_: 1)


def config(**solver):
    return Config.model_validate(
        {"model": "x", "dataloader": {"global_batch_size": 4}, "solver": {"max_epochs": 2, **solver}}
    )


def readers(train_set, val_set=None, settings=None, update_seconds=0, run=None, resumed=False):
    data = SimpleNamespace(train_set=train_set, val_set=val_set)
    folder = run and SimpleNamespace(location=run, steps=[1] * resumed)
    with closing(Loaders(settings or config(), data, BatchLayout(0, 1, 4, 4), CPU, update_seconds, folder)) as loaders:
        loaders.record()
        assert len(next(loaders.rest_of_epoch(0, None)).micro_batches[0][0]) == 4
        return [type(loader._reader) for loader in (loaders.train, loaders.val) if loader]


@pytest.mark.usefixtures("as_if_a_gpu")
def test_sets_are_kept_while_they_fit_a_tenth_of_the_memory():
    large, small = SyntheticImages(count=30), SyntheticImages(count=10)  # 3,072 bytes each
    assert readers(small, small) == [ResidentReader, ResidentReader]
    assert readers(large, small) == [ResidentReader, Reader]
    assert readers(SyntheticImages(count=33), small) == [Reader, ResidentReader]
    assert readers(SyntheticImages(count=10, cache=False)) == [Reader]
    working = 4 * 3072 * batch_crop.WORKING_BYTES_PER_VALUE
    assert image_loading.device_bytes(config(), large, small, CPU, ParallelDims()) == 30 * 3072 + working


@pytest.mark.usefixtures("as_if_a_gpu")
def test_the_gpu_decodes_when_workers_are_too_slow_and_a_resume_keeps_to_that(tmp_path):
    dataset = ImageFolder(root=write_folder(tmp_path / "images", "jpg"), size=8, cache=False)
    fast, slow = ({"update_seconds": s, "run": Location.parse(tmp_path / "run")} for s in (1e-5, 1))
    assert readers(dataset, dataset, **fast) == [GpuJpegReader, Reader]
    assert readers(dataset, resumed=True, **slow) == [GpuJpegReader]
    assert readers(dataset, **slow) == [Reader]
    assert readers(dataset, resumed=True, **fast) == [Reader]
    assert readers(dataset, settings=config(deterministic=True), **fast) == [Reader]
    assert readers(ImageFolder(root=write_folder(tmp_path / "pngs"), size=8, cache=False), **fast) == [Reader]
