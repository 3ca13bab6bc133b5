"""Matrix products over the weights of quantised checkpoints, in the layout of ../blocked_matrix.py.

A tile's weights are dequantised in float32 and rounded to the inputs' dtype, as transformers would round them. From
there on the sums are those of linear.py, so their order does not depend on the batch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from minedraft.checkpoints.formats.stored import FP4_LEVELS
from minedraft.runtime.backends import blocked_matrix
from minedraft.runtime.backends.blocked_matrix import BlockedMatrix, as_integers
from minedraft.runtime.backends.cuda.experts import compute_grouped_tile, launch_grouped
from minedraft.runtime.backends.cuda.linear import _plan, compute_tile, new_arrivals
from minedraft.runtime.backends.cuda.properties import current_gpu
from minedraft.runtime.backends.weight_only import WeightOnlyLinearMethod

_BLOCK_OUTPUTS = tl.constexpr(blocked_matrix.BLOCK_OUTPUTS)
_PADDED_INPUTS = tl.constexpr(blocked_matrix.PADDED_INPUTS)
# How a code gives its level: by adding the least level, as a small float, or through a table.
_INTEGER, _FP8, _FP4, _TABLE = map(tl.constexpr, range(4))


class Weight(NamedTuple):
    """A `BlockedMatrix` as a kernel's argument. The last six fields are constants."""

    codes: Any
    scales: Any
    zero_points: Any
    offsets: Any
    block_scales: Any
    block_offsets: Any
    high_bits: Any
    levels: Any
    bits: Any
    kind: Any
    least_level: Any
    group: Any
    block: Any
    exponent_scales: Any  # whether scales in unsigned bytes are E8M0, and not E4M3


@triton.jit
def _load(values, rows, per_row, first, COUNT: tl.constexpr):
    """Loads COUNT positions of a tensor from `first` on, as [rows, COUNT]."""
    starts = (rows // _BLOCK_OUTPUTS).to(tl.int64) * per_row * _BLOCK_OUTPUTS + rows % _BLOCK_OUTPUTS
    return tl.load(values + starts[:, None] + (tl.arange(0, COUNT) + first)[None, :] * _BLOCK_OUTPUTS)


@triton.jit
def _load_codes(words, rows, padded, column, BITS: tl.constexpr, INPUTS: tl.constexpr):
    MASK: tl.constexpr = 2**BITS - 1
    places = tl.arange(0, 32 // BITS)
    shifts = places // 2 * BITS + places % 2 * 16
    packed = _load(words, rows, padded // (32 // BITS), column // (32 // BITS), INPUTS * BITS // 32)
    return tl.reshape(packed[:, :, None] >> shifts[None, None, :] & MASK, [rows.shape[0], INPUTS])


@triton.jit
def _widen_e4m3(codes):
    """Converts through float16, which has the same subnormals. Older GPUs have no instruction for E4M3."""
    return ((codes & 127) << 7 | (codes & 128) << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def _load_groups(values, factors, weight, rows, padded, column, INPUTS: tl.constexpr):
    """Loads scales, zero points or offsets, times their block's `factors`. Returns float32 [rows, groups, 1]."""
    loaded = _load(
        values, rows, tl.cdiv(padded, weight.group), column // weight.group, (INPUTS - 1) // weight.group + 1
    )
    if loaded.dtype != tl.uint8:
        numbers = loaded.to(tl.float32)
    elif weight.exponent_scales:
        numbers = tl.maximum(loaded.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        numbers = _widen_e4m3(loaded.to(tl.int32))
    if factors is not None:
        if weight.block:
            numbers *= _load(factors, rows, tl.cdiv(padded, weight.block), column // weight.block, 1).to(tl.float32)
        else:
            numbers *= _load(factors, rows, 1, 0, 1).to(tl.float32)
    return numbers[:, :, None]


@triton.jit
def _dequantize(weight, rows, padded, column, INPUTS: tl.constexpr):
    """Returns the weights of `rows` for INPUTS inputs from `column` on, in float32."""
    if weight.bits == 8:
        codes = _load_codes(weight.codes, rows, padded, column, 8, INPUTS)
    else:
        codes = _load_codes(weight.codes, rows, padded, column, 4, INPUTS)
    if weight.high_bits is not None:
        codes |= _load_codes(weight.high_bits, rows, padded, column, weight.bits - 4, INPUTS) << 4
    if weight.kind == _FP8:
        levels = _widen_e4m3(codes)
    elif weight.kind == _FP4:
        levels = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 32768
    elif weight.kind == _TABLE:
        levels = tl.load(weight.levels + codes)
    else:
        # The code becomes the low bits of 2^23, which is faster than a conversion. int8's sign bit is inverted.
        levels = (codes ^ (0x4B000000 + weight.bits // 8 * 128)).to(tl.float32, bitcast=True)
        levels -= 8388608.0 - weight.least_level
    scales = _load_groups(weight.scales, weight.block_scales, weight, rows, padded, column, INPUTS)
    groups = tl.reshape(levels, [rows.shape[0], scales.shape[1], INPUTS // scales.shape[1]])
    if weight.zero_points is not None:
        groups -= _load_groups(weight.zero_points, None, weight, rows, padded, column, INPUTS)
    if weight.offsets is not None:
        groups = tl.fma(
            groups, scales, _load_groups(weight.offsets, weight.block_offsets, weight, rows, padded, column, INPUTS)
        )
    else:
        groups *= scales
    return tl.reshape(groups, [rows.shape[0], INPUTS])


@triton.jit
def _sum_split(
    weight, rows, num_inputs, x_rows, token_mask, start, end, TILE_INPUTS: tl.constexpr, RAGGED: tl.constexpr
):
    """Multiplies inputs start..end of a tile's weights and tokens. Returns float32 [outputs, tokens]."""
    padded = tl.cdiv(num_inputs, _PADDED_INPUTS) * _PADDED_INPUTS
    acc = tl.zeros([rows.shape[0], x_rows.shape[0]], tl.float32)
    for column in range(start, end, TILE_INPUTS):
        columns = tl.multiple_of(column, TILE_INPUTS) + tl.arange(0, TILE_INPUTS)
        if RAGGED:
            x = tl.load(x_rows[None, :] + columns[:, None], token_mask[None, :] & (columns[:, None] < end), 0.0)
        else:
            x = tl.load(x_rows[None, :] + columns[:, None], token_mask[None, :], 0.0)
        weights = _dequantize(weight, rows, padded, column, TILE_INPUTS)
        acc = tl.dot(weights.to(x.dtype), x, acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["num_tokens"])
def weight_only_kernel(
    x, weight, bias, out, partials, arrivals, num_tokens, num_outputs, num_inputs,
    TILE_OUTPUTS: tl.constexpr, TILE_TOKENS: tl.constexpr, TILE_INPUTS: tl.constexpr, SPLITS: tl.constexpr,
    RAGGED: tl.constexpr,
):  # fmt: skip
    compute_tile(
        x, weight, bias, out, partials, arrivals, num_tokens, num_outputs, num_inputs,
        TILE_OUTPUTS, TILE_TOKENS, TILE_INPUTS, SPLITS, RAGGED, _sum_split,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_pairs"])
def grouped_weight_only_kernel(
    x, weight, bias, out, order, starts, num_pairs, num_outputs, num_inputs,
    GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, TILE_OUTPUTS: tl.constexpr,
    TILE_PAIRS: tl.constexpr, TILE_INPUTS: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    compute_grouped_tile(
        x, weight, bias, out, order, starts, num_pairs, num_outputs, num_inputs,
        GROUPS, PADDED_GROUPS, PAIRS_PER_ROW, TILE_OUTPUTS, TILE_PAIRS, TILE_INPUTS, RAGGED, _sum_split,
    )  # fmt: skip


def operands(matrix: BlockedMatrix) -> tuple[list[Tensor | None], list[int]]:
    """The tensors and the constants of a `Weight`, in the forms that a torch operator takes."""
    encoding = matrix.encoding
    kind = (
        _FP8
        if encoding.fp8
        else _FP4
        if encoding.levels == FP4_LEVELS
        else _TABLE
        if encoding.needs_table
        else _INTEGER
    )
    exponents = matrix.tensors.scales.dtype == torch.float8_e8m0fnu
    tensors = [*matrix.tensors.map(as_integers), matrix.high_bits, matrix.levels if kind is _TABLE else None]
    return tensors, [
        encoding.bits,
        kind.value,
        min(encoding.levels, default=-128),
        encoding.group,
        encoding.block,
        exponents,
    ]


def _weight(tensors: list[Tensor | None], constants: list[int]) -> Weight:
    return Weight._make((*tensors, *map(tl.constexpr, constants)))


def _empty_output(x: Tensor, _tensors: object, _constants: object, outputs: int, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs))


@torch.library.custom_op("minedraft::weight_only_linear", mutates_args=())
def weight_only_linear(
    x: Tensor,
    tensors: list[Tensor | None],
    constants: list[int],
    outputs: int,
    bias: Tensor | None,
    arrivals: Tensor | None,
) -> Tensor:
    """Computes `linear.linear` for the `operands` of a matrix."""
    out, inputs = _empty_output(x, tensors, constants, outputs), x.shape[-1]
    if not (tokens := x.numel() // inputs):
        return out
    tile, num_tiles, splits, parallel, options = _plan(
        current_gpu(), tokens, outputs, inputs, x.element_size(), arrivals is not None, dequantizes=True
    )
    partials = x.new_empty((num_tiles, splits, *tile), dtype=torch.float32) if parallel else None
    tile_inputs = 128 // x.element_size()
    weight_only_kernel[num_tiles, splits if parallel else 1](
        *(x.contiguous(), _weight(tensors, constants), bias, out, partials),
        *(
            arrivals if parallel else None,
            tokens,
            outputs,
            inputs,
            *tile,
            tile_inputs,
            splits,
            inputs % tile_inputs > 0,
        ),
        **options,
    )
    return out


def _empty_products(
    x: Tensor, _tensors: object, _constants: object, outputs: int, _bias: object, order: Tensor | None, *_: object
) -> Tensor:
    return x.new_empty((len(x if order is None else order), outputs))


@torch.library.custom_op("minedraft::grouped_weight_only_linear", mutates_args=())
def grouped_weight_only_linear(
    x: Tensor,
    tensors: list[Tensor | None],
    constants: list[int],
    outputs: int,
    bias: Tensor | None,
    order: Tensor | None,
    starts: Tensor | None,
    groups: int,
) -> Tensor:
    """Computes `experts.grouped_linear` for the `operands` of a matrix. `outputs` are those of one group."""
    out, weight = _empty_products(x, tensors, constants, outputs, bias, order), _weight(tensors, constants)
    launch_grouped(grouped_weight_only_kernel, x, weight, bias, out, order, starts, groups)
    return out


weight_only_linear.register_fake(_empty_output)
grouped_weight_only_linear.register_fake(_empty_products)


class TritonWeightOnlyLinearMethod(WeightOnlyLinearMethod):
    """Quantised checkpoints' layers, multiplied by `weight_only_kernel`."""

    def load(self, sources: Sequence[Any]) -> nn.Module:
        layer: Any = super().load(sources)
        layer.register_buffer("arrivals", new_arrivals(layer.weight.device), persistent=False)
        loaded: nn.Module = layer
        return loaded

    def apply(self, layer: Any, x: Tensor) -> Tensor:
        sizes = [matrix.outputs for matrix in layer.matrices]
        biases = [None] * len(sizes) if layer.bias is None else layer.bias.split(sizes)
        outputs: list[Tensor] = [
            weight_only_linear(
                x if matrix.order is None else x.index_select(-1, matrix.order),
                *(*operands(matrix), matrix.outputs, bias, layer.arrivals),
            )
            for matrix, bias in zip(layer.matrices, biases, strict=True)
        ]
        return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]

    def apply_grouped(self, layer: Any, x: Tensor, order: Tensor | None, starts: Tensor | None, groups: int) -> Tensor:
        """Runs a layer whose sources passed `can_stack`, as `experts.StackedGroups` needs."""
        (matrix,) = layer.matrices
        output: Tensor = grouped_weight_only_linear(
            x, *operands(matrix), matrix.outputs // groups, layer.bias, order, starts, groups
        )
        return output
