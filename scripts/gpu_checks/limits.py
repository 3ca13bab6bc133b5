"""The card's measured bandwidth and matrix rate, and the least work that a pass must do."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers

from gpu_checks.options import Options

UNCACHED_BYTES = 256 << 20  # a kernel is timed on this much of different inputs in turn, so that none stays in L2


def seconds_of(work: Callable[[], object], options: Options) -> float:
    """The median time of `work`. On a GPU it is replayed as a CUDA graph, so that Python's time does not count."""
    if not options.rehearsal:
        from triton.testing import do_bench_cudagraph

        return float(do_bench_cudagraph(work, rep=30, return_mode="median")) / 1000
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


class Card(NamedTuple):
    bytes_per_second: float  # of a large copy, counting bytes read and bytes written
    flops: float  # of a large bfloat16 matrix product in cuBLAS, on random values

    @classmethod
    def measure(cls, options: Options) -> "Card":
        side = 128 if options.rehearsal else 8192
        matrices = torch.randn(8, side, side, dtype=torch.bfloat16, device=options.device)
        copy = torch.empty_like(matrices)
        # A kernel, because a graph may run `copy_` on a slower copy engine.
        moving = seconds_of(lambda: torch.neg(matrices, out=copy), options)
        multiplying = seconds_of(lambda: torch.mm(matrices[0], matrices[1].T, out=copy[0]), options)
        return cls(2 * matrices.nbytes / moving, 2 * side**3 / multiplying)


class ModelWork:
    """Counts for a dense model of the Llama architecture, in 16 bits."""

    def __init__(self, model: str) -> None:
        config = transformers.AutoConfig.from_pretrained(model)
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        layers, hidden = int(config.num_hidden_layers), int(config.hidden_size)
        self._queries: int = layers * config.num_attention_heads * head_dim  # over all layers, as are the keys
        self._keys: int = layers * config.num_key_value_heads * head_dim
        self._layer_weights: int = hidden * (2 * self._queries + 2 * self._keys + 3 * layers * config.intermediate_size)
        self._head_weights: int = hidden * config.vocab_size

    def decode_bytes(self, requests: int, context: int) -> int:
        """A step reads the layers and the output head once, and each request's keys and values."""
        return 2 * (self._layer_weights + self._head_weights + requests * context * 2 * self._keys)

    def prefill_flops(self, tokens: int) -> int:
        """For one prompt. Attention is causal, and only the last token has logits."""
        return 2 * (tokens * self._layer_weights + self._head_weights) + 2 * tokens * (tokens + 1) * self._queries
