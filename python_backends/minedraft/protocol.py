"""What the orchestrator and its workers say to each other.

Drafts are no part of any message. They are a flat tensor that the drafter makes and the
orchestrator forwards unread; a row finds its own at an offset into the forwarded tensors, laid
end to end. The target's features travel the other way in the same manner.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import msgspec

# Enough for drafts made ahead together with drafts made again after a wrong guess.
MAX_DRAFT_TENSORS = 2
MOST_DRAFTS = 32
# The passes that a worker times as it starts, for as long as they are quick.
WARM_UP_TOKENS = (1, 4, 6, 12, 24, 48, 96, 192, 384)


class Grammar(msgspec.Struct, frozen=True, array_like=True):
    key: int  # the request's own, for a worker's cache
    text: str  # in llguidance's form
    end_ids: tuple[int, ...]  # allowed wherever the answer is complete
    folder: str  # of the target's tokenizer, which a head lacks
    vocab_size: int


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """How one sequence picks its tokens. The default is plain greedy."""

    temperature: float = 0.0
    seed: int = 0  # unsigned, 64 bits
    choice: int = 0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    prompt_length: int = 0
    end_ids: tuple[int, ...] = ()  # banned at positions below `min_length`
    min_length: int = 0
    logprobs: int | None = None
    grammar: Grammar | None = None

    @property
    def needs_history(self) -> bool:
        return self.penalised or self.grammar is not None

    @property
    def penalised(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


class Needs(msgspec.Struct, frozen=True, kw_only=True):
    """What a drafter takes from the target. One position's features are these, end to end."""

    taps: tuple[int, ...] = ()  # the residual stream after this many layers
    kv_layers: tuple[int, ...] = ()  # for each, its keys and then its values
    final: Literal["none", "last", "all"] = "none"  # the final norm's output; `last` is one for each row of a call

    def __bool__(self) -> bool:
        return bool(self.taps or self.kv_layers or self.final != "none")


class Row(msgspec.Struct, array_like=True):
    """Compute `tokens`, then `num_drafts` forwarded drafts, from position `start`.

    For a drafter with needs, each position comes with its features and with the token after it.
    """

    start: int
    tokens: list[int]
    blocks: list[int]
    picks: int = 0  # the verifier picks tokens if this is not 0; the drafter drafts this many
    draft_offset: int = 0
    num_drafts: int = 0
    sampling: Sampling = Sampling()
    history: list[int] = []  # the tokens before `start`, only where `sampling` needs them
    keep_features: bool = False  # for the verifier
    feature_offset: int = 0  # for the drafter, in positions
    feature_row: int = 0  # among the verifier's rows that kept features

    @property
    def end(self) -> int:
        return self.start + len(self.tokens) + self.num_drafts


class Batch(msgspec.Struct):
    rows: list[Row]
    epoch: int = 0  # of the worker whose KV the rows count on
    timeout: float = math.inf  # seconds, after which the worker counts as hung
    # The rest is for the drafter.
    target_vocab_size: int = 0
    stop_below: float = 0.0  # a row stops once the chance that all its drafts pass is lower
    pass_needs: float = 0.0  # all stop once their chances, above `stop_below`, add up to less
    calibration: tuple[float, ...] = ()  # see `chance`
    report_guesses: bool = False
    feature_count: int = 0  # positions in the forwarded features

    def worth_drafting_on(self, survival: dict[int, float]) -> list[int]:
        """The rows that get another draft, given each one's chance that all its drafts so far pass."""
        hopeful = [row for row, value in survival.items() if value >= self.stop_below]
        return hopeful if sum(survival[row] - self.stop_below for row in hopeful) >= self.pass_needs else []


def confidence_bin(confidence: float, bins: int) -> int:
    return min(int(confidence * bins), bins - 1) if confidence > 0 else 0


def chance(confidence: float, calibration: tuple[float, ...]) -> float:
    """How often drafts of this confidence pass. `calibration` splits 0..1 into equal bins."""
    return calibration[confidence_bin(confidence, len(calibration))] if calibration else confidence


class TokenLogprobs(msgspec.Struct, array_like=True):
    """The picked token first, then the likeliest others. Ranks start at 1."""

    ids: list[int]
    logprobs: list[float]
    ranks: list[int]


class Verdict(msgspec.Struct):
    tokens: list[list[int]]  # for each row: the accepted drafts and the verifier's own token
    logprobs: dict[int, list[TokenLogprobs]] = {}  # by row
    dead_ends: dict[int, str] = {}  # by row: why its grammar cannot go on. Its token means nothing
    feature_counts: list[int] = []  # for each row, if any kept features: its confirmed positions
    seconds: float = 0.0


class Proposal(msgspec.Struct):
    confidences: list[list[float]]  # for each row: one for each draft made
    width: int = 0  # row i's drafts start at i * width
    guesses: list[int] = []  # each row's first draft, if the batch asked
    seconds: float = 0.0


class WorkerInfo(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    folder: str
    device: str
    vocab_size: int
    max_model_len: int
    block_size: int
    num_blocks: int
    epoch: int = 0  # new each time that the worker is loaded
    pid: int = 0
    weight_bytes: int = 0
    kv_bytes_per_token: int = 0
    kernels: str = ""
    pass_seconds: tuple[tuple[int, float], ...] = ()  # (tokens, seconds), timed during warm-up
    sharded_bytes: tuple[int, ...] = ()  # for each rank: its part of the weights that are split
    graphs: int = 0
    torch_threads: int = 1  # more cost more to wake than they save, unless torch has matrices to multiply
    needs: Needs = Needs()  # what a drafter takes, or a verifier sends
    method: str = ""
    most_drafts: int = MOST_DRAFTS
    stops_early: bool = True  # false if its loop is a graph, which runs every step
    block: int = 0  # if a drafter makes a row's drafts in one pass, the tokens of that pass


# A tensor that the orchestrator passes on unread: drafts or features.
Forwarded = Any


class Verifier(Protocol):
    def describe(self) -> WorkerInfo: ...

    def verify(self, batch: Batch, drafts: Sequence[Forwarded]) -> tuple[Verdict, Forwarded | None]: ...


class Drafter(Protocol):
    def describe(self) -> WorkerInfo: ...

    def draft(self, batch: Batch, forwarded: Sequence[Forwarded]) -> tuple[Proposal, Forwarded]: ...
