"""The size limits of one request, as listed in docs/operations.md."""

from typing import Any

import msgspec

from minedraft import request_limits
from minedraft.errors import InvalidRequestError
from minedraft.request_limits import MAX_JSON_VALUES, count_json_values

MAX_CHOICES = 128
MAX_LOGPROBS = request_limits.MAX_LOGPROBS
MAX_PROMPT_LOGPROBS = 1 << 20  # over all of a prompt's tokens and their alternatives; they go in one response
MAX_STOP_STRINGS = 256
MAX_STOP_STRING_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 4096
MAX_LOGIT_BIASES = 4096
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256
MAX_BAD_WORD_TOKENS = 8192  # in all the words, each with and without a leading space
MAX_CACHE_SALT_LENGTH = 1024
MAX_JSON_DEPTH = 64
MAX_TENSOR_STRINGS = 4096
MAX_GRAMMAR_BYTES = 256 << 10
MAX_OPTIONAL_PROPERTIES = 2000  # in a row, in one object of a schema; the time to compile grows with their square

_MIN_PROMPT_BYTES = 256 << 10
_BYTES_PER_TOKEN = 32  # a generous bound: prose has about 4
_CONTAINERS = frozenset({dict, list})


def prompt_bytes(max_model_len: int) -> int:
    """The default of `max_prompt_bytes` for a context of this length."""
    return max(_MIN_PROMPT_BYTES, _BYTES_PER_TOKEN * max_model_len)


def check(field: str, amount: int, limit: int, unit: str) -> None:
    """Raises an error that names `field` if `amount` exceeds `limit`."""
    if amount > limit:
        raise InvalidRequestError(f"{field} has {amount} {unit}; the limit is {limit}")


def parse_json(text: str | bytes, field: str) -> Any:
    """Parses the JSON in a request's `field`. Raises if it is invalid, too large or nested too deeply."""
    if len(text) > MAX_JSON_VALUES:
        check(field, count_json_values(text), MAX_JSON_VALUES, "JSON values")
    too_deep = InvalidRequestError(f"{field} is nested too deeply; the limit is {MAX_JSON_DEPTH} levels")
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InvalidRequestError(f"{field} is not valid JSON: {error!s:.200}") from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [each for each in level if type(each) in _CONTAINERS]
        if not containers:
            return value
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise too_deep
