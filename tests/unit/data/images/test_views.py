"""Views for learning without labels, their augmentation, and epochs that a task orders."""

import colorsys

import numpy as np
import pytest
import torch
from support.images import CPU, picture, train
from torchvision.transforms.v2 import functional as tv

from dstrain.data.images import augment
from dstrain.data.images.augment import draw_transforms
from dstrain.data.images.augment_settings import Augment
from dstrain.data.images.folder import ImageFolder, UnlabelledImages
from dstrain.data.images.hue_blur import blur, hue
from dstrain.data.images.views import Subset, Views
from dstrain.data.loader import BatchLayout, TrainLoader
from dstrain.data.sampler import SampleRng
from dstrain.errors import UserError

JITTER = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1, "probability": 0.8}
STRONG = Augment(crop_scale=(0.2, 1), flip=0.5, rotate=2, color_jitter=JITTER, grey=0.2, blur={})
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def read(source, micro=12, order=None):
    loader = TrainLoader(source, BatchLayout(0, 1, 12, micro), seed=0, device=CPU, num_workers=0)
    return list(next(loader.updates(0, 1, order)).micro_batches)


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("device", DEVICES)
def test_hue_is_that_of_hsv(device):
    images, turns = noise(4, 3, 9, 11), [0, 0.1, -0.37, 0.5]
    images[:, :, 0], images[:, 1, 1] = images[:, :1, 0].clone(), images[:, 2, 1]
    found = hue(images.to(device), torch.tensor(turns, device=device).view(-1, 1, 1, 1), None).cpu()
    for image, turn, result in zip(images, turns, found, strict=True):
        pixels = [colorsys.rgb_to_hsv(*rgb) for rgb in image.flatten(1).T.tolist()]
        expected = torch.tensor([colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in pixels])
        assert (result.flatten(1).T - expected).abs().max() < 0.501


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_blur_is_gaussian(layout, device):
    images, sigmas = noise(5, 3, 20, 27).contiguous(memory_format=layout), [0.1, 0.6, 2, 4, 1.3]
    images[-1] = 255
    found = blur(images.to(device), torch.tensor(sigmas, device=device).view(-1, 1, 1, 1), None).cpu()
    for image, sigma, result in zip(images, sigmas, found, strict=True):
        expected = tv.gaussian_blur(tv.pad(image.float(), [11], padding_mode="edge"), [23, 23], [sigma, sigma])
        assert (result - expected[:, 11:-11, 11:-11]).abs().max() < 2
    assert (found[-1] == 255).all() and found[0].equal(images[0])


def test_the_draws_follow_the_settings():
    steps = [draw_transforms(STRONG, SampleRng(n)) for n in range(2000)]
    assert all([step.stage for step in own] == sorted({step.stage for step in own}) for own in steps)
    expected = {"hue": (0.8, -0.1, 0.1), "contrast": (0.8, 0.6, 1.4), "blur": (0.5, 0.1, 2), "rotate": (1, -2, 2)}
    for op, (share, low, high) in expected.items():
        strengths = [step.strength for own in steps for step in own if step.op == op]
        assert (len(strengths) / 2000, min(strengths), max(strengths)) == pytest.approx((share, low, high), abs=0.03)
    assert sum(step[1:] == ("saturation", 0) for own in steps for step in own) == pytest.approx(400, abs=50)


def test_one_number_jitters_as_it_always_has():
    draws = SampleRng(0)
    ops = sorted(("brightness", "contrast", "saturation"), key=lambda _: draws.uniform())
    expected = [(op, draws.uniform(0.6, 1.4)) for op in ops]
    assert [step[1:] for step in draw_transforms(Augment(color_jitter=0.4), SampleRng(0))] == expected
    assert draw_transforms(Augment(color_jitter=0), SampleRng(0)) == []


def test_two_views_differ_and_do_not_depend_on_the_batch(folder, monkeypatch):
    views = Views(images := ImageFolder(root=folder, size=(24, 31), augment=STRONG), 2)
    (whole,) = read(views)
    first, second = whole.images.chunk(2)
    assert first.equal(train(images, 0, 1)[0][0]) and (first != second).flatten(1).any(1).all()
    assert whole.labels.equal(whole.indices // 4) and len(set(whole.seeds)) == 12
    monkeypatch.setattr(augment, "ONE_BY_ONE_VALUES", 0)
    parts = read(views, micro=3)
    assert torch.cat([part.images[3:] for part in parts]).equal(second)
    assert [seed for part in parts for seed in part.seeds] == whole.seeds


def test_an_epoch_can_be_given_its_order(folder):
    images, order = ImageFolder(root=folder, size=8, augment=STRONG), np.array([5, 0, 0] * 4)
    parts = read(Views.plain(images), micro=1, order=order)
    assert [int(part.indices) for part in parts] == order.tolist() and parts[1].images.equal(parts[2].images)
    assert images.augment is STRONG
    with pytest.raises(UserError, match="gave 11 samples"):
        read(images, order=order[1:])
    assert set(read(Subset(Views(images), [7, 2] * 6))[0].indices.tolist()) == {2, 7}


class Noise:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + torch.rand(3)


def test_a_users_set_is_asked_once_for_each_view():
    (batch,) = read(Views(Noise(), 2))
    assert batch.images[:, 0].long().equal(batch.indices.repeat(2)) and batch.labels.tolist() == [-1] * 12
    assert len(batch.images.unique()) == 72
    with pytest.raises(UserError, match="should be an image tensor"):
        Views([{"image": torch.zeros(3)}]).example()


def test_images_finds_every_image_and_no_classes(folder, tmp_path):
    picture(0).save(folder / "LOOSE.JPG", "JPEG")
    for stray in ("._LOOSE.JPG", "Thumbs.db", "ant/.hidden.png"):
        (folder / stray).write_bytes(b"")
    images = UnlabelledImages(root=folder, size=8)
    assert (len(images), images.classes, images.name(0)) == (13, [], str(folder / "LOOSE.JPG"))
    assert read(Views(images))[0].labels.tolist() == [-1] * 12
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match="holds no images"):
        UnlabelledImages(root=tmp_path / "empty")
