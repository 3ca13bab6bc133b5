from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypedDict

Message = Mapping[str, Any]
Prompt = str | Sequence[int] | Sequence[Message]
"""Raw text, token ids, or chat messages."""


class Parameters(TypedDict, total=False):
    """See docs/requests.md for their meanings and defaults."""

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
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    add_special_tokens: bool
    logprobs: int | None
    chat_template_kwargs: Mapping[str, Any]
    structured_outputs: Mapping[str, Any]
    response_format: Mapping[str, Any]
    id: str


@dataclass(frozen=True)
class ServerInfo:
    """A server of an earlier release gives only these defaults."""

    model: str = "orchestrator"  # the name that it is served under
    max_model_len: int | None = None
    generation_prompt: str = ""  # what the chat template puts after a user's message
    template_takes_tools: bool = False


@dataclass(frozen=True)
class TokenLogprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True)
class Choice:
    text: str
    token_ids: list[int]
    finish_reason: str | None  # "stop" or "length", once it has ended
    logprobs: list[dict[int, TokenLogprob]] | None  # for each token, by token id


@dataclass(frozen=True)
class Completion:
    """A whole answer or, from a stream, what is new. The draft counts are totals so far."""

    choices: list[Choice]
    prompt_tokens: int
    draft_tokens: int
    accepted_tokens: int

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
        """The answer that a stream's chunks add up to."""
        parts = list(chunks)
        choices = [
            Choice(
                "".join(piece.text for piece in pieces),
                list(chain.from_iterable(piece.token_ids for piece in pieces)),
                pieces[-1].finish_reason,
                None
                if pieces[-1].logprobs is None
                else list(chain.from_iterable(piece.logprobs or () for piece in pieces)),
            )
            for pieces in zip(*(part.choices for part in parts), strict=True)
        ]
        return cls(choices, parts[-1].prompt_tokens, parts[-1].draft_tokens, parts[-1].accepted_tokens)
