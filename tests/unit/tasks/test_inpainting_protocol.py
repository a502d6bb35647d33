"""SSIM and the masks of PUT's recipes follow the published protocol."""

import numpy as np
import pytest
import torch
from PIL import Image
from support.launch import ROOT

from dstrain.config.loading import load_config
from dstrain.tasks.inpainting import metrics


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
