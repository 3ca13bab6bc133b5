"""A request in progress: its choices, the one place that commits tokens, and what is sent back."""

import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from minedraft.engine.parameters import SamplingParameters
from minedraft.engine.text import Detokenizer, TextStream, Vocabulary
from minedraft.protocol import Grammar, Sampling, TokenLogprobs
from minedraft.scheduling.sequence import Sequence

_GREEDY_BELOW = 1e-5


@dataclass
class Delta:
    """What one choice has gained since the last output."""

    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    cumulative_logprob: float
    finish_reason: str | None
    text: str | None  # None until `Request.render`


@dataclass
class Output:
    deltas: list[Delta]  # one for each choice; none with an error
    final: bool
    draft_tokens: int = 0  # so far
    accepted_tokens: int = 0
    error: Exception | None = None


@dataclass(eq=False)
class Choice:
    request: "Request"
    sequence: Sequence
    text: TextStream
    finish_reason: str | None = None
    cumulative_logprob: float = 0.0
    last_token_time: float | None = None
    _logprobs: list[TokenLogprobs] = field(default_factory=list)
    _taken: int = 0  # output tokens
    _closed: bool = False  # its text is complete

    @property
    def output_length(self) -> int:
        return len(self.sequence.tokens) - self.sequence.prompt_length

    def commit(self, token: int, logprobs: TokenLogprobs | None) -> bool:
        """Appends one token. True if the choice ends with it: nothing more may be committed."""
        parameters = self.request.parameters
        self.sequence.tokens.append(token)
        if logprobs is not None:
            self._logprobs.append(logprobs)
            self.cumulative_logprob += logprobs.logprobs[0]
        # Only stop strings need the text before the next step; other text is made off the loop.
        stopped = bool(parameters.stop) and self._decode(token, may_stop=self.output_length > parameters.min_tokens)
        if stopped or token in self.request.end_ids:
            self.finish_reason = "stop"
        elif len(self.sequence.tokens) >= self.sequence.max_length:
            self.finish_reason = "length"
        return self.finish_reason is not None

    def take(self) -> Delta:
        tokens = self.sequence.tokens[self.sequence.prompt_length + self._taken :]
        self._taken += len(tokens)
        logprobs, self._logprobs = self._logprobs, []
        delta = Delta(tokens, logprobs, self.cumulative_logprob, self.finish_reason, None)
        if self.request.parameters.stop:
            delta.text = self._take_text(delta)
        return delta

    def render(self, delta: Delta) -> None:
        if delta.text is None:
            for token in delta.token_ids:
                self._decode(token, may_stop=False)
            delta.text = self._take_text(delta)

    def _decode(self, token: int, *, may_stop: bool) -> bool:
        hidden = token in self.request.end_ids and not self.request.parameters.include_stop_str_in_output
        return not hidden and self.text.push(token, may_stop=may_stop)

    def _take_text(self, delta: Delta) -> str:
        text = "" if self._closed else self.text.take(final=delta.finish_reason is not None)
        self._closed = delta.finish_reason is not None
        return text


@dataclass(frozen=True)
class ServedModel:
    """What requests need to know of the target."""

    vocabulary: Vocabulary
    vocab_size: int
    max_model_len: int
    eos_ids: frozenset[int]
    share_prefixes: bool

    def end_ids(self, parameters: SamplingParameters) -> frozenset[int]:
        return frozenset(parameters.stop_token_ids) | (frozenset() if parameters.ignore_eos else self.eos_ids)


class Request:
    """`deliver` is called on the engine's thread and must not block; the receiver calls `render`."""

    def __init__(
        self,
        model: ServedModel,
        prompt: list[int],
        parameters: SamplingParameters,
        stream: bool,
        deliver: Callable[["Request", Output], None],
        grammar: Grammar | None = None,
    ) -> None:
        self.prompt = prompt
        self.parameters = parameters
        self.stream = stream
        self.deliver = deliver
        self.end_ids = model.end_ids(parameters)
        self.grammar = grammar
        self.arrival_time = time.monotonic()
        self.deadline = math.inf
        self.scheduled_time: float | None = None
        self.first_token_time: float | None = None
        self.draft_tokens = self.accepted_tokens = 0
        self.crashes = 0  # of the verifier, in a pass that had this request
        self.done = False
        self.error: Exception | None = None
        seed = secrets.randbits(64) if parameters.seed is None else parameters.seed % 2**64
        # Without prefix caching, a salt still lets this request's choices share their prompt.
        salt = b"" if model.share_prefixes else secrets.token_bytes(16)
        max_length = min(model.max_model_len, len(prompt) + (parameters.max_tokens or model.max_model_len))
        self.choices = [
            Choice(
                self,
                Sequence(list(prompt), max_length, self._sampling(model, seed, index), salt),
                TextStream(
                    Detokenizer(model.vocabulary, prompt, parameters.skip_special_tokens),
                    parameters.stop,
                    parameters.include_stop_str_in_output,
                ),
            )
            for index in range(parameters.n)
        ]

    def send_progress(self) -> None:
        self.done = all(choice.finish_reason for choice in self.choices)
        if self.stream or self.done:
            deltas = [choice.take() for choice in self.choices]
            self.deliver(self, Output(deltas, self.done, self.draft_tokens, self.accepted_tokens))

    def send_error(self, error: Exception) -> None:
        self.done, self.error = True, error
        self.deliver(self, Output([], final=True, error=error))

    def render(self, output: Output) -> None:
        """Fills in the text. For each output in order, on one thread."""
        for choice, delta in zip(self.choices, output.deltas, strict=False):
            choice.render(delta)

    def _sampling(self, model: ServedModel, seed: int, choice: int) -> Sampling:
        given = self.parameters
        sampled = given.temperature >= _GREEDY_BELOW
        return Sampling(
            temperature=given.temperature if sampled else 0.0,
            seed=seed if sampled else 0,
            choice=choice,
            top_p=given.top_p,
            top_k=max(given.top_k, 0),
            min_p=given.min_p,
            repetition_penalty=given.repetition_penalty,
            presence_penalty=given.presence_penalty,
            frequency_penalty=given.frequency_penalty,
            logit_bias=tuple(given.logit_bias.items()),
            prompt_length=len(self.prompt),
            end_ids=tuple(self.end_ids | model.eos_ids) if given.min_tokens and not self.grammar else (),
            min_length=len(self.prompt) + min(given.min_tokens, model.max_model_len) if given.min_tokens else 0,
            logprobs=given.logprobs,
            grammar=self.grammar,
        )
