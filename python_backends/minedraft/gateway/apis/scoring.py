"""What the completion routes say about a prompt's tokens: `prompt_logprobs`, and the prompt as `echo` repeats it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import msgspec

from minedraft.gateway.apis.openai import by_rank, encoded
from minedraft.request_limits import MAX_LOGPROBS
from minedraft_client import Completion, Prompt, TokenLogprob

NumLogprobs = Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)]
Position = dict[int, TokenLogprob]  # by token id


def prompt_logprobs(chunk: Completion, num_top: int) -> msgspec.Raw:
    """Encodes the prompt's logprobs as vLLM does: null for the first token, and then a map from token id to entry."""
    entries = []
    for id_, position in zip(chunk.prompt_token_ids or (), chunk.prompt_logprobs or (), strict=True):
        described = {
            key: {"logprob": entry.logprob, "rank": entry.rank, "decoded_token": entry.decoded_token}
            for key, entry in (_top(position, id_, num_top) if position else {}).items()
        }
        entries.append(encoded(described or None))
    return encoded(entries)


def echoed_texts(chunk: Completion, given: Prompt) -> list[str]:
    """Returns a string for each prompt token. If possible, they join to the text that the client gave.

    What the tokenizer added, such as BOS, is then empty, as a skipped special token is in an answer.
    """
    texts = chunk.prompt_token_texts or []
    if not isinstance(given, str) or (start := "".join(texts).rfind(given)) < 0:
        return texts
    clipped, end = [], start + len(given)
    for text in texts:
        clipped.append(text[max(start, 0) : max(end, 0)])
        start, end = start - len(text), end - len(text)
    return clipped


def echoed_positions(chunk: Completion, texts: list[str], num_top: int) -> Iterator[tuple[int, str, Position | None]]:
    """Yields each prompt token's id, its string from `texts`, and its logprobs, which the first token lacks."""
    for id_, text, position in zip(chunk.prompt_token_ids or (), texts, chunk.prompt_logprobs or (), strict=True):
        yield id_, text, position and _top(position, id_, num_top) | {id_: replace(position[id_], decoded_token=text)}


def _top(position: Position, id_: int, num_top: int) -> Position:
    """Keeps the prompt's own token, first, and the `num_top` most likely."""
    return {id_: position[id_], **dict(by_rank(position)[:num_top])}
