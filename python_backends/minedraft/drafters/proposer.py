"""The interface of a drafting method, and the interface of one step of a neural drafter."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from minedraft.protocol import DraftCommand, WorkerInfo
from minedraft.runtime.forward_context import ForwardContext

# What a drafter carries from one step to the next. Each tensor has a row for each sequence.
State = tuple[Tensor, ...]


class Proposal(NamedTuple):
    drafts: Tensor  # a new, contiguous int32 tensor, [rows, width], whose values are ready
    host_drafts: Tensor  # the same on the host
    confidences: list[list[float]]  # for each row: one for each draft that was made
    sibling_probabilities: list[list[list[float]]] = []  # as in `DraftOutput`  # noqa: RUF012


class Proposer(Protocol):
    @property
    def info(self) -> WorkerInfo: ...

    def propose(self, command: DraftCommand, forwarded: Sequence[Tensor]) -> Proposal: ...


class DraftStepInput(NamedTuple):
    """The input for making one more draft for each row."""

    depth: int  # drafts made so far
    num_steps: int  # in this round
    previous: Tensor  # each row's latest token: a draft, or at depth 0 the last input token
    # One token for each row. At depth 0 it is the first pass's last position, and it moves on by one at each depth.
    forward_context: ForwardContext


class DraftStepOutput(NamedTuple):
    scores: Tensor  # float32 logits, indexed by the target's token ids
    state: State
    confidence: Tensor | None = None  # if None, the sampled token's probability is used


# At depth 0 the state is the output of the round's first pass, which computed the committed tokens.
DraftStep = Callable[[State, DraftStepInput], DraftStepOutput]
