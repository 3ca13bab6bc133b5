"""Sends requests to a MineDraft server or to a peer (any OpenAI-compatible server), and times them at the client."""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import aiohttp

from minedraft.bench.workload import Case, Prompt, Workload
from minedraft.errors import MineDraftError
from minedraft_client import AsyncClient

# Sends (prompt, seed), and yields the number of output tokens so far whenever a chunk arrives.
Sender = Callable[[Prompt, int], AsyncIterator[int]]

# vLLM's worker polls on a whole core for a second after its last response, which would slow the next server's run.
PEER_PAUSE_SECONDS = 1.5


@dataclass(frozen=True)
class Timing:
    """One request's timestamps, from `time.monotonic`, and its number of output tokens."""

    sent: float
    first_token: float
    last_token: float
    tokens: int


async def run_load(send: Sender, case: Case, prompts: list[Prompt], seed: int) -> list[Timing]:
    """Sends every prompt at the case's concurrency or arrival rate, and returns the timings in prompt order.

    After a peer's run it pauses, so that the peer is idle when the next run starts.
    """
    slots = asyncio.Semaphore(case.concurrency or len(prompts))
    arrivals, offset = random.Random(seed), 0.0

    async def timed_request(index: int, delay: float) -> Timing:
        await asyncio.sleep(delay)
        async with slots:
            sent, chunk_times, tokens = time.monotonic(), [], 0
            async for tokens in send(prompts[index], seed + index):  # noqa: B007
                chunk_times.append(time.monotonic())
            if not chunk_times:
                raise MineDraftError(f"{case.mode} answered with no tokens.")
            return Timing(sent, chunk_times[0], chunk_times[-1], tokens)

    requests = []
    for index in range(len(prompts)):
        requests.append(timed_request(index, offset))
        offset += arrivals.expovariate(case.request_rate) if case.request_rate else 0
    timings = list(await asyncio.gather(*requests))
    if case.peer:
        await asyncio.sleep(PEER_PAUSE_SECONDS)
    return timings


def minedraft_sender(client: AsyncClient, workload: Workload) -> Sender:
    """A sender for a MineDraft server."""

    async def send(prompt: Prompt, seed: int) -> AsyncIterator[int]:
        tokens = 0
        stream = client.stream(
            prompt.content,
            max_tokens=workload.output_tokens,
            temperature=workload.temperature,
            seed=seed,
            ignore_eos=True,
        )
        async with stream:
            async for chunk in stream:
                tokens += chunk.output_tokens
                yield tokens

    return send


async def peer_sender(session: aiohttp.ClientSession, url: str, workload: Workload) -> Sender:
    """A sender for an OpenAI-compatible server. Token counts come from the usage that the server reports."""
    base = url.rstrip("/").removesuffix("/v1") + "/v1"
    try:
        async with session.get(f"{base}/models", raise_for_status=True) as response:
            model = (await response.json())["data"][0]["id"]
    except (aiohttp.ClientError, LookupError, ValueError) as error:
        raise MineDraftError(f"The peer at {url} does not list a model at /v1/models: {error}") from None

    async def send(prompt: Prompt, seed: int) -> AsyncIterator[int]:
        chat = not isinstance(prompt.content, str)
        body = {
            "model": model,
            "messages" if chat else "prompt": prompt.content,
            "max_tokens": workload.output_tokens,
            "temperature": workload.temperature,
            "seed": seed,
            "stream": True,
            "stream_options": {"include_usage": True},
            "ignore_eos": True,
            "cache_prompt": False,  # turns off llama.cpp's prefix cache
        }
        num_tokens = None
        try:
            async with session.post(f"{base}/{'chat/' * chat}completions", json=body) as response:
                if response.status != 200:
                    raise MineDraftError(
                        f"The peer at {url} answered {response.status}: {(await response.text())[:300]}"
                    )
                async for line in response.content:
                    event = json.loads(line[5:]) if line.startswith(b"data:") and b"[DONE]" not in line[:14] else {}
                    if error := event.get("error"):  # the status was sent before the request failed
                        raise MineDraftError(f"The peer at {url} failed: {json.dumps(error)[:300]}")
                    num_tokens = (event.get("usage") or {}).get("completion_tokens", num_tokens)
                    texts = (
                        each.get("text") or each.get("delta", {}).get("content") for each in event.get("choices", ())
                    )
                    if event.get("usage") or any(texts):
                        yield num_tokens or 0
        except aiohttp.ClientError as error:
            raise MineDraftError(f"The peer at {url} failed: {error}") from None
        if num_tokens is None:
            raise MineDraftError(f"The peer at {url} reports no usage in its stream, so its tokens cannot be counted.")

    return send
