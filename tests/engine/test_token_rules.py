"""`allowed_token_ids` and `bad_words`, against transformers' logit processors."""

import re

import pytest
import torch
from transformers import NoBadWordsLogitsProcessor

from minedraft.errors import InvalidRequestError
from support.engines import MODES, Described, Harness, load_worker

PROMPT = [9, 8, 7]
LETTERS = "abc"
BAD_WORDS = ["aa", "bcb", "cc", "abab"]


def banned_greedy(oracle, count):
    allowed, output = oracle.encode(LETTERS), []
    ban = NoBadWordsLogitsProcessor([oracle.encode(word) for word in BAD_WORDS])
    for _ in range(count):
        ids = torch.tensor([PROMPT + output])
        output.append(allowed[ban(ids, oracle.model(ids).logits[:, -1])[0, allowed].argmax()])
    return output


def test_every_mode_gives_transformers_tokens_also_under_preemption(tiny_pair, tiny_oracle):
    expected, rules = banned_greedy(tiny_oracle, 24), {"allowed_token_ids": tiny_oracle.encode(LETTERS)}
    seeded = set()
    for mode in MODES:
        harness = Harness(Described(tiny_pair[0], num_blocks=14), tiny_pair[1], mode)
        unbanned = harness.submit(PROMPT, max_tokens=24, **rules)
        greedy = harness.submit(PROMPT, max_tokens=24, bad_words=BAD_WORDS, **rules)
        sampled = harness.generate(PROMPT, max_tokens=24, bad_words=BAD_WORDS, temperature=2, seed=1, **rules)
        assert greedy.ids == expected and harness.scheduler.stats.preemptions
        assert re.search("|".join(BAD_WORDS), unbanned.text) and not re.search("|".join(BAD_WORDS), sampled.text)
        seeded.add(sampled.text)
    assert len(seeded) == 1


def test_the_drafter_follows_the_rules_too(tiny_pair, tiny_folders, tiny_oracle):
    harness = Harness(tiny_pair[0], load_worker(tiny_folders[0], drafting=True))
    answer = harness.generate(PROMPT, max_tokens=24, bad_words=BAD_WORDS, allowed_token_ids=tiny_oracle.encode(LETTERS))
    assert answer.acceptance == 1


def test_a_bad_word_of_one_token_is_banned_under_a_grammar(tiny_pair):
    answer = Harness(*tiny_pair).generate(PROMPT, guided_regex="[ab]{12}", bad_words="a", max_tokens=20)
    assert (answer.text, answer.reason) == ("b" * 12, "stop")


def test_rules_that_leave_no_token_fail_only_their_request(tiny_pair, tiny_oracle):
    harness, only_a = Harness(*tiny_pair), {"allowed_token_ids": tiny_oracle.encode("a")}
    for parameters, message in (
        ({"bad_words": ["a"], **only_a}, "bad_words bans every token"),
        ({"allowed_token_ids": [2], "min_tokens": 2}, "min_tokens cannot be met: allowed_token_ids"),
        ({"allowed_token_ids": [260]}, "allowed_token_ids has the token id 260"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            harness.submit(PROMPT, **parameters)
    stuck = harness.submit(PROMPT, bad_words=["aaa"], **only_a)
    assert harness.generate(PROMPT, max_tokens=8, ignore_eos=True).ids == tiny_oracle.greedy(PROMPT, 8)
    assert stuck.text == "aa" and str(stuck.error).startswith("bad_words cannot go on")
