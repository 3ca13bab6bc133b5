"""Tests speculation on SmolLM2's real weights, in the situations where other engines have had bugs.

In `twins` the 135M model drafts for itself, so every greedy draft is accepted. In `pair` it drafts for the 360M model.
"""

import copy
import dataclasses
import random

import msgspec
import pytest
import torch
from scipy.stats import chisquare

from minedraft.bench.workload import BUILT_IN_PROMPTS
from minedraft.drafters.model_proposer import ModelProposer
from minedraft.engine.metrics import definitions as names
from minedraft.errors import CancelledError, InvalidRequestError
from minedraft.prompt_files import read_prompts
from minedraft.protocol import DraftCommand, DraftRow, SamplingParams, VerifyRow
from minedraft.runtime.forward_context import ModelOutput
from minedraft.workers.drafter import DrafterWorker
from minedraft.workers.verifier import VerifierWorker
from support import models
from support.engines import Described, Harness, load_worker, new_requests, verify
from support.oracle import Oracle

EOS = 2


@pytest.fixture(scope="module")
def small_oracle():
    return Oracle(models.SMALL)


@pytest.fixture(scope="module")
def drafter():
    return load_worker(models.SMALL, drafting=True)


@pytest.fixture(scope="module")
def twins(drafter):
    return load_worker(models.SMALL), drafter


@pytest.fixture(scope="module")
def pair(drafter):
    return load_worker(models.MEDIUM), drafter


@pytest.fixture(scope="module")
def count(small_oracle):
    ids = small_oracle.encode("1, 2, 3, 4, 5, 6, 7, 8,")
    assert len(ids) == 23
    return ids


@pytest.fixture(scope="module")
def chat(small_oracle):
    return small_oracle.chat("What is the capital of France? Answer in one word.")


def test_nothing_follows_an_eos_inside_an_accepted_run(twins, small_oracle, chat):
    expected = small_oracle.greedy(chat, 32, ignore_eos=False)
    assert expected[-1] == EOS
    inside_a_run = 0
    for k in range(1, 9):
        answer = Harness(*twins, k=k).generate(chat, max_tokens=32)
        assert (answer.ids, answer.reason) == (expected, "stop")
        inside_a_run += len(answer.deltas()[-1].token_ids) <= k
    assert inside_a_run


class AlwaysEos(Described):
    def draft(self, command, drafts):
        proposal, tensor = self._worker.draft(command, drafts)
        return proposal, torch.full_like(tensor, EOS)


def test_a_rejected_eos_ends_nothing(twins, small_oracle, count):
    answer = Harness(twins[0], AlwaysEos(twins[1])).generate(count, max_tokens=12)
    assert (answer.ids, answer.acceptance) == (small_oracle.greedy(count, 12), 0)


def test_everything_ends_at_a_stop_string_inside_a_run(twins, small_oracle, count):
    reference = small_oracle.greedy(count, 24)
    text = small_oracle.decode(reference)
    length = next(length for length in range(24) if "10" in small_oracle.decode(reference[:length]))
    harness = Harness(*twins, k=8)
    answer = harness.generate(count, max_tokens=24, stop=["10"], logprobs=1)
    assert (answer.text, answer.reason) == (text[: text.index("10")], "stop")
    assert answer.ids == [entry.ids[0] for entry in answer.logprobs] == reference[:length]
    assert harness.metric(names.GENERATION_TOKENS) == length < 1 + answer.request.accepted_tokens


def test_delivered_and_counted_tokens_equal_max_tokens(twins, small_oracle, count):
    harness = Harness(*twins)
    for limit in range(1, 2 * 4 + 4):
        before = harness.metric(names.GENERATION_TOKENS)
        answer = harness.generate(count, max_tokens=limit, ignore_eos=True)
        assert (answer.ids, answer.reason) == (small_oracle.greedy(count, 24)[:limit], "length")
        assert harness.metric(names.GENERATION_TOKENS) - before == limit


@pytest.mark.parametrize("mode", ["sequential", "parallel", "ahead"])
def test_drafting_stops_at_the_end_of_the_context(twins, small_oracle, count, mode):
    long = count + small_oracle.greedy(count, 42)
    harness = Harness(*(Described(worker, max_model_len=64) for worker in twins), mode)
    answers = [harness.submit(long[:length], max_tokens=None) for length in range(58, 64)]
    with pytest.raises(InvalidRequestError, match="65 tokens"):
        harness.submit(long[:65])
    harness.finish()
    assert [(answer.ids, answer.reason) for answer in answers] == [
        (long[length:64], "length") for length in range(58, 64)
    ]
    assert answers[0].request.draft_tokens > 0 == answers[-1].request.draft_tokens


@pytest.mark.parametrize(("length", "omitted"), [(16, 0), (23, 4)])
def test_a_drafter_with_a_shorter_context_stops_drafting(twins, small_oracle, count, length, omitted):
    """A prompt of over half its context is truncated first, which makes room for more drafts."""
    answer = Harness(Described(twins[0], max_model_len=128), Described(twins[1], max_model_len=32)).generate(
        count[:length], max_tokens=40
    )
    assert answer.ids == small_oracle.greedy(count[:length], 40)
    assert answer.request.choices[0].sequence.num_omitted == omitted
    assert 0 < answer.request.draft_tokens <= 32 - (length - omitted)


def drafting_with(model):
    return DrafterWorker(ModelProposer(model))


def test_embedding_tables_padded_differently(twins, small_oracle, tmp_path):
    padded = copy.deepcopy(small_oracle.model)
    padded.resize_token_embeddings(49_280, mean_resizing=False)
    # Rows that are likely to be picked: copies of common tokens.
    padded.get_input_embeddings().weight.data[49_152:] = padded.get_input_embeddings().weight.data[250:378]
    padded.save_pretrained(tmp_path)
    small_oracle.tokenizer.save_pretrained(tmp_path)
    prompt, parameters = small_oracle.encode("Once upon a time"), {"temperature": 1.0, "seed": 3}
    worker = load_worker(str(tmp_path))

    answer = Harness(worker, twins[1]).generate(prompt, max_tokens=24, ignore_eos=True, **parameters)
    Oracle(str(tmp_path)).check(prompt, answer.ids, **parameters)
    assert max(answer.ids[:-4]) >= 49_152 and answer.acceptance > 0

    answer = Harness(twins[0], drafting_with(worker.model)).generate(
        prompt, max_tokens=24, ignore_eos=True, **parameters
    )
    small_oracle.check(prompt, answer.ids, **parameters)
    assert answer.acceptance == 1


def test_a_seed_gives_the_same_tokens_in_any_company(pair, medium_oracle):
    prompt, seeded = medium_oracle.encode("Once upon a time"), {"temperature": 1.5, "seed": 42}
    alone = Harness(*pair).generate(prompt, **seeded).ids
    medium_oracle.check(prompt, alone, **seeded)
    assert Harness(*pair, "ahead", k=2).generate(prompt, **seeded).ids == alone
    company = [seeded, {}, {"temperature": 0.1}, *[{"temperature": 1}] * 5]
    for mode, k in (("plain", 0), ("parallel", 2), ("sequential", 1)):
        harness = Harness(*pair, mode, k)
        answers = [harness.submit(prompt, **parameters) for parameters in company]
        harness.finish()
        assert (answers[0].ids, answers[1].ids) == (alone, medium_oracle.greedy(prompt, 16))
        assert all(answer.ids.count(0) <= 1 for answer in answers)


def first_tokens(pair, target_logits, draft_logits, draws, **sampling):
    """One round of the real drafter and verifier for each seed, over models that always give the same logits."""

    def always(model, row):
        return dataclasses.replace(
            model,
            info=msgspec.structs.replace(model.info, vocab_size=len(row), max_model_len=4),
            forward=lambda _, forward_context, __: ModelOutput(
                row.repeat(len(forward_context.metadata.logits_indices), 1)
            ),
        )

    verifier = VerifierWorker(always(pair[0].model, target_logits))
    drafter = drafting_with(always(pair[1].proposer.model, draft_logits))
    samplings = [SamplingParams(temperature=1.0, seed=seed, **sampling) for seed in range(draws)]
    update = new_requests([[0]] * draws, samplings, [[0]] * draws)
    rows = [DraftRow(slot, 0, 1, max_new_drafts=1) for slot in range(draws)]
    _, drafts = drafter.draft(DraftCommand(rows, update, len(target_logits)), [])
    tokens = verify(verifier, [VerifyRow(slot, 0, 2, 1, slot) for slot in range(draws)], update, [drafts])[0].tokens
    assert 0.2 < sum(len(row) == 2 for row in tokens) / draws < 0.95  # some accepted, some not
    return torch.tensor([row[0] for row in tokens]).bincount(minlength=len(target_logits))


def test_top_k_sampling_is_unbiased(pair, medium_oracle, small_oracle):
    prompt = medium_oracle.encode("The best thing about the city is")
    target, draft = (oracle.logits(prompt, [0])[0] for oracle in (medium_oracle, small_oracle))
    kept = torch.cat([target.topk(16).indices, draft.topk(16).indices]).unique()  # top_k would drop the rest anyway
    counts = first_tokens(pair, target[kept], draft[kept], 100_000, top_k=5)
    expected = medium_oracle.processed(target, prompt, [], temperature=1, top_k=5)[kept].double().softmax(0)
    assert counts[expected == 0].sum() == 0
    assert chisquare(counts[expected > 0], expected[expected > 0] * 100_000).pvalue > 0.001


def test_shared_noise_is_unbiased(pair):
    target = torch.tensor([0.1, 0.6, 0.3], dtype=torch.float64)
    counts = first_tokens(pair, target.log().float(), torch.tensor([0.5, 0.2, 0.3]).log(), 100_000)
    assert chisquare(counts, target * 100_000).pvalue > 0.001


def test_penalties_and_min_tokens_count_every_position(twins, pair, small_oracle, medium_oracle, chat):
    hello = small_oracle.encode("hello hello hello hello")
    for prompt, parameters in (
        (hello, {"frequency_penalty": -2}),
        (hello, {"frequency_penalty": 2}),
        (chat, {"min_tokens": 12}),
    ):
        answer = Harness(*twins).generate(prompt, **parameters)
        small_oracle.check(prompt, answer.ids, **parameters)
        assert answer.acceptance == 1
    assert len(answer.ids) > 12 > len(small_oracle.greedy(chat, 32, ignore_eos=False))
    answer = Harness(*pair).generate(hello, frequency_penalty=2)
    medium_oracle.check(hello, answer.ids, frequency_penalty=2)
    assert answer.acceptance < 1  # rejected drafts did not count


def test_logprobs_of_accepted_corrected_and_bonus_tokens(pair, medium_oracle):
    prompt = medium_oracle.chat("Describe the water cycle.")
    answer = Harness(*pair, k=2).generate(prompt, max_tokens=32, logprobs=3)
    assert {len(delta.token_ids) for delta in answer.deltas()[1:-1]} == {1, 2, 3}
    expected = medium_oracle.logits(prompt, answer.ids).log_softmax(1)
    for entry, row in zip(answer.logprobs, expected, strict=True):
        assert (entry.ids, entry.ranks) == (row.topk(3).indices.tolist(), [1, 2, 3])
        assert entry.logprobs == pytest.approx(row[entry.ids].tolist(), abs=1e-4)
    assert answer.deltas()[-1].cumulative_logprob == pytest.approx(float(expected.max(1).values.sum()), abs=1e-3)


def test_speculation_adds_no_drift_in_bfloat16(medium_oracle):
    texts = [medium_oracle.encode(record.prompt) for record in read_prompts(BUILT_IN_PROMPTS)]
    prompts = [ids[:length] for length in (4, 7) for ids in texts][:50]
    workers = load_worker(models.MEDIUM, dtype="bfloat16"), load_worker(models.SMALL, drafting=True, dtype="auto")
    parameters = {"repetition_penalty": 1.1, "max_tokens": 8}
    plain, speculative = (
        Harness(*workers, mode, 2).generate_all(prompts, **parameters) for mode in ("plain", "parallel")
    )
    if workers[0].model.backend.packs_weights:  # which compute the same bits in any batch
        assert [answer.ids for answer in speculative] == [answer.ids for answer in plain]
    for prompt, answer in zip(prompts, speculative, strict=True):
        medium_oracle.check(prompt, answer.ids, margin=0.15, **parameters)


@pytest.mark.parametrize("mode", ["sequential", "parallel", "ahead"])
def test_drafts_do_not_outlive_a_preemption(twins, small_oracle, count, mode):
    harness = Harness(Described(twins[0], num_blocks=20, max_model_len=64), twins[1], mode, enable_prefix_caching=False)
    answers = harness.generate_all([count] * 4, max_tokens=24)
    assert harness.metric(names.PREEMPTIONS) > 0
    assert all(answer.ids == small_oracle.greedy(count, 24) for answer in answers)
    # A model that drafts for itself stays at 100%, also once it has been recomputed.
    assert all(answer.acceptance == 1 for answer in answers)
    assert any(
        answer.request.choices[0].sequence.preemptions and len(answer.deltas()[-2].token_ids) > 1 for answer in answers
    )


def test_a_model_drafting_for_itself_is_always_accepted_across_fallbacks(twins, small_oracle, count, chat):
    harness = Harness(*twins, "parallel", bench_controls=True)
    long = harness.submit(count, max_tokens=56)
    harness.step(4)
    others = [harness.submit(chat, max_tokens=10, ignore_eos=True)]
    while not others[0].request.done:
        harness.step()
    harness.step(3)
    others.append(harness.submit(count[:9], max_tokens=10))
    harness.finish()
    modes = "".join(step.mode[0] for step in harness.engine.recorder.timeline)
    assert modes.count("sp") == 2 and "ps" in modes
    assert [answer.acceptance for answer in (long, *others)] == [1, 1, 1]
    small_oracle.check(count, long.ids)


def test_every_way_to_end_returns_its_blocks(twins, count, chat):
    harness = Harness(*twins, "parallel", max_num_seqs=4, max_num_batched_tokens=24)
    prefilling, drafted = harness.submit(count * 3, max_tokens=40), harness.submit(count[:5], max_tokens=40)
    ended = [harness.submit(chat, max_tokens=32), harness.submit(count, stop="10"), harness.submit(count, max_tokens=7)]
    queued = harness.submit(count)
    harness.step()
    assert 0 < prefilling.request.choices[0].sequence.target.num_scheduled < 3 * len(count)
    assert queued.request.choices[0].sequence in harness.scheduler.waiting
    for answer in (prefilling, queued):
        harness.engine.abort(answer.request, CancelledError())
    while not drafted.request.choices[0].sequence.drafts:
        harness.step()
    harness.engine.abort(drafted.request, CancelledError())
    harness.finish()
    assert [answer.reason for answer in ended] == ["stop", "stop", "length"]
    assert all(isinstance(answer.error, CancelledError) for answer in (prefilling, queued, drafted))
    for pool in (*harness.scheduler.cache.pools, *harness.scheduler.drafter.cache.pools):
        assert pool.num_available == pool.num_blocks and pool.num_cached > 0


def test_a_prefix_hit_restores_both_caches(twins, count):
    harness, prompt = Harness(*twins), (count * 3)[:64]
    first = harness.generate(prompt)
    before = [harness.metric(names.COMPUTED, worker) for worker in ("verifier", "drafter")]
    second = harness.generate(prompt)
    assert (second.ids, second.acceptance, harness.metric(names.CACHE_HITS)) == (first.ids, 1, 60)
    assert all(
        harness.metric(names.COMPUTED, worker) - old < 24
        for worker, old in zip(("verifier", "drafter"), before, strict=True)
    )


class Recording(Described):
    def __init__(self, worker):
        super().__init__(worker)
        self.rounds = []

    def draft(self, command, drafts):
        proposal, tensor = self._worker.draft(command, drafts)
        self.rounds.append((command.rows[0].end, tensor.tolist()))
        return proposal, tensor


def test_each_round_drafts_as_a_fresh_drafter_would(pair, medium_oracle, small_oracle):
    recording, prompt = Recording(pair[1]), medium_oracle.encode("The water cycle has four stages. First,")
    answer = Harness(pair[0], recording).generate(prompt, max_tokens=64, ignore_eos=True)
    assert {1, 5} <= {len(delta.token_ids) for delta in answer.deltas()[1:]}  # all rejected, and all accepted
    for length, drafts in recording.rounds:
        small_oracle.check((prompt + answer.ids)[:length], drafts)


def test_random_ids_harm_no_other_request(twins, small_oracle, count):
    harness, chance = Harness(*twins, "parallel", 2), random.Random(0)
    healthy = harness.submit(count, max_tokens=12)
    noisy = [
        harness.submit(
            chance.choices(range(260), k=5),
            temperature=5,
            seed=seed,
            max_tokens=12,
            logit_bias=dict.fromkeys(range(100, 260), 60),
        )
        for seed in range(6)
    ]
    harness.finish()
    assert healthy.ids == small_oracle.greedy(count, 12)
    assert all(answer.reason == "length" for answer in noisy) and any("\ufffd" in answer.text for answer in noisy)
