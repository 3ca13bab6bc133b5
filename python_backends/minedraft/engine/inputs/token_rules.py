"""Turns a request's `allowed_token_ids` and `bad_words` into the rules that the workers apply."""

from collections.abc import Callable, Collection

import numpy as np

from minedraft.engine.inputs import limits
from minedraft.engine.inputs.parameters import SamplingParameters
from minedraft.errors import InvalidRequestError
from minedraft.protocol import TokenRules


def token_rules(
    parameters: SamplingParameters, encode: Callable[[str], list[int]], vocab_size: int, end_ids: Collection[int]
) -> TokenRules | None:
    """Returns None if the request has neither. Raises if they leave no token to start with."""
    if not (parameters.allowed_token_ids or parameters.bad_words):
        return None
    allowed = np.full(vocab_size, not parameters.allowed_token_ids)
    allowed[list(parameters.allowed_token_ids)] = True
    words = [word for word in _tokenize(parameters.bad_words, encode) if word and max(word) < vocab_size]
    allowed[[word[0] for word in words if len(word) == 1]] = False
    field = "allowed_token_ids" if parameters.allowed_token_ids else "bad_words"
    if not allowed.any():
        raise InvalidRequestError("bad_words bans every token that is allowed")
    if parameters.min_tokens and allowed.sum() == allowed[[id_ for id_ in end_ids if id_ < vocab_size]].sum():
        raise InvalidRequestError(f"min_tokens cannot be met: {field} leaves only tokens that end the output")
    return TokenRules(vocab_size, np.packbits(allowed).tobytes(), tuple(word for word in words if len(word) > 1))


def _tokenize(words: tuple[str, ...], encode: Callable[[str], list[int]]) -> list[tuple[int, ...]]:
    """A word has other tokens after a space, so both forms are banned. Stops as soon as there are too many tokens."""
    results, total = [], 0
    for word in dict.fromkeys(words):
        for text in (stripped, f" {stripped}") if (stripped := word.lstrip(" ")).strip() else (word,):
            results.append(tuple(encode(text)))
            total += len(results[-1])
        limits.check("bad_words", total, limits.MAX_BAD_WORD_TOKENS, "tokens or more")
    return list(dict.fromkeys(results))
