"""Tests the engine with passes in flight, on tiny models, and the size of its messages."""

import math
import random
import threading

import msgspec
import pytest
import torch

from minedraft.engine.metrics import definitions as names
from minedraft.errors import CancelledError, WorkerError, WorkerLostError
from minedraft.protocol import StateUpdate, VerifyBatch, VerifyCommand, VerifyRow
from support import models
from support.engines import MODES, Described, Harness, load_worker, new_requests, verify
from support.oracle import Oracle

PROMPTS = [random.Random(length).choices(range(4, models.VOCAB_SIZE), k=length) for length in (3, 5, 8, 17)]
LONG = {"max_tokens": 60, "ignore_eos": True}


class Recorded(Described):
    """Keeps each command, and raises `error` once if it is set."""

    error = None

    def __init__(self, worker, **changes):
        super().__init__(worker, **changes)
        self.commands = []

    def verify(self, command, drafts):
        return self._call(self._worker.verify, command, drafts)

    def draft(self, command, forwarded):
        return self._call(self._worker.draft, command, forwarded)

    def _call(self, method, command, tensors):
        self.commands.append(command)
        result = method(command, tensors)  # so that the worker has changed its state when the error arrives
        error, self.error = self.error, None
        if error:
            raise error
        return result


@pytest.fixture(scope="module")
def exact_drafter(tiny_folders):
    return load_worker(tiny_folders[0], drafting=True)


@pytest.mark.parametrize("mode", ["plain", "parallel", "ahead"])
def test_each_pass_is_queued_before_the_last_ones_output_is_handled(tiny_pair, exact_drafter, tiny_oracle, mode):
    verifier = Recorded(tiny_pair[0])
    harness = Harness(verifier, exact_drafter, mode, 3)
    answers = [harness.submit(prompt, **LONG) for prompt in PROMPTS]
    harness.step(3)
    verifier.commands.clear()
    for _ in range(8):
        (running,) = harness.scheduler.in_flight
        harness.step()
        assert list(harness.scheduler.in_flight) == [harness.scheduler.in_flight[0]] != [running]
    assert [bool(command.submit and command.collect) for command in verifier.commands] == [True] * 8
    harness.finish()
    assert [answer.ids for answer in answers] == [tiny_oracle.greedy(prompt, 60) for prompt in PROMPTS]


def test_a_wrong_guess_discards_the_queued_pass_without_running_it(tiny_pair, tiny_oracle, monkeypatch):
    verifier, num_run = Recorded(tiny_pair[0]), []
    execute = tiny_pair[0].model.execute
    monkeypatch.setattr(tiny_pair[0].model, "execute", lambda *given: num_run.append(1) or execute(*given))
    harness = Harness(verifier, tiny_pair[1], "ahead", 1)
    assert harness.generate(PROMPTS[1], **LONG).ids == tiny_oracle.greedy(PROMPTS[1], 60)
    submitted = [command.submit for command in verifier.commands if command.submit]
    num_discarded = len(submitted) - len(num_run)
    assert 0 < num_discarded < sum(bool(batch.guesses) for batch in submitted)
    assert harness.metric(names.STEPS, "ahead") == len(num_run)


def test_the_caller_is_free_while_a_pass_runs(tiny_pair, tiny_oracle, monkeypatch):
    worker, gate = tiny_pair[0], threading.Event()
    execute = worker.model.execute
    monkeypatch.setattr(worker.model, "execute", lambda *given: gate.wait(60) and execute(*given))
    first = VerifyBatch([VerifyRow(0, 0, 5)], new_requests([PROMPTS[1]]))
    assert worker.verify(VerifyCommand(first, collect=False), []) == (None, None)
    # The second pass takes its token from the first, which has not run yet.
    assert worker.verify(VerifyCommand(VerifyBatch([VerifyRow(0, 5, 6)]), max_wait=0.01), []) == (None, None)
    gate.set()
    tokens = [worker.verify(VerifyCommand(), [])[0].tokens[0][0] for _ in range(2)]
    assert tokens == tiny_oracle.greedy(PROMPTS[1], 2)


def test_after_a_failed_pass_the_worker_runs_nothing_until_it_is_reset(tiny_pair):
    with pytest.raises(WorkerError, match="does not exist"):
        verify(tiny_pair[0], [VerifyRow(1, 0, 3)], new_requests(PROMPTS[:1]))
    with pytest.raises(WorkerError, match="an earlier pass has failed"):
        verify(tiny_pair[0], [VerifyRow(0, 0, 3)], StateUpdate())
    assert verify(tiny_pair[0], [VerifyRow(0, 0, 3)], new_requests(PROMPTS[:1]))[0].tokens[0]


def test_a_request_that_arrives_during_a_long_pass_joins_the_next_one(tiny_pair, monkeypatch):
    harness, gate = Harness(tiny_pair[0]), threading.Event()
    harness.engine.timer.min_lead = -0.05  # as if the pass were expected to take that long
    execute = tiny_pair[0].model.execute
    monkeypatch.setattr(tiny_pair[0].model, "execute", lambda *given: gate.wait(60) and execute(*given))
    harness.submit(PROMPTS[0], **LONG)
    harness.step(2)  # the second step only waits, or it would block on the gate
    harness.submit(PROMPTS[1], **LONG)
    gate.set()
    harness.step()
    assert len(harness.scheduler.in_flight[0].sequences) == 2
    harness.engine.timer.min_lead = math.inf
    harness.finish()


@pytest.mark.parametrize("mode", MODES[:4])
def test_messages_do_not_grow_with_the_context_or_the_grammar(tiny_folders, mode):
    sizes = {"max_model_len": 4200, "block_size": 16, "num_kv_blocks": 1100}
    pair = [load_worker(tiny_folders[0], drafting=drafting, **sizes) for drafting in (False, True)]

    def largest_message(context, num_words):
        workers = [Recorded(worker) for worker in pair]
        harness = Harness(*workers, mode, 3, max_num_batched_tokens=4096)
        words = "|".join(f"w{index}" for index in range(num_words))
        parameters = {"presence_penalty": 0.5, "guided_regex": f"(({words}) ){{99}}", "max_tokens": 100}
        for seed in range(4):
            harness.submit(random.Random(seed).choices(range(4, 260), k=context), **parameters)
        while (
            min(len(sequence.tokens) for sequence in harness.scheduler.running or [harness.scheduler.waiting[0]])
            < context + 20
        ):
            harness.step()
        for worker in workers:
            worker.commands.clear()
        harness.step(12)
        return max(len(msgspec.msgpack.encode(command)) for worker in workers for command in worker.commands)

    # Larger positions and block ids take up to two more bytes each.
    assert largest_message(4000, 3000) < 1.15 * largest_message(300, 3) < 600


def random_request(rng):
    choices = [
        {"temperature": 1.2, "top_p": 0.9},
        {"temperature": 0.8, "frequency_penalty": 0.6, "repetition_penalty": 1.3, "n": 2},
        {"presence_penalty": 1.0, "logprobs": 2, "min_tokens": 4},
        {"temperature": 1.0, "guided_regex": "[a-f]{4,12}(, [0-9]{1,6})*"},
        {"temperature": 2.0, "stop": ["a", "e"], "stop_token_ids": [100, 101, 102]},
    ]
    prompt = rng.choice(PROMPTS) * rng.randint(1, 2)
    return prompt, {"seed": rng.randrange(100), "max_tokens": rng.randint(5, 30), **rng.choice(choices)}


def summary(answer):
    return answer.ids, answer.ids_of(-1), answer.text, answer.reason, [entry.ids for entry in answer.logprobs]


@pytest.fixture(scope="module")
def sliding_pair(tmp_path_factory):
    """Each has a full-attention layer and a sliding-window layer."""
    model = models.tiny_model(models.tiny_config("gemma2", sliding_window=6, head_dim=16))
    target = models.save(model, tmp_path_factory.mktemp("sliding"))
    drafter = models.save(models.blurred(model), tmp_path_factory.mktemp("sliding_drafter"))
    return load_worker(target), load_worker(drafter, drafting=True)


@pytest.mark.parametrize("mode", MODES[:4])
@pytest.mark.parametrize("pair_name", ["tiny_pair", "sliding_pair"])
def test_random_arrivals_cancellations_preemptions_and_faults_change_no_output(request, pair_name, mode):
    pair, rng = request.getfixturevalue(pair_name), random.Random(f"{pair_name} {mode}")
    workers = {"verifier": Recorded(pair[0], num_blocks=26, max_model_len=80), "drafter": Recorded(pair[1])}
    harness = Harness(*workers.values(), mode, 3, max_num_seqs=5, max_num_batched_tokens=20)
    harness.engine.on_loss = lambda *_: None
    asked, cancelled, errors = {}, set(), [(30, WorkerError), (75, WorkerLostError)]
    for step in range(120):
        if rng.random() < 0.2:
            prompt, parameters = random_request(rng)
            asked[len(asked)] = harness.submit(prompt, **parameters), prompt, parameters
        if asked and rng.random() < 0.1:
            cancelled.add(index := rng.choice(list(asked)[-4:]))
            harness.engine.abort(asked[index][0].request, CancelledError())
        # A request that is alone in a failed pass would be blamed for it.
        in_flight = [each for call in harness.scheduler.in_flight for each in call.sequences if not each.finished]
        if (
            errors
            and step >= errors[0][0]
            and len(in_flight if mode != "sequential" else harness.scheduler.running) > 1
        ):
            workers["verifier"].error = errors.pop(0)[1]("planted")
        if step == 50:
            workers["drafter"].error = WorkerLostError("planted")
        harness.step()
        for name, health in list(harness.engine.workers.items()):
            if health.loss:
                harness.engine.restore(name, health.info)
    harness.finish()
    assert harness.metric(names.PREEMPTIONS) and harness.metric(names.FAILURES, "verifier") == 2
    reference = Harness(pair[0])
    expected = [reference.submit(prompt, **parameters) for _, prompt, parameters in asked.values()]
    reference.finish()
    for (index, (answer, _, _)), plain in zip(asked.items(), expected, strict=True):
        if answer.error:
            assert index in cancelled and answer.ids == plain.ids[: len(answer.ids)]
        else:
            assert summary(answer) == summary(plain)


def test_sliding_window_layers_hold_only_their_window_and_still_get_prefix_hits(sliding_pair):
    harness, prompt = Harness(*sliding_pair, max_num_batched_tokens=64), PROMPTS[3] * 8
    answer, peak = harness.submit(prompt, **LONG), []
    while not answer.request.done:
        harness.step()
        if answer.outputs and not answer.request.done:
            peak.append([pool.num_blocks - pool.num_available for pool in harness.scheduler.cache.pools])
    assert max(full for full, _ in peak) > 45 and max(sliding for _, sliding in peak) <= 4
    Oracle(sliding_pair[0].describe().folder).check(prompt, answer.ids)
    assert harness.generate(prompt, **LONG).ids == answer.ids and harness.metric(names.CACHE_HITS) == len(prompt) - 4


def test_a_worker_takes_more_requests_than_its_own_max_num_seqs(tiny_folders, tiny_oracle):
    pair = [load_worker(tiny_folders[0], drafting=drafting, max_num_seqs=1) for drafting in (False, True)]
    answers = Harness(*pair, "parallel").generate_all(PROMPTS, stagger=2, frequency_penalty=1, **LONG)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        tiny_oracle.check(prompt, answer.ids, frequency_penalty=1)


@pytest.mark.parametrize("graphs", [False, True])
def test_logits_are_computed_only_for_positions_that_are_sampled(tiny_folders, graphs):
    worker = load_worker(tiny_folders[0], fuse=False, device_context={"graphs": graphs})
    num_rows = []
    worker.model.forward._model.lm_head.register_forward_hook(lambda _, given, __: num_rows.append(given[0].shape[1]))
    rows = [VerifyRow(0, 0, 5, num_drafts=2), VerifyRow(1, 0, 4, sample=False), VerifyRow(2, 0, 8)]
    verify(worker, rows, new_requests(PROMPTS[:3]), [torch.tensor([5, 6], dtype=torch.int32)])
    assert num_rows == [3 + 0 + 1]
