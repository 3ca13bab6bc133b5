"""Grammars, on llguidance: which tokens may follow an answer so far. The orchestrator uses it too, so no torch."""

import functools
from dataclasses import dataclass, field
from pathlib import Path

import llguidance
import numpy as np
from llguidance.hf import from_tokenizer
from numpy.typing import NDArray

from minedraft.checkpoints.vocabulary import load_tokenizer, read_eos_ids
from minedraft.errors import GrammarError
from minedraft.protocol import Grammar, Sampling

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # a verbose error quotes the answer
_KEPT_CALLS = 32  # a matcher that no call has used for this long is dropped


@functools.cache
def token_index(folder: str, vocab_size: int) -> llguidance.LLTokenizer:
    tokenizer = load_tokenizer(folder, Path(folder))
    size = max(vocab_size, max(tokenizer.get_vocab().values()) + 1)
    return from_tokenizer(tokenizer, size, sorted(read_eos_ids(Path(folder), tokenizer)) or None)


@functools.lru_cache(maxsize=16)
def _compiled(text: str, folder: str, vocab_size: int) -> llguidance.LLMatcher:
    return llguidance.LLMatcher(token_index(folder, vocab_size), text, log_level=0, limits=_LIMITS)


@dataclass
class _Cursor:
    matcher: llguidance.LLMatcher
    consumed: list[int] = field(default_factory=list)
    last_call: int = 0


class Matchers:
    """Only a cache: a mask depends on nothing but the grammar and the answer, so a reloaded worker gives the same."""

    def __init__(self) -> None:
        self._cursors: dict[tuple[int, int], _Cursor] = {}
        self._calls = 0

    def next_call(self) -> None:
        self._calls += 1
        for key in [key for key, each in self._cursors.items() if self._calls - each.last_call > _KEPT_CALLS]:
            del self._cursors[key]

    def allowed(self, sampling: Sampling, answer: list[int]) -> NDArray[np.bool_]:
        """By token id. Raises if `answer` breaks the grammar, or nothing can follow it."""
        grammar = sampling.grammar
        assert grammar is not None
        matcher = self._moved(grammar, sampling.choice, answer)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        _check(matcher)
        allowed = np.unpackbits(bits, bitorder="little").view(np.bool_)
        allowed[token_index(grammar.folder, grammar.vocab_size).eos_tokens] = False
        allowed = allowed[: grammar.vocab_size]
        # min_tokens gives way where the grammar has nothing left to say.
        long_enough = sampling.prompt_length + len(answer) >= sampling.min_length
        if matcher.is_accepting() and (long_enough or not allowed.any()):
            allowed[list(grammar.end_ids)] = True
        if not allowed.any():
            raise GrammarError("no token of this model can go on with it")
        return allowed

    def _moved(self, grammar: Grammar, choice: int, answer: list[int]) -> llguidance.LLMatcher:
        cursor = self._cursors.get((grammar.key, choice))
        if cursor:
            kept = min(len(answer), len(cursor.consumed))
            while answer[:kept] != cursor.consumed[:kept]:
                kept -= 1
            cursor.matcher.rollback(len(cursor.consumed) - kept)  # rejected drafts
            del cursor.consumed[kept:]
        if cursor is None or cursor.matcher.is_error():  # which only a draft may have caused
            compiled = _compiled(grammar.text, grammar.folder, grammar.vocab_size)
            cursor = self._cursors[grammar.key, choice] = _Cursor(compiled.deep_copy())
        cursor.last_call = self._calls
        new = answer[len(cursor.consumed) :]
        ended = not set(token_index(grammar.folder, grammar.vocab_size).eos_tokens).isdisjoint(new)
        taken = 0 if ended else cursor.matcher.try_consume_tokens(new)
        cursor.consumed += new[:taken]
        _check(cursor.matcher)
        if taken < len(new):
            raise GrammarError("the answer has left it")
        return cursor.matcher


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        raise GrammarError(" ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:300])
