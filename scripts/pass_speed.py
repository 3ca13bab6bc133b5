#!/usr/bin/env python3
"""Time one forward pass of ours beside stock transformers in bfloat16, in turns, on every core."""

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from minedraft import machine
from minedraft.bench.report import table
from minedraft.checkpoints.workers import read_model
from minedraft.protocol import Needs
from minedraft.runtime.layout import Span
from minedraft.runtime.loading import load_at
from minedraft.runtime.site import find_site
from minedraft.settings import DEFAULT_DRAFT_MODEL, DEFAULT_MODEL, DtypeName, WorkerSettings


def seconds(run: Callable[[], object]) -> float:
    time.sleep(0.05)  # the other side's threads go to sleep
    run()
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


@torch.inference_mode()
def compare(name: str, dtype: DtypeName, counts: list[int], context: int, repeats: int) -> list[list[str]]:
    settings = WorkerSettings(model=name, dtype=dtype, max_model_len=context + max(counts))
    ours = load_at(find_site(settings, drafting=dtype == "int8"), read_model(settings), Needs())
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokens, blocks = torch.arange(context + max(counts)) + 100, list(range(-(-(context + max(counts)) // 16)))
    cache = DynamicCache(config=stock.config)
    stock(tokens[None, :context], past_key_values=cache)
    ours.run(tokens[:context], [Span(0, context, blocks, 0)])

    def row(count: int) -> list[str]:
        new = tokens[context : context + count]

        def stock_pass() -> None:
            stock(new[None], past_key_values=cache)
            cache.crop(-count)

        def our_pass() -> None:
            ours.run(new, [Span(context, context + count, blocks, count)])

        theirs, own = map(
            statistics.median, zip(*((seconds(stock_pass), seconds(our_pass)) for _ in range(repeats)), strict=True)
        )
        return [name, ours.info.kernels, str(count), f"{theirs * 1e3:.1f}", f"{own * 1e3:.1f}", f"{theirs / own:.2f}"]

    return [row(count) for count in counts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft-model", default=DEFAULT_DRAFT_MODEL)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16], help="in a pass of the target")
    parser.add_argument("--context", type=int, default=100, help="tokens already in the cache")
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*past_key_values")  # its new name is unknown to older transformers
    torch.set_num_threads(machine.thread_count(machine.allowed_cores()))
    rows = compare(arguments.model, "bfloat16", arguments.tokens, arguments.context, arguments.repeats)
    rows += compare(arguments.draft_model, "int8", [1], arguments.context, arguments.repeats)
    print(table(("model", "ours runs", "tokens", "transformers ms", "ours ms", "ratio"), rows))


if __name__ == "__main__":
    main()
