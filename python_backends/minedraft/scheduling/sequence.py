"""A sequence: its tokens and, for each model, a count of those computed."""

from dataclasses import dataclass, field

from minedraft.protocol import Forwarded, Sampling


@dataclass(slots=True)
class Progress:
    """One sequence in one worker's pool."""

    computed: int = 0  # committed tokens whose KV is in `blocks`; never the last token
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # of its full blocks, as far as was needed
    published: int = 0  # blocks already offered to the prefix cache
    in_flight: bool = False  # named in a call that has not returned


@dataclass(frozen=True, slots=True)
class Drafts:
    """Where a sequence's pending drafts lie. Their values stay unread."""

    tensor: Forwarded
    offset: int
    confidences: list[float]
    length: int  # of the sequence that they extend


@dataclass(frozen=True, slots=True)
class Features:
    """Where the target's features for a sequence's newest positions lie, until the next step hands them on."""

    tensor: Forwarded
    total: int  # positions in the tensor
    offset: int
    row: int


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    max_length: int
    sampling: Sampling = field(default_factory=Sampling)
    salt: bytes = b""  # sequences share blocks only with those of the same salt
    prompt_length: int = field(init=False)
    target: Progress = field(default_factory=Progress)
    draft: Progress = field(default_factory=Progress)
    drafts: Drafts | None = None
    features: Features | None = None
    # Positions whose features the drafter has, or is about to get. It cannot catch up with the target's count.
    fed: int = 0
    batch: int | None = None  # None unless running
    cached_tokens: int = 0  # of its prompt, found in the target's prefix cache
    preemptions: int = 0
    finished: bool = False

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def awaits_first_token(self) -> bool:
        return len(self.tokens) == self.prompt_length

    @property
    def decoding(self) -> bool:
        """Only its last token is left for the target to compute."""
        return self.target.computed == len(self.tokens) - 1
