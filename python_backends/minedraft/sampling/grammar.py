"""Finds the tokens that a grammar allows next, with llguidance. It has no torch, as the orchestrator uses it too."""

from collections.abc import Sequence
from concurrent.futures import Future

import llguidance
import numpy as np
from numpy.typing import NDArray

from minedraft.errors import GrammarError
from minedraft.protocol import MAX_DRAFTS, Grammar
from minedraft.sampling.grammar_cache import BackgroundCompiler, compiled, token_index


class GrammarMatcher:
    """Follows one sequence's output through its grammar.

    A mask depends only on the grammar and the tokens, so a reloaded worker gives the same masks.
    """

    def __init__(self, grammar: Grammar, min_tokens: int = 0) -> None:
        self._grammar, self._min_tokens = grammar, min_tokens
        self._output: list[int] = []
        self._matcher: llguidance.LLMatcher | None = None
        # The matcher has consumed this many tokens of the output, and then these drafts.
        self._num_consumed = 0
        self._drafts: list[int] = []
        self._compilation: Future[object] | None = None

    def is_ready(self, compiler: BackgroundCompiler) -> bool:
        """Returns whether `allowed` would be quick. The first call has `compiler` start on a slow grammar."""
        if self._grammar.slow and self._compilation is None:
            self._compilation = compiler.submit(self._grammar)
        return self._compilation is None or self._compilation.done()

    def append(self, tokens: list[int]) -> None:
        """Adds committed tokens to the output."""
        self._output += tokens

    def allowed(self, drafts: Sequence[int] = ()) -> NDArray[np.bool_]:
        """Returns which token ids may follow the output and then `drafts`. Raises `GrammarError` if none may."""
        grammar = self._grammar
        eos_ids = token_index(grammar.folder, grammar.vocab_size).eos_tokens
        matcher = self._advance(drafts, eos_ids)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        _raise_if_failed(matcher)
        allowed = np.unpackbits(bits, bitorder="little").view(np.bool_)
        allowed[eos_ids] = False
        allowed = allowed[: grammar.vocab_size]
        # min_tokens is ignored where the grammar allows nothing but the end.
        if matcher.is_accepting() and (len(self._output) + len(drafts) >= self._min_tokens or not allowed.any()):
            allowed[list(grammar.end_ids)] = True
        if not allowed.any():
            raise GrammarError("no token of this model can go on with it")
        return allowed

    def forced(self) -> list[int]:
        """Returns the tokens that must follow the output. The last may be missing, if a longer token could start so."""
        eos_ids = token_index(self._grammar.folder, self._grammar.vocab_size).eos_tokens
        try:
            return self._advance((), eos_ids).compute_ff_tokens()[:MAX_DRAFTS]
        except GrammarError:  # the output has ended, or `allowed` will report it
            return []

    def _advance(self, drafts: Sequence[int], eos_ids: list[int]) -> llguidance.LLMatcher:
        """Moves the matcher to the end of the output and `drafts`, rolling back the drafts that were rejected."""
        wanted, matcher = [*self._output[self._num_consumed :], *drafts], self._matcher
        num_kept = min(len(wanted), len(self._drafts))
        while wanted[:num_kept] != self._drafts[:num_kept]:
            num_kept -= 1
        if matcher is not None:
            matcher.rollback(len(self._drafts) - num_kept)
        if matcher is None or matcher.is_error():  # a draft can leave it in an error state
            grammar = self._grammar
            matcher = self._matcher = compiled(grammar.text, grammar.folder, grammar.vocab_size).deep_copy()
            wanted, self._num_consumed, num_kept = [*self._output, *drafts], 0, 0
        new = wanted[num_kept:]
        num_matched = num_kept + (matcher.try_consume_tokens(new) if set(eos_ids).isdisjoint(new) else 0)
        num_committed = min(num_matched, len(self._output) - self._num_consumed)
        self._num_consumed += num_committed
        self._drafts = wanted[num_committed:num_matched]
        _raise_if_failed(matcher)
        if num_matched < len(wanted):
            raise GrammarError("the answer has left it")
        return matcher


def _raise_if_failed(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        raise GrammarError(" ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:300])
