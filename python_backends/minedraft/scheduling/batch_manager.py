"""MineDraft's two batches: while one is verified, the other is drafted."""

from minedraft.scheduling.sequence import Sequence


class BatchManager:
    def __init__(self) -> None:
        self.balance = 0  # the size of batch 1 minus that of batch 0
        self.skip_batch = 1  # the batch that the verifier skips in the next step

    def join(self, sequence: Sequence) -> None:
        """A newcomer has no drafts, so it joins the batch that is drafted next."""
        self._place(sequence, self.skip_batch)

    def leave(self, sequence: Sequence) -> None:
        self._place(sequence, None)

    def swap(self) -> None:
        self.skip_batch ^= 1

    def skip_the_smaller(self) -> None:
        """While the models take turns: a newcomer then overlaps with a lone request at once."""
        if self.balance:
            self.skip_batch = int(self.balance < 0)

    def rebalance(self, running: list[Sequence]) -> None:
        """Evens the batches as far as possible. A sequence with pending drafts keeps its place."""
        if abs(self.balance) < 2:
            return
        larger = int(self.balance > 0)
        movable = [sequence for sequence in reversed(running) if sequence.batch == larger and not sequence.drafts]
        # Those that can be drafted belong in the skipped batch; the others lose nothing by leaving it.
        movable.sort(
            key=lambda sequence: sequence.decoding and not sequence.awaits_first_token,
            reverse=larger != self.skip_batch,
        )
        for sequence in movable[: abs(self.balance) // 2]:
            self._place(sequence, 1 - larger)

    def _place(self, sequence: Sequence, batch: int | None) -> None:
        weights = {0: -1, 1: 1, None: 0}
        self.balance += weights[batch] - weights[sequence.batch]
        sequence.batch = batch
