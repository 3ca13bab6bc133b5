"""The types of requests and responses."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal, TypedDict

Message = Mapping[str, Any]
Prompt = str | Sequence[int] | Sequence[Message]
"""Raw text, token ids, or chat messages."""


class Parameters(TypedDict, total=False):
    """A request's parameters. docs/requests.md gives their meanings and defaults."""

    max_tokens: int | None
    min_tokens: int
    n: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str]
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    add_special_tokens: bool
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"]
    logprobs: int | None
    prompt_logprobs: int | None
    return_prompt_tokens: bool  # the client's own: fills `Completion.prompt_token_ids` and `prompt_token_texts`
    chat_template_kwargs: Mapping[str, Any]
    structured_outputs: Mapping[str, Any]
    response_format: Mapping[str, Any]
    reasoning_tags: Sequence[str]
    prediction: str | Sequence[int] | Mapping[str, Any] | None
    priority: int
    cache_salt: str | None
    lora_name: str | None
    id: str


@dataclass(frozen=True)
class ServerInfo:
    """The result of `describe`. A server that is too old to answer it gives the defaults."""

    model: str = "orchestrator"  # the name that it is served under
    max_model_len: int | None = None
    generation_prompt: str = ""  # what the chat template puts after a user's message
    template_takes_tools: bool = False
    tool_generation_prompt: str = ""  # what the chat template puts after a tool's result
    chat_template: str = ""  # its Jinja source
    sample_call: str = ""  # how it writes a call of the function `sample`; empty if it writes none
    short_call_ids: bool = False  # whether it accepts only call ids of nine letters and digits
    special_tokens: Sequence[str] = field(default=(), hash=False)
    response_template: Mapping[str, Any] | None = field(default=None, hash=False)  # in transformers' format
    max_prompt_bytes: int | None = None
    adapters: Sequence[str] = field(default=(), hash=False)  # the values that `lora_name` takes


@dataclass(frozen=True)
class Tokenization:
    """The result of `tokenize`."""

    token_ids: list[int]
    token_strs: list[str] | None = None  # their names in the vocabulary, if they were asked for


@dataclass(frozen=True)
class TokenLogprob:
    logprob: float
    rank: int
    decoded_token: str
    token_bytes: bytes = b""  # unlike `decoded_token`, they can hold part of a character


@dataclass(frozen=True)
class Choice:
    """One of a request's `n` outputs."""

    text: str
    token_ids: list[int]
    finish_reason: str | None  # "stop" or "length", once it has ended
    logprobs: list[dict[int, TokenLogprob]] | None  # for each token, by token id
    stop_reason: str | int | None = None  # the entry of `stop` or `stop_token_ids` that ended it


@dataclass(frozen=True)
class Completion:
    """A whole response, or one chunk of a stream.

    In a chunk, the choices hold only the new output, while the draft counts are running totals. `text`, `token_ids`
    and `finish_reason` are those of the first choice.
    """

    choices: list[Choice]
    prompt_tokens: int
    draft_tokens: int
    accepted_tokens: int
    # The prompt tokens that were found in the prefix cache. It depends on earlier requests, so `==` leaves it out.
    cached_tokens: int = field(default=0, compare=False)
    # With `prompt_logprobs` or `return_prompt_tokens`, these have an entry for each prompt token. In a stream, only the
    # first chunk has them.
    prompt_token_ids: list[int] | None = None
    prompt_token_texts: list[str] | None = None  # they join to the decoded prompt, special tokens included
    prompt_logprobs: list[dict[int, TokenLogprob] | None] | None = None  # the first token has none

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason

    @property
    def output_tokens(self) -> int:
        return sum(len(choice.token_ids) for choice in self.choices)

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    @classmethod
    def join(cls, chunks: Iterable["Completion"]) -> "Completion":
        """Concatenates a stream's chunks into the whole response."""
        parts = list(chunks)
        choices = [
            Choice(
                "".join(choice.text for choice in deltas),
                list(chain.from_iterable(choice.token_ids for choice in deltas)),
                deltas[-1].finish_reason,
                None
                if deltas[-1].logprobs is None
                else list(chain.from_iterable(choice.logprobs or () for choice in deltas)),
                deltas[-1].stop_reason,
            )
            for deltas in zip(*(part.choices for part in parts), strict=True)
        ]
        return replace(
            parts[-1],
            choices=choices,
            prompt_token_ids=parts[0].prompt_token_ids,
            prompt_token_texts=parts[0].prompt_token_texts,
            prompt_logprobs=parts[0].prompt_logprobs,
        )
