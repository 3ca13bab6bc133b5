"""What every drafting method offers, and what those with a network have in common."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from minedraft.protocol import Batch, WorkerInfo
from minedraft.runtime.passes import PagedPass

# Drafts as [rows, width], and for each row the confidence of each draft that was made.
Drafted = tuple[Tensor, list[list[float]]]
State = tuple[Tensor, ...]  # each has a row for each sequence that is being drafted


class Method(Protocol):
    @property
    def info(self) -> WorkerInfo: ...

    def draft(self, batch: Batch, forwarded: Sequence[Tensor]) -> Drafted: ...


class Turn(NamedTuple):
    """The making of one draft for each row."""

    depth: int  # drafts made so far
    most: int  # that will be
    previous: Tensor  # each row's latest token: a draft, or at depth 0 the last committed one
    paged: PagedPass  # one token a row: at depth 0 the last that was taken in, and one further at each depth


class Step(NamedTuple):
    scores: Tensor  # float32 logits by target id
    state: State
    confidence: Tensor | None = None  # otherwise that of the pick counts


# At depth 0 the state is the output of the pass that took the committed tokens in.
Stepper = Callable[[State, Turn], Step]
