"""Measures the CPU's peak rate of multiply-adds, with a loop of only the instructions that a set of kernels uses."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from native_code import load_compiled

_SECONDS = 0.2

_LOOP = """
.globl run
run: vzeroall
{setup}
1:
{body}
dec %rdi
jnz 1b
ret
# For AMX: palette 1, and eight tiles of 16 rows by 64 bytes.
tiles: .byte 1; .zero 15; .fill 8, 2, 64; .zero 16; .fill 8, 1, 16; .zero 8
.section .note.GNU-stack, "", @progbits
"""


class Step(NamedTuple):
    """Assembly that adds `products` products to the register numbered `N`."""

    assembly: str
    products: int
    num_sums: int = 12  # enough that no step waits for another
    setup: str = ""


def _vector_steps(register: str, lanes: int) -> dict[str, Step]:
    last = 2 * lanes - 1  # AVX2 has 16 registers, and AVX-512 has 32
    a, b, temporary, sums = (f"%{register}{number}" for number in (last, last - 1, last - 2, "N"))
    vex = "{vex} " * (lanes == 8)
    return {
        "fma": Step(f"vfmadd231ps {a}, {b}, {sums}", lanes),
        "bf16": Step(f"vdpbf16ps {a}, {b}, {sums}", 2 * lanes, num_sums=24),  # its latency is 6 on Zen
        "words": Step(f"vpmaddwd {a}, {b}, {temporary}; vpaddd {temporary}, {sums}, {sums}", 2 * lanes),
        "bytes": Step(f"vpmaddubsw {a}, {b}, {temporary}; vpaddw {temporary}, {sums}, {sums}", 4 * lanes),
        "vnni": Step(f"{vex}vpdpbusd {a}, {b}, {sums}", 4 * lanes),
    }


def _tile_step(instruction: str, inputs: int) -> Step:
    return Step(f"{instruction} %tmm6, %tmm4, %tmmN", 16 * 16 * inputs, 4, "ldtilecfg tiles(%rip)")


_YMM, _ZMM = _vector_steps("ymm", 8), _vector_steps("zmm", 16)
# For bfloat16, int8 and int4.
STEPS = {
    "amx": (_tile_step("tdpbf16ps", 32), _tile_step("tdpbsud", 64), _tile_step("tdpbsud", 64)),
    "avx512": (_ZMM["bf16"], _ZMM["vnni"], _ZMM["vnni"]),
    "avx512_vnni": (_ZMM["fma"], _ZMM["vnni"], _ZMM["vnni"]),
    "avx512f": (_ZMM["fma"], _ZMM["words"], _ZMM["bytes"]),
    "avx_vnni": (_YMM["fma"], _YMM["vnni"], _YMM["vnni"]),
    "avx2": (_YMM["fma"], _YMM["words"], _YMM["bytes"]),
}


def source_of(step: Step) -> str:
    body = "\n".join(step.assembly.replace("N", str(number)) for number in range(step.num_sums))
    return _LOOP.format(setup=step.setup, body=body)


def peak_rate(step: Step, threads: int) -> float:
    """Returns multiply-adds a second on all threads: the best of three runs. AMX needs its kernels loaded first."""
    run = load_compiled(source_of(step), "assembler").run
    run.argtypes, run.restype = [ctypes.c_long], None
    with ThreadPoolExecutor(threads) as pool:

        def seconds(count: int) -> float:
            started = time.perf_counter()
            list(pool.map(run, [count] * threads))
            return time.perf_counter() - started

        count = 100_000
        while seconds(count) < _SECONDS:
            count *= 2
        return threads * count * step.num_sums * step.products / min(seconds(count) for _ in range(3))
