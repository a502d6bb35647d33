"""PUT's models, masks, metrics and files, without a launch."""

import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from scipy import ndimage
from support import inpainting as plain
from torch import nn

from dstrain.data.images.masks import Masks, read_mask, strokes
from dstrain.data.images.synthetic import SyntheticImages
from dstrain.data.sampler import SampleRng
from dstrain.distributed.parallel_dims import ParallelDims
from dstrain.errors import UserError
from dstrain.models.put.codebook import DualCodebook
from dstrain.models.put.codec import CodecSizes, PatchCodec
from dstrain.models.put.discriminator import Discriminator
from dstrain.models.put.sampling import Sampling, complete, draw
from dstrain.models.put.transformer import UqTransformer
from dstrain.tasks import Prediction, Step
from dstrain.tasks.inpainting import learned_metrics, metrics
from dstrain.tasks.inpainting.codec import CodecTraining
from dstrain.tasks.inpainting.completion import Completion
from dstrain.tasks.inpainting.filling import completions
from dstrain.tasks.services import Inputs

SIZES = {"widths": (3, 5, 6), "depth": 1, "codes": 7}
WIDE = Masks(stroke_width=(40, 90))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(6)
    model = UqTransformer(CodecSizes(**SIZES), 16, depth=2, width=12, heads=2, distance_bias=True, hole_vector=True)
    plain.lively_codec(model.codec)
    for parameter in model.codec.decoder.parameters():
        parameter.mul_(2)
    for parameter in model.predictor.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.2)
    return model.eval()


def batch_of(source, count=4, key="any"):
    return source.finish(source.stack([source.sample(index, SampleRng(key, index)) for index in range(count)]))


def test_parameter_counts_are_the_published_ones():
    def count(module):
        return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)

    with torch.device("meta"):
        assert count(PatchCodec()) == 7_401_219
        assert count(UqTransformer()) == 95_491_072
        assert count(UqTransformer(depth=35)) == 111_252_992
        assert count(UqTransformer(depth=35, width=1024)) == 442_706_432
    assert count(Discriminator()) == 2_763_776


def test_spectral_normalisation_finds_the_largest_singular_value():
    torch.manual_seed(0)
    layer, x = Discriminator([4, 6]).layers[1], torch.randn(1, 4, 5, 5)
    for _ in range(300):
        layer.iterate(layer.weight)
    weight = layer.weight / torch.linalg.matrix_norm(layer.weight.flatten(1), 2)
    torch.testing.assert_close(layer(x), torch.conv2d(x, weight, padding=1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("rounds", "top_k"), [(1, 1), (3, 4), (1000, 7)])
def test_sampling_a_batch_is_sampling_patch_by_patch(model, rounds, top_k):
    images, known, _, chances, _ = batch_of(Completion(model, masks=WIDE).training_data(SyntheticImages(size=16)))
    known[0], known[1] = True, False
    found = complete(model, images, known, chances[:, 0], Sampling(rounds, top_k), agree=lambda rounds: rounds + 1)
    torch.testing.assert_close(found, plain.complete(model, images, known, chances[:, 0], rounds, top_k))


def test_tokens_are_drawn_in_proportion_among_the_best():
    logits, chances = torch.tensor([1.0, 6, 0.5, 3]).log().expand(1000, -1), (torch.arange(1000) + 0.5) / 1000
    codes = torch.tensor([[4.0], [0], [5], [10]])  # 3.48 is expected
    assert draw(logits, chances, codes, Sampling(1, 2, candidates="central")).bincount().tolist() == [667, 0, 333]
    assert draw(logits, chances, codes, Sampling(1, 3)).bincount().tolist() == [100, 600, 0, 300]
    assert draw(logits, chances, codes, Sampling(1, 2, temperature=0.5)).bincount().tolist() == [0, 800, 0, 200]


def test_dead_codes_come_back_only_if_asked_to():
    def codes_used(below):
        torch.manual_seed(0)
        book = DualCodebook(16, 8)
        for step in range(30):
            features = 3 + torch.randn(2, 200, 8) / 10
            usage = book.usage(features, book.nearest(features))
            book.follow(usage, 0.9)
            book.revive(usage, below, np.random.default_rng(step))
        return usage.counts.count_nonzero()

    assert codes_used(0) <= 2
    assert codes_used(0.05) == 16


def test_a_batch_without_holes_has_a_finite_loss():
    task = CodecTraining(PatchCodec(**SIZES), Masks(cover=(0, 0)), discriminator_widths=[4])
    batch, step = batch_of(task.training_data(SyntheticImages(size=16))), Step(0, 0, 0)
    assert batch.known.all()
    assert [one.loss(batch, step).total.isfinite() for one in task.passes(step)] == [True, True]
    task.solver = SimpleNamespace(dims=ParallelDims())
    task.before_update([batch], step)
    assert [one.loss(batch, step).total.isfinite() for one in task.passes(step)] == [True]
    sums = torch.no_grad()(task.evaluate)(batch)
    assert "hole_psnr" not in task.summarise({name: float(total) for name, total in sums.items()})


@pytest.mark.parametrize("size", [(8, 8), (32, 48), (256, 256)])
def test_strokes_cover_what_was_asked_for_and_leave_no_specks(size):
    for seed, cover in enumerate([0.1, 0.3, 0.6, 0.95]):
        mask = strokes(size, cover, (10, 30), SampleRng(seed))
        assert mask.shape == size and cover <= mask.mean() < cover + 0.12
        assert (mask == strokes(size, cover, (10, 30), SampleRng(seed))).all()
        assert (np.bincount(ndimage.label(~mask)[0].ravel())[1:] >= 64 * mask.size / 256**2).all()


def test_masks_come_from_their_slice_of_the_files_and_snap_to_patches(tmp_path):
    for rows in range(6):
        Image.fromarray(np.arange(32).repeat(32).reshape(32, 32) < 4 * rows + 4).save(tmp_path / f"{rows}.PNG", "PNG")
    (tmp_path / "._0.png").write_text("a stray")

    def hole_rows(**settings):
        masks = Masks(files=tmp_path, file_range=(2, 4), **settings)
        return {masks.draw(masks.list_files(), (16, 16), 4, SampleRng(seed)).sum() / 16 for seed in range(20)}

    assert hole_rows() == {6, 8}
    assert hole_rows(hole="black") == {10, 8}
    assert hole_rows(snap_probability=1) == {8}
    assert hole_rows(blank_probability=1) == {16}
    with pytest.raises(UserError, match="has 6 masks"):
        Masks(files=tmp_path, file_range=(2, 7)).list_files()


@pytest.mark.parametrize("name", ["1.png", "L.jpg", "P.gif", "P.png", "RGBA.png", "RGB.bmp", "ones", "red", "deep"])
def test_masks_read_alike_however_they_were_saved(tmp_path, name):
    holes = np.zeros((20, 30), bool)
    holes[3:11, 7:25] = True
    odd = {"ones": holes.astype(np.uint8), "red": holes[..., None] * np.uint8([255, 0, 0])}
    odd["deep"] = holes * np.uint16(65535)
    image = Image.fromarray(odd[name]) if name in odd else Image.fromarray(holes).convert(name.partition(".")[0])
    image.save(file := tmp_path / (name if "." in name else "mask.png"))
    assert (read_mask(file, "white") == holes).all()


def test_validation_masks_are_fixed_and_training_masks_are_not(model):
    task, images = Completion(model), SyntheticImages(size=16, mean=0.1)
    training, validation = task.training_data(images), task.validation_data(images)
    assert not torch.equal(batch_of(training).known, batch_of(training, key="other").known)
    assert all(map(torch.equal, batch_of(validation), batch_of(validation, key="other")))
    expected = torch.from_numpy(images.decode(0)).permute(2, 0, 1) / 127.5 - 1
    torch.testing.assert_close(batch_of(validation).images[0], expected)


def test_a_short_side_gives_crops_at_every_place(model):
    images = SyntheticImages(size=16)
    images.decode = lambda index: (np.arange(18 * 20 * 3).reshape(18, 20, 3) // 3).astype(np.uint8)
    batch = batch_of(Completion(model, short_side=18).training_data(images), count=150)
    assert len(batch.images[:, 0, 0, 0].unique()) == 3 * 5


def test_a_users_own_data_set_gives_images_from_0_to_1(model):
    pixels = torch.randint(256, (4, 1, 16, 16), dtype=torch.uint8)
    for own in (list(pixels), [(image / 255, "label") for image in pixels]):
        torch.testing.assert_close(batch_of(Completion(model).training_data(own)).images[:, 2:], pixels / 127.5 - 1)
    with pytest.raises(UserError, match="from 0 to 1"):
        Completion(model).training_data(list(pixels - 100.0))


def test_sizes_that_cannot_work_are_refused_before_training(model):
    with pytest.raises(UserError, match="image_size is 16"):
        Completion(model).training_data(SyntheticImages(size=32))
    with pytest.raises(UserError, match="patches of 4"):
        CodecTraining(PatchCodec(**SIZES)).training_data(SyntheticImages(size=30))
    with pytest.raises(UserError, match="needs a side of 24"):
        CodecTraining(PatchCodec(**SIZES)).training_data(SyntheticImages(size=20))
    assert Discriminator([2] * 4)(torch.zeros(1, 3, 24, 24)).shape == (1, 1, 1, 1)


def test_a_codec_that_does_not_fit_is_refused_with_the_sizes_to_set(model, tmp_path):
    def load(state):
        save_file(state, tmp_path / "w.safetensors")
        return Completion(model, codec=str(tmp_path / "w.safetensors")).starting_weights()

    with pytest.raises(UserError, match=r'model.params.codec to \{"widths": \[4, 8\], "depth": 2, "codes": 5\}'):
        load(PatchCodec((4, 8), 2, 5).state_dict())
    with pytest.raises(UserError, match="holds no codec"):
        load(nn.Linear(2, 2).state_dict())
    assert load(model.state_dict()).shapes.keys() == {name for name in model.state_dict() if "codec." in name}


def test_metrics_of_a_worked_example():
    truth, known = torch.full((2, 3, 4, 4), 0.5), torch.ones(2, 1, 4, 4, dtype=torch.bool)
    truth[:, :, 0], known[0, :, 0], known[1, :, :2] = 0.7, False, False
    sums = metrics.measure(truth + 0.1 * ~known, truth, known, by_hole_share=True)
    found = metrics.means({name: float(total) for name, total in sums.items()})
    decibels = -10 * np.log10([0.0025, 0.005, 0.04, 0.02])
    assert found["hole_psnr"] == pytest.approx(20)
    assert [found["psnr_20_40"], found["psnr_40_60"]] == pytest.approx(decibels[:2])
    assert found["flat_hole_psnr"] == pytest.approx(decibels[2:].mean())
    assert found["mae"] == pytest.approx((0.025 / 1.125 + 0.05 / 1.15) / 2)
    assert "psnr_0_20" not in found


@pytest.mark.parametrize(("size", "window"), [((54, 53), 51), ((10, 12), 9)])
def test_ssim_is_the_mean_over_all_windows(size, window):
    a, noise = np.random.default_rng(0).random((2, *size))
    b, values = 0.6 * a + 0.2 * noise, []
    for top, left in np.ndindex(size[0] - window + 1, size[1] - window + 1):
        x, y = (image[top : top + window, left : left + window].ravel() for image in (a, b))
        spread, means = np.cov(x, y), (2 * x.mean() * y.mean() + 1e-4) / (x.mean() ** 2 + y.mean() ** 2 + 1e-4)
        values.append(means * (2 * spread[0, 1] + 9e-4) / (spread.trace() + 9e-4))
    found = metrics.ssim(*(torch.from_numpy(image).float()[None, None] for image in (a, b)))
    assert found.item() == pytest.approx(np.mean(values), abs=1e-5)


def test_fid_and_lpips_on_networks_without_their_weights(monkeypatch):
    lpips = pytest.importorskip("torchmetrics.functional.image.lpips")

    class MeanColour(nn.Module):
        def forward(self, images):
            return images.float().mean(dim=(2, 3))

    networks = {"fid": MeanColour(), "lpips": lpips._NoTrainLpips(net="squeeze", pnet_rand=True)}
    monkeypatch.setattr(learned_metrics, "load_network", networks.get)
    learned = learned_metrics.LearnedMetrics(["fid", "lpips"])
    truth = torch.randint(200, (9, 3, 32, 32), generator=torch.Generator().manual_seed(0)) / 255
    made = truth + 10 / 255
    with torch.no_grad():
        sums = learned.measure(torch.arange(9), truth, made, made)
        learned.measure(torch.arange(1), truth[:1], made[:1], made[:1])
    assert len(learned.features) == 9
    assert sums["lpips"] > 0 == sums["lpips_diversity"]
    assert learned.finish()["fid"] == pytest.approx(3 * 10**2, rel=1e-4)


@pytest.mark.parametrize("size", [(2, 3), (3, 200), (16, 16), (61, 37), (300, 400)])
def test_completions_keep_known_pixels_and_never_see_the_others(model, size):
    random = np.random.default_rng(0)
    image, holes = random.integers(256, size=(*size, 3), dtype=np.uint8), np.zeros(size, bool)
    holes[size[0] // 2 :, size[1] // 4 : 3 * size[1] // 4] = True
    fill = partial(completions, model, Sampling(2, 7), 2, 0)
    first, second = fill(image, holes)
    assert (first[~holes] == image[~holes]).all() and (first != second).any()
    assert (next(fill(np.where(holes[..., None], 255 - image, image), holes)) == first).all()


class TestPredict:
    @pytest.fixture
    def run(self, model, tmp_path):
        def run(inputs, mask, **options):
            request = Prediction([str(tmp_path / name) for name in inputs], tmp_path / "out", "cpu", Inputs())
            lines = Completion(model).predict(request, mask and str(tmp_path / mask), draws=1, rounds=1, **options)
            return [json.loads(line) for line in lines]

        return run

    @pytest.fixture
    def save(self, tmp_path):
        def save(name, white_rows=4, size=(20, 30)):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            rows = np.broadcast_to(np.arange(size[0])[:, None] < white_rows, size)
            Image.fromarray(rows * np.uint8(255)).save(tmp_path / name)

        return save

    def test_masks_are_found_by_name_and_nothing_is_overwritten(self, run, save, tmp_path):
        for name in ("in/a/x.JPG", "in/b/x.png", "in/y.png"):
            save(name)
        save("masks/a/x.png", 2), save("masks/b/x.png", 5), save("masks/Y_mask.bmp", 5, (10, 15)), save("out/x_1.png")
        before = (tmp_path / "out/x_1.png").read_bytes()
        lines = run(["in"], "masks")
        assert [line["hole_share"] for line in lines] == [0.1, 0.25, 0.5]
        assert [line["completions"] for line in lines] == [[f"{tmp_path}/out/{n}.png"] for n in ("x_2", "x_3", "y_1")]
        assert (tmp_path / "out/x_1.png").read_bytes() == before

    def test_masks_may_lie_among_the_images(self, run, save):
        save("in/x.png"), save("in/x_mask.png", 5)
        assert [line["hole_share"] for line in run(["in"], "in")] == [0.25]
        assert [line["hole_share"] for line in run(["in"], "in/x_mask.png", hole="black")] == [0.75]

    def test_mistakes_are_named(self, run, save, tmp_path):
        save("in/good.png"), save("in/tall.png", size=(30, 20)), save("masks/good.png")
        (tmp_path / "in/broken.png").write_text("no picture")
        with pytest.raises(UserError, match="--mask: is required"):
            run(["in"], None)
        with pytest.raises(UserError, match=r"no mask for .*broken.png, .*tall.png"):
            run(["in"], "masks")
        assert not (tmp_path / "out").exists()
        with pytest.raises(UserError, match=r"(?s)2 of 3 images.*broken.png.*tall.png: it is 20×30"):
            run(["in"], "masks/good.png")
        assert [file.name for file in (tmp_path / "out").iterdir()] == ["good_1.png"]
