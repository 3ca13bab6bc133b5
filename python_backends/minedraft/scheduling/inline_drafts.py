"""Drafts that need no drafter: a request's prediction, and the text that its grammar forces.

The orchestrator knows their tokens, so they travel in the verifier's message. They are verified like any others.
"""

from collections.abc import Callable
from itertools import accumulate, takewhile
from operator import mul

from minedraft.scheduling.sequence import Drafts, Sequence
from minedraft.scheduling.step import Plan, VerifyCall

_FORCED_CONFIDENCE = 0.99
_MIN_SURVIVAL = 0.1
# A forced run of this many tokens replaces a round of the drafter. A drafter gains more than a shorter run does.
_MIN_FORCED_ROUND = 3
# For this many tokens after it last had good drafts, a sequence is expected to have more soon. Knowing its newest
# token when a pass is scheduled then gains about this many tokens.
_RECENT_TOKENS = 24
_GAIN_OF_WAITING = 0.2


class InlineDrafter:
    """Proposes inline drafts, and chooses how many of them are worth their time. The planner sets the two costs."""

    def __init__(self, max_drafts: int) -> None:
        self.max_drafts = max_drafts  # for one row
        self.forced = True  # whether to draft what grammars force
        self.pass_seconds: Callable[[int, int], float] = lambda _rows, _tokens: 1.0
        self.round_trip = 0.0  # what the verifier loses if a pass cannot be queued during the one before it

    def replaces_drafter(self, sequence: Sequence, plan: Plan) -> bool:
        """Returns whether its next round is only the text that its grammar forces."""
        return self.forced and min(len(sequence.forced), self.max_drafts) >= min(plan.k, _MIN_FORCED_ROUND)

    def propose(self, sequence: Sequence) -> Drafts | None:
        """Drafts for a decoding sequence. If its last token is still in flight, the drafts assume what that is."""
        start = sequence.target.num_scheduled
        num_unknown = start + 1 - len(sequence.tokens)
        count = num_unknown + min(self.max_drafts, sequence.max_length - start - 2)
        if sequence.prediction:
            tokens, confidences = sequence.prediction.continuation(sequence.tokens, count)
        else:
            tokens = sequence.forced[: count * self.forced]
            confidences = [_FORCED_CONFIDENCE] * len(tokens)
        survivals = list(takewhile(_MIN_SURVIVAL.__le__, accumulate(confidences, mul)))[num_unknown:]
        if not survivals:
            return None
        return Drafts(None, 0, survivals, start + 1, tokens=tokens[num_unknown : num_unknown + len(survivals)])

    def trim(self, drafts: list[Drafts], rows: int, other_tokens: int, max_drafts: int) -> list[int]:
        """Returns how many of each entry's drafts to verify, for the most output tokens a second from this pass."""
        ranked = sorted((-survival, index) for index, each in enumerate(drafts) for survival in each.confidences)
        gains = list(accumulate((-entry[0] for entry in ranked[:max_drafts]), initial=float(rows)))
        # Prefill in the same pass only changes what a further token costs.
        fixed = self.pass_seconds(rows, rows) - self.pass_seconds(rows, other_tokens)

        def throughput(count: int) -> float:
            return gains[count] / (
                fixed + self.pass_seconds(rows, other_tokens + count) + self.round_trip * (count > 0)
            )

        counts = [0] * len(drafts)
        for _, index in ranked[: max((*range(0, len(gains), 1 + len(gains) // 48), len(gains) - 1), key=throughput)]:
            counts[index] += 1
        return counts

    def worth_waiting(self, call: VerifyCall) -> bool:
        """Returns whether the next pass gains more drafts from this one's output than it loses by not being queued."""
        hopeful = sum([self._is_hopeful(each) for each in call.sequences if each.prediction or each.last_forced])
        rows = len(call.sequences)
        return bool(hopeful) and hopeful * _GAIN_OF_WAITING * self.pass_seconds(rows, rows) / rows > self.round_trip

    def _is_hopeful(self, sequence: Sequence) -> bool:
        if not (self.max_drafts and sequence.decoding and (sequence.prediction or self.forced)):
            return False
        last = sequence.prediction.last_trusted if sequence.prediction else sequence.last_forced
        return len(sequence.tokens) - last < _RECENT_TOKENS
