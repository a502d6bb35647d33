"""Rounding does not decide which of P-VQVAE's codes is chosen or split."""

import copy

import numpy as np
import torch

from dstrain.models.put.codebook import DualCodebook, Usage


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
