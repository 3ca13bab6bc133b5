"""One request of either route: its streams from the server, as one JSON object or as events."""

import asyncio
import contextlib
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import Any, ClassVar

from minedraft.gateway.bodies import Body
from minedraft.gateway.errors import ApiError, translated
from minedraft_client import AsyncClient, Choice, ClientError, Completion, Parameters, Prompt, TokenLogprob

Json = dict[str, Any]


class Job:
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, body: Body, prompts: Sequence[Prompt], parameters: Parameters) -> None:
        self.id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self.body = body
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self.prompts = prompts
        self.parameters: Parameters = {**parameters, "id": self.id}
        self._latest: dict[int, Completion] = {}  # by prompt
        self._output_tokens = 0

    def whole_choice(self, prompt: int, index: int, choice: Choice) -> Json:
        raise NotImplementedError

    def chunk_choices(self, prompt: int, index: int, choice: Choice) -> Iterable[Json]:
        """`choice` is what is new, and is not given again once it has ended."""
        raise NotImplementedError

    def failure(self, error: ClientError) -> ApiError:
        return translated(error)

    async def whole(self, client: AsyncClient) -> Json:
        parts: defaultdict[int, list[Completion]] = defaultdict(list)
        async with contextlib.aclosing(self._chunks(client)) as chunks:
            async for prompt, chunk in chunks:
                parts[prompt].append(chunk)
        choices = [
            self.whole_choice(prompt, index, choice)
            for prompt in sorted(parts)
            for index, choice in _numbered(prompt, Completion.join(parts[prompt]))
        ]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    async def events(self, client: AsyncClient) -> AsyncGenerator[list[Json], None]:
        """A list, perhaps empty, for each chunk from the server."""
        options = self.body.stream_options
        ended: set[int] = set()
        head = {**self._head, "object": self.chunk_object}
        async with contextlib.aclosing(self._chunks(client)) as chunks:
            async for prompt, chunk in chunks:
                new = [(index, choice) for index, choice in _numbered(prompt, chunk) if index not in ended]
                ended.update(index for index, choice in new if choice.finish_reason)
                usage = {"usage": self._usage() if options.continuous_usage_stats else None}
                yield [
                    {**head, "choices": [written], **(usage if options.include_usage else {})}
                    for index, choice in new
                    for written in self.chunk_choices(prompt, index, choice)
                ]
        if options.include_usage:
            yield [{**head, "choices": [], "usage": self._usage()}]

    async def _chunks(self, client: AsyncClient) -> AsyncGenerator[tuple[int, Completion], None]:
        """Of all prompts, as they come. The first error cancels the others."""
        arrived: asyncio.Queue[tuple[int, Completion | Exception | None]] = asyncio.Queue(len(self.prompts))

        async def read(prompt: int) -> None:
            try:
                async with client.stream(self.prompts[prompt], **self.parameters) as stream:
                    async for chunk in stream:
                        await arrived.put((prompt, chunk))
            except Exception as error:
                await arrived.put((prompt, error))
            else:
                await arrived.put((prompt, None))

        readers = [asyncio.create_task(read(prompt)) for prompt in range(len(self.prompts))]
        try:
            for _ in readers:
                while (item := await arrived.get())[1] is not None:
                    prompt, chunk = item
                    if not isinstance(chunk, Completion):
                        raise self.failure(chunk) if isinstance(chunk, ClientError) else chunk  # type: ignore[misc]
                    self._latest[prompt] = chunk
                    self._output_tokens += chunk.output_tokens
                    yield prompt, chunk
        finally:
            for reader in readers:
                reader.cancel()

    def _usage(self) -> Json:
        prompt, drafted, accepted = (
            sum(getattr(chunk, name) for chunk in self._latest.values())
            for name in ("prompt_tokens", "draft_tokens", "accepted_tokens")
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._output_tokens,
            "total_tokens": prompt + self._output_tokens,
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }


def _numbered(prompt: int, completion: Completion) -> Iterable[tuple[int, Choice]]:
    return enumerate(completion.choices, prompt * len(completion.choices))


def by_rank(position: dict[int, TokenLogprob]) -> list[TokenLogprob]:
    return sorted(position.values(), key=lambda entry: entry.rank)
