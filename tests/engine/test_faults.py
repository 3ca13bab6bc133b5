"""Tests the engine when a worker raises, hangs or is lost, with a pass in flight."""

import itertools
import random
import sys
import threading
import time
import tracemalloc

import msgspec
import pytest
import torch

from minedraft.engine import drafter_client
from minedraft.engine.core import Engine
from minedraft.engine.loop import EngineLoop
from minedraft.engine.metrics import definitions as names
from minedraft.errors import CancelledError, DeadlineError, UnavailableError, WorkerError, WorkerLostError
from minedraft.settings import EngineSettings
from support import heads
from support.engines import MODES, Described, Harness, load_with_head

PROMPTS = [random.Random(length).choices(range(4, 32), k=length) for length in (1, 5, 8, 17, 40)]
FIXED_MODES = ["sequential", "parallel", "ahead"]
LONG = {"max_tokens": 40, "ignore_eos": True}


class Faulty(Described):
    """`fault` sees each command first, and may raise or wait."""

    fault = None

    def verify(self, command, drafts):
        return self._call(self._worker.verify, command, drafts)

    def draft(self, command, forwarded):
        return self._call(self._worker.draft, command, forwarded)

    def _call(self, method, command, tensors):
        if self.fault:
            self.fault(command)
        return method(command, tensors)


def lost(_):
    raise WorkerLostError("gone")


def started(pair, mode):
    workers = dict(zip(("verifier", "drafter"), map(Faulty, pair), strict=True))
    harness = Harness(*workers.values(), mode, k=3)
    harness.engine.on_loss = lambda *_: None
    answers = [harness.submit(prompt, **LONG) for prompt in PROMPTS]
    harness.step(5)
    return workers, harness, answers


def lose(harness, workers, name):
    workers[name].fault = lost
    while harness.engine.workers[name].loss is None:
        harness.step()
    workers[name].fault = None


def wipe(worker):
    for cache in getattr(worker, "proposer", worker).model.kv_cache:
        cache.keys.fill_(7)
        cache.values.fill_(7)


def expected(oracle):
    return [oracle.greedy(prompt, 40) for prompt in PROMPTS]


@pytest.mark.parametrize("mode", MODES)
def test_a_request_that_makes_a_pass_throw_fails_alone(tiny_pair, tiny_oracle, mode):
    seeds = {}

    def throw(command):
        if batch := command.submit:
            seeds.update({request.slot: request.sampling.seed for request in batch.update.new_requests})
            if any(seeds.get(row.slot) == 13 and row.start > 8 for row in batch.rows):
                raise WorkerError("unlucky")

    workers, harness, answers = started(tiny_pair, mode)
    workers["verifier"].fault = throw
    culprit = harness.submit([5, 6], temperature=1, seed=13, n=2, **LONG)
    harness.finish()
    assert "unlucky" in str(culprit.error) and culprit.ids and harness.metric(names.FAILURES, "verifier") > 1
    assert [answer.ids for answer in answers] == expected(tiny_oracle)


@pytest.mark.parametrize("mode", FIXED_MODES)
@pytest.mark.parametrize("name", ["verifier", "drafter"])
@torch.inference_mode()
def test_a_lost_worker_is_sent_its_requests_again_and_none_of_its_kv_is_trusted(tiny_pair, tiny_oracle, mode, name):
    workers, harness, answers = started(tiny_pair, mode)
    lose(harness, workers, name)
    assert harness.engine.has_work == harness.engine.without_drafter == (name == "drafter")
    if name == "verifier":
        tiny_pair[0].drop_passes()  # a lost worker has no pass left running
    wipe(tiny_pair[name == "drafter"])
    harness.engine.restore(name, msgspec.structs.replace(workers[name].describe(), num_blocks=60))
    accepted = harness.metric(names.ACCEPTED)
    harness.finish()
    assert [answer.ids for answer in answers] == expected(tiny_oracle)
    assert harness.metric(names.ACCEPTED) - accepted > 50 and harness.metric(names.BLOCKS, name) == 60


@pytest.mark.parametrize("name", ["verifier", "drafter"])
def test_a_head_drafts_again_after_either_is_reloaded(tmp_path, name):
    case = heads.build("eagle3, speculators", tmp_path)
    pair = load_with_head(case.target, case.head, case.method)
    plain = Harness(pair[0]).generate_all(PROMPTS, **LONG)
    workers, harness, answers = started(pair, "parallel")
    lose(harness, workers, name)
    harness.engine.restore(name, workers[name].describe())
    later = harness.generate(PROMPTS[4], **LONG)
    assert [answer.ids for answer in (*answers, later)] == [answer.ids for answer in (*plain, plain[4])]
    assert later.request.draft_tokens


@pytest.mark.parametrize("mode", FIXED_MODES)
def test_no_stream_waits_for_a_hung_drafter(tiny_pair, tiny_oracle, mode, monkeypatch):
    workers, harness, answers = started(tiny_pair, mode)
    monkeypatch.setattr(drafter_client, "MIN_WAIT_SECONDS", 0.01)
    awake = threading.Event()
    workers["drafter"].fault = lambda _: awake.wait(60)
    harness.finish()
    assert [answer.ids for answer in answers] == expected(tiny_oracle) and harness.engine.without_drafter
    monkeypatch.undo()
    awake.set()
    while harness.engine.without_drafter:
        time.sleep(0.01)
    assert harness.generate(PROMPTS[4], **LONG).request.accepted_tokens


def test_requests_fail_at_once_where_no_reload_is_coming(tiny_pair):
    workers, harness, answers = started(tiny_pair, "parallel")
    harness.engine.on_loss = harness.engine.give_up
    lose(harness, workers, "verifier")
    assert all(isinstance(each.error, UnavailableError) for each in (*answers, harness.submit([5])))
    assert harness.scheduler.idle


class Poison:
    """A fault that loses a worker in any call that has a request of seed 13 past `position`. Reloads follow at once."""

    def __init__(self, harness, workers, name, position, error=WorkerLostError):
        self.failures, self.explained = 0, False
        self._harness, self._worker, self._name = harness, workers[name], name
        self._position, self._error = position, error
        self._seeds, self._queued = {}, False
        self._worker.fault = self

    def __call__(self, command):
        """As in a real verifier, a queued pass fails during the next call, which has already submitted another."""
        batch = command.submit if self._name == "verifier" else command
        earlier, self._queued = self._queued, False
        if batch:
            self._seeds.update({request.slot: request.sampling.seed for request in batch.update.new_requests})
            self._queued = any(self._seeds.get(row.slot) == 13 and row.end > self._position for row in batch.rows)
        at_once = self._name == "drafter" or (command.collect and len(self._harness.scheduler.in_flight) == 1)
        if earlier or (self._queued and at_once):
            self._queued = False
            self.failures += 1
            raise self._error("poisoned")

    def finish(self):
        engine = self._harness.engine
        for _ in range(5000):
            self._harness.step()
            if engine.workers[self._name].loss:
                self.explained = engine.workers[self._name].request_at_fault
                engine.restore(self._name, self._worker.describe())
            elif engine.without_drafter:
                engine._drafter.cancel_backoff()
        assert self._harness.scheduler.idle


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("position", "count"), [(0, 1), (20, 1), (20, 2)])
def test_a_request_that_crashes_the_verifier_fails_alone(tiny_pair, tiny_oracle, mode, position, count):
    workers, harness, answers = started(tiny_pair, mode)
    poison = Poison(harness, workers, "verifier", position)
    culprits = [harness.submit([5, 6 + each], temperature=1, seed=13, n=2, **LONG) for each in range(count)]
    answers += [harness.submit(prompt, **LONG) for prompt in PROMPTS[:2]]
    poison.finish()
    assert all("lost 3 times" in str(culprit.error) for culprit in culprits)
    assert [answer.ids for answer in answers] == expected(tiny_oracle) + expected(tiny_oracle)[:2]
    assert poison.failures == 3 * count and poison.explained


def test_requests_survive_losses_that_none_of_them_causes(tiny_pair, tiny_oracle):
    workers, harness, answers = started(tiny_pair, "plain")
    for steps in (0, 25, 90, 0):
        harness.step(steps)
        lose(harness, workers, "verifier")
        harness.engine.restore("verifier", workers["verifier"].describe())
        harness.step(3)
    harness.finish()
    assert [answer.ids for answer in answers] == expected(tiny_oracle)


@pytest.mark.parametrize("mode", FIXED_MODES)
@pytest.mark.parametrize("error", [WorkerLostError, WorkerError])
def test_a_request_that_makes_the_drafter_fail_alone_goes_without_drafts(tiny_pair, tiny_oracle, mode, error):
    workers, harness, answers = started(tiny_pair, mode)
    poison = Poison(harness, workers, "drafter", 0, error)
    parameters = {"temperature": 1, "seed": 13, **LONG}
    culprit = harness.submit([5, 6], **parameters)
    accepted = harness.metric(names.ACCEPTED)
    poison.finish()
    tiny_oracle.check([5, 6], culprit.ids, temperature=1, seed=13)
    assert (len(culprit.ids), culprit.request.draft_tokens, poison.failures) == (40, 0, 3)
    assert [answer.ids for answer in answers] == expected(tiny_oracle)
    assert harness.metric(names.ACCEPTED) - accepted > 30


def test_an_error_from_a_cancelled_request_does_not_fail_the_one_beside_it(tiny_pair, tiny_oracle):
    verifier = Faulty(tiny_pair[0])
    harness = Harness(verifier)
    answer, cancelled = (harness.submit(prompt, **LONG) for prompt in PROMPTS[:2])
    harness.step(3)
    harness.engine.abort(cancelled.request, CancelledError())

    def throw_once(_):
        verifier.fault = None
        raise WorkerError("from the cancelled request's row in the queued pass")

    verifier.fault = throw_once
    harness.finish()
    assert answer.ids == expected(tiny_oracle)[0]


def test_going_idle_does_no_work_for_each_block_of_the_cache(tiny_pair):
    """It counts the lines of Python that run and the memory that they take, instead of timing them."""

    def cost_of_a_request(num_blocks):
        verifier = Described(tiny_pair[0], cache_groups=(), num_blocks=num_blocks)  # only its first blocks are used
        engine = Engine(EngineSettings(mode="plain"), verifier, None)
        answer = Harness(tiny_pair[0]).submit(PROMPTS[1], max_tokens=2)
        engine.add(answer.request)
        lines = itertools.count()

        def count(*_):
            next(lines)
            return count

        tracemalloc.start()
        sys.settrace(count)
        try:
            while engine.has_work:
                engine.step()
            engine.tick(0)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            sys.settrace(None)
            tracemalloc.stop()
        assert answer.ended
        return next(lines), peak

    (few_lines, few_bytes), (lines, peak_bytes) = map(cost_of_a_request, (512, 131_072))
    assert lines < 2 * few_lines and peak_bytes < few_bytes + 131_072


def test_a_reload_with_a_shorter_context_cuts_or_fails_what_no_longer_fits(tiny_pair, tiny_oracle):
    workers, harness, answers = started(tiny_pair, "parallel")
    lose(harness, workers, "verifier")
    harness.engine.restore(
        "verifier", msgspec.structs.replace(workers["verifier"].describe(), max_model_len=32, num_blocks=8)
    )
    harness.finish()
    assert (answers[0].ids, answers[0].reason) == (tiny_oracle.greedy(PROMPTS[0], 31), "length")
    assert "context of only 32" in str(answers[4].error)


def test_a_deadline_holds_while_the_verifier_is_down(tiny_pair):
    workers, harness, answers = started(tiny_pair, "parallel")
    lose(harness, workers, "verifier")
    answers[0].request.deadline = time.monotonic() + 0.2
    loop = EngineLoop(harness.engine)
    while not answers[0].ended:
        time.sleep(0.01)
    assert isinstance(answers[0].error, DeadlineError) and not answers[1].ended
    loop.stop()
    assert "shutting down" in str(answers[1].error)


def test_an_internal_error_answers_every_request(tiny_pair):
    harness = Harness(tiny_pair[0])
    first, harness.engine.planner = harness.submit(PROMPTS[0]), None
    loop = EngineLoop(harness.engine)
    while not first.ended:
        time.sleep(0.01)
    later = Harness(tiny_pair[0]).submit(PROMPTS[0])
    loop.submit(later.request)
    loop.abort(first.request, CancelledError())
    loop.stop()
    assert "internal error" in str(first.error) and "internal error" in str(later.error)
