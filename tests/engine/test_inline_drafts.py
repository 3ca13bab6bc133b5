"""Predicted outputs, and drafts of the text that a grammar forces."""

import random

import pytest

from minedraft.engine.metrics import definitions as names
from minedraft.errors import InvalidRequestError
from minedraft.scheduling.prediction import Prediction, PredictionCursor
from support import heads
from support.engines import MODES, Described, Harness, load_with_head

PROMPT = [9, 8, 7]
LONG = {"max_tokens": 120, "ignore_eos": True}
SEEDED = {"temperature": 0.9, "seed": 5, "repetition_penalty": 1.2, "logprobs": 1}
FORCED = "[0-9]{2}:1234567890,1234567890;[0-9]{2}:0987654321!"


def with_flat_costs(harness):
    """Makes a pass cost nearly the same at any size, so that what is drafted does not depend on this machine."""
    harness.scheduler.inline.pass_seconds = lambda _rows, tokens: 1 + tokens / 100
    return harness


def edited(tokens):
    """Replaces two tokens, leaves out five, and adds seven."""
    return [*tokens[:20], 4, 4, *tokens[22:50], *tokens[55:90], *[5] * 7, *tokens[90:]]


@pytest.mark.parametrize("sampling", [{}, SEEDED], ids=["greedy", "seeded"])
def test_a_prediction_saves_passes_and_changes_no_token(tiny_pair, sampling):
    expected = Harness(tiny_pair[0]).generate(PROMPT, **LONG, **sampling)
    for mode in MODES:
        harness = with_flat_costs(Harness(*tiny_pair, mode))
        answer = harness.generate(PROMPT, prediction=edited(expected.ids), **LONG, **sampling)
        assert (answer.ids, answer.logprobs) == (expected.ids, expected.logprobs)
        assert len(answer.outputs) < 24 and answer.request.accepted_tokens == 120 - len(answer.outputs)
        assert not harness.metric(names.COMPUTED, "drafter")


@pytest.mark.parametrize("mode", ["sequential", "parallel", "ahead"])
def test_predictions_share_passes_with_the_drafters_drafts_under_preemption(tiny_pair, tiny_oracle, mode):
    harness = with_flat_costs(Harness(Described(tiny_pair[0], num_blocks=30), tiny_pair[1], mode))
    expected, limits = tiny_oracle.greedy(PROMPT, 60), {"max_tokens": 60, "ignore_eos": True}
    answers = [harness.submit(PROMPT, prediction=each, **limits) for each in ("", edited(expected), "", expected)]
    harness.finish()
    assert all(answer.ids == expected and answer.request.accepted_tokens for answer in answers)
    assert harness.metric(names.PREEMPTIONS)


def test_a_useless_prediction_is_hardly_verified_and_passes_are_queued_again(tiny_pair):
    harness = with_flat_costs(Harness(tiny_pair[0]))
    answer = harness.submit(PROMPT, prediction=random.Random(0).choices(range(4, 260), k=500), **LONG)
    harness.step(60)
    assert harness.scheduler.in_flight
    harness.finish()
    assert answer.request.draft_tokens <= 12


def test_the_cursor_returns_to_the_edited_line_and_not_to_one_like_it():
    lines = [f"    total += weights[{index}] * values[{index}]\n".encode() for index in range(9)]
    cursor = PredictionCursor(Prediction(list(b"".join(lines))), 0)
    tokens, chances = cursor.continuation(list(b"".join(lines[:4]) + b"    total -= weights["), 12)
    assert bytes(tokens) == b"4] * values[" and min(chances) > 0.8


def test_openais_form_is_read_and_a_wrong_one_is_refused(tiny_pair):
    harness, parts = with_flat_costs(Harness(tiny_pair[0])), [{"type": "text", "text": "a" * 9}] * 2
    only_a = {"allowed_token_ids": harness.input_processor.encode("a", add_special_tokens=False), "max_tokens": 19}
    for content in ("a" * 18, parts):
        answer = harness.generate(PROMPT, prediction={"type": "content", "content": content}, **only_a)
        assert answer.request.accepted_tokens > 12
    for wrong in ({"content": "a"}, {"type": "content", "content": [{"type": "image"}]}, [260], [-1], 5):
        with pytest.raises(InvalidRequestError, match=r"^prediction"):
            harness.submit(PROMPT, prediction=wrong)


@pytest.mark.parametrize("sampling", [{}, SEEDED], ids=["greedy", "seeded"])
def test_forced_text_is_drafted_in_every_mode_but_plain(tiny_pair, sampling):
    request = {"guided_regex": FORCED, "max_tokens": 60, **sampling}
    expected = Harness(tiny_pair[0]).generate(PROMPT, **request)
    assert expected.reason == "stop" and not expected.request.draft_tokens
    for mode, k in (("auto", 0), ("sequential", 2), ("parallel", 2), ("ahead", 2)):
        harness = with_flat_costs(Harness(*tiny_pair, mode, k))
        for answer in harness.generate_all([PROMPT] * 2, **request):
            assert (answer.ids, answer.logprobs) == (expected.ids, expected.logprobs)
            assert max(len(delta.token_ids) for delta in answer.deltas()) > 16, mode


@pytest.mark.slow
@pytest.mark.parametrize("graphs", [False, True])
def test_inline_drafts_beside_a_draft_head_and_in_padded_passes(tmp_path, graphs):
    case = heads.build("eagle3, speculators", tmp_path)
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 64}
    pair = load_with_head(case.target, case.head, case.method, device_context={"graphs": graphs}, **sizes)
    requests = [LONG, LONG, {"guided_regex": FORCED, "max_tokens": 60}]
    expected = [Harness(pair[0], **sizes).generate(PROMPT, **request).ids for request in requests]
    requests[0] = {"prediction": edited(expected[0]), **LONG}
    harness = with_flat_costs(Harness(*pair, "sequential", 3, **sizes))
    answers = [harness.submit(PROMPT, **request) for request in requests]
    harness.finish()
    assert [answer.ids for answer in answers] == expected and answers[1].request.draft_tokens
    assert answers[0].request.accepted_tokens > 80 and answers[2].request.accepted_tokens > 30
