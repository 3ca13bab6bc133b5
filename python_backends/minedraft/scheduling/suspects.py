"""Finds the request that makes a worker crash or hang.

Bisection would cost a reload for each halving. Instead, each request of the failed call gets calls without the others
for a while, so the next failure shows which one it is.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, filterfalse

from minedraft.scheduling.sequence import Sequence

# A request is blamed for its first failure and two more while isolated. Fewer could be kills from outside.
MAX_FAILURES = 3
# Each further failure makes a request's isolation this many times longer, in case its failure does not recur at once.
_BACKOFF = 4


@dataclass(eq=False)
class _Suspect:
    sequences: set[Sequence]  # of one request
    failures: int = 0
    failures_alone: int = 0
    calls_left: int = 0  # that must succeed before its isolation ends
    keeps_turn: bool = False


class Suspects:
    """The requests that were in one worker's failed calls. True while any of them is isolated."""

    def __init__(self, trial_calls: int) -> None:
        self._trial_calls = trial_calls  # that must succeed after a request's first failure
        self._by_sequence: dict[Sequence, _Suspect] = {}
        self._isolated: deque[_Suspect] = deque()  # in the order of their turns
        self._culprits: set[Sequence] = set()
        self._others_first = False

    def __bool__(self) -> bool:
        return bool(self._isolated)

    def record_failure(self, requests: list[list[Sequence]]) -> Sequence | None:
        """Takes each request's unfinished sequences in a failed call. Returns one of the culprit's, if now known."""
        suspects = [self._by_sequence.get(sequences[0]) or _Suspect(set(sequences)) for sequences in requests]
        alone = next((suspect for suspect in suspects if suspect.calls_left), None)  # a call has at most one
        if alone and alone.failures_alone + 2 == MAX_FAILURES:
            self._by_sequence.clear()  # it explains the failures of the others too
            self._isolated.clear()
            self._culprits |= alone.sequences
            return next(iter(alone.sequences))
        for suspect in suspects:
            self._by_sequence.update(dict.fromkeys(suspect.sequences, suspect))
            if suspect is alone:
                self._isolated.remove(suspect)
                self._isolated.appendleft(suspect)
                suspect.failures_alone += 1
                suspect.keeps_turn = True
            else:
                self._isolated.append(suspect)
            suspect.calls_left = self._trial_calls * _BACKOFF**suspect.failures
            suspect.failures += 1
        return None

    def record_success(self, sequences: list[Sequence]) -> None:
        """Counts a call that made tokens for these sequences."""
        for suspect in {self._by_sequence.get(sequence) for sequence in sequences}:
            if suspect and suspect.calls_left:
                suspect.calls_left, suspect.keeps_turn = suspect.calls_left - 1, False
                if not suspect.calls_left:
                    self._isolated.remove(suspect)

    def discard(self, sequence: Sequence) -> None:
        """Forgets a sequence that has finished."""
        self._culprits.discard(sequence)
        if suspect := self._by_sequence.pop(sequence, None):
            suspect.sequences.remove(sequence)
            if suspect.calls_left and not suspect.sequences:
                self._isolated.remove(suspect)

    def groups(self, running: list[Sequence]) -> Iterator[list[Sequence]]:
        """Yields the groups that may have the next call, best first. Every other call is for those not isolated."""
        self._others_first = not self._others_first
        others = [set(filterfalse(self._is_isolated, running))]
        for group in chain(others, self._turns()) if self._others_first else chain(self._turns(), others):
            yield [sequence for sequence in running if sequence in group]

    def left_out(self, preferred: Iterable[Sequence], others: Iterable[Sequence]) -> set[Sequence]:
        """Returns the sequences that a call for everybody must not have: culprits, and all isolated requests but one.

        That one is taken in turns from `preferred`, or else from `others`.
        """
        if not self._isolated:
            return self._culprits
        ready = set(filter(self._is_isolated, preferred)) or set(filter(self._is_isolated, others))
        turn = next((group for group in self._turns() if group & ready), set())
        return self._culprits.union(*(each.sequences for each in self._isolated)) - turn

    def _is_isolated(self, sequence: Sequence) -> bool:
        return bool((suspect := self._by_sequence.get(sequence)) and suspect.calls_left)

    def _turns(self) -> Iterator[set[Sequence]]:
        """Yields each isolated request's sequences. The next iteration starts after the last one that was taken.

        A request that has just failed alone keeps its turn, so that several causes are found one after the other.
        """
        for suspect in list(self._isolated):
            if not suspect.keeps_turn:
                self._isolated.remove(suspect)
                self._isolated.append(suspect)
            yield suspect.sequences
