"""The two batches of `parallel` mode: one is drafted while the other is verified."""

from minedraft.scheduling.sequence import Sequence


class BatchManager:
    """Assigns running sequences to the two batches, and keeps their sizes within one of each other."""

    def __init__(self) -> None:
        self.balance = 0  # the size of batch 1 minus the size of batch 0
        self.next_batch = 0  # the batch that the verifier's next pass takes

    def join(self, sequence: Sequence) -> None:
        self._assign(sequence, int(self.balance < 0) if self.balance else self.next_batch)

    def leave(self, sequence: Sequence) -> None:
        self._assign(sequence, None)

    def swap(self) -> None:
        self.next_batch ^= 1

    def rebalance(self, running: list[Sequence]) -> None:
        if abs(self.balance) < 2:
            return
        larger = int(self.balance > 0)
        members = [sequence for sequence in reversed(running) if sequence.batch == larger]
        # A move delays a decoding sequence by one pass. It is free during prefill, which joins every pass.
        members.sort(key=lambda sequence: sequence.decoding)
        for sequence in members[: abs(self.balance) // 2]:
            self._assign(sequence, 1 - larger)

    def _assign(self, sequence: Sequence, batch: int | None) -> None:
        signs = {0: -1, 1: 1, None: 0}
        self.balance += signs[batch] - signs[sequence.batch]
        sequence.batch = batch
