"""Runs the gateway on a thread of this process."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator

import uvicorn

from minedraft.errors import StartupError
from minedraft.gateway.app import Gateway, build_app

_KEEP_ALIVE_SECONDS = 75  # above clients' own, so that none sends on a connection that is being closed
_BACKLOG = 4096


class GatewayServer:
    def __init__(self, gateway: Gateway, listener: socket.socket, grace_seconds: float) -> None:
        config = uvicorn.Config(
            build_app(gateway),
            log_level="warning",
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(grace_seconds),
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="minedraft-gateway", daemon=True
        )
        self._thread.start()

    def check(self) -> bool:
        """Whether it has started; raises if it has ended."""
        if not self._thread.is_alive():
            raise StartupError("The OpenAI gateway has stopped; the lines above say why.")
        return self._server.started

    def stop(self) -> None:
        """Open requests have the grace period."""
        self._server.should_exit = True
        self._thread.join()


@contextlib.contextmanager
def running_gateway(gateway: Gateway, listener: socket.socket, grace_seconds: float) -> Iterator[GatewayServer]:
    # asyncio does this only for sockets of its own making, and each token would wait for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = GatewayServer(gateway, listener, grace_seconds)
    try:
        while not server.check():
            time.sleep(0.02)
        yield server
    finally:
        server.stop()
