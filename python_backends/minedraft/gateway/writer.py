"""Writes a generation to an HTTP client, as one JSON object or as server-sent events."""

import asyncio
import contextlib
from collections.abc import Iterable
from urllib.parse import quote

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from minedraft.gateway.errors import ApiError
from minedraft.gateway.generation import Generation, Json
from minedraft.gateway.request_ids import HEADER
from minedraft_client import AsyncClient

_WRITE_TIMEOUT_SECONDS = 120  # a client that reads nothing for this long is disconnected
_WRITE_BYTES = 1 << 20
# JSON need not escape these, but some clients split a stream into lines at them.
_LINE_SEPARATORS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


class GenerationResponse(Response):
    """Runs a generation, and cancels it if the client disconnects.

    The status line waits for the server's first chunk, so a rejected request gets an HTTP error even if it streams.
    """

    def __init__(self, generation: Generation, client: AsyncClient) -> None:
        super().__init__()
        self._generation, self._client = generation, client

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        work = asyncio.create_task(self._send_stream(send) if self._generation.stream else self._send_full(send))
        watch = asyncio.create_task(wait_for_disconnect())
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        except ApiError as error:
            await error.response(scope["path"])(scope, receive, send)
        except asyncio.TimeoutError:  # the client has stopped reading
            pass
        finally:
            work.cancel()
            watch.cancel()

    async def _send_full(self, send: Send) -> None:
        async with contextlib.aclosing(self._generation.events(self._client)) as batches:
            async for _ in batches:
                pass
        body = msgspec.json.encode(self._generation.result())
        await self._send_headers(send, "application/json", ("content-length", str(len(body))))
        await _write(send, body, more=False)

    async def _send_stream(self, send: Send) -> None:
        async with contextlib.aclosing(self._generation.events(self._client)) as batches:
            first = await anext(batches)
            await self._send_headers(
                send, "text/event-stream; charset=utf-8", ("cache-control", "no-cache"), ("x-accel-buffering", "no")
            )
            try:
                await _write(send, self._encode(first))
                async for batch in batches:
                    await _write(send, self._encode(batch))
            except ApiError as error:
                await _write(send, self._encode(self._generation.error_events(error)))
        await _write(send, b"" if self._generation.named_events else b"data: [DONE]\n\n", more=False)

    async def _send_headers(self, send: Send, content_type: str, *extra_headers: tuple[str, str]) -> None:
        pairs = (("content-type", content_type), (HEADER, quote(self._generation.id)), *extra_headers)
        headers = [(name.encode(), value.encode()) for name, value in pairs]
        await send({"type": "http.response.start", "status": 200, "headers": headers})

    def _encode(self, events: Iterable[Json]) -> bytes:
        named = self._generation.named_events
        data = b"".join(
            b"%bdata: %b\n\n" % (f"event: {event['type']}\n".encode() if named else b"", msgspec.json.encode(event))
            for event in events
        )
        if not data.isascii():
            for separator, escape in _LINE_SEPARATORS.items():
                data = data.replace(separator, escape)
        return data


async def _write(send: Send, data: bytes, *, more: bool = True) -> None:
    """Writes in parts, so that the transport never holds or copies much."""
    for start in range(0, len(data) or not more, _WRITE_BYTES):
        end = start + _WRITE_BYTES
        message = {"type": "http.response.body", "body": data[start:end], "more_body": more or end < len(data)}
        await asyncio.wait_for(send(message), _WRITE_TIMEOUT_SECONDS)
