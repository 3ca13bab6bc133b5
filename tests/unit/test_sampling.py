"""Tests the noise, the batched sampler and the acceptance rule."""

import random

import pytest
import torch
from scipy.stats import chisquare

from minedraft.protocol import SamplingParams
from minedraft.runtime.backends.cpu.backend import best_cpu_backend
from minedraft.runtime.backends.noise import gumbel_noise, philox
from minedraft.runtime.backends.reference import torch_backend
from minedraft.runtime.input_batch import LogitRows
from support.sampling import NON_FINITE_CASES, assert_non_finite_rows_are_marked, process, sample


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
    samplings = [
        SamplingParams(temperature=0.8, seed=draw * (varied == "seed"), choice=draw * (varied == "choice"))
        for draw in range(draws)
    ]
    positions = [draw * (varied == "position") for draw in range(draws)]
    tokens, _ = sample(best_cpu_backend(1), logits.repeat(draws, 1), samplings, positions)
    assert chisquare(tokens.bincount(minlength=23), (logits.double() / 0.8).softmax(0) * draws).pvalue > 0.001


@pytest.mark.parametrize("size", [7, 3000])
def test_a_mixed_batch_is_processed_as_transformers_processes_each_row(tiny_oracle, size):
    """In the larger vocabulary, top-k and top-p need more than the first candidates."""
    torch.manual_seed(0)
    rng = random.Random(0)
    options = {
        "temperature": [None, 0.5, 1.3, 4.0],
        "top_k": [None, None, 1, 40, 2000, 2**31],
        "top_p": [None, None, 1e-9, 0.3, 0.9, 0.99],
        "min_p": [None, None, 0.001, 0.05, 1.0],
        "repetition_penalty": [None, 1.3, 0.7],
        "presence_penalty": [None, 0.5],
        "frequency_penalty": [None, -0.25],
        "logit_bias": [None, {1: 2.0, 5: -100.0}],
    }
    rows = [{name: value for name in options if (value := rng.choice(options[name]))} for _ in range(300)]
    # The prompt, the committed output, and drafts, of which the first three columns hold some.
    histories = [[rng.choices(range(7), k=count) for count in (3, 4, rng.randint(0, 3))] for _ in rows]
    samplings = [
        SamplingParams(**row | {"logit_bias": tuple(row.get("logit_bias", {}).items())}, prompt_length=3)
        for row in rows
    ]
    drafts = torch.tensor([[*drafts, -1, -1, -1][:3] for _, _, drafts in histories], dtype=torch.int32)
    logits = torch.randn(len(rows), size) * 2
    expected = [
        tiny_oracle.processed(row, prompt, output + drafts, **given)
        for row, given, (prompt, output, drafts) in zip(logits, rows, histories, strict=True)
    ]
    process(best_cpu_backend(1), logits, samplings, [prompt + output for prompt, output, _ in histories], drafts)
    torch.testing.assert_close(logits, torch.stack(expected), atol=1e-5, rtol=1e-6)
    assert logits.isinf().any()


@pytest.mark.parametrize("name", NON_FINITE_CASES)
def test_logits_that_are_not_finite_are_marked(name):
    for backend in (best_cpu_backend(1), torch_backend()):
        assert_non_finite_rows_are_marked(backend, NON_FINITE_CASES[name])


@pytest.mark.parametrize(
    ("drafts", "confidences", "expected"),
    [
        ([1, 2], [1, 1, 1], [1, 2, 3]),
        ([1, 9], [1, 1, 1], [1, 2, -1]),
        ([9, 2], [1, 1, 1], [1, -1, -1]),
        ([1, 2], [1, torch.nan, 1], [1, -1, -1]),
        ([1, 2], [torch.nan, 1, 1], [-1, -1, -1]),
    ],
)
def test_tokens_are_committed_up_to_the_first_mismatch_and_before_non_finite_logits(drafts, confidences, expected):
    depths, tokens = torch.arange(3, dtype=torch.int32), torch.full((1, 3), -1, dtype=torch.int32)
    rows = LogitRows(torch.tensor([0, *drafts]), depths, depths * 0, depths, depths, 2)
    committed = torch_backend().sampling.commit(depths + 1, torch.tensor(confidences), rows, tokens, None)
    assert committed.tolist() == tokens[0].tolist() == expected
