"""Tests n-gram drafting."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minedraft.engine.metrics import definitions as names
from minedraft.protocol import DraftCommand, DraftRow
from support.engines import SPECULATIVE_MODES, Described, Harness, load_worker, new_requests


def ngram(**changes):
    return load_worker("ngram", method="ngram", **changes)


def by_search(tokens, shortest, longest, count):
    for length in range(longest, shortest - 1, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                extended = list(tokens)
                for index in range(count):
                    extended.append(extended[end + index])
                return extended[len(tokens) :]
    return []


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(1, 3), st.integers(0, 3), st.integers(1, 6))
def test_it_copies_what_followed_the_longest_and_latest_match(tokens, shortest, more, count):
    drafter = ngram(prompt_lookup_min=shortest, prompt_lookup_max=shortest + more, num_kv_blocks=16)
    proposal, drafts = drafter.draft(
        DraftCommand([DraftRow(0, 0, len(tokens), max_new_drafts=count)], new_requests([tokens])), []
    )
    assert drafts[: len(proposal.confidences[0])].tolist() == by_search(tokens, shortest, shortest + more, count)


class Checked(Described):
    """Compares each round with a search of the scheduler's own sequence, so that stale worker state shows."""

    def draft(self, command, forwarded):
        output, drafts = self._worker.draft(command, forwarded)
        earlier = [token for tensor in forwarded for token in tensor.tolist()]
        for index, row in enumerate(command.rows):
            (sequence,) = (each for each in self.scheduler.running if each.draft.slot == row.slot)
            tokens = sequence.tokens[: row.end - row.num_drafts] + earlier[row.draft_offset :][: row.num_drafts]
            made = drafts[index * output.width :][: len(output.confidences[index])]
            assert made.tolist() == by_search(tokens, 2, 8, row.max_new_drafts)
        return output, drafts


@pytest.mark.parametrize("mode", SPECULATIVE_MODES)
def test_every_mode_is_exact(tiny_pair, tiny_oracle, mode):
    drafter = Checked(ngram())
    harness = Harness(tiny_pair[0], drafter, mode, 3, extra_draft_tokens=1, max_num_seqs=4, max_num_batched_tokens=16)
    drafter.scheduler = harness.scheduler
    few = {"logit_bias": {10: 30, 11: 30, 12: 30}}  # so that the text repeats itself
    asked = [
        ([20 + index, *[10, 11, 12] * index], few | each)
        for index in (1, 6)
        for each in ({}, {"temperature": 2, "seed": 1})
    ]
    answers = [harness.submit(prompt, max_tokens=40, **parameters) for prompt, parameters in asked]
    harness.finish()
    for (prompt, parameters), answer in zip(asked, answers, strict=True):
        tiny_oracle.check(prompt, answer.ids, **parameters)
    assert mode == "auto" or 0 < harness.metric(names.ACCEPTED) < harness.metric(names.DRAFT_TOKENS)


def test_a_copied_end_of_turn_ends_the_answer(tiny_pair, tiny_oracle):
    bias = {"logit_bias": {2: 60, 10: 90}, "frequency_penalty": 2.0}
    expected = Harness(tiny_pair[0]).generate([7], max_tokens=60, **bias).ids
    assert expected[-1] == 2
    for k in range(1, 9):
        prompt = [7, *expected, 9, 9, 7]
        answer = Harness(tiny_pair[0], ngram(), k=k).generate(prompt, max_tokens=60, **bias)
        tiny_oracle.check(prompt, answer.ids, **bias)
        assert answer.ids.index(2) == len(answer.ids) - 1 and answer.request.draft_tokens
