"""Finds the tokens that `allowed_token_ids` and `bad_words` allow next."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from minedraft.errors import GrammarError
from minedraft.protocol import TokenRules
from minedraft.sampling.grammar import GrammarMatcher
from minedraft.sampling.grammar_cache import BackgroundCompiler


class RuleMatcher:
    """Follows one sequence's output through its token rules, and through its grammar if it has one.

    The rules are a grammar over token ids, so the workers use this as they use a `GrammarMatcher`.
    """

    def __init__(self, rules: TokenRules, grammar: GrammarMatcher | None) -> None:
        self._allowed, self._banned_after = _compile(rules)
        self._lengths = {len(prefix) for prefix in self._banned_after}
        self._longest = max(self._lengths, default=0)
        self._grammar = grammar
        self._output: list[int] = []

    def is_ready(self, compiler: BackgroundCompiler) -> bool:
        return self._grammar is None or self._grammar.is_ready(compiler)

    def append(self, tokens: list[int]) -> None:
        self._output += tokens
        if self._grammar:
            self._grammar.append(tokens)

    def forced(self) -> list[int]:
        return self._grammar.forced() if self._grammar else []

    def allowed(self, drafts: Sequence[int] = ()) -> NDArray[np.bool_]:
        """Returns which token ids may follow the output and then `drafts`. Raises `GrammarError` if none may."""
        allowed = self._allowed & self._grammar.allowed(drafts) if self._grammar else self._allowed.copy()
        recent = (*self._output[max(0, len(self._output) - self._longest) :], *drafts)
        for length in self._lengths:
            if banned := self._banned_after.get(recent[-length:]):
                allowed[banned] = False
        if not allowed.any():
            raise GrammarError("allowed_token_ids and bad_words leave no token that could come next")
        return allowed


@functools.lru_cache(maxsize=16)  # a request's choices arrive together
def _compile(rules: TokenRules) -> tuple[NDArray[np.bool_], dict[tuple[int, ...], list[int]]]:
    """Returns the mask that always applies, and for the start of each bad word the tokens that would complete it."""
    banned_after: dict[tuple[int, ...], list[int]] = {}
    for word in rules.bad_words:
        banned_after.setdefault(word[:-1], []).append(word[-1])
    return np.unpackbits(np.frombuffer(rules.allowed, np.uint8), count=rules.vocab_size).view(np.bool_), banned_after


Matcher = GrammarMatcher | RuleMatcher
