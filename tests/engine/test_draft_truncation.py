"""A draft model that sees only the start and the end of a long prompt."""

import random
from dataclasses import replace

import pytest

from minedraft.scheduling import draft_truncation
from support import models
from support.engines import Described, Harness, load_worker

PROMPT = random.Random(0).choices(range(4, models.VOCAB_SIZE), k=120)
FIXED_MODES = ("sequential", "parallel", "ahead")
SAMPLED = {"temperature": 1.0, "seed": 3, "presence_penalty": 1.0, "ignore_eos": True}


class Recorded(Described):
    """Keeps the prompts that a drafter is sent, and counts the positions that it computes."""

    def __init__(self, worker, **changes):
        super().__init__(worker, **changes)
        self.prompts, self.computed = [], 0

    def draft(self, command, forwarded):
        self.prompts += [each.tokens[: each.sampling.prompt_length] for each in command.update.new_requests]
        self.computed += sum(row.end - row.start for row in command.rows)
        return self._worker.draft(command, forwarded)


@pytest.fixture
def budgeted(tiny_pair, monkeypatch):
    """Returns a function that makes a harness whose plans have a prefill budget, and its drafter."""
    monkeypatch.setattr(draft_truncation, "_MIN_KEPT_TOKENS", 32)
    monkeypatch.setattr(draft_truncation, "_TYPICAL_OUTPUT_TOKENS", 8)

    def make(prefill_per_token, mode="sequential"):
        harness = Harness(tiny_pair[0], drafter := Recorded(tiny_pair[1]), mode)
        plan = harness.engine.planner.plan
        harness.engine.planner.plan = lambda: replace(plan(), prefill_per_token=prefill_per_token)
        return harness, drafter

    return make


@pytest.mark.parametrize("mode", FIXED_MODES)
def test_a_prompt_longer_than_the_drafters_context_gets_drafts(tiny_pair, tiny_oracle, mode):
    drafter = Recorded(tiny_pair[1], max_model_len=64)
    answers = Harness(tiny_pair[0], drafter, mode).generate_all([PROMPT, PROMPT[:9]], max_tokens=24, **SAMPLED)
    assert sorted(drafter.prompts, key=len) == [PROMPT[:9], PROMPT[:16] + PROMPT[104:]]
    for prompt, answer in zip((PROMPT, PROMPT[:9]), answers, strict=True):
        tiny_oracle.check(prompt, answer.ids, **SAMPLED)
        assert answer.request.draft_tokens > 0


@pytest.mark.parametrize("mode", FIXED_MODES)
def test_the_drafter_keeps_the_targets_noise_and_min_tokens(tiny_pair, tiny_folders, mode):
    """At this temperature the noise alone chooses the token, until min_tokens lets the biased end token win."""
    twin = Described(load_worker(tiny_folders[0], drafting=True), max_model_len=64)
    harness = Harness(tiny_pair[0], twin, mode)
    answer = harness.generate(PROMPT, temperature=1e4, seed=5, max_tokens=24, ignore_eos=True)
    assert answer.acceptance == 1 and len(set(answer.ids)) > 12
    answer = harness.generate(PROMPT, logit_bias={50: 50, 2: 100}, min_tokens=8, max_tokens=10)
    assert answer.ids == [50] * 8 + [2] and answer.request.accepted_tokens >= 6


@pytest.mark.parametrize("mode", FIXED_MODES)
def test_a_long_output_gets_the_whole_prompt_back(budgeted, tiny_oracle, mode):
    harness, drafter = budgeted(2.0, mode)
    answer = harness.submit(PROMPT, max_tokens=100, **SAMPLED)
    while len(answer.ids) < 12:
        harness.step()
    assert drafter.prompts == [PROMPT[:16] + PROMPT[104:]]
    harness.finish()
    assert drafter.prompts[1:] == [PROMPT]
    tiny_oracle.check(PROMPT, answer.ids, **SAMPLED)


def test_requests_with_a_common_prefix_share_their_truncated_blocks(budgeted):
    harness, drafter = budgeted(0.0)
    harness.generate([*PROMPT, 5], max_tokens=4, ignore_eos=True)
    drafter.computed = 0
    assert harness.generate([*PROMPT, 6, 7, 8], max_tokens=4, ignore_eos=True).request.draft_tokens > 0
    assert drafter.prompts[-1] == [*PROMPT[:16], *PROMPT[104:], 6, 7, 8] and drafter.computed < 10


def test_a_prompt_that_the_drafter_has_cached_stays_whole(budgeted):
    harness, drafter = budgeted(0.0)
    for length in (40, 80, 120):
        harness.generate(PROMPT[:length], max_tokens=4, ignore_eos=True)
    assert drafter.prompts == [PROMPT[:40], PROMPT[:80], PROMPT]
