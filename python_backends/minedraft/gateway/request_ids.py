"""Gives every response an `X-Request-Id` header."""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minedraft.gateway.errors import is_anthropic

HEADER = "x-request-id"


class RequestIds:
    """An ASGI middleware. The id is the client's own, or else the one that the route set, or else random."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers[HEADER] = Headers(scope=scope).get(HEADER) or headers.get(HEADER) or secrets.token_hex(12)
                if is_anthropic(scope["path"]):
                    headers["request-id"] = headers[HEADER]
            await send(message)

        await self._app(scope, receive, send_with_id)
