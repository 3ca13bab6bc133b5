"""A sequence, and how far each worker has computed it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from minedraft.protocol import Forwarded, SamplingParams
from minedraft.scheduling.prediction import PredictionCursor


@dataclass(slots=True)
class KVState:
    """One sequence in one worker's KV cache."""

    # Committed tokens whose KV is in the cache. The last token is never counted: its logits are still needed.
    num_computed: int = 0
    # Also counts positions that are not confirmed yet: the verifier's passes in flight, or the drafter's drafts.
    num_scheduled: int = 0
    block_tables: list[list[int]] = field(default_factory=list)  # one for each cache group, all of one length
    capacity: int = 0  # positions that the block tables cover
    block_hashes: list[bytes] = field(default_factory=list)  # of its full blocks, computed on demand
    num_cached_blocks: int = 0  # blocks already offered to the prefix cache
    # What the worker has been told; see `StateTracker`.
    slot: int | None = None
    sent_capacity: int = 0
    num_sent_tokens: int = 0


class Sibling(NamedTuple):
    """Another token for the position of a draft."""

    depth: int  # of that draft
    offset: int  # in the tensor, from the row's first draft
    probability: float  # by the drafter, given that the draft is wrong


@dataclass(slots=True)
class Drafts:
    """Where a sequence's draft tokens are. The orchestrator does not read those of the drafter."""

    tensor: Forwarded
    offset: int
    confidences: list[float]
    position: int  # of the first draft
    guess: int | None = None  # for lookahead drafts: the token that they assume at `position - 1`
    # Inline drafts have these in place of a tensor. Their `confidences` are survivals: each includes those before it.
    tokens: list[int] | None = None
    siblings: list[Sibling] = field(default_factory=list)  # once a pass has taken the drafts, only those in it


@dataclass(slots=True)
class HiddenStates:
    """Where the target's hidden states for a sequence's newest positions are, until the draft head gets them."""

    tensor: Forwarded
    total: int  # positions in the whole tensor
    offset: int
    row: int


@dataclass(eq=False, slots=True)
class Sequence:
    """One choice of one request."""

    tokens: list[int]  # the prompt and the committed output
    max_length: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    salt: bytes = b""  # sequences share blocks only with sequences of the same salt
    priority: int = 0  # a lower value starts earlier, and is preempted later
    prediction: PredictionCursor | None = None  # with one, the drafter never sees this sequence
    adapter: int = 0  # as in `NewRequest`
    prompt_length: int = field(init=False)
    target: KVState = field(default_factory=KVState)
    draft: KVState = field(default_factory=KVState)
    truncated: "Sequence | None" = None  # what the drafter sees in its place; see draft_truncation.py
    drafts: Drafts | None = None  # kept until the output of the pass that verifies them arrives
    num_drafts_in_flight: int = 0  # while not 0, its next position depends on how many are accepted
    forced: list[int] = field(default_factory=list)  # what its grammar forces after `tokens`
    last_forced: int = field(init=False)  # its length when that was last not empty; 0 without a grammar
    hidden_states: HiddenStates | None = None
    # Positions whose hidden states the draft head has or is about to get. Once this is behind
    # `target.num_computed` it stays behind, because old hidden states are not kept.
    num_hidden_states: int = 0
    batch: int | None = None  # 0 or 1 while it is running
    cached_tokens: int = 0  # prompt tokens found in the target's prefix cache
    num_unscored: int = field(init=False)  # the last prompt tokens, whose logprobs are still wanted
    preemptions: int = 0
    finished: bool = False

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.last_forced = self.prompt_length if self.sampling.grammar else 0
        self.num_unscored = 0 if self.sampling.prompt_logprobs is None else self.prompt_length - 1

    @property
    def num_omitted(self) -> int:
        """The prompt tokens that the drafter does not see."""
        return self.prompt_length - self.truncated.prompt_length if self.truncated else 0

    @property
    def takes_siblings(self) -> bool:
        """The verifier computes no mask and no logprobs for the token after a sibling."""
        return not (self.sampling.grammar or self.sampling.token_rules or self.sampling.logprobs is not None)

    @property
    def awaits_first_token(self) -> bool:
        return len(self.tokens) == self.prompt_length

    @property
    def decoding(self) -> bool:
        """Whether its next pass computes only its last token, which may itself still be in flight."""
        return self.target.num_scheduled >= len(self.tokens) - 1

    @property
    def in_flight(self) -> bool:
        """Whether it is in a verifier pass whose output has not been handled."""
        return self.target.num_scheduled > self.target.num_computed
