"""What OpenAI's APIs share: the envelope of both completion routes, and logprobs."""

from collections.abc import Iterable
from typing import Any

import msgspec

from minedraft.gateway.generation import Generation, Json
from minedraft_client import Choice, TokenLogprob


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Envelope:
    """Wraps the choices of a completion or a chat completion in its response or its stream chunks."""

    def __init__(self, generation: Generation, options: StreamOptions, kind: str, chunk_kind: str) -> None:
        self._counts, self._options = generation.usage, options
        self._common = {"id": generation.id, "created": generation.created, "model": generation.model}
        self._kind, self._chunk_kind = kind, chunk_kind

    def response(self, choices: list[msgspec.Raw]) -> Json:
        return {**self._common, "object": self._kind, "choices": choices, "usage": self._usage()}

    def chunk(self, choice: Json) -> Json:
        chunk = {**self._common, "object": self._chunk_kind, "choices": [choice]}
        if self._options.include_usage:
            chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
        return chunk

    def last_chunks(self) -> Iterable[Json]:
        return [self.response([]) | {"object": self._chunk_kind}] if self._options.include_usage else []

    def _usage(self) -> Json:
        usage = self._counts
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": usage.accepted_tokens,
                "rejected_prediction_tokens": usage.draft_tokens - usage.accepted_tokens,
            },
        }


def encoded(value: Any) -> msgspec.Raw:
    """Encodes a part of the response now. Parts that pile up then cost neither collections nor time at the end."""
    return msgspec.Raw(msgspec.json.encode(value))


def token_name(id_: int, entry: TokenLogprob, as_id: bool) -> str:
    return f"token_id:{id_}" if as_id else entry.decoded_token


def by_rank(position: dict[int, TokenLogprob]) -> list[tuple[int, TokenLogprob]]:
    return sorted(position.items(), key=lambda item: item[1].rank)


def token_logprobs(choice: Choice, num_top: int, *, as_ids: bool = False) -> list[msgspec.Raw]:
    """The logprobs of a chunk's tokens, as chat completions and Responses have them."""

    def describe(id_: int, entry: TokenLogprob) -> Json:
        return {"token": token_name(id_, entry, as_ids), "logprob": entry.logprob, "bytes": list(entry.token_bytes)}

    logprobs = []
    for position, id_ in zip(choice.logprobs or (), choice.token_ids, strict=False):
        top = [describe(*each) for each in by_rank(position)[:num_top]]
        logprobs.append(encoded(describe(id_, position[id_]) | {"top_logprobs": top}))
    return logprobs
