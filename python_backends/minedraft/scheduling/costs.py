"""What a worker's call costs, learnt while serving."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from minedraft.protocol import Batch

_KNOTS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096)
_CALL_SECONDS = 0.0005  # a BLS round trip, until the real one is seen


class Work(NamedTuple):
    """The size of a call."""

    passes: Sequence[float]  # tokens in each
    reads: float  # context tokens read, over all rows and passes
    pairs: float  # query-key pairs

    @classmethod
    def of(cls, batch: Batch, drafted: Sequence[int] = (), block: float = 0) -> "Work":
        """`drafted` is how many drafts each row made; each but its first took a pass, unless there is a `block`."""
        passes = [sum(row.end - row.start for row in batch.rows)]
        if block:
            passes[0] += int(block) * sum(bool(row.picks) for row in batch.rows)
            drafted = ()
        passes += (sum(count > depth for count in drafted) for depth in range(1, max(drafted, default=0)))
        later = sum(row.end * (count - 1) for row, count in zip(batch.rows, drafted, strict=False) if count)
        pairs = sum((row.end - row.start) * (row.start + row.end) / 2 for row in batch.rows)
        return cls(passes, sum(row.end for row in batch.rows) + later, pairs + later)


class CostProfile(msgspec.Struct, forbid_unknown_fields=True):
    """Seconds for a call: `call_seconds`, each pass by its tokens, and attention by context."""

    pass_seconds: list[tuple[int, float]]  # (tokens, seconds); linear between and beyond
    call_seconds: float = _CALL_SECONDS
    read_seconds: float = 0.0
    pair_seconds: float = 0.0
    slowdown: float = 1.0  # while the other worker runs
    block: float = 0  # if a drafter makes a row's drafts in one pass, the tokens of that pass

    def __post_init__(self) -> None:
        sizes = [tokens for tokens, _ in self.pass_seconds]
        if not sizes or sizes != sorted(set(sizes)) or min(map(min, self.pass_seconds)) <= 0:
            raise ValueError("pass_seconds must be [tokens, seconds] pairs, both positive, with tokens ascending")
        if min(self.call_seconds, self.read_seconds, self.pair_seconds, self.block, self.slowdown - 1) < 0:
            raise ValueError("seconds cannot be negative, nor slowdown below 1")

    def one_pass(self, tokens: float) -> float:
        points = self.pass_seconds
        if len(points) == 1 or tokens <= points[0][0]:
            return points[0][1]
        index = min(bisect_right(points, (tokens,)), len(points) - 1)
        (left, low), (right, high) = points[index - 1], points[index]
        return max(min(low, high), low + (high - low) * (tokens - left) / (right - left))

    def further_draft(self, rows: float) -> float:
        return 0.0 if self.block else self.one_pass(rows)

    def seconds(self, work: Work) -> float:
        attention = work.reads * self.read_seconds + work.pairs * self.pair_seconds
        return self.call_seconds + sum(map(self.one_pass, work.passes)) + attention


def overlapped(verifier: CostProfile, verify: float, drafter: CostProfile, draft: float) -> tuple[float, float]:
    """When each of two calls returns if they start together; `verify` and `draft` are their times alone."""
    shared = min(verify * verifier.slowdown, draft * drafter.slowdown)
    return verify + shared * (1 - 1 / verifier.slowdown), draft + shared * (1 - 1 / drafter.slowdown)


class CostLearner:
    """A Kalman filter over a profile. Its knots move together, so a size not yet seen follows those that are."""

    def __init__(self, pass_seconds: Sequence[tuple[int, float]], slowdown: float, block: int = 0) -> None:
        first = CostProfile(list(pass_seconds) or [(1, 0.01), (256, 0.02)])
        curve = np.array([first.one_pass(tokens) for tokens in _KNOTS])
        self._weights = np.array([*curve, _CALL_SECONDS, 0, 0])
        distance = np.abs(np.subtract.outer(np.log(_KNOTS), np.log(_KNOTS)))
        self._doubt = np.diag(np.array([*0 * curve, _CALL_SECONDS, curve[0] / 20_000, curve[0] / 100_000]) ** 2)
        self._doubt[:-3, :-3] = np.outer(curve, curve) * (0.3**2 + 0.15**2 * np.exp(-distance))
        self._covariance = self._doubt.copy()
        self._slowdown, self._block = slowdown, block
        self.profile = self._export()

    def observe(self, work: Work, seconds: float, overlap: float) -> None:
        """`overlap` is the share of `seconds` during which the other worker ran."""
        features = np.zeros(len(self._weights))
        features[-3:] = 1, work.reads, work.pairs
        for tokens in work.passes:
            index = min(max(bisect_right(_KNOTS, tokens), 1), len(_KNOTS) - 1)
            share = (tokens - _KNOTS[index - 1]) / (_KNOTS[index] - _KNOTS[index - 1])
            features[index - 1] += 1 - share
            features[index] += share
        alone = max(float(features @ self._weights), 1e-6)
        if overlap > 0.2:
            speed = (alone / seconds - (1 - overlap)) / overlap
            self._slowdown = 1 / (0.9 / self._slowdown + 0.1 * min(max(speed, 0.3), 1.0))
        error = seconds * (1 - overlap + overlap / self._slowdown) - alone
        self._covariance += 0.002 * (self._doubt - self._covariance)  # old evidence fades
        spread = self._covariance @ features
        variance = features @ spread + (0.1 * alone) ** 2
        # One stall of the machine must not bend the curve.
        error = min(max(error, -2 * variance**0.5), 2 * variance**0.5)
        self._weights += spread * (error / variance)
        self._covariance -= np.outer(spread, spread) / variance
        for index in np.flatnonzero(self._weights < 0):
            # No cost is negative. Moving the others with it keeps what was just learnt.
            column = self._covariance[index]
            self._weights -= column * min(0, self._weights[index] / column[index])
        self.profile = self._export()

    def _export(self) -> CostProfile:
        curve = np.maximum(self._weights[:-3], 1e-7).tolist()
        call, read, pair = np.maximum(self._weights[-3:], 0).tolist()
        return CostProfile(list(zip(_KNOTS, curve, strict=True)), call, read, pair, self._slowdown, self._block)
