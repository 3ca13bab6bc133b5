import pytest
import torch
from scipy.stats import chisquare

from minedraft.protocol import Sampling
from minedraft.runtime.native.kernels import best_kernels
from minedraft.runtime.noise import gumbel_noise, philox
from minedraft.sampling.picking import Pick, pick_tokens
from minedraft.sampling.processors import process


@pytest.mark.parametrize(
    ("words", "expected"),
    [  # The known-answer vectors published with Random123.
        ([0] * 6, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 6, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_gives_the_known_answers(words, expected):
    words = tuple(torch.tensor(words))
    assert [int(word) for word in philox(words[:4], words[4:])] == expected


def test_the_noise_is_the_documented_function():
    """Seeded output is a promise: this must hold in every release."""
    low, high, position, choice = key = torch.tensor([0xA4093822, 0x299F31D0, 77, 3])
    words = torch.stack(philox((torch.tensor(5), position, choice, torch.tensor(0)), (low, high)))
    expected = -torch.log(-torch.log(1 - (words.double() + 0.5) / 2**32))
    torch.testing.assert_close(gumbel_noise(key[None], 24)[0, 20:].double(), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("varied", ["seed", "position", "choice"])
def test_the_sampler_draws_from_the_softmax(varied):
    draws, logits = 20_000, torch.linspace(-2, 2, 23)
    picks = [
        Pick(
            Sampling(temperature=0.8, seed=draw * (varied == "seed"), choice=draw * (varied == "choice")),
            draw * (varied == "position"),
        )
        for draw in range(draws)
    ]
    tokens, _ = pick_tokens(best_kernels(1), logits.repeat(draws, 1), picks)
    assert chisquare(tokens.bincount(minlength=23), (logits.double() / 0.8).softmax(0) * draws).pvalue > 0.001


@pytest.mark.parametrize(
    "given",
    [
        {"top_p": 0.9},
        {"top_p": 1e-9},
        {"top_p": 0.99},
        {"top_k": 1},
        {"top_k": 40},
        {"min_p": 0.05},
        {"min_p": 1.0},
        {"top_k": 300, "top_p": 0.7, "min_p": 0.001},
    ],
)
def test_filters_keep_what_transformers_keeps(tiny_oracle, given):
    torch.manual_seed(0)
    logits = torch.randn(3000) * 2
    expected = tiny_oracle.processed(logits, [1], [], temperature=1.3, **given)
    process(logits, Sampling(temperature=1.3, **given), 1, None)
    assert torch.equal(logits, expected)
    assert logits.isinf().any()
