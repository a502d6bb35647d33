"""Figures mean what their names say, and rounding does not decide which code is chosen."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image
from support.launch import ROOT

from dstrain.config.loading import load_config
from dstrain.models.put.codebook import DualCodebook, Usage
from dstrain.tasks.directions import is_higher_better
from dstrain.tasks.inpainting import metrics
from dstrain.tasks.inpainting.completion import Completion
from dstrain.tasks.registration.task import Registration
from dstrain.tasks.self_supervised.npid import Npid
from dstrain.tasks.supernet.task import BigNas


@pytest.mark.parametrize(
    ("task", "higher", "lower"),
    [
        (BigNas, "top1 top5 largest_top1 smallest_top5", "loss largest_loss"),
        (Npid, "knn_top1 knn_top5", ""),
        (
            Completion,
            "psnr ssim hole_psnr flat_hole_psnr psnr_0_20 ssim_20_40 accuracy diversity lpips_diversity",
            "loss mae mae_40_60 fid lpips",
        ),
        (Registration, "", "score loss mask_loss R_MSE R_RMSE R_MAE t_MSE t_RMSE t_MAE Err_R Err_t"),
    ],
)
def test_each_metric_has_its_direction(task, higher, lower):
    directions = dict.fromkeys(higher.split(), True) | dict.fromkeys(lower.split(), False)
    assert {name: object.__new__(task).higher_is_better(name) for name in directions} == directions


def test_ssim_is_of_the_grey_values():
    first, noise = np.random.default_rng(0).integers(128, size=(2, 20, 20, 3), dtype=np.uint8)
    pair = first, first + noise
    colours = (torch.from_numpy(image).permute(2, 0, 1)[None] / 255 for image in pair)
    greys = (torch.from_numpy(np.array(Image.fromarray(image).convert("F")))[None, None] / 255 for image in pair)
    assert metrics.ssim(*colours).item() == pytest.approx(metrics.ssim(*greys).item(), abs=1e-5)


@pytest.mark.parametrize(
    ("data", "cover", "snap"), [("ffhq", [0.3, 0.6], 0.1), ("imagenet", [0.3, 0.6], 0.1), ("places2", [0, 0.5], 0.05)]
)
def test_puts_recipes_have_the_published_masks(data, cover, snap):
    masks = load_config(ROOT / f"model_configs/inpainting/put_{data}.yaml").task.params["masks"]
    assert (masks["cover"], masks["snap_probability"]) == (cover, snap)


def test_the_nearest_of_twin_codes_is_the_one_that_float64_finds():
    torch.manual_seed(0)
    book = DualCodebook(8, 32)
    book.codes[1::2] = book.codes[::2] + 1e-4 * torch.randn(8, 32)
    homes = torch.randint(16, (3, 500))
    features = book.codes[homes] + 1e-3 * torch.randn(3, 500, 32)
    exact = (features.double()[:, :, None] - book.codes.double()).square().sum(dim=3).argmin(dim=2)
    assert book.nearest(features, homes < 8).equal(exact)
    assert book.nearest(features)[homes < 8].equal(exact[homes < 8])


def test_rounding_between_two_errors_does_not_change_which_codes_are_split():
    first, counts = DualCodebook(4, 3), torch.tensor([9.0, 9, 0, 0] * 2)
    first.counts.copy_(counts)
    second = copy.deepcopy(first)
    for book, errors in [(first, [1, 1 + 1e-6, 0, 0]), (second, [1 + 1e-6, 1, 0, 0])]:
        book.revive(Usage(counts, torch.zeros(8, 3), torch.tensor(errors * 2)), 0.05, np.random.default_rng(0))
    assert first.counts.all() and first.codes.allclose(second.codes, atol=1e-5)


@pytest.mark.parametrize("name", ["neg_mae", "accuracy_drop", "error_free_rate", "accuracy_l2", "acc_std"])
def test_a_name_that_can_be_read_both_ways_gives_no_direction(name):
    assert is_higher_better(name) is None
