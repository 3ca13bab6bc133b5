#!/usr/bin/env python3
"""Time forward passes on every core: ours beside stock transformers in bfloat16, in turns, and our prefill."""

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from minedraft import machine
from minedraft.bench.report import table
from minedraft.checkpoints.workers import read_model
from minedraft.protocol import HiddenStateSpec
from minedraft.runtime.attention_metadata import SequenceSpan
from minedraft.runtime.device import init_device
from minedraft.runtime.loader import load_on_device
from minedraft.runtime.model_runner import ModelRunner
from minedraft.settings import DEFAULT_DRAFT_MODEL, DEFAULT_MODEL, WorkerSettings, max_batched_tokens


def seconds(run: Callable[[], object]) -> float:
    time.sleep(0.05)  # the other side's threads go to sleep
    run()
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def load(settings: WorkerSettings, *, drafting: bool = False) -> ModelRunner:
    return load_on_device(init_device(settings, drafting=drafting), read_model(settings), HiddenStateSpec())


def run_pass(model: ModelRunner, start: int, end: int, num_logits: int) -> None:
    blocks = list(range(-(-end // model.info.block_size)))
    model.run(torch.arange(start, end) + 100, [SequenceSpan(start, end, blocks, num_logits)])


def prefill_rate(model: ModelRunner, length: int, chunk: int) -> float:
    """Fills the cache with a prompt, in the passes that the scheduler would make. Returns tokens a second."""
    started = time.perf_counter()
    for start in range(0, length, chunk):
        run_pass(model, start, min(length, start + chunk), int(start + chunk >= length))
    return length / (time.perf_counter() - started)


def stock_pass_of(name: str, context: int) -> Callable[[int], None]:
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    cache = DynamicCache(config=stock.config)
    stock(torch.arange(context)[None] + 100, past_key_values=cache)

    def run(count: int) -> None:
        stock(torch.arange(count)[None] + 100 + context, past_key_values=cache)
        cache.crop(-count)

    return run


def compare(model: ModelRunner, counts: list[int], arguments: Any) -> list[list[str]]:
    name, context = model.info.name, arguments.context
    stock_pass = None if arguments.only_ours else stock_pass_of(name, context)
    run_pass(model, 0, context, 0)

    def row(count: int) -> list[str]:
        passes = [partial(run_pass, model, context, context + count, count)]
        passes += [partial(stock_pass, count)] if stock_pass else []
        times = zip(*([seconds(each) for each in passes] for _ in range(arguments.repeats)), strict=True)
        own, *theirs = map(statistics.median, times)
        compared = [f"{theirs[0] * 1e3:.1f}", f"{theirs[0] / own:.2f}"] if theirs else ["", ""]
        return [name, model.info.kernels, str(count), f"{own * 1e3:.1f}", *compared]

    return [row(count) for count in counts]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft-model", default=DEFAULT_DRAFT_MODEL, help="'' for none")
    parser.add_argument("--quantization", choices=("int8", "int4"))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16], help="in a pass of the target")
    parser.add_argument("--context", type=int, default=100, help="tokens already in the cache")
    parser.add_argument("--prefill", type=int, nargs="*", default=[700], help="the length of each prompt to time")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--only-ours", action="store_true", help="do not time transformers")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*past_key_values")  # its new name is unknown to older transformers
    torch.set_num_threads(1 if arguments.only_ours else machine.thread_count(machine.allowed_cores()))
    length = max(0, arguments.context + max(arguments.tokens), *arguments.prefill)
    quantization = {"quantization": arguments.quantization} if arguments.quantization else {}
    settings = WorkerSettings(model=arguments.model, dtype="bfloat16", max_model_len=length, **quantization)
    target = load(settings)
    rows = compare(target, arguments.tokens, arguments)
    if arguments.draft_model:
        drafter = load(WorkerSettings(model=arguments.draft_model, max_model_len=length), drafting=True)
        rows += compare(drafter, [1], arguments)
    print(table(("model", "ours runs", "tokens", "ours ms", "transformers ms", "ratio"), rows))
    for prompt in arguments.prefill:
        rate = prefill_rate(target, prompt, max_batched_tokens(settings, settings.device))
        print(f"prefill of {prompt} tokens: {rate:.0f} tokens a second")


if __name__ == "__main__":
    main()
