"""The messages between the orchestrator and its two workers.

A worker keeps each request's tokens, block table and sampling state in a numbered slot. The orchestrator sends a
request once and then only changes, in a `StateUpdate`, so a message does not grow with the context.

The drafter's tokens are not part of any message. They are a flat tensor that it makes and the orchestrator forwards
without reading it. The target's hidden states travel to a draft head in the same way. Only inline drafts, which come
from no drafter, are in a message.
"""

import math
import zlib
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import msgspec

# In `ahead` mode one pass can verify drafts from two calls: a lookahead call, and a second call after a wrong guess.
MAX_DRAFT_TENSORS = 2
MAX_DRAFTS = 32
# A pass has logits for at most this many prompt positions that are scored and inline drafts. That bounds its memory.
MAX_EXTRA_LOGITS = 256
# The sizes of the forward passes that a worker times at start-up. It stops early if they are slow.
# From 16 on they fill whole AMX tiles. The planner would never try a full tile whose cost it had overestimated.
WARM_UP_TOKENS = (1, 4, 6, 12, 16, 32, 64, 128, 256, 384)


class Grammar(msgspec.Struct, frozen=True, array_like=True):
    """A structured-output constraint."""

    text: str  # in llguidance's format
    end_ids: tuple[int, ...]  # allowed wherever the output is complete
    folder: str  # holds the target's tokenizer, since a draft head has none
    vocab_size: int
    slow: bool = False  # compiling it inside a pass would delay the other requests

    @property
    def key(self) -> int:
        return zlib.crc32(self.text.encode())


class TokenRules(msgspec.Struct, frozen=True, array_like=True):
    """A request's `allowed_token_ids` and `bad_words`."""

    vocab_size: int
    allowed: bytes  # a bit for each token id, as numpy packs them; bad words of one token are left out
    bad_words: tuple[tuple[int, ...], ...] = ()  # the others: none may be completed within the output


class SamplingParams(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """How one sequence samples its tokens. The default is greedy."""

    temperature: float = 0.0
    seed: int = 0  # unsigned, 64 bits
    choice: int = 0  # which of the request's n choices this sequence is
    position_offset: int = 0  # added to a position for its noise, by a drafter that sees a truncated prompt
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
    prompt_logprobs: int | None = None
    grammar: Grammar | None = None
    token_rules: TokenRules | None = None


class HiddenStateSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What a draft head takes from the target. For each position these are concatenated in this order."""

    aux_layers: tuple[int, ...] = ()  # the residual stream after this many layers
    kv_layers: tuple[int, ...] = ()  # the keys and then the values of each of these layers
    final: Literal["none", "last", "all"] = "none"  # the final norm's output; `last` is one vector for each row

    def __bool__(self) -> bool:
        return bool(self.aux_layers or self.kv_layers or self.final != "none")


class NewRequest(msgspec.Struct, array_like=True):
    slot: int
    tokens: list[int]
    sampling: SamplingParams = SamplingParams()
    adapter: int = 0  # its place in `WorkerInfo.adapters`, from 1; 0 is none. The drafter ignores it.


class StateUpdate(msgspec.Struct, omit_defaults=True):
    """Changes to a worker's request state. The worker applies them in the order of these fields."""

    reset: bool = False  # forget every request and every queued pass; the KV cache stays valid
    freed_slots: list[int] = []
    new_requests: list[NewRequest] = []
    # (slot, tokens) to append. Only the drafter gets these: the verifier keeps the tokens that it samples.
    new_tokens: list[tuple[int, list[int]]] = []
    new_blocks: list[tuple[int, int, int, int]] = []  # (cache group, slot, index in the block table, block id)


class Row(msgspec.Struct, array_like=True, gc=False):
    """One sequence's part of a forward pass: positions start..end, of which the last `num_drafts` are drafts."""

    slot: int
    start: int
    end: int
    num_drafts: int = 0
    draft_offset: int = 0  # into the forwarded draft tensors, concatenated


class VerifyRow(Row, array_like=True, gc=False):
    sample: bool = True  # false for a prefill chunk that does not reach the end of the prompt
    return_hidden_states: bool = False
    num_scored: int = 0  # its last positions, apart from one that samples, that score the prompt token after them
    # Other tokens to try at the positions of its drafts: (the draft's depth, an offset like `draft_offset`), by depth.
    siblings: tuple[tuple[int, int], ...] = ()


class DraftRow(Row, array_like=True, gc=False):
    """For a draft head, each position takes the target's hidden state there and the token after it."""

    max_new_drafts: int = 0  # 0 only fills the drafter's KV cache
    hidden_offset: int = 0  # into the forwarded hidden states, in positions
    hidden_row: int = 0  # among the verifier's rows that returned hidden states


class Command(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What every call to a worker carries."""

    epoch: int = 0  # of the worker whose state the call relies on
    timeout: float = math.inf  # seconds after which the worker counts as hung


class VerifyBatch(msgspec.Struct, omit_defaults=True):
    """One forward pass of the verifier."""

    rows: list[VerifyRow]
    update: StateUpdate = msgspec.field(default_factory=StateUpdate)
    # For lookahead drafts: (slot, position, token). The pass runs only if the pass before it ends each of these
    # sequences with that token at that position. Otherwise it is discarded, and only its update is applied.
    guesses: list[tuple[int, int, int]] = []
    grammars: list[Grammar] = []  # of waiting requests, to compile in the background
    inline_drafts: list[int] = []  # for `Row.draft_offset`, they follow the forwarded tensors


class VerifyCommand(Command, omit_defaults=True):
    """Queues a pass, then returns the output of the oldest queued pass. Either half may be left out."""

    submit: VerifyBatch | None = None
    collect: bool = True
    max_wait: float | None = None  # seconds; if the pass is still running after that, there is no output


class EarlyStop(msgspec.Struct, frozen=True, omit_defaults=True):
    """When the drafter stops before `max_new_drafts`. The default never stops.

    A row's survival is the probability that all its drafts so far are accepted.
    """

    min_survival: float = 0.0  # a row stops when its survival falls below this
    min_total_gain: float = 0.0  # all rows stop when their survivals above `min_survival` add up to less
    calibration: tuple[float, ...] = ()  # see `acceptance_probability`

    @property
    def enabled(self) -> bool:
        return bool(self.min_survival or self.min_total_gain)

    def rows_to_continue(self, survival: dict[int, float]) -> list[int]:
        rows = [row for row, value in survival.items() if value >= self.min_survival]
        return rows if sum(survival[row] - self.min_survival for row in rows) >= self.min_total_gain else []


class DraftCommand(Command, omit_defaults=True):
    """One round of drafting."""

    rows: list[DraftRow]
    update: StateUpdate = msgspec.field(default_factory=StateUpdate)
    target_vocab_size: int = 0
    early_stop: EarlyStop = EarlyStop()
    return_first_drafts: bool = False
    num_hidden_states: int = 0  # positions in the forwarded hidden states
    num_siblings: int = 0  # for each draft; a drafter may ignore this


def confidence_bin(confidence: float, bins: int) -> int:
    return min(int(confidence * bins), bins - 1) if confidence > 0 else 0


def acceptance_probability(confidence: float, calibration: tuple[float, ...]) -> float:
    """Looks up how often drafts of this confidence are accepted. `calibration` splits 0..1 into equal bins."""
    return calibration[confidence_bin(confidence, len(calibration))] if calibration else confidence


class TokenLogprobs(msgspec.Struct, array_like=True):
    """The sampled token first, then the most likely other tokens. Ranks start at 1."""

    ids: list[int]
    logprobs: list[float]
    ranks: list[int]


class VerifyOutput(msgspec.Struct, omit_defaults=True):
    tokens: list[list[int]]  # for each row: the accepted drafts, then the verifier's own token
    logprobs: dict[int, list[TokenLogprobs]] = {}  # by row
    prompt_logprobs: dict[int, bytes] = {}  # by row: a row of `pack_logprobs` for each position that it scored
    grammar_errors: dict[int, str] = {}  # by row: why no token can follow. That row's token is meaningless.
    forced: dict[int, list[int]] = {}  # for each row with a grammar: the tokens that it forces next
    non_finite: list[int] = []  # rows without a token, because their logits had NaN or +inf, or were all masked
    started: float = 0.0  # when the device began the pass, on the monotonic clock
    seconds: float = 0.0
    next_discarded: bool = False  # the pass submitted in the same call had a wrong guess
    compiling: list[int] = []  # the keys of submitted grammars that are not compiled yet
    sibling_rows: list[int] = []  # rows whose last accepted draft is a sibling


def guesses_hold(batch: VerifyBatch, previous_rows: list[VerifyRow], previous: VerifyOutput) -> bool:
    """Returns whether the previous pass ended as the lookahead drafts in `batch` assume."""
    last_tokens = {
        (row.slot, row.end - row.num_drafts + len(tokens) - 1, tokens[-1])
        for row, tokens in zip(previous_rows, previous.tokens, strict=True)
        if tokens
    }
    return last_tokens.issuperset(batch.guesses)


class DraftOutput(msgspec.Struct, omit_defaults=True):
    confidences: list[list[float]]  # for each row: one for each draft that was made
    width: int = 0  # row i's drafts start at i * width in the tensor
    first_drafts: list[int] = []  # of each row, if the command asked for them
    seconds: float = 0.0
    # Empty, or for each row and draft: its siblings' probabilities, given that the draft is wrong. A row of the tensor
    # then has `width / (1 + num_siblings)` places for drafts, followed by `num_siblings` for each of those.
    sibling_probabilities: list[list[list[float]]] = []


class KVCacheGroup(msgspec.Struct, frozen=True):
    """Layers of one kind, which share a block table and a pool of blocks."""

    num_blocks: int
    window: int = 0  # 0 is full attention
    recurrent: bool = False  # each block is the state of one running sequence
    num_saved_states: int = 0  # if recurrent: further states, for the prefix cache
    max_drafts: int = MAX_DRAFTS  # the most tokens of a pass that its layers can undo


class WorkerInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What a worker reports about itself."""

    name: str
    folder: str
    device: str
    vocab_size: int
    max_model_len: int
    block_size: int
    num_blocks: int  # of the first cache group, which is the largest
    cache_groups: tuple[KVCacheGroup, ...] = ()  # empty for a single group of full attention
    epoch: int = 0  # changes each time that the worker is loaded
    pid: int = 0
    weight_bytes: int = 0
    kv_bytes_per_token: int = 0
    kernels: str = ""
    pass_seconds: tuple[tuple[int, float], ...] = ()  # (tokens, seconds), timed during warm-up
    adapters: tuple[str, ...] = ()  # the names of its LoRA adapters
    sharded_bytes: tuple[int, ...] = ()  # for each rank: its part of the sharded weights
    graphs: int = 0
    takes_turns: bool = False  # its GPU runs only one process's kernels at a time, as NVIDIA's does without MPS
    torch_threads: int = 1  # more than one only pays if torch itself multiplies matrices
    hidden_state_spec: HiddenStateSpec = HiddenStateSpec()  # what a draft head takes, or what the verifier sends
    method: str = ""
    max_drafts: int = MAX_DRAFTS
    stops_early: bool = True  # false if the drafting loop is a CUDA graph, which always runs every step
    draft_block_size: int = 0  # if the drafter makes all of a row's drafts in one pass, that pass's tokens per row
    verifies_siblings: bool = False

    @property
    def groups(self) -> tuple[KVCacheGroup, ...]:
        return self.cache_groups or (KVCacheGroup(self.num_blocks),)


# A tensor that the orchestrator passes on without reading it: drafts or hidden states.
Forwarded = Any


class Verifier(Protocol):
    def describe(self) -> WorkerInfo: ...

    def verify(
        self, command: VerifyCommand, drafts: Sequence[Forwarded]
    ) -> tuple[VerifyOutput | None, Forwarded | None]:
        """Returns the collected pass's output and hidden states. After an error, the next batch must reset."""


class Drafter(Protocol):
    def describe(self) -> WorkerInfo: ...

    def draft(self, command: DraftCommand, forwarded: Sequence[Forwarded]) -> tuple[DraftOutput, Forwarded]: ...
