"""Predicts the throughput of each mode and k at the current load."""

from dataclasses import dataclass

from minedraft.scheduling.planner.costs import CostProfile, Work, overlapped
from minedraft.scheduling.step import Mode


@dataclass(frozen=True)
class Forecast:
    verifier: CostProfile
    drafter: CostProfile
    acceptance: float
    requests: int
    context: float  # the mean length of a sequence
    prefill_overhead: float  # seconds of drafter prefill for each output token, where it cannot be overlapped
    is_head: bool = False  # then the drafter recomputes every accepted position, with the target's hidden states
    round_trip: float = 0.0  # seconds that the verifier idles for a pass that cannot be queued in advance
    omitted: float = 0.0  # the mean number of a sequence's tokens that the drafter does not see

    def verify_seconds(self, rows: float, tokens: float) -> float:
        return self.verifier.seconds(Work((tokens,), rows * self.context, tokens * self.context))

    def draft_seconds(self, rows: float, k: int, first_pass: float = 0) -> float:
        # A draft model's first pass has one token a row, or two after a round in which all drafts were accepted.
        per_row = self._tokens_per_round(k) if self.is_head else 1 + self.acceptance**k
        first_pass = (first_pass or rows * per_row) + rows * self.drafter.block
        reads = rows * (1 if self.drafter.block else k) * (self.context - self.omitted)
        return self.drafter.seconds(Work((first_pass,), reads, reads)) + (k - 1) * self.drafter.further_draft(rows)

    def overlapped_seconds(self, verify: float, draft: float) -> float:
        return max(overlapped(self.verifier, verify, self.drafter, draft))

    def throughput(self, mode: Mode, k: int) -> float:
        """Returns output tokens a second."""
        rows = self.requests
        if mode is Mode.PLAIN:
            # If the machine slows down, the size in use can be learnt as dearer than a larger one.
            # Drafts would then seem to save time, and no further pass of this size would correct that.
            return rows / min(self.verify_seconds(rows, rows), self.verify_seconds(rows, rows + 1))
        tokens = rows * self._tokens_per_round(k)
        return tokens / (self._round_seconds(mode, k) + tokens * self.prefill_overhead)

    def trimmed_throughput(self, k: int, share: float, acceptance: float) -> float:
        """Returns the throughput of `sequential` if each row stops at its first unconfident draft.

        `share` of all drafts are confident, and those are accepted at the rate `acceptance`.
        """
        rows = self.requests
        remaining = [share**depth for depth in range(k + 1)]
        tokens = rows * sum((share * acceptance) ** depth for depth in range(k + 1))
        later = sum((1 - (1 - left) ** rows) * self.drafter.further_draft(rows * left) for left in remaining[1:k])
        verify = self.verify_seconds(rows, rows * sum(remaining)) + self.round_trip
        return tokens / (verify + self.draft_seconds(rows, 1) + later + tokens * self.prefill_overhead)

    def _tokens_per_round(self, k: int) -> float:
        return sum(self.acceptance**depth for depth in range(k + 1))

    def _round_seconds(self, mode: Mode, k: int) -> float:
        """Returns the time in which every request is verified once."""
        rows = self.requests
        if mode is Mode.PARALLEL:
            return sum(
                self.overlapped_seconds(
                    self.verify_seconds(half, half * (k + 1)), self.draft_seconds(rows - half, k) + self.round_trip
                )
                for half in (rows // 2, rows - rows // 2)
            )
        verify = self.verify_seconds(rows, rows * (k + 1))
        if mode is Mode.SEQUENTIAL:
            return verify + self.round_trip + self.draft_seconds(rows, k)
        hit = self.acceptance ** (k + 1)
        any_miss = 1 - hit**rows
        redraft = self.draft_seconds(rows * (1 - hit) / any_miss, k) if any_miss > 1e-9 else 0
        lookahead = self.draft_seconds(rows, k + 1, rows * (k + 1)) + self.round_trip
        return self.overlapped_seconds(verify, lookahead) + any_miss * (redraft + self.round_trip)
