#!/usr/bin/env python3
"""Time decoding on random bfloat16 weights of about 1B parameters, against the memory's limit and transformers."""

import argparse
import ctypes
import gc
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import torch
from native_code import load_compiled
from transformers import AutoConfig, AutoModelForCausalLM

from minedraft import machine
from minedraft.bench.report import table
from minedraft.checkpoints import sizing
from minedraft.checkpoints.architecture import Architecture
from minedraft.checkpoints.workers import read_model
from minedraft.protocol import HiddenStateSpec
from minedraft.runtime.attention_metadata import SequenceSpan
from minedraft.runtime.backends.cpu import abi
from minedraft.runtime.device import DeviceContext, init_device
from minedraft.runtime.loader import load_on_device
from minedraft.settings import WorkerSettings

_SHARED = {"hidden_size": 1024, "num_hidden_layers": 16, "num_attention_heads": 16, "vocab_size": 32768}
MODELS: dict[str, dict[str, Any]] = {
    "moe": _SHARED
    | {"model_type": "qwen3_moe", "num_key_value_heads": 4, "head_dim": 128}
    | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 256},
    "gpt-oss": _SHARED
    | {"model_type": "gpt_oss", "num_key_value_heads": 2, "head_dim": 64}
    | {"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 576},
    "latent": _SHARED
    | {"model_type": "deepseek_v3", "num_key_value_heads": 16, "q_lora_rank": 384, "kv_lora_rank": 256}
    | {"first_k_dense_replace": 1, "intermediate_size": 4096, "n_routed_experts": 64, "moe_intermediate_size": 256},
    "hybrid": {"model_type": "qwen3_5_text", "hidden_size": 1536, "intermediate_size": 4608, "num_hidden_layers": 24}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "vocab_size": 131072}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "tie_word_embeddings": True},
}
_BUFFER_BYTES = 1 << 30  # far more than any cache holds
# A core reads fastest from several places at once, with prefetching. How many depends on the CPU.
_READ_LOOP = """
long read_streams(const char *data, long bytes, long streams) {
    const long length = bytes / streams / 64 * 64 - 4160;  // an odd number of lines, so that streams use different sets
    long sum = 0;
    for (long i = 0; i < length; i += 64)
        for (long s = 0; s < streams; s++) {
            __builtin_prefetch(data + s * length + i + 2048, 0, 2);
            sum += data[s * length + i];
        }
    return sum;
}
"""

Step = Callable[[torch.Tensor, int], torch.Tensor]  # (new tokens, the first one's position) -> the last one's logits


def seconds(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def memory_reader(threads: int) -> Callable[[], float]:
    """Returns a function that reads a large buffer with a plain C loop on each thread, and gives the bytes a second."""
    read = load_compiled(_READ_LOOP, "c", "-O2", "-march=native").read_streams
    read.argtypes = ctypes.c_void_p, ctypes.c_long, ctypes.c_long
    buffer = mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE)
    buffer.madvise(mmap.MADV_HUGEPAGE)  # as the weights have
    parts, pool = torch.frombuffer(buffer, dtype=torch.uint8).fill_(1).chunk(threads), ThreadPoolExecutor(threads)

    def read_all(streams: int) -> None:
        list(pool.map(lambda part: read(part.data_ptr(), len(part), streams), parts))

    return lambda: _BUFFER_BYTES / min(seconds(partial(read_all, streams)) for streams in (1, 2, 4, 8) * 2)


def count_weights(config: Any) -> tuple[int, int]:
    """The model's parameters, and those that one token reads."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    read = 0 if config.tie_word_embeddings else -model.get_input_embeddings().weight.numel()
    for name, weight in model.named_parameters():
        read += weight[: config.num_experts_per_tok].numel() if ".experts." in name else weight.numel()
    return model.num_parameters(), read


def bytes_per_token(context: DeviceContext, architecture: Architecture, weights: int, length: int) -> float:
    """The weights as our kernels store them, the cache of `length` tokens, and each state read and written."""
    library = context.backend.cpu_library
    weight_bytes = 1.5 if library and abi.has_slabs(library.functions) else 2
    cached = sum(layer.width * min(length, layer.window or length) for layer in architecture.layers)
    states = sum(layer.recurrent.state_bytes(2) for layer in architecture.layers if layer.recurrent)
    return weights * weight_bytes + cached * sizing.DTYPE_BYTES["bfloat16"] + 2 * states


def decode(step: Step, prompt: int, count: int) -> float:
    """The median seconds for a token. The tokens are all different, so that the experts vary as they would in text."""
    step(torch.arange(prompt) + 10, 0)
    return statistics.median(
        seconds(lambda: step(torch.tensor([10 + position]), position).argmax())  # noqa: B023
        for position in range(prompt, prompt + count)
    )


def our_step(context: DeviceContext) -> Step:
    model = load_on_device(context, read_model(context.settings), HiddenStateSpec())
    blocks = list(range(-(-model.info.max_model_len // model.info.block_size)))
    return lambda tokens, start: model.run(tokens, [SequenceSpan(start, start + len(tokens), blocks, 1)]).logits


def stock_step(folder: Path) -> Step:
    model, cache = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16), None

    def step(tokens: torch.Tensor, _start: int) -> torch.Tensor:
        nonlocal cache
        output = model(tokens[None], past_key_values=cache, use_cache=True, logits_to_keep=1)
        cache, logits = output.past_key_values, output.logits
        return torch.as_tensor(logits)

    return step


def measure(name: str, folder: Path, arguments: Any) -> list[str]:
    config, threads = AutoConfig.for_model(**MODELS[name]), machine.thread_count(machine.allowed_cores())
    if not (folder / "model.safetensors").exists():
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    prompt, count = arguments.context, arguments.tokens
    settings = WorkerSettings(model=str(folder), dtype="bfloat16", max_model_len=prompt + count, max_num_seqs=1)
    torch.set_num_threads(1)  # as in a worker, whose kernels have their own threads
    context, (total, read) = init_device(settings, drafting=False), count_weights(config)
    size = bytes_per_token(context, read_model(settings).architecture, read, prompt + count // 2)
    step, bandwidth = our_step(context), memory_reader(threads)
    before, ours = bandwidth(), decode(step, prompt, count)
    rate = max(before, bandwidth())
    row = [name, f"{total / 1e9:.2f}", f"{size / 1e6:.0f}", f"{rate / 1e9:.1f}", f"{ours * 1e3:.1f}"]
    row.append(f"{size / rate / ours:.0%}")
    if arguments.only_ours:
        return [*row, "", ""]
    del context, step, bandwidth
    gc.collect()
    torch.set_num_threads(threads)
    theirs = decode(stock_step(folder), prompt, count)
    return [*row, f"{theirs * 1e3:.1f}", f"{theirs / ours:.1f}"]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--context", type=int, default=100, help="tokens in the prompt")
    parser.add_argument("--tokens", type=int, default=40, help="tokens to time")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the checkpoints, of 2 GB each")
    parser.add_argument("--only-ours", action="store_true", help="do not time transformers")
    arguments, rows = parser.parse_args(), []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(name, Path(arguments.keep or scratch, name), arguments))
    sizes = ("model", "billions", "MB a token", "memory GB/s")
    print(table((*sizes, "ours ms", "of the limit", "transformers ms", "ratio"), rows))


if __name__ == "__main__":
    main()
