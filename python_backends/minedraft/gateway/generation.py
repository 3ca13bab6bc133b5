"""The base class of all generation routes. It streams from the server, and counts tokens."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from minedraft.gateway import limits
from minedraft.gateway.bodies import Body
from minedraft.gateway.errors import ApiError, to_api_error
from minedraft_client import AsyncClient, Choice, ClientError, Completion, Parameters, Prompt

Json = dict[str, Any]

# Each prompt is sent with its own copy of the parameters. With large ones, fewer prompts run at a time,
# and the first goes alone until the server has accepted it.
_SMALL_PARAMETER_BYTES = 16 << 10
_MAX_PARAMETER_BYTES_IN_FLIGHT = 4 << 20
# Prompts that are sent but have no output yet. Reading more at once keeps the server from stepping other streams.
_MAX_PROMPTS_STARTING = 8
# A chunk with more logprobs or prompt tokens than this is formatted on another thread.
_MAX_INLINE_ENTRIES = 1024
_LARGE_CHUNKS = ThreadPoolExecutor(1, "minedraft-large-chunks")
_PROMPT_PARAMETERS = (
    "add_special_tokens",
    "chat_template_kwargs",
    "max_tokens",
    "truncate_prompt_tokens",
    "truncation_side",
)


@dataclass
class Usage:
    """Token counts so far, over all prompts and choices."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0

    def add(self, chunk: Completion, previous: Completion | None) -> None:
        """`previous` is the same prompt's last chunk. All counts but the output's are running totals."""
        self.output_tokens += chunk.output_tokens
        for name in ("prompt_tokens", "cached_tokens", "draft_tokens", "accepted_tokens"):
            setattr(self, name, getattr(self, name) + getattr(chunk, name) - getattr(previous, name, 0))


class Generation:
    """One API request, sent to the server as one stream for each prompt.

    A subclass formats the output. It gets each chunk as it arrives, even if the request does not stream, so that no
    work piles up for the end. It returns stream events, which are dropped unless the request streams.
    """

    id_prefix: ClassVar[str]
    named_events: ClassVar[bool] = False  # whether each event has an `event:` line; if not, `[DONE]` ends the stream

    def __init__(self, model: str, body: Body, prompts: Sequence[Prompt], parameters: Parameters) -> None:
        self.id = self.id_prefix + (body.request_id or secrets.token_hex(12))
        self.model, self.stream, self.created = model, body.stream, int(time.time())
        self.prompts, self.usage = prompts, Usage()
        self.parameters: Parameters = {**parameters, "id": self.id}
        self.parameter_bytes = 1  # a subclass with several prompts sets it
        self._prompt_logprobs = 0  # in the response so far
        self.prompt_token_ids: dict[int, list[int]] | None = None  # if not None, filled before a prompt's first `add`

    def start(self, prompt: int, chunk: Completion) -> None:
        """Takes a prompt's first chunk, which alone describes the prompt's tokens, before `add` gets its choices."""

    def add(self, prompt: int, index: int, choice: Choice) -> Iterable[Json]:
        """Takes a choice's new output. `prompt` is the prompt's index, and `index` the choice's over all prompts."""
        raise NotImplementedError

    def finish(self) -> Iterable[Json]:
        """Called after the last `add`."""
        raise NotImplementedError

    def result(self) -> Json:
        """The unstreamed response. Called after `finish`."""
        raise NotImplementedError

    def error_events(self, error: ApiError) -> Iterable[Json]:
        """The events that end a stream which has failed."""
        return [error.openai_body()]

    def failure(self, error: ClientError) -> ApiError:
        """Translates an error from the server."""
        return to_api_error(error)

    async def events(self, client: AsyncClient) -> AsyncGenerator[list[Json], None]:
        """Generates to the end. Yields a list of stream events, possibly empty, for each chunk from the server."""
        ended: set[int] = set()
        latest: dict[int, Completion] = {}

        def add_chunk(prompt: int, chunk: Completion) -> list[Json]:
            if prompt not in latest:
                self.start(prompt, chunk)
            self.usage.add(chunk, latest.get(prompt))
            latest[prompt] = replace(chunk, prompt_token_ids=None, prompt_token_texts=None, prompt_logprobs=None)
            events: list[Json] = []
            for index, choice in enumerate(chunk.choices, prompt * len(chunk.choices)):
                if index not in ended and (choice.token_ids or choice.text or choice.finish_reason):
                    events += self.add(prompt, index, choice)
                    if choice.finish_reason:
                        ended.add(index)
            return events

        async with contextlib.aclosing(self._chunks(client)) as chunks:
            async for prompt, chunk in chunks:
                if self._count_entries(chunk) <= _MAX_INLINE_ENTRIES:
                    yield add_chunk(prompt, chunk)
                else:
                    yield await asyncio.get_running_loop().run_in_executor(_LARGE_CHUNKS, add_chunk, prompt, chunk)
        yield list(self.finish())

    def _count_entries(self, chunk: Completion) -> int:
        """Returns how many entries a chunk adds to the response. Raises if the prompts' logprobs are too many."""
        entries = len(chunk.prompt_token_ids or ()) * len(chunk.choices)
        if chunk.prompt_logprobs:
            entries *= 1 + (self.parameters.get("prompt_logprobs") or 0)
            self._prompt_logprobs += entries
            limits.check("prompt_logprobs", self._prompt_logprobs, limits.MAX_PROMPT_LOGPROBS, "entries in all")
        return entries + sum(len(position) for choice in chunk.choices for position in choice.logprobs or ())

    async def _chunks(self, client: AsyncClient) -> AsyncGenerator[tuple[int, Completion], None]:
        """Yields (prompt index, chunk) for all prompts, in order of arrival. The first error cancels the rest."""
        arrived: asyncio.Queue[tuple[int, Completion | Exception | None]] = asyncio.Queue(1)
        in_flight = asyncio.Semaphore(_MAX_PARAMETER_BYTES_IN_FLIGHT // self.parameter_bytes)
        encoding, accepted = asyncio.Lock(), asyncio.Event()
        starting = asyncio.Semaphore(_MAX_PROMPTS_STARTING)

        async def read(prompt: int) -> None:
            try:
                if prompt and self.parameter_bytes > _SMALL_PARAMETER_BYTES:
                    await accepted.wait()
                async with in_flight, contextlib.AsyncExitStack() as until_first_chunk:
                    await until_first_chunk.enter_async_context(starting)
                    async with encoding:  # one prompt for each turn of the event loop
                        await asyncio.sleep(0)
                        stream = client.stream(self.prompts[prompt], **self.parameters)
                    async with stream:
                        async for chunk in stream:
                            accepted.set()
                            if self.prompt_token_ids is not None and prompt not in self.prompt_token_ids:
                                self.prompt_token_ids[prompt] = await self._tokenize(client, self.prompts[prompt])
                            await arrived.put((prompt, chunk))
                            del chunk  # a first chunk can be large, and the next may be long in coming
                            await until_first_chunk.aclose()
            except Exception as error:
                await arrived.put((prompt, error))
            else:
                await arrived.put((prompt, None))

        readers = [asyncio.create_task(read(prompt)) for prompt in range(len(self.prompts))]
        try:
            for _ in readers:  # each reader ends with None
                while (item := await arrived.get())[1] is not None:
                    prompt, chunk = item
                    if not isinstance(chunk, Completion):
                        raise self.failure(chunk) if isinstance(chunk, ClientError) else chunk  # type: ignore[misc]
                    yield prompt, chunk
        finally:
            for reader in readers:
                reader.cancel()

    async def _tokenize(self, client: AsyncClient, prompt: Prompt) -> list[int]:
        options: Any = {name: value for name, value in self.parameters.items() if name in _PROMPT_PARAMETERS}
        return (await client.tokenize(prompt, **options)).token_ids
