"""Checks the sizes of a parsed request, before any work that grows with them. docs/operations.md lists the limits."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from minedraft.gateway.bodies import MAX_BODY_BYTES
from minedraft.gateway.errors import invalid
from minedraft.request_limits import MAX_PARAMETER_BYTES
from minedraft_client import ServerInfo

MAX_PROMPTS = 128
MAX_TOOLS = 2048
MAX_TOKEN_IDS = 1 << 21  # in one body
MAX_PROMPT_LOGPROBS = 1 << 22  # in one response, over its prompts, choices and alternatives


def check(field: str, amount: int, limit: int, unit: str) -> None:
    """Raises a 400 that names `field` if `amount` exceeds `limit`."""
    if amount > limit:
        raise invalid(field, f"has {amount} {unit}; the limit is {limit}")


def check_parameters(parameters: Mapping[str, Any]) -> int:
    """Returns the parameters' size as JSON. If it is too large, the error names the largest."""
    if (size := _json_size(parameters, MAX_PARAMETER_BYTES)) > MAX_PARAMETER_BYTES:
        name = max(parameters, key=lambda each: len(each) + len(msgspec.json.encode(parameters[each])))
        raise invalid(name[:80], f"is too large: the parameters have {size} bytes; the limit is {MAX_PARAMETER_BYTES}")
    return size


def check_prompt(field: str, prompt: str | list[Any], server: ServerInfo) -> None:
    """Checks text, token ids or messages against the server's `max_prompt_bytes`."""
    limit = server.max_prompt_bytes or MAX_BODY_BYTES
    if isinstance(prompt, str):
        size = len(prompt.encode())
    else:
        size = 4 * len(prompt) if prompt and isinstance(prompt[0], int) else _json_size(prompt, limit)
    check(field, size, limit, "bytes")


def _json_size(value: Any, limit: int) -> int:
    """The size of the JSON that the client library sends. Above `limit` it is a lower bound, found much faster."""
    size = len(msgspec.json.encode(value))
    return size if size > limit else len(json.dumps(value))
