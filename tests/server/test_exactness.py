"""A real server gives the target's own output: SmolLM2-135M drafts for 360M in float32, with a small KV pool."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from scipy.stats import chisquare

from minedraft.engine.metrics import definitions as names
from minedraft_client import Client
from support.engines import MODES
from support.models import MEDIUM, SMALL
from support.servers import eventually, serving

TEXTS = [
    "Once upon a time",
    "def fibonacci(n):",
    "The three primary colours are",
    "1, 2, 3, 4,",
    "Dear Sam,\n\nThank you for",
    "Water boils at",
    "To make tea, first",
    "In 1969, the",
]


@pytest.fixture(scope="module")
def server():
    """Each test sets the mode and k that it needs."""
    pool = ("--block-size", 4, "--num-kv-blocks", 28, "--max-model-len", 64)
    batch = ("--max-num-batched-tokens", 32, "--max-num-seqs", 8)
    with serving("--model", MEDIUM, "--draft-model", SMALL, "--dtype", "float32", *pool, *batch) as served:
        yield served


def generate_together(server, texts, **parameters):
    """Pauses the verifier until every request has arrived, so that they all compete for the KV pool."""
    received = server.requests_received()
    with Client(server.grpc, timeout=120) as client, ThreadPoolExecutor(len(texts)) as pool:
        with server.verifier.paused():
            answers = [pool.submit(client.generate, text, ignore_eos=True, **parameters) for text in texts]
            eventually(lambda: server.requests_received() >= received + len(texts))
        return [answer.result() for answer in answers]


@pytest.mark.parametrize("mode", MODES)
def test_eight_concurrent_requests_equal_transformers_despite_preemption(server, medium_oracle, mode):
    expected = medium_oracle.greedy_all([medium_oracle.encode(text) for text in TEXTS], 20)
    server.probe.control(mode=mode, num_speculative_tokens=3)
    before = server.settled()
    answers = generate_together(server, TEXTS, temperature=0, max_tokens=20)
    assert [answer.token_ids for answer in answers] == expected
    assert [answer.text for answer in answers] == [medium_oracle.decode(ids) for ids in expected]
    after = server.settled()
    assert after.get(names.PREEMPTIONS) > before.get(names.PREEMPTIONS)
    assert after.get(names.BLOCKS_USED) == 0
    if mode != "auto":
        assert after.get(names.STEPS, mode) > before.get(names.STEPS, mode)
        assert (after.get(names.ACCEPTED) > before.get(names.ACCEPTED)) == (mode != "plain")


def test_seeded_output_is_the_same_in_every_mode_and_for_every_k(server, medium_oracle):
    parameters, outputs = {"temperature": 0.9, "seed": 1234}, []
    plans = [
        ("plain", 0),
        ("auto", 5),
        *(("sequential", k) for k in (1, 4)),
        *(("parallel", k) for k in (2, 5)),
        *(("ahead", k) for k in (3, 6)),
    ]
    for mode, k in plans:
        server.probe.control(mode=mode, num_speculative_tokens=k)
        outputs.append(
            [answer.token_ids for answer in generate_together(server, TEXTS[:2], max_tokens=14, **parameters)]
        )
    assert all(output == outputs[0] for output in outputs)
    for text, ids in zip(TEXTS, outputs[0], strict=False):
        medium_oracle.check(medium_oracle.encode(text), ids, **parameters)


@pytest.mark.slow
def test_speculatively_sampled_tokens_follow_the_targets_distribution(tiny_server, tiny_oracle):
    """The second token is the first that is drafted, so the joint distribution of the first two is tested."""
    prompt, temperature, draws = [10, 20, 30], 0.8, 40 * 128
    first = (tiny_oracle.logits(prompt, [0])[0].double() / temperature).softmax(0)
    batch = torch.tensor([[*prompt, token] for token in range(len(first))])
    expected = (
        first[:, None] * (tiny_oracle.model(batch).logits[:, -1].double() / temperature).softmax(1)
    ).flatten() * draws
    with tiny_server.in_mode("sequential"), Client(tiny_server.grpc) as client:
        answers = [
            client.generate(prompt, n=32, seed=seed, temperature=temperature, max_tokens=3, ignore_eos=True)
            for seed in range(draws // 32)
        ]
    assert sum(answer.draft_tokens for answer in answers) > 0.9 * draws
    pairs = torch.tensor(
        [choice.token_ids[0] * len(first) + choice.token_ids[1] for answer in answers for choice in answer.choices]
    )
    counts, common = pairs.bincount(minlength=len(expected)), expected >= 5
    assert common.sum() > 20
    assert (
        chisquare([*counts[common], counts[~common].sum()], [*expected[common], expected[~common].sum()]).pvalue > 0.001
    )
