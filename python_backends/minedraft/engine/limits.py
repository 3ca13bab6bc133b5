"""The most that one request may ask for. docs/operations.md states them."""

from typing import Any

import msgspec

from minedraft.errors import InvalidRequestError

CHOICES = 128
LOGPROBS = 20
STOP_STRINGS = 256
STOP_STRING_LENGTH = 1024
STOP_TOKEN_IDS = 4096
LOGIT_BIASES = 4096
JSON_DEPTH = 64
PARAMETER_BYTES = 1 << 20
GRAMMAR_BYTES = 256 << 10

_LEAST_PROMPT_BYTES = 256 << 10
_BYTES_PER_TOKEN = 32  # prose has about 4


def prompt_bytes(max_model_len: int) -> int:
    return max(_LEAST_PROMPT_BYTES, _BYTES_PER_TOKEN * max_model_len)


def check(field: str, amount: int, most: int, unit: str) -> None:
    if amount > most:
        raise InvalidRequestError(f"{field} has {amount} {unit}; the limit is {most}")


def parse_json(text: str | bytes, field: str) -> Any:
    too_deep = InvalidRequestError(f"{field} is nested too deeply; the limit is {JSON_DEPTH} levels")
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InvalidRequestError(f"{field} is not valid JSON: {error}") from None
    level = [value]
    for _ in range(JSON_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return value
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise too_deep
