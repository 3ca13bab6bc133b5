"""Reads the weights of quantised checkpoints on a GPU, in the layout of ../blocked_matrix.py.

Triton unpacks a tile in the registers of the matrix instruction only if every input of that arithmetic is a load or a
constant. One `tl.arange` among them sends each tile through shared memory again, which is several times slower.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from minedraft.checkpoints.formats.stored import FP4_LEVELS
from minedraft.runtime.backends import blocked_matrix
from minedraft.runtime.backends.blocked_matrix import BlockedMatrix, as_integers

_BLOCK_OUTPUTS = tl.constexpr(blocked_matrix.BLOCK_OUTPUTS)
_PADDED_INPUTS = tl.constexpr(blocked_matrix.PADDED_INPUTS)
# How a code gives its level: by adding the least level, as a small float, or through a table.
_INTEGER, _FP8, _FP4, _TABLE = map(tl.constexpr, range(4))


class Weight(NamedTuple):
    """A `BlockedMatrix` as a kernel's argument. The fields from `bits` on are constants."""

    codes: Any
    scales: Any
    zero_points: Any
    offsets: Any
    block_scales: Any
    block_offsets: Any
    high_bits: Any
    levels: Any
    indices: Any  # 0 to 31, which stand in for `tl.arange`
    bits: Any
    kind: Any
    least_level: Any
    group: Any
    block: Any
    exponent_scales: Any  # whether scales in unsigned bytes are E8M0, and not E4M3
    group_bytes: Any  # the size of the narrowest of a group's scale, zero point and offset
    row_run: Any  # a tile's rows come in aligned runs of this many, which one copy can take

    @classmethod
    def of(cls, tensors: list[Tensor | None], constants: list[int], outputs: int) -> "Weight":
        """Takes a matrix's `operands`. With experts, `outputs` are those of one expert."""
        return cls._make((*tensors, *map(tl.constexpr, (*constants, math.gcd(outputs, 4)))))


def operands(matrix: BlockedMatrix) -> tuple[list[Tensor | None], list[int]]:
    """The tensors and the constants of a `Weight`, in the forms that a torch operator takes."""
    encoding, rows = matrix.encoding, matrix.tensors
    kind = _FP8 if encoding.fp8 else _INTEGER
    if encoding.needs_table:
        kind = _FP4 if encoding.levels == FP4_LEVELS else _TABLE
    tables = matrix.levels if kind is _TABLE else None, _indices(matrix.levels.device)
    return [*rows.map(as_integers), matrix.high_bits, *tables], [
        encoding.bits,
        kind.value,
        min(encoding.levels, default=-128),
        encoding.group,
        encoding.block,
        rows.scales.dtype == torch.float8_e8m0fnu,
        min(each.itemsize for each in (rows.scales, rows.zero_points, rows.offsets) if each is not None),
    ]


@functools.cache
def _indices(device: torch.device) -> Tensor:
    return torch.arange(32, dtype=torch.int32).to(device)  # the copy waits, so any stream may read them


@triton.jit
def _load(values, weight, rows, per_row, positions):
    """Loads [rows, positions] of one of `weight`'s tensors, which has `per_row` positions."""
    starts = (rows // _BLOCK_OUTPUTS).to(tl.int64) * per_row * _BLOCK_OUTPUTS + rows % _BLOCK_OUTPUTS
    starts = tl.max_contiguous(tl.multiple_of(starts, weight.row_run), weight.row_run)
    return tl.load(values + starts[:, None] + positions[None, :] * _BLOCK_OUTPUTS)


@triton.jit
def _load_codes(words, weight, rows, padded, column, BITS: tl.constexpr, INPUTS: tl.constexpr, MASKED: tl.constexpr):
    """Returns [rows, INPUTS] with each code in the lowest bits. Unless MASKED, other codes lie above it."""
    places = tl.load(weight.indices + tl.arange(0, 32 // BITS))[None, None, :]
    positions = tl.arange(0, INPUTS * BITS // 32) + column // (32 // BITS)
    packed = _load(words, weight, rows, padded // (32 // BITS), positions)
    codes = packed[:, :, None] >> (places >> 1) * BITS + (places & 1) * 16
    if MASKED:  # the last term is 0. It keeps the mask in a register, so that one instruction also applies a constant.
        codes &= 2**BITS - 1 + (places >> 5)
    return tl.reshape(codes, [rows.shape[0], INPUTS])


@triton.jit
def _widen(codes, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr, FACTOR: tl.constexpr = 1):
    """Converts the small floats in the lowest bits of `codes` to float32. Older GPUs have no instruction for that."""
    WIDTH: tl.constexpr = EXPONENT + MANTISSA
    MASK: tl.constexpr = -(2**31) + ((2**WIDTH - 1) << (23 - MANTISSA))
    bits = (codes << (31 - WIDTH) >> (8 - EXPONENT)) & MASK  # the sign stays on top, and subnormals stay subnormal
    return bits.to(tl.float32, bitcast=True) * (FACTOR * 2.0 ** (128 - 2 ** (EXPONENT - 1)))


@triton.jit
def _load_groups(values, factors, weight, rows, padded, column, INPUTS: tl.constexpr):
    """Loads scales, zero points or offsets, times their block's `factors`. Returns float32 [rows, columns, 1].

    The columns divide the tile's inputs evenly, and a group may have several. That is because Triton pipelines a load
    well only if each thread has four bytes of it. A short tile is not worth the repeats that narrow values need.
    """
    COUNT: tl.constexpr = (INPUTS - 1) // weight.group + 1
    LEAST: tl.constexpr = 8 // weight.group_bytes if INPUTS >= 128 or weight.group_bytes == 4 else 1
    REPEATS: tl.constexpr = (LEAST - 1) // COUNT + 1
    groups = tl.arange(0, COUNT * REPEATS) // REPEATS
    loaded = _load(values, weight, rows, tl.cdiv(padded, weight.group), groups + column // weight.group)
    if loaded.dtype != tl.uint8:
        numbers = loaded.to(tl.float32)
    elif weight.exponent_scales:
        numbers = tl.maximum(loaded.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        numbers = _widen(loaded.to(tl.int32), 4, 3)
    if factors is not None:
        if weight.block:
            blocks = (groups * 0 if INPUTS >= 128 else tl.arange(0, 1)) + column // weight.block
            numbers *= _load(factors, weight, rows, tl.cdiv(padded, weight.block), blocks).to(tl.float32)
        else:
            numbers *= _load(factors, weight, rows, 1, tl.arange(0, 1)).to(tl.float32)
    return numbers[:, :, None]


@triton.jit
def dequantize_tile(weight, rows, num_inputs, column, INPUTS: tl.constexpr):
    """Returns the weights of `rows` for INPUTS inputs from `column` on, in float32."""
    BITS: tl.constexpr = 8 if weight.bits == 8 else 4
    MASKED: tl.constexpr = weight.kind == _INTEGER or weight.kind == _TABLE
    padded = tl.cdiv(num_inputs, _PADDED_INPUTS) * _PADDED_INPUTS
    codes = _load_codes(weight.codes, weight, rows, padded, column, BITS, INPUTS, MASKED)
    if weight.high_bits is not None:
        codes |= _load_codes(weight.high_bits, weight, rows, padded, column, weight.bits - 4, INPUTS, True) << 4
    if weight.kind == _FP8:
        levels = _widen(codes, 4, 3)
    elif weight.kind == _FP4:
        levels = _widen(codes, 2, 1, FACTOR=2)  # as in FP4_LEVELS
    elif weight.kind == _TABLE:
        levels = tl.load(weight.levels + codes)
    else:
        # The code becomes the low bits of 2^23, which is faster than a conversion. int8's sign bit is inverted.
        levels = (codes ^ (0x4B000000 + weight.bits // 8 * 128)).to(tl.float32, bitcast=True)
    scales = _load_groups(weight.scales, weight.block_scales, weight, rows, padded, column, INPUTS)
    groups = tl.reshape(levels, [rows.shape[0], scales.shape[1], INPUTS // scales.shape[1]])
    zero = 8388608.0 - weight.least_level if weight.kind == _INTEGER else 0.0
    if weight.zero_points is not None:  # they are integers, so this sum is exact
        zero += _load_groups(weight.zero_points, None, weight, rows, padded, column, INPUTS)
    groups -= zero
    if weight.offsets is not None:
        offsets = _load_groups(weight.offsets, weight.block_offsets, weight, rows, padded, column, INPUTS)
        groups = tl.fma(groups, scales, offsets)
    else:
        groups *= scales
    return tl.reshape(groups, [rows.shape[0], INPUTS])


@triton.jit
def dequantize_kernel(weight, out, num_outputs, num_inputs):
    outputs = tl.program_id(0) * _BLOCK_OUTPUTS + tl.arange(0, _BLOCK_OUTPUTS)
    column = tl.program_id(1) * _PADDED_INPUTS
    weights = dequantize_tile(weight, outputs, num_inputs, column, _PADDED_INPUTS)
    columns = column + tl.arange(0, _PADDED_INPUTS)[None, :]
    mask = (outputs < num_outputs)[:, None] & (columns < num_inputs)
    tl.store(out + outputs.to(tl.int64)[:, None] * num_inputs + columns, weights, mask)


def dequantize_into(out: Tensor, weight: Weight) -> None:
    """Writes every weight to `out`, [outputs, inputs], rounded to its dtype."""
    grid = triton.cdiv(len(out), _BLOCK_OUTPUTS.value), triton.cdiv(out.shape[1], _PADDED_INPUTS.value)
    dequantize_kernel[grid](weight, out, *out.shape)
