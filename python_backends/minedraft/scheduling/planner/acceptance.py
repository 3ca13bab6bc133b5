"""Learns while serving how often drafts are accepted, as a function of the drafter's confidence."""

from operator import mul

from minedraft.protocol import confidence_bin

BINS = 10
# The prior: the acceptance rates of a good drafter, and how its confidences are distributed.
_PRIOR_RATES = [0.3 + 0.7 * (index + 0.5) / BINS for index in range(BINS)]
_PRIOR_SHARES = [(index + 0.5) / 50 for index in range(BINS)]
_PRIOR_WEIGHT = 4.0  # in drafts
_MEMORY = 400  # in rounds
_THRESHOLD_BINS = (4, 6, 8)
_SIBLING_MEMORY = 200  # in rejected drafts


class AcceptanceModel:
    """`calibration` is the acceptance rate in each confidence bin, and `rate` is the rate over all drafts.

    Both are conditional on the drafts before it in the round being accepted.
    """

    def __init__(self) -> None:
        self._drafted = [_PRIOR_WEIGHT * share for share in _PRIOR_SHARES]
        self._verified = [0.0] * BINS
        self._accepted = [0.0] * BINS
        self._update()

    def observe(self, rounds: list[tuple[list[float], int, int]]) -> None:
        """Each round is the confidences of its drafts, the number verified, and the number accepted."""
        self._decay(_MEMORY / (_MEMORY + len(rounds)))
        for confidences, num_verified, num_accepted in rounds:
            # A draft after the first rejection is no evidence either way.
            for depth, confidence in enumerate(confidences[: num_accepted + 1]):
                index = confidence_bin(confidence, BINS)
                self._drafted[index] += 1
                if depth < num_verified:
                    self._verified[index] += 1
                    self._accepted[index] += depth < num_accepted
        self._update()

    def reset(self) -> None:
        """Returns to the prior."""
        self._decay(0)
        self._update()

    def above_thresholds(self) -> list[tuple[float, float]]:
        """Returns, for a few confidence thresholds, the share of drafts above it and their acceptance rate."""
        results = []
        for first in _THRESHOLD_BINS:
            drafted = sum(self._drafted[first:])
            accepted = sum(map(mul, self._drafted[first:], self.calibration[first:]))
            results.append((drafted / sum(self._drafted), accepted / drafted))
        return results

    def _decay(self, kept: float) -> None:
        self._verified = [count * kept for count in self._verified]
        self._accepted = [count * kept for count in self._accepted]
        self._drafted = [
            count * kept + (1 - kept) * share for count, share in zip(self._drafted, _PRIOR_SHARES, strict=True)
        ]

    def _update(self) -> None:
        expected = sum(map(mul, self._verified, _PRIOR_RATES))
        # Bins with little evidence follow the others, so a useless drafter is detected in a few rounds.
        scale = (sum(self._accepted) + _PRIOR_WEIGHT) / (expected + _PRIOR_WEIGHT)
        self.calibration = tuple(
            (accepted + _PRIOR_WEIGHT * min(1.0, prior * scale)) / (verified + _PRIOR_WEIGHT)
            for accepted, verified, prior in zip(self._accepted, self._verified, _PRIOR_RATES, strict=True)
        )
        self.rate = sum(map(mul, self._drafted, self.calibration)) / sum(self._drafted)


class SiblingModel:
    """`scale` is how often a sibling replaces its rejected draft, over how often the drafter expects that."""

    def __init__(self) -> None:
        self._accepted = self._expected = 0.0
        self.scale = 1.0

    def observe(self, probability: float, accepted: bool) -> None:
        """Learns from one rejected draft. `probability` is the sum over its verified siblings."""
        kept = 1 - 1 / _SIBLING_MEMORY
        self._accepted, self._expected = self._accepted * kept + accepted, self._expected * kept + probability
        self.scale = (self._accepted + _PRIOR_WEIGHT) / (self._expected + _PRIOR_WEIGHT)
