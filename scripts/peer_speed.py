#!/usr/bin/env python3
"""Compare running servers that serve the same model, in interleaved runs of the same prompts.

The loads are 1, 4 and 16 concurrent requests, with prompts of at most 128 tokens and 64 output tokens, and `prefill`,
with prompts of about 700 tokens and one output token. `long` runs only if it is named: one request with 4,000 prompt
tokens and 64 output tokens. Decoding is greedy. Start every server without prefix caching.
"""

import argparse
import asyncio
import sys
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import aiohttp
from transformers import AutoTokenizer

from minedraft.bench.load import Sender, Timing, minedraft_sender, peer_sender, run_load
from minedraft.bench.report import median_and_range, table
from minedraft.bench.workload import Case, Prompt, Workload, load_prompts, tokenize_prompt
from minedraft.prompt_files import read_prompts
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


DEFAULT_LOADS = {"1": Load(1, 2), "4": Load(4, 4), "16": Load(16, 16), "prefill": Load(1, 2, 1, (650, 750))}
LONG = Load(1, 1, 64, (4000, 4000))
LOADS = DEFAULT_LOADS | {"long": LONG}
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
        server = cls(name, url, loads.split(",") if loads else list(DEFAULT_LOADS))
        if not url or not LOADS.keys() >= set(server.loads):
            raise argparse.ArgumentTypeError(f"write NAME=URL or NAME=URL@LOADS, with loads from {','.join(LOADS)}")
        return server


def long_prompts(dataset: str, tokenizer: Any, count: int) -> list[Prompt]:
    """Joins all of a dataset's prompts, since few are long, and asks for summaries of evenly spaced parts."""
    texts = (record.prompt for record in read_prompts(dataset) if record.prompt)
    text = "\n\n".join(each if isinstance(each, str) else each[0]["content"] for each in texts)
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def prompt(part: list[int]) -> Prompt:
        return tokenize_prompt(f"{tokenizer.decode(part)}\n\nSummarise the text above.", tokenizer)

    length = LONG.prompt_tokens[0] - prompt([]).tokens
    if len(tokens) < length:
        sys.exit(f"{dataset} has {len(tokens)} tokens in all, and the load `long` needs {length}.")
    starts = ((len(tokens) - length) * index // count for index in range(count))
    return [prompt(tokens[start : start + length]) for start in starts]


async def send_load(server: Server, load: Load, prompts: list[Prompt]) -> list[Timing]:
    workload = load.workload("")
    case = Case(server.name, concurrency=load.concurrency, peer=not server.url.startswith("grpc://"))
    send: Sender
    async with AsyncExitStack() as stack:
        if case.peer:
            session = await stack.enter_async_context(aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()))
            send = await peer_sender(session, server.url, workload)
        else:
            send = minedraft_sender(await stack.enter_async_context(AsyncClient(server.url)), workload)
        return await run_load(send, case, prompts, 0)


def tokens_per_second(name: str, prompts: list[Prompt], timings: list[Timing]) -> dict[str, float]:
    """Returns a load's rates by column. Prefill counts prompt tokens, and the others count output tokens."""
    if LOADS[name] is LONG:
        (prompt,), (timing,) = prompts, timings
        return {
            "long prefill": prompt.tokens / (timing.first_token - timing.sent),
            "long decoding": (timing.tokens - 1) / (timing.last_token - timing.first_token),
        }
    seconds = max(each.last_token for each in timings) - min(each.sent for each in timings)
    return {name: sum(each.tokens for each in (prompts if LOADS[name].output_tokens == 1 else timings)) / seconds}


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
        if load is LONG:
            return long_prompts(flags.dataset, tokenizer, runs)
        return load_prompts(load.workload(flags.dataset), tokenizer, runs * load.prompts_per_run, 1024)

    for server in flags.servers:
        asyncio.run(send_load(server, WARM_UP, prompts_of(WARM_UP, 1)))
    rates: dict[tuple[str, str], list[float]] = defaultdict(list)
    loads = {name: load for name, load in LOADS.items() if any(name in server.loads for server in flags.servers)}
    prompts = {name: prompts_of(load, flags.repeats) for name, load in loads.items()}
    for repeat in range(flags.repeats):
        for name, load in loads.items():
            # Each repeat has other prompts, and reverses the order of the servers.
            sent = prompts[name][repeat * load.prompts_per_run :][: load.prompts_per_run]
            for server in flags.servers[:: -1 if repeat % 2 else 1]:
                if name in server.loads:
                    timings = asyncio.run(send_load(server, load, sent))
                    for column, rate in tokens_per_second(name, sent, timings).items():
                        rates[server.name, column].append(rate)
                        print(f"run {repeat + 1}, load {column}: {server.name} {rate:.1f}", file=sys.stderr)
    columns = list(dict.fromkeys(column for _, column in rates))
    rows = [[server.name, *(summary(rates[server.name, column]) for column in columns)] for server in flags.servers]
    print(table(("tokens/s", *columns), rows))


if __name__ == "__main__":
    main()
