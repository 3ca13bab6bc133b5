"""The engine when a worker throws, hangs or is lost."""

import random
import threading
import time

import msgspec
import pytest
import torch

from minedraft.engine import drafter_calls
from minedraft.engine import metrics as names
from minedraft.engine.loop import EngineLoop
from minedraft.errors import CancelledError, DeadlineError, UnavailableError, WorkerError, WorkerLostError
from support import heads
from support.engines import MODES, Described, Harness, load_with_head

PROMPTS = [random.Random(length).choices(range(4, 32), k=length) for length in (1, 5, 8, 17, 40)]
FIXED_MODES = ["sequential", "parallel", "ahead"]
LONG = {"max_tokens": 40, "ignore_eos": True}


class Faulty(Described):
    """`fault` sees each batch first, and may raise or wait."""

    fault = None

    def verify(self, batch, drafts):
        return self._call(self._worker.verify, batch, drafts)

    def draft(self, batch, forwarded):
        return self._call(self._worker.draft, batch, forwarded)

    def _call(self, method, batch, tensors):
        if self.fault:
            self.fault(batch)
        return method(batch, tensors)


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
    for pages in getattr(worker, "method", worker).model.pool:
        pages.keys.fill_(7)
        pages.values.fill_(7)


def expected(oracle):
    return [oracle.greedy(prompt, 40) for prompt in PROMPTS]


@pytest.mark.parametrize("mode", MODES)
def test_a_request_that_makes_a_pass_throw_fails_alone(tiny_pair, tiny_oracle, mode):
    def throw(batch):
        if any(row.sampling.seed == 13 and row.start > 8 for row in batch.rows):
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
def test_a_lost_worker_is_refilled_and_none_of_its_kv_is_trusted(tiny_pair, tiny_oracle, mode, name):
    workers, harness, answers = started(tiny_pair, mode)
    lose(harness, workers, name)
    assert harness.engine.has_work == harness.engine.without_drafter == (name == "drafter")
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
    monkeypatch.setattr(drafter_calls, "LEAST_WAIT_SECONDS", 0.01)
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


def test_a_request_that_is_in_every_crash_is_given_up(tiny_pair):
    workers, harness, answers = started(tiny_pair, "plain")
    for _ in range(3):
        lose(harness, workers, "verifier")
        harness.engine.restore("verifier", workers["verifier"].describe())
    assert "lost 3 times" in str(answers[0].error)


def test_a_reload_with_a_shorter_context_cuts_or_fails_what_no_longer_fits(tiny_pair, tiny_oracle):
    workers, harness, answers = started(tiny_pair, "parallel")
    lose(harness, workers, "verifier")
    harness.engine.restore(
        "verifier", msgspec.structs.replace(workers["verifier"].describe(), max_model_len=32, num_blocks=8)
    )
    harness.finish()
    assert (answers[0].ids, answers[0].reason) == (tiny_oracle.greedy(PROMPTS[0], 31), "length")
    assert "context of only 32" in str(answers[4].error)


def test_a_deadline_holds_while_the_verifier_is_away(tiny_pair):
    workers, harness, answers = started(tiny_pair, "parallel")
    lose(harness, workers, "verifier")
    answers[0].request.deadline = time.monotonic() + 0.2
    loop = EngineLoop(harness.engine)
    while not answers[0].outputs[-1].final:
        time.sleep(0.01)
    assert isinstance(answers[0].error, DeadlineError) and not answers[1].outputs[-1].final
    loop.stop()
    assert "shutting down" in str(answers[1].error)


def test_an_internal_error_answers_every_request(tiny_pair):
    harness = Harness(tiny_pair[0])
    first, harness.engine.planner = harness.submit(PROMPTS[0]), None
    loop = EngineLoop(harness.engine)
    while not first.outputs:
        time.sleep(0.01)
    later = Harness(tiny_pair[0]).submit(PROMPTS[0])
    loop.submit(later.request)
    loop.abort(first.request, CancelledError())
    loop.stop()
    assert "internal error" in str(first.error) and "internal error" in str(later.error)
