"""A request in progress: its choices, the one function that commits tokens, and its outputs."""

import hashlib
import math
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from minedraft.engine.inputs.parameters import SamplingParameters
from minedraft.engine.outputs.detokenizer import Detokenizer, TextStream, Vocabulary
from minedraft.engine.outputs.prompt import PromptLogprobs
from minedraft.engine.outputs.token_text import TokenText, TokenTextStream
from minedraft.protocol import Grammar, SamplingParams, TokenLogprobs, TokenRules
from minedraft.scheduling.prediction import Prediction, PredictionCursor
from minedraft.scheduling.sequence import Sequence

_GREEDY_BELOW = 1e-5

# Called on the engine's thread, and must not block. With None, the receiver calls `Request.take_output` once, on any
# thread, unless it already has the final output. With an error, the request has failed and nothing follows.
OutputCallback = Callable[["Request", Exception | None], None]


@dataclass
class Delta:
    """What one choice has gained since the last output."""

    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    cumulative_logprob: float
    finish_reason: str | None
    stop_reason: str | int | None = None  # the stop string, or the id from `stop_token_ids`, that ended the choice
    text: str = ""
    token_texts: list[TokenText] = field(default_factory=list)  # one for each of `logprobs`


@dataclass
class RequestOutput:
    deltas: list[Delta]  # one for each choice
    final: bool
    draft_tokens: int  # since the request began
    accepted_tokens: int


@dataclass(eq=False)
class Choice:
    """One of a request's n completions."""

    request: "Request"
    sequence: Sequence
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    cumulative_logprob: float = 0.0
    last_token_time: float | None = None
    _logprobs: list[TokenLogprobs] = field(default_factory=list)  # not yet in an output
    _num_taken: int = 0  # output tokens that have been in an output
    _text_complete: bool = False

    @property
    def output_length(self) -> int:
        return len(self.sequence.tokens) - self.sequence.prompt_length

    @cached_property
    def _text(self) -> TextStream:
        request, parameters = self.request, self.request.parameters
        detokenizer = Detokenizer(request.model.vocabulary, request.prompt, parameters.skip_special_tokens)
        kind = TextStream if parameters.logprobs is None else TokenTextStream
        return kind(detokenizer, parameters.stop, parameters.include_stop_str_in_output)

    def commit(self, tokens: list[int], logprobs: list[TokenLogprobs] | None) -> int:
        """Appends tokens up to the first that ends the choice, and returns how many. Needs the request's lock."""
        request, sequence, count = self.request, self.sequence, 0
        if request.parameters.max_tokens == 0:
            self.finish_reason = "length"
            return 0
        for token in tokens:
            sequence.tokens.append(token)
            if logprobs:
                self._logprobs.append(logprobs[count])
                self.cumulative_logprob += logprobs[count].logprobs[0]
            count += 1
            # Only stop strings need the text here. All other text is made on the receiver's thread.
            stopped = request.has_stop_strings and self._decode(token, self.output_length > request.min_tokens)
            if stopped or token in request.end_ids:
                self.finish_reason = "stop"
                if stopped or token in request.parameters.stop_token_ids:
                    self.stop_reason = self._text.stop_string if stopped else token
                break
            if len(sequence.tokens) >= sequence.max_length:
                self.finish_reason = "length"
                break
        return count

    def take_delta(self) -> Delta:
        """Returns what was committed since the last call. Needs the request's lock."""
        delta = Delta([], [], self.cumulative_logprob, self.finish_reason, self.stop_reason)
        count = self.output_length - self._num_taken
        if self.request.has_stop_strings:
            self._take_text(delta)
            if self.request.parameters.logprobs is not None:  # the other tokens wait for their text
                count = len(delta.token_texts)
        start = self.sequence.prompt_length + self._num_taken
        delta.token_ids, delta.logprobs = self.sequence.tokens[start : start + count], self._logprobs[:count]
        self._num_taken += count
        del self._logprobs[:count]
        return delta

    def detokenize(self, delta: Delta) -> None:
        """Fills in the text of a delta, for a request without stop strings."""
        for token in delta.token_ids:
            self._decode(token, False)
        self._take_text(delta)

    def _decode(self, token: int, may_stop: bool) -> bool:
        """Returns whether the token completes a stop string."""
        if token in self.request.end_ids and not self.request.parameters.include_stop_str_in_output:
            self._text.skip()
            return False
        return self._text.push(token, may_stop=may_stop)

    def _take_text(self, delta: Delta) -> None:
        if self._text_complete:
            return
        self._text_complete = delta.finish_reason is not None
        if isinstance(self._text, TokenTextStream):
            delta.token_texts = self._text.take_tokens(final=self._text_complete)
            delta.text = "".join(token.text for token in delta.token_texts)
        else:
            delta.text = self._text.take(final=self._text_complete)


@dataclass(frozen=True)
class ServedModel:
    """What requests need to know about the target."""

    vocabulary: Vocabulary
    vocab_size: int
    max_model_len: int
    eos_ids: frozenset[int]
    share_prefixes: bool
    adapters: tuple[str, ...] = ()

    def end_ids(self, parameters: SamplingParameters) -> frozenset[int]:
        return frozenset(parameters.stop_token_ids) | (frozenset() if parameters.ignore_eos else self.eos_ids)


class Request:
    """The engine commits tokens to a request, and its receiver takes them out.

    An output holds everything committed until it is taken. So a slow receiver gets fewer, longer outputs, and is
    never more than one output behind.
    """

    def __init__(
        self,
        model: ServedModel,
        prompt: list[int],
        parameters: SamplingParameters,
        stream: bool,
        on_output: OutputCallback,
        grammar: Grammar | None = None,
        token_rules: TokenRules | None = None,
        prediction: Prediction | None = None,
    ) -> None:
        self.model = model
        self.prompt = prompt
        self.parameters = parameters
        self.stream = stream
        self.on_output = on_output
        self.end_ids = model.end_ids(parameters)
        self.has_stop_strings, self.min_tokens = bool(parameters.stop), parameters.min_tokens
        self.arrival_time = time.monotonic()
        self.deadline = math.inf
        self.scheduled_time: float | None = None
        self.first_token_time: float | None = None
        self.draft_tokens = self.accepted_tokens = 0
        self.done = False
        self.error: Exception | None = None
        self.lock = threading.Lock()  # between `Choice.commit` and `take_output`
        self.output_pending = False  # a call to `take_output` is due, so only the request's end is announced
        seed = secrets.randbits(64) if parameters.seed is None else parameters.seed % 2**64
        # Without prefix caching, a random salt still lets this request's choices share their prompt.
        adapter = model.adapters.index(parameters.lora_name) + 1 if parameters.lora_name else 0
        salt = _salt(parameters.cache_salt, adapter) if model.share_prefixes else secrets.token_bytes(16)
        num_top = parameters.prompt_logprobs
        self.prompt_logprobs = None if num_top is None else PromptLogprobs(prompt, num_top)
        shared, max_length = self._sampling_params(seed, grammar, token_rules), self.max_length(model.max_model_len)
        self.choices: list[Choice] = []
        for index in range(parameters.n):  # the first choice scores the prompt for all
            sampling = msgspec.structs.replace(shared, choice=index, prompt_logprobs=None if index else num_top)
            cursor = PredictionCursor(prediction, len(prompt)) if prediction else None
            sequence = Sequence(list(prompt), max_length, sampling, salt, parameters.priority, cursor, adapter)
            self.choices.append(Choice(self, sequence))

    @property
    def scoring(self) -> bool:
        """Whether its first output must still wait for prompt logprobs."""
        return self.prompt_logprobs is not None and not self.prompt_logprobs.complete

    def max_length(self, context: int) -> int:
        """Returns the length at which its sequences end. With `max_tokens` 0, one token is sampled and dropped."""
        if (max_tokens := self.parameters.max_tokens) == 0:
            return min(context, len(self.prompt)) + 1
        return min(context, len(self.prompt) + (max_tokens or context))

    def take_output(self) -> RequestOutput:
        """Returns the tokens and text committed since the last call."""
        with self.lock:
            deltas = [choice.take_delta() for choice in self.choices]
            final, self.output_pending = self.done and self.error is None, False
            output = RequestOutput(deltas, final, self.draft_tokens, self.accepted_tokens)
        if not self.has_stop_strings:
            for choice, delta in zip(self.choices, deltas, strict=True):
                choice.detokenize(delta)
        return output

    def fail(self, error: Exception) -> None:
        self.error, self.done = error, True
        self.on_output(self, error)

    def _sampling_params(self, seed: int, grammar: Grammar | None, token_rules: TokenRules | None) -> SamplingParams:
        given, model = self.parameters, self.model
        random = given.temperature >= _GREEDY_BELOW
        return SamplingParams(
            temperature=given.temperature if random else 0.0,
            seed=seed if random else 0,
            top_p=given.top_p,
            top_k=max(given.top_k, 0),
            min_p=given.min_p,
            repetition_penalty=given.repetition_penalty,
            presence_penalty=given.presence_penalty,
            frequency_penalty=given.frequency_penalty,
            logit_bias=tuple(given.logit_bias.items()),
            prompt_length=len(self.prompt),
            end_ids=tuple(self.end_ids | model.eos_ids) if given.min_tokens and not grammar else (),
            min_length=len(self.prompt) + min(given.min_tokens, model.max_model_len) if given.min_tokens else 0,
            logprobs=given.logprobs,
            grammar=grammar,
            token_rules=token_rules,
        )


def _salt(cache_salt: str | None, adapter: int) -> bytes:
    """A salt is hashed apart from blocks, so that none can equal the hash of a prefix."""
    if not (cache_salt or adapter):
        return b""
    return hashlib.blake2b(f"{adapter}:{cache_salt or ''}".encode(), digest_size=16, person=b"cache_salt").digest()
