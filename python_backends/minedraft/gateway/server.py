"""Runs the gateway on a thread of this process."""

import asyncio
import contextlib
import gc
import socket
import threading
import time
from collections.abc import Iterator
from functools import partial

import uvicorn
from starlette.middleware.cors import CORSMiddleware

from minedraft.errors import StartupError
from minedraft.gateway.app import Gateway, build_app
from minedraft.gateway.connections import Connections, affordable_connections
from minedraft.gateway.options import HttpOptions
from minedraft.gateway.request_ids import RequestIds

_KEEP_ALIVE_SECONDS = 75  # longer than clients' idle timeouts, so that none reuses a closing connection
_BACKLOG = 4096


class _Server(uvicorn.Server):
    """A uvicorn server that leaves accepting to `Connections`. uvicorn would accept without a limit."""

    def __init__(self, config: uvicorn.Config, connections: Connections, listener: socket.socket) -> None:
        super().__init__(config)
        self._connections, self._listener = connections, listener

    async def main_loop(self) -> None:
        protocol = partial(
            self.config.http_protocol_class,  # type: ignore[call-arg]
            config=self.config,
            server_state=self.server_state,
            app_state=self.lifespan.state,
        )
        serve = partial(asyncio.get_running_loop().connect_accepted_socket, protocol, ssl=self.config.ssl)
        self._listener.setblocking(False)
        self._listener.listen(_BACKLOG)
        accepting = asyncio.create_task(self._connections.accept_forever(self._listener, serve))
        accepting.add_done_callback(lambda _: setattr(self, "should_exit", True))
        await super().main_loop()
        accepting.cancel()
        with contextlib.suppress(asyncio.CancelledError), self._listener:
            await accepting


class GatewayServer:
    """A server for the gateway, started on its own thread."""

    def __init__(self, gateway: Gateway, listener: socket.socket, grace_seconds: float, options: HttpOptions) -> None:
        limit = affordable_connections(options.max_connections, gateway.descriptors_per_request)
        connections = Connections(build_app(gateway, options.root_path), limit)
        app = CORSMiddleware(
            RequestIds(connections),
            allow_origins=options.allowed_origins,
            allow_methods=options.allowed_methods,
            allow_headers=options.allowed_headers,
            allow_credentials=options.allow_credentials,
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )
        config = uvicorn.Config(
            app,
            log_level="warning",
            loop="asyncio",  # `Connections` needs the sockets that it accepts to stay Python's
            proxy_headers=False,  # it also finds a request's connection by the client's address
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(grace_seconds),
            ssl_certfile=options.ssl_certfile,
            ssl_keyfile=options.ssl_keyfile,
            ssl_ca_certs=options.ssl_ca_certs,
            ssl_cert_reqs=options.ssl_cert_reqs,
        )
        options.check()
        config.load()
        gc.freeze()  # a large body triggers full collections, which would scan every imported module
        self._server = _Server(config, connections, listener)
        self._thread = threading.Thread(target=self._server.run, args=([],), name="minedraft-gateway", daemon=True)
        self._thread.start()

    def check(self) -> bool:
        """Returns whether the server has started. Raises if its thread has ended."""
        if not self._thread.is_alive():
            raise StartupError("The OpenAI gateway has stopped; the lines above say why.")
        return self._server.started

    def stop(self) -> None:
        """Stops the server, after giving open requests the grace period to finish."""
        self._server.should_exit = True
        self._thread.join()


@contextlib.contextmanager
def running_gateway(
    gateway: Gateway, listener: socket.socket, grace_seconds: float, options: HttpOptions | None = None
) -> Iterator[GatewayServer]:
    """Serves the gateway on `listener` for the duration of the block."""
    # asyncio sets TCP_NODELAY only on sockets that it creates. Without it, each token would wait for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = GatewayServer(gateway, listener, grace_seconds, options or HttpOptions())
    try:
        while not server.check():
            time.sleep(0.02)
        yield server
    finally:
        server.stop()
