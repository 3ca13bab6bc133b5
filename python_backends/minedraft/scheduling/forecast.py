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
    fed: bool = False  # the drafter takes in every confirmed position again, with the target's features

    def verify(self, rows: float, tokens: float) -> float:
        return self.verifier.seconds(Work((tokens,), rows * self.context, tokens * self.context))

    def draft(self, rows: float, k: int, first_pass: float = 0) -> float:
        # After full acceptance a draft model's row feeds two tokens.
        taken_in = sum(self.acceptance**depth for depth in range(k + 1)) if self.fed else 1 + self.acceptance**k
        first_pass = (first_pass or rows * taken_in) + rows * self.drafter.block
        reads = rows * (1 if self.drafter.block else k) * self.context
        return self.drafter.seconds(Work((first_pass,), reads, reads)) + (k - 1) * self.drafter.further_draft(rows)

    def together(self, verify: float, draft: float) -> float:
        return max(overlapped(self.verifier, verify, self.drafter, draft))

    def rate(self, mode: Mode, k: int) -> float:
        rows = self.requests
        if mode is Mode.PLAIN:
            return rows / self.verify(rows, rows)
        tokens = rows * sum(self.acceptance**depth for depth in range(k + 1))
        return tokens / (self._round_seconds(mode, k) + tokens * self.upkeep)

    def trimmed_rate(self, k: int, share: float, chance: float) -> float:
        """Of `sequential`, if a row ends at its first draft outside the surest `share`, whose drafts have `chance`."""
        rows = self.requests
        going = [share**depth for depth in range(k + 1)]
        tokens = rows * sum((share * chance) ** depth for depth in range(k + 1))
        later = sum((1 - (1 - left) ** rows) * self.drafter.further_draft(rows * left) for left in going[1:k])
        return tokens / (self.verify(rows, rows * sum(going)) + self.draft(rows, 1) + later + tokens * self.upkeep)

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
