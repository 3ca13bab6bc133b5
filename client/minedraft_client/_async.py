"""The asyncio client."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, TypeVar

import aiohttp
import grpc
from typing_extensions import Self, Unpack

from minedraft_client import _wire
from minedraft_client._errors import ClientError, DeadlineExceededError
from minedraft_client._types import Completion, Message, Parameters, Prompt, ServerInfo, Tokenization

Chunks = AsyncGenerator[Completion, None]
T = TypeVar("T")

_MAX_EVENT_BYTES = 1 << 28
_MAX_INLINE_BYTES = 64 << 10  # a larger response, such as a long prompt's logprobs, is decoded on another thread


class AsyncStream:
    """Iterates over a completion's chunks. Leaving its `async with` block, or cancelling its task, cancels it."""

    def __init__(self, chunks: Chunks, endpoint: _wire.Endpoint) -> None:
        self._chunks = chunks
        self._endpoint = endpoint
        self._done = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Completion:
        if self._done:
            raise StopAsyncIteration
        self._done = True  # stays set if the read below raises
        chunk = await anext(self._chunks, None)
        if chunk is None:
            raise _wire.truncated(self._endpoint)
        self._done = chunk.finished
        if chunk.finished:
            # Read to the end of the stream: older Triton releases may fail if a finished stream is cancelled.
            with contextlib.suppress(ClientError):
                await anext(self._chunks, None)
        return chunk

    async def cancel(self) -> None:
        """Stops the generation and ends the iteration. Call it only from the task that reads the stream."""
        self._done = True
        await self._chunks.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.cancel()


class AsyncClient:
    """The asyncio version of `Client`, with the same methods. It is bound to the event loop that first uses it."""

    def __init__(
        self,
        url: str = "grpc://127.0.0.1:8001",
        *,
        timeout: float | None = None,
        headers: Mapping[str, str] | None = None,
        api_key: str | None = None,
        model_name: str = _wire.MODEL,
    ) -> None:
        self._endpoint = _wire.Endpoint.parse(url, model_name)
        self._timeout = timeout
        self._headers = _wire.headers_for(self._endpoint, headers, api_key)
        self._connection: Any = None  # a gRPC channel or an aiohttp session
        self._decoding = asyncio.Lock()  # each thread that decodes takes the GIL from the event loop

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **parameters: Unpack[Parameters]
    ) -> Completion:
        async with self.stream(prompt, timeout=timeout, **parameters) as chunks:
            return Completion.join([chunk async for chunk in chunks])

    async def chat(
        self, messages: Sequence[Message], *, timeout: float | None = None, **parameters: Unpack[Parameters]
    ) -> Completion:
        parameters.setdefault("max_tokens", None)
        return await self.generate(messages, timeout=timeout, **parameters)

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **parameters: Unpack[Parameters]) -> AsyncStream:
        return self._stream(_wire.inputs_for(prompt, parameters), timeout)

    async def describe(
        self, chat_template_kwargs: Mapping[str, Any] | None = None, *, timeout: float | None = None
    ) -> ServerInfo:
        answer = await anext(self._stream(_wire.control_inputs("describe", chat_template_kwargs), timeout))
        return _wire.server_info(answer.text)

    async def tokenize(
        self, prompt: Prompt, *, with_strs: bool = False, timeout: float | None = None, **parameters: Unpack[Parameters]
    ) -> Tokenization:
        inputs = _wire.tokenize_inputs(prompt, parameters, with_strs)
        answer = await self._ask_tokenizer(inputs, timeout)
        return await self._decode(_wire.tokenization, answer, sum(map(len, answer["token_id_slices"])))

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        return str((await self._ask_tokenizer(_wire.detokenize_inputs(token_ids), timeout))["text"])

    async def tokenizer_info(self, *, timeout: float | None = None) -> dict[str, Any]:
        return await self._ask_tokenizer(_wire.control_inputs("tokenizer_info"), timeout)

    async def check_health(self, *, timeout: float | None = None) -> None:
        await anext(self._stream(_wire.control_inputs("health"), timeout))

    async def _ask_tokenizer(self, inputs: dict[str, Any], timeout: float | None) -> dict[str, Any]:
        return _wire.tokenizer_answer((await anext(self._stream(inputs, timeout))).text)

    def _stream(self, inputs: dict[str, Any], timeout: float | None) -> AsyncStream:
        chunks = self._grpc_chunks if self._endpoint.over_grpc else self._http_chunks
        return AsyncStream(chunks(inputs, self._timeout if timeout is None else timeout), self._endpoint)

    async def close(self) -> None:
        if self._connection is not None:
            await self._connection.close()
            self._connection = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _decode(self, decode: Callable[[Any], T], response: Any, num_bytes: int) -> T:
        if num_bytes <= _MAX_INLINE_BYTES:
            return decode(response)
        async with self._decoding:
            return await asyncio.to_thread(decode, response)

    async def _grpc_chunks(self, inputs: dict[str, Any], timeout: float | None) -> Chunks:
        endpoint = self._endpoint
        if self._connection is None and endpoint.secure:
            self._connection = grpc.aio.secure_channel(
                endpoint.address, grpc.ssl_channel_credentials(), _wire.CHANNEL_OPTIONS
            )
        elif self._connection is None:
            self._connection = grpc.aio.insecure_channel(endpoint.address, _wire.CHANNEL_OPTIONS)
        call = _wire.grpc_call(self._connection, self._endpoint.model, inputs, self._headers, timeout)
        try:
            async for response in call:
                size = sum(map(len, response.infer_response.raw_output_contents))
                yield await self._decode(_wire.grpc_chunk, response, size)
        except grpc.RpcError as error:
            raise _wire.grpc_error(error, endpoint) from None
        finally:
            call.cancel()

    async def _http_chunks(self, inputs: dict[str, Any], timeout: float | None) -> Chunks:
        endpoint = self._endpoint
        if self._connection is None:
            self._connection = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0), read_bufsize=_MAX_EVENT_BYTES
            )
        url = f"{'https' if endpoint.secure else 'http'}://{endpoint.address}{endpoint.path}"
        try:
            async with self._connection.post(
                url, json=inputs, headers=self._headers, timeout=aiohttp.ClientTimeout(timeout)
            ) as response:
                if response.status != 200:
                    raise _wire.http_error(response.status, await response.read())
                async for line in response.content:
                    if chunk := await self._decode(_wire.http_chunk, line, len(line)):
                        yield chunk
        except asyncio.TimeoutError:
            raise DeadlineExceededError from None
        except aiohttp.ClientError as error:
            raise _wire.unreachable(endpoint, error) from None
