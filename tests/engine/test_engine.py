"""Tests the engine on tiny models: every parameter in every mode, the prefix cache, and bad input."""

import random
import threading
import time

import pytest
import torch

from minedraft.engine.metrics import definitions as names
from minedraft.errors import InvalidRequestError, WorkerError
from minedraft.protocol import DraftCommand, DraftRow, EarlyStop, VerifyRow
from support import models
from support.engines import MODES, SPECULATIVE_MODES, Described, Harness, load_worker, new_requests, verify

PROMPTS = [random.Random(length).choices(range(4, models.VOCAB_SIZE), k=length) for length in (1, 5, 8, 17, 40)]
PARAMETERS = [
    {},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 0.7, "seed": -5, "top_p": 0.8},
    {"temperature": 2.0, "seed": 2**63 + 9, "top_k": 4},
    {"temperature": 1.5, "seed": 3, "min_p": 0.1},
    {"repetition_penalty": 1.8},
    {"repetition_penalty": 0.4, "temperature": 1.0, "seed": 4},
    {"presence_penalty": -2, "frequency_penalty": 0.7},
    {"frequency_penalty": -1.5, "temperature": 0.8, "seed": 6},
    {"logit_bias": {50: 6, 51: 5, 2: -100}},
    {"logit_bias": {2: 100}, "min_tokens": 7},
    {"logit_bias": {77: 100}, "stop_token_ids": [77], "min_tokens": 5},
]


@pytest.mark.parametrize("parameters", PARAMETERS, ids=str)
def test_every_mode_and_k_gives_the_targets_own_output(tiny_pair, tiny_oracle, parameters):
    plain = Harness(tiny_pair[0]).generate_all(PROMPTS, max_tokens=24, **parameters)
    for prompt, answer in zip(PROMPTS, plain, strict=True):
        tiny_oracle.check(prompt, answer.ids, **parameters)
    for mode in SPECULATIVE_MODES:
        for k, extra in ((1, 0), (3, 2), (8, 0)):
            harness = Harness(*tiny_pair, mode, k, extra_draft_tokens=extra, max_num_seqs=4, max_num_batched_tokens=24)
            answers = harness.generate_all(PROMPTS, stagger=1, max_tokens=24, **parameters)
            assert [(each.ids, each.text, each.reason) for each in answers] == [
                (each.ids, each.text, each.reason) for each in plain
            ]
            if mode != "auto":
                assert 0 < harness.metric(names.ACCEPTED) <= harness.metric(names.DRAFT_TOKENS)


@pytest.mark.parametrize("parameters", PARAMETERS, ids=str)
def test_the_drafter_applies_the_same_processors_and_noise(tiny_pair, tiny_folders, parameters):
    twin = load_worker(tiny_folders[0], drafting=True)
    for mode in ("parallel", "ahead"):
        harness = Harness(tiny_pair[0], twin, mode)
        harness.generate_all(PROMPTS, max_tokens=24, **parameters)
        assert harness.metric(names.ACCEPTED) == harness.metric(names.DRAFT_TOKENS) > 0


def test_trimming_happens_and_changes_nothing(tiny_pair, tiny_oracle):
    harness = Harness(*tiny_pair, "parallel", 2, extra_draft_tokens=3)
    answers = harness.generate_all(PROMPTS, max_tokens=40, ignore_eos=True)
    assert [answer.ids for answer in answers] == [tiny_oracle.greedy(prompt, 40) for prompt in PROMPTS]
    assert harness.metric(names.DRAFT_TOKENS) < harness.metric(names.DRAFTS_MADE) / 2
    assert harness.metric(names.ACCEPTED_AT, "2") > 0  # some rows got more than k


def test_the_drafter_stops_when_its_confidence_falls(tiny_pair):
    rows = [DraftRow(slot, 0, len(prompt), max_new_drafts=8) for slot, prompt in enumerate(PROMPTS)]
    command = DraftCommand(rows, new_requests(PROMPTS), models.VOCAB_SIZE, EarlyStop(min_survival=0.2))
    output, _ = tiny_pair[1].draft(command, [])
    assert len({len(row) for row in output.confidences}) > 1
    for row in output.confidences:
        survival = torch.tensor(row).cumprod(0)
        assert (survival[:-1] >= 0.2).all() and (len(row) == 8 or survival[-1] < 0.2)


@pytest.mark.parametrize("eos", models.EOS_IDS)
def test_every_eos_id_of_the_generation_config_ends_a_request(tiny_pair, eos):
    harness = Harness(*tiny_pair)
    ended = harness.generate(PROMPTS[1], logit_bias={eos: 100})
    assert (ended.ids, ended.text, ended.reason) == ([eos], "", "stop")
    ignored = harness.generate(
        PROMPTS[1], logit_bias={eos: 100}, ignore_eos=True, max_tokens=3, skip_special_tokens=False
    )
    assert (ignored.ids, ignored.text, ignored.reason) == ([eos] * 3, models.SPECIAL[eos] * 3, "length")


def test_min_tokens_holds_back_stop_strings_too(tiny_pair, tiny_oracle):
    (letter,) = tiny_oracle.encode("x")
    answer = Harness(*tiny_pair).generate(PROMPTS[1], logit_bias={letter: 100}, stop="x", min_tokens=5)
    assert (answer.text, len(answer.ids), answer.reason) == ("xxxxx", 6, "stop")


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_choices_differ_and_share_their_prompt(tiny_pair, tiny_oracle, mode, caching):
    harness, prompt, parameters = (
        Harness(*tiny_pair, mode, enable_prefix_caching=caching),
        PROMPTS[4],
        {"temperature": 1.5, "seed": 8},
    )
    answer = harness.submit(prompt, n=4, max_tokens=12, ignore_eos=True, **parameters)
    harness.step(3)
    tables = [choice.sequence.target.block_tables[0] for choice in answer.request.choices]
    assert all(table[:9] == tables[0][:9] for table in tables) and len(tables[0]) >= 10
    harness.finish()
    for choice in range(4):
        tiny_oracle.check(prompt, answer.ids_of(choice), choice, **parameters)
    assert len({tuple(answer.ids_of(choice)) for choice in range(4)}) == 4
    assert (harness.scheduler.cache.pools[0].num_cached > 0) == caching


@pytest.mark.parametrize("caching", [True, False])
def test_a_chats_history_is_computed_once(tiny_pair, tiny_oracle, caching):
    harness = Harness(*tiny_pair, enable_prefix_caching=caching)
    history = PROMPTS[4] + harness.generate(PROMPTS[4], max_tokens=21, ignore_eos=True).ids + [9, 9]
    assert harness.generate(history, max_tokens=8, ignore_eos=True).ids == tiny_oracle.greedy(history, 8)
    assert harness.metric(names.CACHE_HITS) == 60 * caching


def test_unseeded_requests_differ(tiny_pair):
    first, second = Harness(*tiny_pair).generate_all([PROMPTS[1]] * 2, temperature=3, max_tokens=20, ignore_eos=True)
    assert first.ids != second.ids


def test_a_full_drafter_cache_drops_speculation_and_preempts_nobody(tiny_pair, tiny_oracle):
    harness = Harness(tiny_pair[0], Described(tiny_pair[1], num_blocks=8), "parallel")
    answers = harness.generate_all(PROMPTS, max_tokens=20, ignore_eos=True)
    assert [answer.ids for answer in answers] == [tiny_oracle.greedy(prompt, 20) for prompt in PROMPTS]
    assert answers[0].request.draft_tokens > 0 == answers[4].request.draft_tokens == harness.metric(names.PREEMPTIONS)


class OpaqueDrafts:
    """Has a length and nothing else: indexing, iterating or converting it is an error."""

    __slots__ = ("__length",)

    def __init__(self, length):
        self.__length = length

    def __len__(self):
        return self.__length


class OpaqueTensorWorker(Described):
    def __init__(self, worker, tensors):
        super().__init__(worker)
        self.tensors = tensors

    def draft(self, command, drafts):
        output, tensor = self._worker.draft(command, [self.tensors[each] for each in drafts])
        assert not output.first_drafts and all(isinstance(value, float) for row in output.confidences for value in row)
        self.tensors[opaque := OpaqueDrafts(len(tensor))] = tensor
        return output, opaque

    def verify(self, command, drafts):
        return self._worker.verify(command, [self.tensors[each] for each in drafts])


@pytest.mark.parametrize("mode", ["sequential", "parallel"])
def test_drafts_reach_the_verifier_without_the_orchestrator_reading_them(tiny_pair, tiny_oracle, mode):
    tensors = {}
    harness = Harness(*(OpaqueTensorWorker(worker, tensors) for worker in tiny_pair), mode, 3, extra_draft_tokens=1)
    answers = harness.generate_all(PROMPTS, stagger=2, max_tokens=24, ignore_eos=True)
    assert [answer.ids for answer in answers] == [tiny_oracle.greedy(prompt, 24) for prompt in PROMPTS]
    assert harness.metric(names.ACCEPTED) > 30


def test_both_workers_run_at_once_on_different_batches(tiny_pair, monkeypatch):
    harness = Harness(*tiny_pair, "parallel")
    answers = [harness.submit(prompt, max_tokens=100, ignore_eos=True) for prompt in PROMPTS[:4]]
    harness.step(4)
    barrier = threading.Barrier(2, timeout=20)
    while tiny_pair[0]._launched.empty():  # until the pass in flight has run
        time.sleep(0.001)
    # From here on, a pass goes on only once the drafter's call has begun, and the other way round.
    execute, propose = tiny_pair[0].model.execute, tiny_pair[1].proposer.propose
    monkeypatch.setattr(tiny_pair[0].model, "execute", lambda *given: (barrier.wait(), execute(*given))[1])
    monkeypatch.setattr(tiny_pair[1].proposer, "propose", lambda *given: (barrier.wait(), propose(*given))[1])
    verified = []
    for _ in range(4):
        before = [len(answer.outputs) for answer in answers]
        harness.step()
        verified.append({index for index, answer in enumerate(answers) if len(answer.outputs) > before[index]})
    assert verified[:2] == verified[2:] and len(verified[0]) == 2 and verified[0] | verified[1] == {0, 1, 2, 3}


@pytest.fixture(scope="module")
def long_pair(tiny_folders):
    sizes = {"max_model_len": 8448, "block_size": 16, "num_kv_blocks": 600}
    return load_worker(tiny_folders[0], **sizes), load_worker(tiny_folders[1], drafting=True, **sizes)


@pytest.mark.parametrize("mode", MODES)
def test_a_long_prompt_stalls_no_stream_and_the_drafter_delays_no_first_token(long_pair, mode):
    harness = Harness(*long_pair, mode, bench_controls=True)
    streams = [harness.submit(prompt, max_tokens=450, ignore_eos=True) for prompt in PROMPTS[:2]]
    harness.step(4)
    steps = harness.engine.recorder.timeline
    steps.clear()
    long, sent = harness.submit(random.Random(0).choices(range(4, 260), k=8000), max_tokens=8), []
    while not long.outputs:
        harness.step()
        verifier_is_idle = not harness.scheduler.in_flight and not long.outputs
        assert not verifier_is_idle or steps[-1].drafter_tokens <= 12, "the verifier waited for the drafter's prefill"
        if steps[-1].verifier_tokens:
            sent.append([len(stream.outputs) for stream in streams])
    assert len(sent) > 8000 // 128
    assert all(new > old for pair in zip(sent, sent[2:], strict=False) for old, new in zip(*pair, strict=True))


@pytest.mark.parametrize(
    ("prompt", "parameters", "message"),
    [
        ([], {}, "input_ids is empty"),
        ([5, models.VOCAB_SIZE], {}, "input_ids has the token id 260"),
        ([-1], {}, "input_ids has the token id -1"),
        ([5], {"logit_bias": {260: 1}}, "logit_bias has the token id 260"),
        ([5], {"stop_token_ids": [999]}, "stop_token_ids has the token id 999"),
        ([5], {"stop_token_ids": list(range(260)), "min_tokens": 1}, "min_tokens cannot be met"),
    ],
)
def test_a_request_that_does_not_suit_the_model_is_refused(tiny_pair, prompt, parameters, message):
    with pytest.raises(InvalidRequestError, match=message):
        Harness(*tiny_pair).submit(prompt, **parameters)


@pytest.mark.parametrize(
    ("row", "table"),
    [
        (VerifyRow(0, 0, 257), [0]),
        (VerifyRow(0, 0, 1), [512]),
        (VerifyRow(0, 0, 1), [-1]),
        (VerifyRow(0, 0, 1), [0] * 65),
        (VerifyRow(0, -1, 1), [0]),
        (VerifyRow(0, 1, 1, sample=False), [0]),
        (VerifyRow(7, 0, 1), [0]),
        (VerifyRow(0, 0, 3, num_drafts=2), [0]),
    ],
)
def test_a_worker_refuses_a_pass_that_would_index_outside_its_arrays(tiny_pair, row, table):
    with pytest.raises(WorkerError):
        verify(tiny_pair[0], [row], new_requests([[5]], tables=[table]))
