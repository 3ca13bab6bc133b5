"""The batched filters that a GPU uses, against the row-by-row processors."""

import random

import pytest
import torch

from minedraft.protocol import Sampling
from minedraft.sampling.filters import temper_and_filter
from minedraft.sampling.processors import process


@pytest.mark.parametrize("size", [7, 3000])
def test_they_keep_the_same_tokens(size):
    """The larger vocabulary has nuclei beyond the first candidates."""
    torch.manual_seed(0)
    chance = random.Random(0)
    options = {
        "temperature": [0, 0.5, 1, 4],
        "top_k": [0, 0, 1, 40, 2000, 2**31],
        "top_p": [1, 0.3, 0.95],
        "min_p": [0, 0, 0.01],
    }
    samplings = [Sampling(**{name: chance.choice(values) for name, values in options.items()}) for _ in range(200)]
    expected = torch.randn(200, size) * 2
    got = expected.clone()
    temper_and_filter(got, samplings)
    for row, sampling in zip(expected, samplings, strict=True):
        process(row, sampling, 0, None)
    torch.testing.assert_close(got, expected)
