"""Adjustments for running the kernels in Triton's interpreter."""

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from minedraft.runtime.backends.cuda import attention, attention_work


def _dot(_builder, left, right, accumulator, *_options):
    total = accumulator.data
    for start in range(0, left.data.shape[1], 16):
        depth = slice(start, start + 16)
        total = (total + left.data[:, depth].astype(np.float64) @ right.data[depth]).astype(np.float32)
    return interpreter.TensorHandle(total, accumulator.dtype.scalar)


def use_ordered_dot(monkeypatch):
    """Each step adds 16 products to the accumulator and rounds once, like a matrix instruction.

    The interpreter's own `tl.dot` calls BLAS, whose order depends on the tile's shape and on a row's place in it.
    """
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", _dot)


def shorten_chunks(monkeypatch, device, unit):
    """On the CPU, makes attention's shortest chunk `unit` positions, a multiple of its step. Returns that length."""
    if device == "cpu":
        for module in (attention, attention_work):
            monkeypatch.setattr(module, "UNIT", tl.constexpr(unit))
    return attention.UNIT.value
