"""Sends a workload to our server or to a peer, and times each request from the client's side."""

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

# (prompt, seed) -> the output tokens so far, each time that some arrive
Sender = Callable[[Prompt, int], AsyncIterator[int]]


@dataclass(frozen=True)
class Timing:
    sent: float
    first_token: float
    last_token: float
    tokens: int


async def drive(send: Sender, case: Case, prompts: list[Prompt], seed: int) -> list[Timing]:
    places = asyncio.Semaphore(case.concurrency or len(prompts))
    arrivals, offset = random.Random(seed), 0.0

    async def one(index: int, delay: float) -> Timing:
        await asyncio.sleep(delay)
        async with places:
            sent, moments, tokens = time.monotonic(), [], 0
            async for tokens in send(prompts[index], seed + index):  # noqa: B007
                moments.append(time.monotonic())
            if not moments:
                raise MineDraftError(f"{case.mode} answered with no tokens.")
            return Timing(sent, moments[0], moments[-1], tokens)

    requests = []
    for index in range(len(prompts)):
        requests.append(one(index, offset))
        offset += arrivals.expovariate(case.request_rate) if case.request_rate else 0
    return list(await asyncio.gather(*requests))


def own_sender(client: AsyncClient, workload: Workload) -> Sender:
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
    """For an OpenAI-compatible server. Tokens are counted by its own usage report."""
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
            "cache_prompt": False,  # llama.cpp's prefix cache
        }
        used = None
        try:
            async with session.post(f"{base}/{'chat/' * chat}completions", json=body) as response:
                if response.status != 200:
                    raise MineDraftError(
                        f"The peer at {url} answered {response.status}: {(await response.text())[:300]}"
                    )
                async for line in response.content:
                    event = json.loads(line[5:]) if line.startswith(b"data:") and b"[DONE]" not in line[:14] else {}
                    used = (event.get("usage") or {}).get("completion_tokens", used)
                    texts = (
                        each.get("text") or each.get("delta", {}).get("content") for each in event.get("choices", ())
                    )
                    if event.get("usage") or any(texts):
                        yield used or 0
        except aiohttp.ClientError as error:
            raise MineDraftError(f"The peer at {url} failed: {error}") from None
        if used is None:
            raise MineDraftError(f"The peer at {url} reports no usage in its stream, so its tokens cannot be counted.")

    return send
