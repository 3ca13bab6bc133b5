"""Reads request bodies. The gateway validates the fields that it handles, and the server validates the rest."""

import asyncio
import codecs
import contextlib
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, TypeVar, cast

import msgspec
from fastapi import Request

from minedraft.gateway.errors import ApiError, invalid, to_api_error
from minedraft.gateway.other_fields import IGNORED, UNSUPPORTED, check_supported
from minedraft.gateway.request_ids import HEADER
from minedraft.media import media_problem
from minedraft.request_limits import MAX_JSON_VALUES, JsonCounter
from minedraft_client import ClientError, Parameters

MAX_BODY_BYTES = 16 << 20
MAX_HELD_BYTES = 256 << 20  # of all bodies that are being read or parsed

_SMALL_BYTES = 64 << 10  # a body up to this size is parsed on the event loop, and does not count as held
_MEDIUM_BYTES = 1 << 20
_READ_TIMEOUT_SECONDS = 120
# They would collide with the arguments of `AsyncClient`'s methods.
_RESERVED_NAMES = ("self", "prompt", "timeout", "with_strs", "return_prompt_tokens")
_PRIORITY_HEADER = "x-vllm-priority"

Name = Annotated[str, msgspec.Meta(max_length=256)]


class Body(msgspec.Struct, kw_only=True):
    """The fields that all routes share."""

    ignored: ClassVar[frozenset[str]] = frozenset()  # besides those that every route ignores
    max_values: ClassVar[int] = MAX_JSON_VALUES
    # The API's own names for fields of OpenAI's completion routes, for error messages.
    field_names: ClassVar[Mapping[str, str]] = {}

    model: str | None = None
    stream: bool = False
    request_id: Name | None = None


T = TypeVar("T")
BodyT = TypeVar("BodyT", bound=Body)


def convert(value: Any, kind: type[T], prefix: str = "") -> T:
    """Converts JSON to `kind`, or raises a 400 that names the bad field. `prefix` is the value's path in the body."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).replace("`", "").rpartition(" - at $")
        problem, path = (problem, path) if problem else (path, "")
        missing = re.match(r"Object missing required field (\w+)", problem)
        param = (prefix + path[:200] + (f".{missing[1]}" if missing else "")).lstrip(".")
        tag = re.match(r"Invalid (?:enum )?value '(\w+)'", problem)
        if tag and re.search(r"\b(content|output|system)\[", param) and (media := media_problem(tag[1])):
            raise invalid(param.removesuffix(".type"), media) from None
        raise invalid(param, "is missing" if missing else f"is not valid: {problem[:200]}") from None


@dataclass
class ParsedBody(Generic[BodyT]):
    body: BodyT  # the fields that the gateway handles
    parameters: Parameters  # the others, which are passed on
    num_bytes: int
    reader: "BodyReader"

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Calls `work`, whose time grows with the body's size."""
        return await self.reader.run(self.num_bytes, work, *arguments)


class BodyReader:
    """Reads bodies within a shared bound on memory, and keeps the work on large ones off the event loop."""

    def __init__(self) -> None:
        self._held_bytes = 0
        # One thread for each size, so that the event loop competes with at most two for the GIL.
        self._medium, self._large = (ThreadPoolExecutor(1, f"minedraft-{size}-bodies") for size in ("medium", "large"))

    @contextlib.asynccontextmanager
    async def read(self, request: Request, kind: type[BodyT]) -> AsyncIterator[ParsedBody[BodyT]]:
        """Yields the parsed body. An error in the block gets the API's own name for its field."""
        raw, held = bytearray(), 0

        async def receive() -> None:
            nonlocal held
            async for part in request.stream():
                raw.extend(part)
                _check_length(len(raw))
                if len(raw) > _SMALL_BYTES:
                    self._held_bytes += len(raw) - held
                    held = len(raw)
                    if self._held_bytes > MAX_HELD_BYTES:
                        raise ApiError(503, "too many large requests are being read", code="unavailable")

        _check_length(int(request.headers.get("content-length", 0)))
        try:
            try:
                await asyncio.wait_for(receive(), _READ_TIMEOUT_SECONDS)
            except asyncio.TimeoutError:
                raise ApiError(408, f"the body did not arrive within {_READ_TIMEOUT_SECONDS} s") from None
            body, parameters = await self.run(len(raw), _parse, raw, kind)
            body.request_id = convert(request.headers.get(HEADER, ""), Name, "X-Request-Id") or body.request_id
            if (priority := request.headers.get(_PRIORITY_HEADER)) is not None:
                parameters["priority"] = cast(int, priority)  # the server converts and validates it
            yield ParsedBody(body, parameters, len(raw), self)
        except ClientError as error:
            raise to_api_error(error).renamed(kind.field_names) from None
        except ApiError as error:
            raise error.renamed(kind.field_names) from None
        finally:
            self._held_bytes -= held

    async def run(self, num_bytes: int, work: Callable[..., T], *arguments: Any) -> T:
        """Calls `work`, whose time grows with `num_bytes`."""
        if num_bytes <= _SMALL_BYTES:
            return work(*arguments)
        thread = self._medium if num_bytes <= _MEDIUM_BYTES else self._large
        return await asyncio.get_running_loop().run_in_executor(thread, work, *arguments)


def _check_length(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES} bytes")


def _parse(raw: bytearray, kind: type[BodyT]) -> tuple[BodyT, Parameters]:
    """Null fields count as absent."""
    text = bytes(raw).removeprefix(codecs.BOM_UTF8)
    try:
        if len(text) > MAX_JSON_VALUES:
            _check_values(text, kind)
        given = msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not a JSON object: {error}") from None
    dropped = {*IGNORED, *UNSUPPORTED, *kind.ignored, *kind.__struct_fields__}
    given = {name: value for name, value in given.items() if value is not None}
    check_supported(given)
    rest = {name: value for name, value in given.items() if name not in dropped}
    for name in rest.keys() & _RESERVED_NAMES:
        raise invalid(name, "is not a known parameter")
    return convert(given, kind), cast(Parameters, rest)


def _check_values(text: bytes, kind: type[Body]) -> None:
    """Refuses JSON that would hold the GIL for long while it is parsed."""
    counter = JsonCounter()
    counter.feed(text)
    for count, limit, unit in (
        (counter.values, kind.max_values, "JSON values"),
        (counter.objects, 2 * MAX_JSON_VALUES, "lists, objects and strings"),
    ):
        if count > limit:
            problem = f"has {count} {unit}; the limit is {limit}"
            if field := _main_field(text, {*kind.__struct_fields__, *Parameters.__annotations__, *IGNORED}):
                raise ApiError(400, f"{field} is too large: the body {problem}", param=field)
            raise ApiError(400, f"the body {problem}")


def _main_field(text: bytes, names: Iterable[str]) -> str | None:
    """The field that is most of the body, found without building its value."""
    fields = msgspec.defstruct("Fields", [(name, msgspec.Raw, b"") for name in names])
    found = msgspec.structs.asdict(msgspec.json.decode(text, type=fields))
    return next((name for name, value in found.items() if len(value) > len(text) / 2), None)
