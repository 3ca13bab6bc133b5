"""Accepts connections up to a limit, so that clients cannot use up the process's file descriptors."""

import asyncio
import contextlib
import itertools
import resource
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from minedraft.gateway.errors import ApiError

_SPARE_CONNECTIONS = 64  # beyond the limit, for health checks and for answering 503
_OTHER_DESCRIPTORS = 192  # for the rest of the process
_IDLE_SECONDS = 1.0  # a connection that has been idle for less may be about to send its request
_ACCEPTS_PER_TURN = 64


def affordable_connections(wanted: int, descriptors_each: int) -> int:
    """Raises the soft limit on open files as far as `wanted` connections need. Returns how many it then allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    reserve = _SPARE_CONNECTIONS + _OTHER_DESCRIPTORS
    if (needed := min(wanted * descriptors_each + reserve, hard)) > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := needed, hard))
    return min(wanted, max(soft - reserve, soft // 8) // descriptors_each)


class Connections:
    """An ASGI middleware, and the loop that accepts its connections.

    A POST beyond `limit` gets a 503. Once the spare connections are taken too, the one that has been idle longest is
    closed for each new one. While none is idle, new ones wait in the listener's backlog.
    """

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app, self._limit = app, limit
        self._num_posts = 0
        self._sockets: dict[Any, socket.socket] = {}  # by the client's host and port; closed ones are removed lazily
        self._idle_since: dict[Any, float] = {}  # longest idle first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        client, is_post = scope["client"], scope["method"] == "POST"
        if is_post and self._num_posts >= self._limit:
            error = ApiError(503, f"{self._limit} requests are open, which is the limit", code="unavailable")
            return await error.response(scope["path"], {"Connection": "close"})(scope, receive, send)
        self._idle_since.pop(client, None)
        self._num_posts += is_post
        try:
            await self._app(scope, receive, send)
        finally:
            self._num_posts -= is_post
            if client in self._sockets:
                self._idle_since[client] = time.monotonic()

    async def accept_forever(self, listener: socket.socket, serve: Callable[[socket.socket], Awaitable[Any]]) -> None:
        """Passes each new connection to `serve`, which returns once it is set up."""

        async def set_up(connection: socket.socket) -> None:
            with contextlib.suppress(OSError):  # such as a failed TLS handshake, which closes the connection
                await serve(connection)

        loop, tasks = asyncio.get_running_loop(), set()
        for count in itertools.count():
            await self._make_room()
            try:
                connection, address = await loop.sock_accept(listener)
            except OSError:  # the client has left, or something else has used up the descriptors
                await asyncio.sleep(0.02)
                continue
            self._idle_since.pop(address[:2], None)
            self._sockets[address[:2]], self._idle_since[address[:2]] = connection, time.monotonic()
            tasks.add(task := asyncio.create_task(set_up(connection)))
            task.add_done_callback(tasks.discard)
            if count % _ACCEPTS_PER_TURN == 0:  # accepting does not yield while the backlog has connections
                await asyncio.sleep(0)

    async def _make_room(self) -> None:
        while len(self._sockets) >= self._limit + _SPARE_CONNECTIONS:
            if closed := [client for client, connection in self._sockets.items() if connection.fileno() < 0]:
                for client in closed:
                    del self._sockets[client]
                    self._idle_since.pop(client, None)
                continue
            client, since = next(iter(self._idle_since.items()), (None, time.monotonic()))
            if has_idle := time.monotonic() - since > _IDLE_SECONDS:
                del self._idle_since[client]
                with contextlib.suppress(OSError):
                    self._sockets[client].shutdown(socket.SHUT_RDWR)  # its transport sees the end, and closes it
            await asyncio.sleep(0.001 if has_idle else 0.02)
