"""Compiles a request's grammar in a child process, to validate it before any worker sees it.

A compilation cannot be interrupted. Some take minutes, and a long chain of rules overflows the stack.
"""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial

import msgspec

from minedraft.engine.inputs.isolation import TooComplexError, run_in_child
from minedraft.engine.inputs.reasoning_grammar import after_reasoning
from minedraft.engine.inputs.structured import Constraint
from minedraft.errors import InvalidRequestError
from minedraft.protocol import Grammar
from minedraft.sampling.grammar import GrammarMatcher
from minedraft.sampling.grammar_cache import token_index

CPU_SECONDS = 1.0
_SLOW_SECONDS = 0.05  # a worker compiles a quicker grammar inside a pass
_MAX_CACHED = 128


@dataclass(frozen=True)
class _Outcome:
    """A grammar, or why it is invalid, or else the CPU time that was not enough to compile it."""

    grammar: Grammar | None = None
    problem: str | None = None
    cpu_seconds: float = CPU_SECONDS


class GrammarCompiler:
    """Compiles constraints for one vocabulary, and caches recent outcomes, refusals included."""

    def __init__(self, folder: str, vocab_size: int) -> None:
        self._target = folder, vocab_size
        self._outcomes: OrderedDict[Constraint, _Outcome] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()

    def index_vocabulary(self) -> None:
        """Builds llguidance's token index, once, so that every child inherits it. It holds the GIL for a second."""
        token_index(*self._target)

    def try_compile(self, constraint: Constraint, cpu_seconds: float) -> bool:
        """Compiles for at most `cpu_seconds`, which may be 0. Returns whether `compile` would now end at once."""
        return self._outcome(constraint, cpu_seconds).cpu_seconds >= CPU_SECONDS

    def compile(self, constraint: Constraint, end_ids: tuple[int, ...] = ()) -> Grammar:
        """Returns the constraint as the workers take it. Raises if it is invalid or too complex."""
        outcome = self._outcome(constraint, CPU_SECONDS)
        if outcome.grammar is None:
            problem = outcome.problem or f"it is too large or too complex to compile in {CPU_SECONDS:g} s"
            raise InvalidRequestError(f"{constraint.field} cannot be used: {problem}")
        return msgspec.structs.replace(outcome.grammar, end_ids=end_ids)

    def _outcome(self, constraint: Constraint, cpu_seconds: float) -> _Outcome:
        with self._lock:
            outcome = self._outcomes.get(constraint, _Outcome(cpu_seconds=0))
        if outcome.cpu_seconds < cpu_seconds:
            self.index_vocabulary()
            try:
                encoded = run_in_child(partial(_compile, constraint, *self._target), cpu_seconds)
                outcome = _Outcome(msgspec.json.decode(encoded, type=Grammar))
            except InvalidRequestError as error:
                outcome = _Outcome(problem=str(error)[:300])
            except TooComplexError:
                outcome = _Outcome(cpu_seconds=cpu_seconds)
        with self._lock:
            known = self._outcomes.pop(constraint, outcome)  # another thread may have got further meanwhile
            self._outcomes[constraint] = outcome = max(outcome, known, key=lambda each: each.cpu_seconds)
            if len(self._outcomes) > _MAX_CACHED:
                self._outcomes.popitem(last=False)
        return outcome


def _compile(constraint: Constraint, folder: str, vocab_size: int) -> str:
    """Returns the `Grammar` as JSON."""
    text = constraint.grammar()
    if constraint.reasoning_tags:
        text = after_reasoning(text, *constraint.reasoning_tags, token_index(folder, vocab_size))
    grammar, started = Grammar(text, (0,), folder, vocab_size), time.process_time()
    GrammarMatcher(grammar).allowed()
    slow = time.process_time() - started > _SLOW_SECONDS
    return msgspec.json.encode(msgspec.structs.replace(grammar, slow=slow)).decode()
