from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from pydantic import ValidationError
from support.images import EVERYTHING, picture, train
from torchvision import transforms

from dstrain.data.images import augment, crop
from dstrain.data.images.augment import RAND_AUGMENT, Augment, RandAugment, draw_transforms
from dstrain.data.images.folder import ImageFolder
from dstrain.data.images.pixel_ops import OPS
from dstrain.data.images.small import Digits
from dstrain.data.sampler import SampleRng

FILL = (124, 116, 104)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def fill_for(image):
    return FILL if image.mode == "RGB" else FILL[0]


def affine(image, *matrix):
    return image.transform(image.size, Image.AFFINE, matrix, Image.BILINEAR, fillcolor=fill_for(image))


# Pillow's version of each operation, and by how many levels a pixel may differ.
PILLOW = {
    "flip": (lambda image, _: ImageOps.mirror(image), 0),
    "invert": (lambda image, _: ImageOps.invert(image), 0),
    "auto_contrast": (lambda image, _: ImageOps.autocontrast(image), 1),
    "equalize": (lambda image, _: ImageOps.equalize(image), 0),
    "posterize": (ImageOps.posterize, 0),
    "solarize": (ImageOps.solarize, 0),
    "solarize_add": (lambda image, amount: image.point(lambda value: value + amount * (value < 128)), 0),
    "brightness": (lambda image, factor: ImageEnhance.Brightness(image).enhance(factor), 1),
    "contrast": (lambda image, factor: ImageEnhance.Contrast(image).enhance(factor), 1),
    "saturation": (lambda image, factor: ImageEnhance.Color(image).enhance(factor), 1),
    "sharpness": (lambda image, factor: ImageEnhance.Sharpness(image).enhance(factor), 1),
    "rotate": (lambda image, degrees: image.rotate(degrees, Image.BILINEAR, fillcolor=fill_for(image)), 1),
    "shear_x": (lambda image, slope: affine(image, 1, slope, 0, 0, 1, 0), 2),
    "shear_y": (lambda image, slope: affine(image, 1, 0, 0, slope, 1, 0), 2),
    "translate_x": (lambda image, share: affine(image, 1, 0, round(share * image.width), 0, 1, 0), 0),
    "translate_y": (lambda image, share: affine(image, 1, 0, 0, 0, 1, round(share * image.height)), 0),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("name", OPS)
def test_each_operation_matches_pillow(name, mode, device):
    reference, tolerance = PILLOW[name]
    grain = np.random.default_rng(0).integers(256, size=(61, 83, 3), dtype=np.uint8)
    images = [Image.blend(picture(seed, 61, 83), Image.fromarray(grain), seed / 4) for seed in range(5)]
    images = [image.convert(mode) for image in (*images, Image.new("RGB", (83, 61), (9, 200, 77)))]
    levels = [(0.9, 1), (0.9, -1), (0, 1), (1, -1), (0.33, 1), (0.6, -1)]
    strengths = [RAND_AUGMENT.get(name, lambda *_: 0)(*level) for level in levels]
    batch = torch.from_numpy(np.stack([np.atleast_3d(image) for image in images])).permute(0, 3, 1, 2).to(device)
    fill = torch.tensor(FILL[: batch.shape[1]], device=device).float().view(-1, 1, 1)

    for layout in (batch, batch.contiguous()):
        before = layout.clone()
        results = OPS[name](layout, torch.tensor(strengths, device=device).float().view(-1, 1, 1, 1), fill)
        assert results.dtype == torch.uint8 and torch.equal(layout, before)
        for image, strength, result in zip(images, strengths, results.permute(0, 2, 3, 1).cpu(), strict=True):
            wrong = np.abs(result.numpy() - np.atleast_3d(reference(image, strength)).astype(int)) > tolerance
            # A warp blends the image's edge into the fill colour, where Pillow cuts it hard.
            assert wrong.mean() <= (0.05 if name in ("rotate", "shear_x", "shear_y") else 0)


def test_whole_batches_and_single_images_get_the_same_pixels(folder, monkeypatch):
    dataset = ImageFolder(root=folder, size=(24, 31), augment=EVERYTHING)
    (batched, _), _ = train(dataset, 0, 10)
    monkeypatch.setattr(augment, "ONE_BY_ONE_VALUES", 0)
    assert torch.equal(train(dataset, 0, 10)[0][0], batched)


@pytest.mark.parametrize("size", [1, 2, (1, 5), (5, 1)])
def test_tiny_images_can_be_augmented(folder, size):
    assert train(ImageFolder(root=folder, size=size, augment=EVERYTHING), 0, 10)[0][0].isfinite().all()


def test_rand_augment_draws_as_published():
    settings = Augment(rand_augment=RandAugment())
    steps = [step for n in range(6000) for step in draw_transforms(settings, SampleRng(n))]
    counts = Counter(step.op for step in steps)
    assert len(counts) == 15 and all(320 < count < 480 for count in counts.values())
    angles = np.array([step.strength for step in steps if step.op == "rotate"])
    assert (abs(angles).mean(), abs(angles).std()) == pytest.approx((27, 1.5), abs=0.3)
    assert 0.4 < (angles > 0).mean() < 0.6


def test_random_crops_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    scale, ratio = (0.08, 1), (3 / 4, 4 / 3)
    ours = np.array([crop.random_cut((333, 500), (8, 8), scale, ratio, SampleRng(n))[2:4] for n in range(2000)])
    theirs = [transforms.RandomResizedCrop.get_params(torch.zeros(1, 333, 500), scale, ratio)[2:] for _ in range(2000)]
    quantiles = [0.1, 0.5, 0.9]
    assert np.quantile(ours, quantiles, axis=0) == pytest.approx(np.quantile(theirs, quantiles, axis=0), rel=0.06)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_without_augmentation_images_are_prepared_as_by_timm(folder, interpolation, crop_mode):
    from timm.data import create_transform

    cfg = {"input_size": (3, 21, 21), "mean": (0.1, 0.5, 0.7), "std": (0.2, 0.3, 0.4), "crop_pct": 0.9}
    cfg |= {"interpolation": interpolation, "crop_mode": crop_mode}
    dataset = ImageFolder(root=folder)
    dataset.use_model_defaults(cfg)
    expected = torch.stack([create_transform(**cfg)(Image.open(file)) for file in sorted(folder.rglob("*.png"))])
    torch.testing.assert_close(train(dataset, 0, 1, shuffle=False)[0][0], expected, rtol=0, atol=1.01 / 255 / 0.2)


def test_a_thin_strip_is_not_blown_up():
    strip = np.arange(3 * 10**6, dtype=np.uint8).reshape(1, -1, 3)
    cut = crop.centre_cut(strip.shape[:2], (224, 224), 0.875, False)
    assert cut.resized_width == 8 * 256 and crop.apply(strip, cut, (224, 224), "bilinear").shape == (224, 224, 3)


def digits_with(**settings):
    return train(Digits(mean=0, std=1, augment=Augment(**settings)), 0, 1, batch=600, shuffle=False)[0][0]


def test_flip_and_pad_crop():
    plain, flipped, shifted = digits_with(), digits_with(flip=0.3), digits_with(pad_crop=1)
    changed = (plain != flipped).flatten(1).any(1)
    assert 0.24 < changed.float().mean() < 0.36 and torch.equal(flipped[changed], plain[changed].flip(3))
    windows = torch.nn.functional.pad(plain, [1] * 4).unfold(2, 8, 1).unfold(3, 8, 1).reshape(600, 9, 64)
    matches = (windows == shifted.reshape(600, 1, 64)).all(2)
    assert matches.any(1).all() and matches.sum(0).min() > 40


def test_erasing_fills_one_box_with_unit_noise():
    plain, erased = digits_with(), digits_with(erase=0.25)
    mask = (plain != erased)[:, 0]
    assert 0.19 < mask.flatten(1).any(1).float().mean() < 0.31
    assert torch.equal(mask, mask.any(1, keepdim=True) & mask.any(2, keepdim=True))
    assert (erased[:, 0][mask].mean(), erased[:, 0][mask].std()) == pytest.approx((0, 1), abs=0.1)


@pytest.mark.parametrize("settings", [{"flipp": 1}, {"flip": 2}, {"crop_scale": [1, 0.1]}, {"crop_scale": [0, 1]}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValidationError):
        Augment(**settings)
