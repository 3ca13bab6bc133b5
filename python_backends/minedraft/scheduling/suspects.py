"""Finds the sequence that makes a pass fail, by halving."""

from minedraft.scheduling.sequence import Sequence


class Suspects:
    def __init__(self) -> None:
        self._groups: list[list[Sequence]] = []

    def __bool__(self) -> bool:
        return bool(self._groups)

    def accuse(self, sequences: list[Sequence]) -> Sequence | None:
        """After their pass has failed. Returns the culprit, if it was alone."""
        if len(sequences) == 1:
            return sequences[0]
        middle = len(sequences) // 2
        self._groups += [sequences[middle:], sequences[:middle]]
        return None

    def next_group(self) -> list[Sequence]:
        """To get a pass of its own, which clears it unless it is accused again."""
        return [sequence for sequence in self._groups.pop() if sequence.batch is not None]
