"""`priority` in the scheduler and at admission, and `cache_salt`."""

from functools import partial

import pytest

from minedraft.engine.inputs.admission import Admission
from minedraft.errors import InvalidRequestError, OverloadedError
from minedraft.settings import EngineSettings
from support.engines import Described, Harness

PROMPT = list(range(4, 21))
SHORT = {"max_tokens": 3, "ignore_eos": True}


def test_a_better_priority_overtakes_the_queue_and_equals_keep_their_order(tiny_pair):
    harness = Harness(*tiny_pair, max_num_seqs=1, scheduling_policy="priority")
    answers = [harness.submit(PROMPT, **SHORT)]
    harness.step()
    answers += [harness.submit(PROMPT, priority=priority, **SHORT) for priority in (0, 5, 0, -1, 0, -1)]
    harness.finish()
    assert sorted(range(7), key=lambda index: answers[index].request.first_token_time) == [0, 4, 6, 1, 3, 5, 2]


def test_no_request_starves_among_equals_that_keep_arriving(tiny_pair):
    harness = Harness(Described(tiny_pair[0], num_blocks=16), max_num_seqs=4, scheduling_policy="priority")
    for _ in range(3):
        harness.submit([5], priority=1, **SHORT)
    large = harness.submit(PROMPT * 3, priority=1, **SHORT)
    for _ in range(20):
        harness.submit([5], priority=1, **SHORT)
        harness.step()
    assert large.ended and not large.error
    harness.finish()


def test_the_worst_priority_is_preempted_although_it_is_older(tiny_pair, tiny_oracle):
    harness = Harness(Described(tiny_pair[0], num_blocks=14), tiny_pair[1], scheduling_policy="priority")
    older = harness.submit(PROMPT, priority=1, max_tokens=24, ignore_eos=True)
    harness.step()
    urgent = harness.generate(PROMPT[::-1], max_tokens=24, ignore_eos=True)
    assert [bool(each.request.choices[0].sequence.preemptions) for each in (older, urgent)] == [True, False]
    assert (older.ids, urgent.ids) == (tiny_oracle.greedy(PROMPT, 24), tiny_oracle.greedy(PROMPT[::-1], 24))


@pytest.mark.parametrize("limit", [{"max_queued_requests": 2}, {"max_queued_tokens": 2 * len(PROMPT)}])
def test_a_better_priority_takes_the_last_place_of_a_full_queue(tiny_pair, limit):
    settings = {"max_num_seqs": 1, "scheduling_policy": "priority", **limit}
    harness, admission = Harness(tiny_pair[0], **settings), Admission(EngineSettings(**settings))

    def submit(priority):
        slot = admission.admit(priority)
        try:
            admission.queue(slot, len(PROMPT), priority)
        except OverloadedError:
            admission.release(slot)
            raise
        answer = harness.submit(PROMPT, priority=priority, max_tokens=8, ignore_eos=True)
        slot.request, slot.abort = answer.request, partial(harness.engine.abort, answer.request)
        return answer

    running = submit(9)
    harness.step(2)
    first, last = submit(1), submit(1)
    with pytest.raises(OverloadedError):
        submit(1)
    urgent = submit(0)
    harness.finish()
    assert isinstance(last.error, OverloadedError) and not (running.error or first.error)
    assert urgent.request.first_token_time < first.request.first_token_time


def test_a_priority_needs_the_policy(tiny_pair):
    with pytest.raises(InvalidRequestError, match="--scheduling-policy priority"):
        Harness(tiny_pair[0]).submit(PROMPT, priority=1)


def test_a_cached_prefix_is_shared_only_under_the_same_salt(tiny_pair):
    harness = Harness(*tiny_pair)
    answers = [harness.generate(PROMPT, cache_salt=salt, **SHORT) for salt in (None, "a", "b", "a", None)]
    assert [each.request.choices[0].sequence.cached_tokens for each in answers] == [0, 0, 0, 16, 16]
    assert len({tuple(each.ids) for each in answers}) == 1
