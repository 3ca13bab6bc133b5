"""The HTTP response of a job, which lasts only as long as its client."""

import asyncio
import contextlib
import json
from collections.abc import Iterable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from minedraft.gateway.errors import ApiError
from minedraft.gateway.job import Job, Json
from minedraft_client import AsyncClient

_STALLED_SECONDS = 120  # a reader that takes nothing for this long is dropped


class Answer(Response):
    """The status waits for the server's first chunk, so that a refused request is a real error, streamed or not."""

    def __init__(self, job: Job, client: AsyncClient) -> None:
        super().__init__()
        self._job, self._client = job, client

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        work = asyncio.create_task(self._stream(send) if self._job.body.stream else self._whole(send))
        watch = asyncio.create_task(disconnected())
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        except ApiError as error:
            await error.response()(scope, receive, send)
        except asyncio.TimeoutError:
            pass
        finally:
            work.cancel()
            watch.cancel()

    async def _whole(self, send: Send) -> None:
        body = json.dumps(await self._job.whole(self._client))
        await self._start(send, "application/json", ("content-length", str(len(body))))
        await _write(send, body, more=False)

    async def _stream(self, send: Send) -> None:
        async with contextlib.aclosing(self._job.events(self._client)) as batches:
            first = await anext(batches)
            await self._start(send, "text/event-stream", ("cache-control", "no-cache"), ("x-accel-buffering", "no"))
            try:
                await _write(send, _events(first))
                async for batch in batches:
                    await _write(send, _events(batch))
            except ApiError as error:
                await _write(send, _events([error.body()]))
        await _write(send, "data: [DONE]\n\n", more=False)

    async def _start(self, send: Send, content_type: str, *more: tuple[str, str]) -> None:
        pairs = (("content-type", content_type), ("x-request-id", self._job.id), *more)
        headers = [(name.encode(), value.encode()) for name, value in pairs]
        await send({"type": "http.response.start", "status": 200, "headers": headers})


def _events(events: Iterable[Json]) -> str:
    return "".join(f"data: {json.dumps(event, separators=(',', ':'))}\n\n" for event in events)


async def _write(send: Send, text: str, *, more: bool = True) -> None:
    if text:
        await asyncio.wait_for(
            send({"type": "http.response.body", "body": text.encode(), "more_body": more}), _STALLED_SECONDS
        )
