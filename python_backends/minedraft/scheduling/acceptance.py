"""How often drafts pass, by the drafter's confidence, learnt while serving."""

from operator import mul

from minedraft.protocol import confidence_bin

BINS = 10
_HOPE = [0.3 + 0.7 * (index + 0.5) / BINS for index in range(BINS)]  # what a decent drafter achieves
_HOPE_WEIGHT = 4.0  # in drafts
_MEMORY = 400  # drafts
_FLOORS = (4, 6, 8)  # bins


class Acceptance:
    def __init__(self) -> None:
        self._made = [_HOPE_WEIGHT * (index + 0.5) / 50 for index in range(BINS)]
        self._tried = [0.0] * BINS
        self._passed = [0.0] * BINS
        self._update()

    def observe(self, rounds: list[tuple[list[float], int, int]]) -> None:
        """Each round: the confidences of the drafts made, how many were verified, and how many accepted."""
        self.fade(_MEMORY / (_MEMORY + len(rounds)))
        for confidences, verified, accepted in rounds:
            # A draft after the first rejection says nothing.
            for depth, confidence in enumerate(confidences[: accepted + 1]):
                index = confidence_bin(confidence, BINS)
                self._made[index] += 1
                if depth < verified:
                    self._tried[index] += 1
                    self._passed[index] += depth < accepted
        self._update()

    def fade(self, share: float) -> None:
        """Keeps `share` of the evidence; with none, the drafter gets the benefit of the doubt again."""
        self._tried, self._passed = ([value * share for value in counts] for counts in (self._tried, self._passed))
        self._made = [value * share + (1 - share) * (index + 0.5) / 50 for index, value in enumerate(self._made)]
        self._update()

    def surest(self) -> list[tuple[float, float]]:
        """For a few floors on the confidence: the share of drafts above it, and their chance."""
        cuts = []
        for floor in _FLOORS:
            made = sum(self._made[floor:])
            passing = sum(map(mul, self._made[floor:], self.calibration[floor:]))
            cuts.append((made / sum(self._made), passing / made))
        return cuts

    def _update(self) -> None:
        hoped = sum(tried * hope for tried, hope in zip(self._tried, _HOPE, strict=True))
        # Bins with little evidence follow the others, so a useless drafter is found out in a few rounds.
        scale = (sum(self._passed) + _HOPE_WEIGHT) / (hoped + _HOPE_WEIGHT)
        self.calibration = tuple(
            (passed + _HOPE_WEIGHT * min(1.0, hope * scale)) / (tried + _HOPE_WEIGHT)
            for passed, tried, hope in zip(self._passed, self._tried, _HOPE, strict=True)
        )
        # The chance of a draft whose predecessors passed, trimmed ones included.
        self.rate = sum(map(mul, self._made, self.calibration)) / sum(self._made)
