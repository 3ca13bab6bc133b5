#!/usr/bin/env python3
"""Compare the throughput of this checkout with another's, such as a release, in paired runs.

Both serve the default models with default settings, except that prefix caching is off. Each pair runs the same prompts
on both, one after the other, and the order alternates. Other arguments go to `serve`, for example: -q int4
"""

import argparse
import asyncio
import contextlib
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoTokenizer

from minedraft.bench.load import minedraft_sender, run_load
from minedraft.bench.report import table
from minedraft.bench.workload import Case, Prompt, Workload, load_prompts
from minedraft.settings import DEFAULT_MODEL
from minedraft_client import AsyncClient

ROOT = Path(__file__).resolve().parents[1]


@contextlib.contextmanager
def serving(checkout: Path, serve_flags: list[str]) -> Iterator[str]:
    """Runs a checkout's server on loopback, and yields its gRPC address."""
    flags = "serve --no-enable-prefix-caching --http-port 0 --grpc-port 0 --metrics-port 0"
    environment = {**os.environ, "PYTHONPATH": f"{checkout / 'python_backends'}:{checkout / 'client'}"}
    command = [sys.executable, "-m", "minedraft", *flags.split(), *serve_flags]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout is not None
            if (address := re.search(r"grpc://[\d.:]+\d", process.stdout.readline().decode())) is None:
                raise SystemExit(f"The server of {checkout} did not start. Run its `minedraft serve` to see why.")
            yield address[0]
        finally:
            process.terminate()


async def throughput(url: str, workload: Workload, prompts: list[Prompt]) -> float:
    async with AsyncClient(url) as client:
        timings = await run_load(minedraft_sender(client, workload), Case("auto", concurrency=len(prompts)), prompts, 0)
    seconds = max(each.last_token for each in timings) - min(each.sent for each in timings)
    return sum(each.tokens for each in timings) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("against", type=Path, help="the other checkout")
    parser.add_argument("--dataset", default="built-in", help="a file of prompts; those of up to 128 tokens are used")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--pairs", type=int, nargs="+", default=[16, 8, 5], help="for each concurrency")
    flags, serve_flags = parser.parse_known_args()
    workload, tokenizer = (
        Workload(flags.dataset, 64, 0.0, None, 0, 128, 0),
        AutoTokenizer.from_pretrained(DEFAULT_MODEL),
    )
    rows = []
    with serving(ROOT, serve_flags) as ours, serving(flags.against.resolve(), serve_flags) as theirs:
        for url in (ours, theirs):  # so that the planner has seen a request
            asyncio.run(throughput(url, workload, load_prompts(workload, tokenizer, 1, 1024)))
        for concurrency, num_pairs in zip(flags.concurrency, flags.pairs, strict=True):
            prompts, pairs = load_prompts(workload, tokenizer, concurrency * num_pairs, 1024), []
            for index in range(num_pairs):
                order = (ours, theirs) if index % 2 else (theirs, ours)
                rates = {url: asyncio.run(throughput(url, workload, prompts[index::num_pairs])) for url in order}
                pairs.append((rates[ours], rates[theirs]))
                print(f"{concurrency} requests: {rates[ours]:.1f} against {rates[theirs]:.1f}", file=sys.stderr)
            ratios = sorted(first / second for first, second in pairs)
            medians = (f"{statistics.median(values):.1f}" for values in zip(*pairs, strict=True))
            spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})"
            rows.append([str(concurrency), str(num_pairs), *medians, spread])
    print(table(("requests", "pairs", "tokens/s", f"tokens/s of {flags.against.name}", "ratio"), rows))


if __name__ == "__main__":
    main()
