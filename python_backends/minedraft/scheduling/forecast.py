"""The tokens a second that each mode and k would give at the present load."""

from dataclasses import dataclass

from minedraft.scheduling.costs import CostProfile, Work, overlapped
from minedraft.scheduling.step import Mode


@dataclass(frozen=True)
class Forecast:
    verifier: CostProfile
    drafter: CostProfile
    acceptance: float
    requests: int
    context: float  # mean length
    upkeep: float  # seconds of drafter prefill for each output token, where it cannot be hidden

    def verify(self, rows: float, tokens: float) -> float:
        return self.verifier.seconds(Work((tokens,), rows * self.context, tokens * self.context))

    def draft(self, rows: float, k: int, first_pass: float = 0) -> float:
        # After full acceptance a row feeds two tokens.
        first_pass = first_pass or rows * (1 + self.acceptance**k)
        reads = rows * k * self.context
        return self.drafter.seconds(Work((first_pass,), reads, reads)) + (k - 1) * self.drafter.one_pass(rows)

    def together(self, verify: float, draft: float) -> float:
        return max(overlapped(self.verifier, verify, self.drafter, draft))

    def rate(self, mode: Mode, k: int) -> float:
        rows = self.requests
        if mode is Mode.PLAIN:
            return rows / self.verify(rows, rows)
        tokens = rows * sum(self.acceptance**depth for depth in range(k + 1))
        return tokens / (self._round_seconds(mode, k) + tokens * self.upkeep)

    def _round_seconds(self, mode: Mode, k: int) -> float:
        """For every request to be verified once."""
        rows = self.requests
        if mode is Mode.PARALLEL:
            halves = (rows // 2, rows - rows // 2)
            return sum(self.together(self.verify(half, half * (k + 1)), self.draft(rows - half, k)) for half in halves)
        verify = self.verify(rows, rows * (k + 1))
        if mode is Mode.SEQUENTIAL:
            return verify + self.draft(rows, k)
        hit = self.acceptance ** (k + 1)
        any_miss = 1 - hit**rows
        again = any_miss * self.draft(rows * (1 - hit) / any_miss, k) if any_miss > 1e-9 else 0
        return self.together(verify, self.draft(rows, k + 1, rows * (k + 1))) + again
