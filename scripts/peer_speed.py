#!/usr/bin/env python3
"""Compare running servers that serve the same model, in interleaved runs of the same prompts.

The loads are 1, 4 and 16 concurrent requests, with prompts of at most 128 tokens and 64 output tokens, and `prefill`,
with prompts of about 700 tokens and one output token. Decoding is greedy. Start every server without prefix caching.
"""

import argparse
import asyncio
import sys
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import dataclass

import aiohttp
from transformers import AutoTokenizer

from minedraft.bench.load import Sender, minedraft_sender, peer_sender, run_load
from minedraft.bench.report import median_and_range, table
from minedraft.bench.workload import Case, Prompt, Workload, load_prompts
from minedraft.settings import DEFAULT_MODEL
from minedraft_client import AsyncClient


@dataclass(frozen=True)
class Load:
    concurrency: int
    prompts_per_run: int
    output_tokens: int = 64
    prompt_tokens: tuple[int, int] = (1, 128)

    def workload(self, dataset: str) -> Workload:
        return Workload(dataset, self.output_tokens, 0.0, None, *self.prompt_tokens, 0)


LOADS = {"1": Load(1, 2), "4": Load(4, 4), "16": Load(16, 16), "prefill": Load(1, 2, 1, (650, 750))}
WARM_UP = Load(4, 4, 8)


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    loads: list[str]

    @classmethod
    def parse(cls, text: str) -> "Server":
        name, _, rest = text.partition("=")
        url, _, loads = rest.partition("@")
        server = cls(name, url, loads.split(",") if loads else list(LOADS))
        if not url or not LOADS.keys() >= set(server.loads):
            raise argparse.ArgumentTypeError(f"write NAME=URL or NAME=URL@LOADS, with loads from {','.join(LOADS)}")
        return server


async def tokens_per_second(server: Server, load: Load, prompts: list[Prompt]) -> float:
    """Returns output tokens a second, or prompt tokens a second if each request has one output token."""
    workload = load.workload("")
    send: Sender
    async with AsyncExitStack() as stack:
        if server.url.startswith("grpc://"):
            send = minedraft_sender(await stack.enter_async_context(AsyncClient(server.url)), workload)
        else:
            session = await stack.enter_async_context(aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()))
            send = await peer_sender(session, server.url, workload)
        timings = await run_load(send, Case(server.name, concurrency=load.concurrency), prompts, 0)
    seconds = max(each.last_token for each in timings) - min(each.sent for each in timings)
    return sum(each.tokens for each in (prompts if load.output_tokens == 1 else timings)) / seconds


def summary(rates: list[float]) -> str:
    return median_and_range(rates, 1) if rates else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "servers",
        nargs="+",
        type=Server.parse,
        metavar="NAME=URL[@LOADS]",
        help="grpc://... is MineDraft, and http://... any OpenAI-compatible server; LOADS is such as 1,4,prefill",
    )
    parser.add_argument("--dataset", required=True, help="a file of prompts, such as Spec-Bench's question.jsonl")
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL)
    parser.add_argument("--repeats", type=int, default=5)
    flags = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(flags.tokenizer)

    def prompts_of(load: Load, runs: int) -> list[Prompt]:
        return load_prompts(load.workload(flags.dataset), tokenizer, runs * load.prompts_per_run, 1024)

    for server in flags.servers:
        asyncio.run(tokens_per_second(server, WARM_UP, prompts_of(WARM_UP, 1)))
    rates: dict[tuple[str, str], list[float]] = defaultdict(list)
    prompts = {name: prompts_of(load, flags.repeats) for name, load in LOADS.items()}
    for repeat in range(flags.repeats):
        for name, load in LOADS.items():
            # Each repeat has other prompts, and reverses the order of the servers.
            start = repeat * load.prompts_per_run
            for server in flags.servers[:: -1 if repeat % 2 else 1]:
                if name in server.loads:
                    run = tokens_per_second(server, load, prompts[name][start : start + load.prompts_per_run])
                    rates[server.name, name].append(rate := asyncio.run(run))
                    print(f"run {repeat + 1}, load {name}: {server.name} {rate:.1f}", file=sys.stderr)
    rows = [[server.name, *(summary(rates[server.name, name]) for name in LOADS)] for server in flags.servers]
    print(table(("tokens/s", *LOADS), rows))


if __name__ == "__main__":
    main()
