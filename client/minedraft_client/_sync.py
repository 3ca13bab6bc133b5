import contextlib
import http.client
import json
import socket
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import grpc
from typing_extensions import Self, Unpack

from minedraft_client import _wire
from minedraft_client._errors import ClientError, DeadlineExceededError
from minedraft_client._types import Completion, Message, Parameters, Prompt, ServerInfo

Chunks = Generator[Completion, None, None]


class Stream:
    """Chunks of an answer. Leaving its `with` block cancels whatever is left."""

    def __init__(self, chunks: Chunks, interrupt: Callable[[], object], endpoint: _wire.Endpoint) -> None:
        self._chunks = chunks
        self._interrupt = interrupt
        self._endpoint = endpoint
        self._over = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Completion:
        if self._over:
            raise StopIteration
        try:
            chunk = next(self._chunks, None)
            if chunk is None:
                raise _wire.cut_off(self._endpoint)
        except ClientError:
            if self._over:  # cancelled from another thread
                raise StopIteration from None
            self.cancel()
            raise
        if chunk.finished:
            self._over = True
            # Read to the end: older servers are fragile when a finished stream is cancelled.
            with contextlib.suppress(ClientError):
                next(self._chunks, None)
        return chunk

    def cancel(self) -> None:
        """Stops the generation and ends the iteration. Any thread may call it."""
        if not self._over:
            self._over = True
            self._interrupt()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class Client:
    """`url` is grpc://HOST:PORT or http://HOST:PORT (grpcs and https for TLS). Threads may share a client.

    `timeout` is the seconds that a whole request may take; each call can set its own.
    """

    def __init__(
        self,
        url: str = "grpc://127.0.0.1:8001",
        *,
        timeout: float | None = None,
        headers: Mapping[str, str] | None = None,
        api_key: str | None = None,
    ) -> None:
        self._endpoint = endpoint = _wire.Endpoint.parse(url)
        self._timeout = timeout
        self._headers = _wire.headers_for(self._endpoint, headers, api_key)
        self._channel: Any = None
        if endpoint.over_grpc and endpoint.secure:
            self._channel = grpc.secure_channel(endpoint.address, grpc.ssl_channel_credentials(), _wire.CHANNEL_OPTIONS)
        elif endpoint.over_grpc:
            self._channel = grpc.insecure_channel(endpoint.address, _wire.CHANNEL_OPTIONS)

    def generate(self, prompt: Prompt, *, timeout: float | None = None, **parameters: Unpack[Parameters]) -> Completion:
        with self.stream(prompt, timeout=timeout, **parameters) as chunks:
            return Completion.join(chunks)

    def chat(
        self, messages: Sequence[Message], *, timeout: float | None = None, **parameters: Unpack[Parameters]
    ) -> Completion:
        """The next turn, through the model's chat template. Unless `max_tokens` is given, it runs to its end."""
        parameters.setdefault("max_tokens", None)
        return self.generate(messages, timeout=timeout, **parameters)

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **parameters: Unpack[Parameters]) -> Stream:
        return self._stream(_wire.inputs_for(prompt, parameters), timeout)

    def describe(
        self, chat_template_kwargs: Mapping[str, Any] | None = None, *, timeout: float | None = None
    ) -> ServerInfo:
        return _wire.server_info(next(self._stream(_wire.question("describe", chat_template_kwargs), timeout)).text)

    def check_health(self, *, timeout: float | None = None) -> None:
        """Raises `UnavailableError`, with the reason, unless the server can generate."""
        next(self._stream(_wire.question("health"), timeout))

    def _stream(self, inputs: dict[str, Any], timeout: float | None) -> Stream:
        timeout = self._timeout if timeout is None else timeout
        if self._channel is None:
            exchange = _HttpExchange(self._endpoint, timeout)
            return Stream(exchange.chunks(inputs, self._headers), exchange.interrupt, self._endpoint)
        call = _wire.grpc_call(self._channel, inputs, self._headers, timeout)
        return Stream(self._grpc_chunks(call), call.cancel, self._endpoint)

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _grpc_chunks(self, call: Any) -> Chunks:
        try:
            yield from map(_wire.grpc_chunk, call)
        except grpc.RpcError as error:
            raise _wire.grpc_error(error, self._endpoint) from None


class _HttpExchange:
    """tritonclient's HTTP client cannot call /generate_stream."""

    def __init__(self, endpoint: _wire.Endpoint, timeout: float | None) -> None:
        self._endpoint = endpoint
        kind = http.client.HTTPSConnection if endpoint.secure else http.client.HTTPConnection
        self._connection = kind(endpoint.address, timeout=timeout)
        self._timeout = timeout
        self._expired = False

    def interrupt(self) -> None:
        if (connected := self._connection.sock) is not None:
            with contextlib.suppress(OSError):
                connected.shutdown(socket.SHUT_RDWR)  # unlike close, this wakes a blocked read

    def chunks(self, inputs: dict[str, Any], headers: dict[str, str]) -> Chunks:
        timer = threading.Timer(self._timeout or 0, self._expire)
        timer.daemon = True
        if self._timeout is not None:
            timer.start()
        try:
            self._connection.request(
                "POST", self._endpoint.path, json.dumps(inputs), {"content-type": "application/json", **headers}
            )
            with self._connection.getresponse() as response:
                if response.status != 200:
                    raise _wire.http_error(response.status, response.read())
                whole_lines = (line for line in response if line.endswith(b"\n"))
                yield from filter(None, map(_wire.http_chunk, whole_lines))
        except (OSError, http.client.HTTPException) as error:
            if not self._expired and not isinstance(error, TimeoutError):
                raise _wire.unreachable(self._endpoint, error) from None
            self._expired = True
        finally:
            timer.cancel()
            self._connection.close()
        if self._expired:
            raise DeadlineExceededError

    def _expire(self) -> None:
        self._expired = True
        self.interrupt()
