"""The scheduler's input, a plan, and its output, the calls to the two workers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

from minedraft.protocol import MAX_DRAFT_TENSORS, DraftCommand, EarlyStop, Forwarded, VerifyBatch
from minedraft.scheduling.sequence import Drafts, Sequence


class Mode(str, Enum):
    PLAIN = "plain"
    SEQUENTIAL = "sequential"
    PARALLEL = "parallel"
    AHEAD = "ahead"


# (tokens in the pass without drafts, rows with drafts, each draft's survival in falling order) -> drafts to verify
DraftBudget = Callable[[int, int, list[float]], int]


@dataclass(frozen=True)
class Plan:
    """How to speculate in the next steps."""

    mode: Mode
    k: int = 0  # the most drafts for a sequence
    early_stop: EarlyStop = field(default_factory=EarlyStop)
    budget: DraftBudget | None = None  # None verifies every draft that fits
    # Prefill tokens that the drafter computes in the time that the verifier needs for one, on separate devices.
    prefill_ratio: float = 0.0
    max_lag: float = math.inf  # tokens that the drafter may catch up on, for each token that a sequence has left
    # Prompt tokens that a draft model may compute for each output token. A prompt that needs more is truncated for it.
    prefill_per_token: float = math.inf
    drafter_off: bool = False  # no calls at all, not even to pass hidden states to a draft head
    num_siblings: int = 0  # that the drafter offers for each draft; `budget` chooses among them
    sibling_scale: float = 1.0  # turns a sibling's probability into its chance of replacing a rejected draft


NO_DRAFTER = Plan(Mode.PLAIN, drafter_off=True)


class DraftTensors(list[Forwarded]):
    """The draft tensors that one call forwards."""

    def can_take(self, drafts: Drafts) -> bool:
        """Returns whether the call can forward `drafts`. After a change of mode they may come from many calls."""
        return len(self) < MAX_DRAFT_TENSORS or any(tensor is drafts.tensor for tensor in self)

    def offset_of(self, drafts: Drafts) -> int:
        """Returns where `drafts` start in the concatenated tensors, adding their tensor if it is new."""
        offset = drafts.offset
        for tensor in self:
            if tensor is drafts.tensor:
                return offset
            offset += len(tensor)
        self.append(drafts.tensor)
        return offset


@dataclass(eq=False)
class VerifyCall:
    """One pass of the verifier. `sequences` and `drafts` have an entry for each row."""

    batch: VerifyBatch = field(default_factory=lambda: VerifyBatch([]))
    sequences: list[Sequence] = field(default_factory=list)
    drafts: list[Drafts | None] = field(default_factory=list)
    tensors: DraftTensors = field(default_factory=DraftTensors)
    num_tokens: int = 0  # drafts and siblings included
    num_drafts: int = 0
    has_prefill: bool = False
    samples: bool = False  # whether any row does
    best_trimmed: float = 0.0  # the survival of the best draft that the budget left out
    batch_index: int = 0  # in `parallel` mode
    synchronous: bool = False  # nothing can run during this pass, so the call that submits it also collects it
    drafted_beside: bool = False  # the drafter has had its call during this pass


@dataclass(eq=False)
class DraftCall:
    """One round of the drafter. `sequences` has an entry for each row."""

    command: DraftCommand
    sequences: list[Sequence] = field(default_factory=list)
    tensors: DraftTensors = field(default_factory=DraftTensors)  # for a draft head: the hidden states

    @property
    def num_tokens(self) -> int:
        """The tokens of its first forward pass."""
        return sum(row.end - row.start for row in self.command.rows)
