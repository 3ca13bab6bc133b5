#!/usr/bin/env python3
"""Time the CPU kernels of SmolLM2-1.7B's linear layers on random weights. Several instruction sets take turns.

The last two columns are the peak rate of a set's instructions, and the share of it that the most rows reach.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from peak_rate import STEPS, peak_rate

from minedraft import machine
from minedraft.bench.report import table
from minedraft.runtime.backends.cpu.build import supported_instruction_sets
from minedraft.runtime.backends.cpu.library import Library
from minedraft.runtime.backends.cpu.linear import PackedWeights
from minedraft.runtime.backends.cpu.quant_linear import Quantizer
from minedraft.runtime.backends.cpu.quant_matrix import QuantizedWeights

LAYERS = 24
# A layer's merged matrices: the outputs, the inputs, and the bits a weight in int4.
MATRICES = ((6144, 2048, 5), (2048, 2048, 5), (16384, 2048, 4), (2048, 8192, 4))
WEIGHTS = LAYERS * sum(outputs * inputs for outputs, inputs, _ in MATRICES)
THREADS = machine.thread_count(machine.allowed_cores())
PRECISIONS = ("bfloat16", "int8", "int4")


def pack(library: Library, weight: torch.Tensor, precision: str, int4_bits: int) -> PackedWeights | QuantizedWeights:
    if precision == "bfloat16":
        return PackedWeights(library, weight, None, torch.bfloat16)
    bits = 8 if precision == "int8" else int4_bits
    return QuantizedWeights(Quantizer(library, None).matrix("layer", [weight], bits), None)


def timer_of(kernels: str, precision: str, max_rows: int) -> Callable[[int], float]:
    """Returns a function that multiplies some rows by every matrix, and gives the seconds."""
    library = Library(kernels, THREADS)
    weights = [((torch.randn(outputs, inputs) * 0.02).bfloat16(), bits) for outputs, inputs, bits in MATRICES]
    # Each layer has its own copy, so that the weights come from memory and not from a cache.
    matrices = [pack(library, weight, precision, bits) for weight, bits in weights * LAYERS]
    x, y = torch.randn(2, max_rows * max(map(max, MATRICES)))

    def multiply(rows: int) -> None:
        for matrix in matrices:
            library.functions.md_linear(library.thread_pool, matrix.native, x.data_ptr(), rows, y.data_ptr(), 0)

    def seconds(rows: int) -> float:
        multiply(1)  # this set's threads wake, and the others' go to sleep
        started = time.perf_counter()
        multiply(rows)
        return time.perf_counter() - started

    return seconds


def measure(precision: str, kernels: list[str], counts: list[int], repeats: int) -> list[list[str]]:
    timers, medians = [timer_of(name, precision, max(counts)) for name in kernels], {}
    for count in counts:
        turns = ([timer(count) for timer in timers] for _ in range(repeats))
        for name, times in zip(kernels, zip(*turns, strict=True), strict=True):
            medians[name, count] = statistics.median(times)

    def line(name: str) -> list[str]:
        cells = [precision, name, *(f"{medians[name, count] * 1e3:.0f}" for count in counts)]
        if name not in STEPS:  # it is emulated
            return [*cells, "", ""]
        peak, rows = peak_rate(STEPS[name][PRECISIONS.index(precision)], THREADS), max(counts)
        return [*cells, f"{peak / 1e9:.0f}", f"{WEIGHTS * rows / medians[name, rows] / peak:.2f}"]

    return [line(name) for name in kernels]


def main() -> None:
    supported = supported_instruction_sets()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=supported, default=supported[:1])
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 6, 16, 32, 64, 128])
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # as in a worker, whose kernels have their own threads
    options = arguments.kernels, arguments.rows, arguments.repeats
    lines = [line for precision in arguments.precisions for line in measure(precision, *options)]
    times = (f"{count} rows, ms" for count in arguments.rows)
    print(table(("precision", "kernels", *times, "peak, 10^9 a second", "share"), lines))


if __name__ == "__main__":
    main()
