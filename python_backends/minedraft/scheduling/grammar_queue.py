"""Keeps a sequence waiting while the verifier compiles its grammar, so that no running sequence waits for that."""

from minedraft.protocol import Grammar
from minedraft.scheduling.sequence import Sequence


class GrammarQueue:
    """The waiting sequences whose grammars are slow to compile. The verifier compiles them beside its passes."""

    def __init__(self) -> None:
        self._unsent: dict[Sequence, Grammar] = {}
        self._compiling: dict[Sequence, int] = {}  # the grammar's key

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._unsent or sequence in self._compiling

    def add(self, sequence: Sequence) -> None:
        if (grammar := sequence.sampling.grammar) and grammar.slow:
            self._unsent[sequence] = grammar

    def discard(self, sequence: Sequence) -> None:
        self._unsent.pop(sequence, None)
        self._compiling.pop(sequence, None)

    def take_unsent(self) -> list[Grammar]:
        """Returns the grammars to send with the next pass."""
        unsent, self._unsent = self._unsent, {}
        self._compiling.update({sequence: grammar.key for sequence, grammar in unsent.items()})
        return list(dict.fromkeys(unsent.values()))

    def update(self, keys: list[int]) -> None:
        """Releases each sequence whose grammar was sent and is not among `keys`, which are still compiling."""
        if self._compiling:
            self._compiling = {sequence: key for sequence, key in self._compiling.items() if key in keys}
