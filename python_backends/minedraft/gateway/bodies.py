"""Request bodies. The gateway reads the fields that are its own, and the server checks the rest."""

import codecs
import re
from typing import Annotated, Any, Literal, TypeVar, cast

import msgspec
from fastapi import Request

from minedraft.gateway.errors import ApiError, invalid
from minedraft_client import Parameters

MOST_BODY_BYTES = 16 << 20
MOST_PROMPTS = 128

# None of these can change an output.
_IGNORED = frozenset(
    [
        "cache_prompt",
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
    ]
)
_CLIENTS_ARGUMENTS = ("self", "prompt", "timeout")


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Function(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    parameters: dict[str, Any] | None = None


class Tool(msgspec.Struct):
    """Also the form of a `tool_choice` that names one."""

    type: Literal["function"]
    function: Function


class Body(msgspec.Struct, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)


class CompletionBody(Body, kw_only=True):
    prompt: str | list[Any]
    echo: bool = False
    suffix: Literal[""] = ""


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    modalities: list[Literal["text"]] = []


Kind = TypeVar("Kind")
BodyKind = TypeVar("BodyKind", bound=Body)


def converted(value: Any, kind: type[Kind], place: str = "") -> Kind:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).replace("`", "").partition(" - at $")
        missing = re.search(r"missing required field (\w+)", problem)
        param = (place + path + (f".{missing[1]}" if missing else "")).lstrip(".")
        raise invalid(param, "is missing" if missing else f"is not valid: {problem[:200]}") from None


async def read_body(request: Request, kind: type[BodyKind]) -> tuple[BodyKind, Parameters]:
    """The gateway's fields, and those for the server. A null is as good as absent."""
    raw = bytearray()
    async for part in request.stream():
        raw += part
        if len(raw) > MOST_BODY_BYTES:
            raise ApiError(413, f"the body is over the limit of {MOST_BODY_BYTES} bytes")
    try:
        given = msgspec.json.decode(raw.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not a JSON object: {error}") from None
    given = {name: value for name, value in given.items() if value is not None and name not in _IGNORED}
    rest = {name: value for name, value in given.items() if name not in kind.__struct_fields__}
    for name in rest.keys() & _CLIENTS_ARGUMENTS:
        raise invalid(name, "is not a known parameter")
    return converted(given, kind), cast(Parameters, rest)
