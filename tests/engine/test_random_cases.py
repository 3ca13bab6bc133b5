"""Seeded random mixes of requests against `plain` decoding, and random model shapes against transformers.

MINEDRAFT_TEST_MIXES and MINEDRAFT_TEST_SHAPES raise the number of cases.
"""

import os
import random

import pytest
import torch

from minedraft.engine.metrics import definitions as names
from minedraft.errors import CancelledError
from minedraft.runtime.attention_metadata import SequenceSpan
from support import models
from support.engines import MODES, Described, Harness, load_worker
from support.schemas import SCHEMAS

pytestmark = pytest.mark.slow

MIXES = int(os.environ.get("MINEDRAFT_TEST_MIXES", 10))
SHAPES = int(os.environ.get("MINEDRAFT_TEST_SHAPES", 4))


def random_request(rng, shared_prefix):
    """Each feature is on or off independently of the others."""
    grammars = (
        {"guided_json": rng.choice(SCHEMAS)},
        {"guided_regex": "[a-f]{4,12}(, [0-9]{1,6})*"},
        {"guided_choice": ["yes", "yesterday", "né"]},
    )
    features = (
        {"temperature": rng.choice([0.5, 1.0, 2.0])},
        rng.choice([{"top_p": 0.8}, {"top_k": 5}, {"min_p": 0.05}]),
        {"n": rng.randint(2, 3)},
        {"logprobs": rng.randint(0, 3)},
        {"repetition_penalty": 1.3},
        {"frequency_penalty": 0.6, "presence_penalty": -0.4},
        {"logit_bias": {rng.randrange(models.VOCAB_SIZE): 4}},
        {"stop": rng.sample(["a", "e", "1", ", ", "ab"], 2), "include_stop_str_in_output": rng.random() < 0.5},
        rng.choice([*grammars, {"stop_token_ids": list(range(100, 110)), "min_tokens": 3}]),
    )
    parameters = {"seed": rng.randrange(1000), "max_tokens": rng.randint(4, 24)}
    for feature in features:
        parameters |= feature if rng.random() < 0.4 else {}
    own = rng.choices(range(4, models.VOCAB_SIZE), k=rng.randint(1, 12))
    return shared_prefix * rng.randint(0, 1) + own, parameters


def choices_of(answer, count):
    return [
        (
            answer.ids_of(choice),
            "".join(delta.text for delta in answer.deltas(choice)),
            [entry.ids for delta in answer.deltas(choice) for entry in delta.logprobs],
            [delta.finish_reason for delta in answer.deltas(choice)][-1:],
        )
        for choice in range(count)
    ]


def run_mix(pair, rng, siblings):
    """Checks one mix, and returns its number of preemptions."""
    verifier = Described(pair[0], num_blocks=rng.randint(12, 24), max_model_len=48)
    limits = {"max_num_seqs": rng.randint(2, 8), "max_num_batched_tokens": rng.choice([8, 20, 64])}
    plan = rng.choice(MODES), rng.randint(1, 5), siblings
    harness = Harness(verifier, pair[1], *plan, enable_prefix_caching=rng.random() < 0.7, **limits)
    shared_prefix, asked = rng.choices(range(4, models.VOCAB_SIZE), k=9), []
    for _ in range(rng.randint(3, 6)):
        prompt, parameters = random_request(rng, shared_prefix)
        asked.append((harness.submit(prompt, **parameters), prompt, parameters))
        harness.step(rng.randrange(4))
        if rng.random() < 0.2:
            harness.engine.abort(rng.choice(asked)[0].request, CancelledError())
    harness.finish()
    reference = Harness(pair[0], enable_prefix_caching=False)
    for answer, prompt, parameters in asked:
        alone, count = reference.generate(prompt, **parameters), parameters.get("n", 1)
        assert not alone.error
        if isinstance(answer.error, CancelledError):
            assert all(answer.ids_of(each) == alone.ids_of(each)[: len(answer.ids_of(each))] for each in range(count))
            continue
        assert choices_of(answer, count) == choices_of(alone, count), parameters
        for entry, expected in zip(answer.logprobs, alone.logprobs, strict=True):
            assert entry.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    return harness.metric(names.PREEMPTIONS)


@pytest.mark.parametrize("siblings", [0, 3])
@pytest.mark.parametrize("first_seed", range(0, MIXES, 10))
def test_each_request_of_a_random_mix_gets_what_plain_gives_it_alone(tiny_pair, first_seed, siblings):
    preemptions = sum(run_mix(tiny_pair, random.Random(seed), siblings) for seed in range(first_seed, first_seed + 10))
    print(f"{preemptions:.0f} preemptions")
    assert preemptions


@pytest.mark.parametrize("seed", range(SHAPES))
@torch.inference_mode()
def test_a_model_of_odd_sizes_has_transformers_logits(tmp_path, seed):
    """The sizes are rarely multiples of a kernel's vector or tile."""
    rng = random.Random(seed)
    family, kv_heads = rng.choice(["llama", "qwen2", "qwen3", "mistral", "gemma2"]), rng.randint(1, 3)
    heads = kv_heads * rng.choice([1, 2, 3, 5, 7])
    sizes = {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 2 * rng.randint(1, 42),
        "hidden_size": heads * rng.randint(5, 23),
        "intermediate_size": rng.randint(1, 200),
        "vocab_size": rng.randint(models.VOCAB_SIZE, 700),
        "num_hidden_layers": rng.randint(1, 3),
        "tie_word_embeddings": rng.random() < 0.5,
    }
    window = {"sliding_window": rng.randint(2, 20)} if family in ("mistral", "gemma2") else {}
    model = models.tiny_model(models.tiny_config(family, **sizes, **window), seed)
    block_size, tokens = rng.choice([1, 4, 16]), torch.tensor(rng.choices(range(sizes["vocab_size"]), k=40))
    runner = load_worker(models.save(model, tmp_path), block_size=block_size).model
    blocks, cut = rng.sample(range(60), -(-40 // block_size)), rng.randint(1, 38)
    logits = [
        runner.run(tokens[start:end], [SequenceSpan(start, end, blocks, end - start)]).logits.clone()
        for start, end in ((0, cut), (cut, cut + 1), (cut + 1, 40))
    ]
    expected = model(tokens[None]).logits[0]
    assert (torch.cat(logits) - expected).norm() < 1e-4 * expected.norm(), (family, sizes)
