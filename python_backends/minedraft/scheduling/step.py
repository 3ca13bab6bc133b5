"""A plan for a step, and the calls that the scheduler makes of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

from minedraft.protocol import Batch, Forwarded, Row
from minedraft.scheduling.sequence import Drafts, Progress, Sequence


class Mode(str, Enum):
    PLAIN = "plain"
    SEQUENTIAL = "sequential"
    PARALLEL = "parallel"
    AHEAD = "ahead"


# (tokens in the pass without drafts, rows with drafts, each draft's chance, best first) -> drafts to verify
Budget = Callable[[int, int, list[float]], int]


@dataclass(frozen=True)
class Plan:
    mode: Mode
    k: int = 0
    stop_below: float = 0.0  # for these three, see `Batch`
    pass_needs: float = 0.0
    calibration: tuple[float, ...] = ()
    budget: Budget | None = None
    # Drafter prefill tokens that fit beside each of the verifier's without delaying a first token.
    prefill_ratio: float = 0.0
    most_lag: float = math.inf  # tokens that the drafter may catch up on, for each that a sequence has left
    drafter_off: bool = False  # it gets no call, not even to keep its state up


@dataclass
class Call:
    batch: Batch = field(default_factory=lambda: Batch([]))
    sequences: list[Sequence] = field(default_factory=list)
    drafts: list[Drafts | None] = field(default_factory=list)  # what each row forwards
    tensors: list[Forwarded] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(len(row.tokens) + row.num_drafts for row in self.batch.rows)

    def add(
        self, sequence: Sequence, progress: Progress, end: int, picks: int, drafts: Drafts | None = None, count: int = 0
    ) -> None:
        """Adds a row that computes `sequence` up to `end`, then `count` of `drafts`."""
        start = progress.computed
        row = Row(start, sequence.tokens[start:end], progress.blocks.copy(), picks)
        if picks:
            row.sampling = sequence.sampling
            if sequence.sampling.needs_history:
                row.history = sequence.tokens[:start]
        if drafts and count:
            row.draft_offset, row.num_drafts = self._offset_of(drafts.tensor) + drafts.offset, count
        progress.in_flight = True
        self.batch.rows.append(row)
        self.sequences.append(sequence)
        self.drafts.append(drafts if count else None)

    def add_fed(self, sequence: Sequence, picks: int) -> None:
        """Adds a row that hands the drafter a sequence's pending features, each with the token after it."""
        features, progress = sequence.features, sequence.draft
        assert features is not None and all(tensor is features.tensor for tensor in self.tensors)
        self.add(sequence, progress, sequence.fed, picks)
        row = self.batch.rows[-1]
        row.tokens = sequence.tokens[row.start + 1 : sequence.fed + 1]
        if row.sampling.needs_history:
            row.history = sequence.tokens[: row.start + 1]
        row.feature_offset, row.feature_row = features.offset, features.row
        self.tensors, self.batch.feature_count, sequence.features = [features.tensor], features.total, None

    def _offset_of(self, wanted: Forwarded) -> int:
        offset = 0
        for tensor in self.tensors:
            if tensor is wanted:
                return offset
            offset += len(tensor)
        self.tensors.append(wanted)
        return offset


@dataclass
class Step:
    """Its two calls run at the same time. `mode` is the one in force, after any fallback."""

    mode: Mode
    verify: Call | None = None
    draft: Call | None = None
