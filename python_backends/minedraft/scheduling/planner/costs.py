"""The cost model: how long a call to a worker takes, learnt from the calls made while serving."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from minedraft.protocol import Row, VerifyRow, WorkerInfo

# The pass sizes, in tokens, whose times are learnt. Other sizes are interpolated.
# Matrix units work on whole tiles of 16 or more rows, so a pass can cost much more with one token past a tile's end.
# Learning the sizes on both sides of that step lets the planner fill a tile without exceeding it.
_TILE_ENDS = (16, 32, 48, 64, 96, 128, 256)
_PASS_SIZES = sorted(
    (1, 2, 4, 6, 8, 12, 24, 192, 384, 512, 1024, 2048, 4096, 8192, *_TILE_ENDS, *(end + 1 for end in _TILE_ENDS))
)
_CALL_SECONDS = 0.0005  # the first estimate of a BLS round trip

_LEARNING_RATE = 0.25
_MAX_ERROR = 0.25  # relative errors are clipped to this, so that one stall of the machine changes little
_SLOWDOWN_RATE = 0.1
_MIN_OVERLAP = 0.2  # a call that overlapped less says too little about the slowdown
_MIN_SPEED = 0.3  # of a worker while the other runs, as a fraction of its speed alone
_REFRESH_SECONDS = 0.05  # of observed calls between two profiles, since building one costs more than `observe`
_DECAY = 0.001  # how far the pass times return to those of warm-up with each profile


class Work(NamedTuple):
    """The size of one call to a worker."""

    passes: Sequence[float]  # the tokens in each forward pass
    reads: float  # tokens read from the KV cache, over all rows and passes
    pairs: float  # query-key pairs in attention, over all rows and passes

    @classmethod
    def of(cls, rows: Sequence[Row], num_drafts: Sequence[int] = (), block: float = 0) -> "Work":
        """`num_drafts` is how many each row makes. Each but its first takes a pass, unless there is a `block`."""
        tokens = reads = squares = later_reads = 0
        for row in rows:
            start, end = row.start, row.end
            tokens += end - start
            reads += end
            squares += end * end - start * start
        passes = [tokens + int(block) * (len(num_drafts) - num_drafts.count(0))]
        if num_drafts and not block:
            remaining = len(num_drafts) - num_drafts.count(0)
            passes += [remaining := remaining - num_drafts.count(depth) for depth in range(1, max(num_drafts))]
            later_reads = sum([row.end * (count - 1) for row, count in zip(rows, num_drafts, strict=True) if count])
        return cls(passes, reads + later_reads, squares / 2 + later_reads)

    @classmethod
    def of_verifier(cls, rows: Sequence[VerifyRow]) -> "Work":
        """Like `of`, with the rows' siblings."""
        (tokens,), reads, pairs = cls.of(rows)
        for row in rows:
            if row.siblings:
                tokens, pairs = tokens + len(row.siblings), pairs + len(row.siblings) * row.end
        return cls([tokens], reads, pairs)


class CostProfile(msgspec.Struct, forbid_unknown_fields=True):
    """Predicts a call's time: a fixed overhead, plus each forward pass by its tokens, plus attention.

    Benchmark results store these fields by name.
    """

    pass_seconds: list[tuple[int, float]]  # (tokens, seconds), interpolated and extrapolated linearly
    call_seconds: float = _CALL_SECONDS
    read_seconds: float = 0.0  # for each of `Work.reads`
    pair_seconds: float = 0.0  # for each of `Work.pairs`
    slowdown: float = 1.0  # how many times slower this worker is while the other one runs
    block: float = 0  # query tokens per row if the drafter makes all its drafts in one pass (DFlash), else 0

    def __post_init__(self) -> None:
        sizes = [tokens for tokens, _ in self.pass_seconds]
        if not sizes or sizes != sorted(set(sizes)) or min(map(min, self.pass_seconds)) <= 0:
            raise ValueError("pass_seconds must be [tokens, seconds] pairs, both positive, with tokens ascending")
        if min(self.call_seconds, self.read_seconds, self.pair_seconds, self.block, self.slowdown - 1) < 0:
            raise ValueError("seconds cannot be negative, nor slowdown below 1")

    def one_pass(self, tokens: float) -> float:
        """Seconds for a forward pass over `tokens`, without attention."""
        points = self.pass_seconds
        if len(points) == 1 or tokens <= points[0][0]:
            return points[0][1]
        index = min(bisect_right(points, (tokens,)), len(points) - 1)
        (left, low), (right, high) = points[index - 1], points[index]
        return max(min(low, high), low + (high - low) * (tokens - left) / (right - left))

    def further_draft(self, rows: float) -> float:
        """Seconds that one more draft for each of `rows` adds to a call."""
        return 0.0 if self.block else self.one_pass(rows)

    def seconds(self, work: Work) -> float:
        """Seconds for a whole call while the other worker is idle."""
        attention = work.reads * self.read_seconds + work.pairs * self.pair_seconds
        return self.call_seconds + sum(map(self.one_pass, work.passes)) + attention


def overlapped(verifier: CostProfile, verify: float, drafter: CostProfile, draft: float) -> tuple[float, float]:
    """When each of two calls returns if they start together; `verify` and `draft` are their times alone."""
    shared = min(verify * verifier.slowdown, draft * drafter.slowdown)
    return verify + shared * (1 - 1 / verifier.slowdown), draft + shared * (1 - 1 / drafter.slowdown)


class CostLearner:
    """Fits a `CostProfile` to observed calls, starting from the passes that the worker timed during warm-up.

    Each call takes one gradient step on its relative error (normalised least mean squares). One scale multiplies all
    costs. It follows the machine's speed, so that sizes not seen lately stay comparable with those in use.
    """

    def __init__(
        self, pass_seconds: Sequence[tuple[int, float]], slowdown: float, block: int = 0, weights_in_tokens: float = 0
    ) -> None:
        """`weights_in_tokens` is how many tokens of KV take as many bytes as the weights, if that is known."""
        self._warm_up_profile = CostProfile(list(pass_seconds) or [(1, 0.01), (256, 0.02)])
        self._warm_up = [self._warm_up_profile.one_pass(tokens) for tokens in _PASS_SIZES]
        self._scale = 1.0
        # In seconds before scaling, as are the units.
        self._passes = list(self._warm_up)
        self._call, self._read, self._pair = _CALL_SECONDS, 0.0, 0.0
        # Warm-up does not time attention. These rough upper estimates of its costs set the size of their steps.
        # Steps that are too large learn the noise of calls with one request, which a full batch then multiplies.
        self._read_unit = self._warm_up[0] / max(5_000, weights_in_tokens / 4)
        self._pair_unit = self._read_unit / 20
        self._slowdown, self._block = slowdown, block
        self._refresh()

    @classmethod
    def for_worker(cls, info: WorkerInfo, slowdown: float) -> "CostLearner":
        weights_in_tokens = info.weight_bytes / info.kv_bytes_per_token if info.kv_bytes_per_token else 0
        return cls(info.pass_seconds, slowdown, info.draft_block_size, weights_in_tokens)

    def observe(self, work: Work, seconds: float, overlap: float) -> None:
        """Learns from one call. `overlap` is the fraction of `seconds` during which the other worker ran."""
        passes = self._passes
        total = self._call + self._read * work.reads + self._pair * work.pairs
        parts: list[tuple[int, float]] = []  # an index into `passes`, and the seconds that it adds to the total
        for tokens in work.passes:
            if not _PASS_SIZES[0] <= tokens <= _PASS_SIZES[-1]:
                return  # fitting an extrapolated time would distort the two sizes that it comes from
            index = bisect_left(_PASS_SIZES, tokens, 1)
            left = _PASS_SIZES[index - 1]
            weight = (tokens - left) / (_PASS_SIZES[index] - left)
            low, high = (1 - weight) * passes[index - 1], weight * passes[index]
            parts += (index - 1, low), (index, high)
            total += low + high
        predicted = self._scale * total

        if overlap > _MIN_OVERLAP:
            speed = min(max((predicted / seconds - (1 - overlap)) / overlap, _MIN_SPEED), 1.0)
            self._slowdown = 1 / ((1 - _SLOWDOWN_RATE) / self._slowdown + _SLOWDOWN_RATE * speed)
        alone = seconds * (1 - overlap + overlap / self._slowdown)
        error = min(max(alone / predicted - 1, -_MAX_ERROR), _MAX_ERROR)

        # Each parameter moves in proportion to its part of the call, so long contexts mostly teach attention's cost.
        reads, pairs = self._read_unit * work.reads, self._pair_unit * work.pairs
        step = _LEARNING_RATE * error * total / (total * total + reads * reads + pairs * pairs)
        self._scale *= math.exp(step * total)
        for index, part in parts:
            passes[index] *= math.exp(step * part)
        self._call *= math.exp(step * self._call)
        self._read = max(0.0, self._read + step * reads * self._read_unit)
        self._pair = max(0.0, self._pair + step * pairs * self._pair_unit)

        self._seconds_since_refresh += seconds
        if self._seconds_since_refresh >= _REFRESH_SECONDS:
            self._refresh()

    def assume_recovery(self, tokens: int) -> None:
        """Moves the costs geometrically halfway back to warm-up's, if a pass over `tokens` has more than doubled."""
        if self.profile.one_pass(tokens) > 2 * self._warm_up_profile.one_pass(tokens):
            self._scale = math.sqrt(self._scale)
            self._passes = [math.sqrt(now * first) for now, first in zip(self._passes, self._warm_up, strict=True)]
            self._refresh()

    def _refresh(self) -> None:
        """Builds a new `profile`."""
        # Without the decay, the scale and the sizes in use could drift in opposite directions, unnoticed.
        self._passes = [now + _DECAY * (first - now) for now, first in zip(self._passes, self._warm_up, strict=True)]
        scale = self._scale
        curve = [(tokens, scale * seconds) for tokens, seconds in zip(_PASS_SIZES, self._passes, strict=True)]
        self.profile = CostProfile(
            curve, scale * self._call, scale * self._read, scale * self._pair, self._slowdown, self._block
        )
        self._seconds_since_refresh = 0.0
