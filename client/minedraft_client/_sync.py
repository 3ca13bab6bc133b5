"""The blocking client."""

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
from minedraft_client._types import Completion, Message, Parameters, Prompt, ServerInfo, Tokenization

Chunks = Generator[Completion, None, None]


class Stream:
    """Iterates over a completion's chunks. Leaving its `with` block cancels the request, if it is unfinished."""

    def __init__(self, chunks: Chunks, interrupt: Callable[[], object], endpoint: _wire.Endpoint) -> None:
        self._chunks = chunks
        self._interrupt = interrupt
        self._endpoint = endpoint
        self._done = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Completion:
        if self._done:
            raise StopIteration
        try:
            chunk = next(self._chunks, None)
            if chunk is None:
                raise _wire.truncated(self._endpoint)
        except ClientError:
            if self._done:  # cancelled from another thread
                raise StopIteration from None
            self.cancel()
            raise
        if chunk.finished:
            self._done = True
            # Read to the end of the stream: older Triton releases may fail if a finished stream is cancelled.
            with contextlib.suppress(ClientError):
                next(self._chunks, None)
        return chunk

    def cancel(self) -> None:
        """Stops the generation and ends the iteration. Any thread may call it."""
        if not self._done:
            self._done = True
            self._interrupt()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class Client:
    """A client of a MineDraft server. Threads may share it.

    `url` is grpc://HOST:PORT or http://HOST:PORT, or grpcs:// or https:// for TLS. `timeout` is the time limit of a
    whole request in seconds, which each call can override. `model_name` is the orchestrator's name in Triton.
    """

    def __init__(
        self,
        url: str = "grpc://127.0.0.1:8001",
        *,
        timeout: float | None = None,
        headers: Mapping[str, str] | None = None,
        api_key: str | None = None,
        model_name: str = _wire.MODEL,
    ) -> None:
        self._endpoint = endpoint = _wire.Endpoint.parse(url, model_name)
        self._timeout = timeout
        self._headers = _wire.headers_for(self._endpoint, headers, api_key)
        self._channel: Any = None
        if endpoint.over_grpc and endpoint.secure:
            self._channel = grpc.secure_channel(endpoint.address, grpc.ssl_channel_credentials(), _wire.CHANNEL_OPTIONS)
        elif endpoint.over_grpc:
            self._channel = grpc.insecure_channel(endpoint.address, _wire.CHANNEL_OPTIONS)

    def generate(self, prompt: Prompt, *, timeout: float | None = None, **parameters: Unpack[Parameters]) -> Completion:
        """Returns the whole completion of a text, a list of token ids or a list of chat messages."""
        with self.stream(prompt, timeout=timeout, **parameters) as chunks:
            return Completion.join(chunks)

    def chat(
        self, messages: Sequence[Message], *, timeout: float | None = None, **parameters: Unpack[Parameters]
    ) -> Completion:
        """Returns the assistant's next turn. Unlike in `generate`, `max_tokens` is unlimited by default."""
        parameters.setdefault("max_tokens", None)
        return self.generate(messages, timeout=timeout, **parameters)

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **parameters: Unpack[Parameters]) -> Stream:
        """Like `generate`, but returns the completion in chunks as it is generated."""
        return self._stream(_wire.inputs_for(prompt, parameters), timeout)

    def describe(
        self, chat_template_kwargs: Mapping[str, Any] | None = None, *, timeout: float | None = None
    ) -> ServerInfo:
        """Returns the served model's name and context length, and what its chat template does with these options."""
        return _wire.server_info(
            next(self._stream(_wire.control_inputs("describe", chat_template_kwargs), timeout)).text
        )

    def tokenize(
        self, prompt: Prompt, *, with_strs: bool = False, timeout: float | None = None, **parameters: Unpack[Parameters]
    ) -> Tokenization:
        """Returns the tokens that `generate` would make of this prompt. They need not fit in the context."""
        return _wire.tokenization(self._ask_tokenizer(_wire.tokenize_inputs(prompt, parameters, with_strs), timeout))

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        """Returns the text of these tokens, special ones included."""
        return str(self._ask_tokenizer(_wire.detokenize_inputs(token_ids), timeout)["text"])

    def tokenizer_info(self, *, timeout: float | None = None) -> dict[str, Any]:
        """Returns the tokenizer's class, special tokens and chat template, named as in `tokenizer_config.json`."""
        return self._ask_tokenizer(_wire.control_inputs("tokenizer_info"), timeout)

    def check_health(self, *, timeout: float | None = None) -> None:
        """Raises `UnavailableError`, with the reason, unless the server can generate."""
        next(self._stream(_wire.control_inputs("health"), timeout))

    def _ask_tokenizer(self, inputs: dict[str, Any], timeout: float | None) -> dict[str, Any]:
        return _wire.tokenizer_answer(next(self._stream(inputs, timeout)).text)

    def _stream(self, inputs: dict[str, Any], timeout: float | None) -> Stream:
        timeout = self._timeout if timeout is None else timeout
        if self._channel is None:
            request = _HttpRequest(self._endpoint, timeout)
            return Stream(request.chunks(inputs, self._headers), request.interrupt, self._endpoint)
        call = _wire.grpc_call(self._channel, self._endpoint.model, inputs, self._headers, timeout)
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


class _HttpRequest:
    """One call to /generate_stream, which tritonclient's HTTP client does not support."""

    def __init__(self, endpoint: _wire.Endpoint, timeout: float | None) -> None:
        self._endpoint = endpoint
        kind = http.client.HTTPSConnection if endpoint.secure else http.client.HTTPConnection
        self._connection = kind(endpoint.address, timeout=timeout)
        self._timeout = timeout
        self._expired = False

    def interrupt(self) -> None:
        if (sock := self._connection.sock) is not None:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)  # unlike close, this wakes a blocked read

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
