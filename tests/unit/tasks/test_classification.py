"""Mixing, and the labels that classification takes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dstrain.errors import UserError
from dstrain.tasks import Step
from dstrain.tasks.classification import Classification, unpack


@pytest.mark.parametrize("kind", ["mixup_alpha", "cutmix_alpha"])
@pytest.mark.parametrize("index", range(8))
def test_mixed_labels_have_the_shares_of_the_mixed_pixels(kind, index):
    labels, seen = torch.tensor([0, 3, 2, 1]), []
    logits = torch.randn(4, 4, generator=torch.Generator().manual_seed(index))
    model = torch.nn.Identity()
    model.register_forward_hook(lambda module, inputs, output: seen.append(output) or logits)
    images = F.one_hot(labels).float()[:, :, None, None].expand(-1, -1, 9, 12)
    loss = Classification(model, 0.1, **{kind: 1.0}).loss((images, labels), Step(index, 0, seed=0))
    shares = seen[0].mean(dim=(2, 3))
    torch.testing.assert_close(loss.total, F.cross_entropy(logits, shares, reduction="sum", label_smoothing=0.1))
    np.testing.assert_allclose(shares[0, 0] + shares[0, 3], 1, rtol=1e-6)


def test_a_label_that_is_no_class_number_is_refused():
    inputs = torch.zeros(2, 1)
    assert unpack([inputs, torch.tensor([2.0, 0.0])])[1].tolist() == [2, 0]
    for label in (0.7, -0.5, torch.nan, torch.inf):
        with pytest.raises(UserError, match="class's number"):
            unpack([inputs, torch.tensor([1.0, label])])
