"""Finds the sequence that makes a forward pass fail, by bisection."""

from minedraft.scheduling.sequence import Sequence


class FailureBisector:
    """Holds the groups of sequences that must be retried on their own. True while there are any."""

    def __init__(self) -> None:
        self._groups: list[list[Sequence]] = []

    def __bool__(self) -> bool:
        return bool(self._groups)

    def split(self, sequences: list[Sequence]) -> Sequence | None:
        """Splits the sequences of a failed pass into two groups. If there is only one sequence, returns it."""
        if len(sequences) == 1:
            return sequences[0]
        middle = len(sequences) // 2
        self._groups += [sequences[middle:], sequences[:middle]]
        return None

    def retry(self, sequences: list[Sequence]) -> None:
        """Makes these sequences, if any, the next group."""
        if sequences:
            self._groups.append(sequences)

    def next_group(self) -> list[Sequence]:
        """Returns the next group to retry alone, without the sequences that have stopped running."""
        return [sequence for sequence in self._groups.pop() if sequence.batch is not None]
