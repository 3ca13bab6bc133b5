"""Matrix products over the weights of quantised checkpoints.

A tile's weights are dequantised in float32 and rounded to the inputs' dtype, as transformers would round them. From
there on the sums are those of linear.py, so their order does not depend on the batch.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from minedraft.runtime.backends.cuda import linear
from minedraft.runtime.backends.cuda.dequantize import Weight, dequantize_into, dequantize_tile, operands
from minedraft.runtime.backends.cuda.experts import compute_grouped_tile, launch_grouped
from minedraft.runtime.backends.cuda.linear import Launch, compute_tile, new_arrivals
from minedraft.runtime.backends.cuda.properties import Gpu, current_gpu
from minedraft.runtime.backends.weight_only import WeightOnlyLinearMethod

_MIN_SPLIT_LENGTH = 512
# With more tokens, each weight is dequantised once, to scratch memory, and multiplied as a dense one.
_MAX_FUSED_TOKENS = 512
_MAX_SCRATCH_BYTES = 512 << 20


@triton.jit
def _sum_split(
    weight, rows, num_inputs, x_rows, token_mask, start, end, TILE_INPUTS: tl.constexpr, RAGGED: tl.constexpr
):
    """Multiplies inputs start..end of a tile's weights and tokens. Returns float32 [outputs, tokens]."""
    acc = tl.zeros([rows.shape[0], x_rows.shape[0]], tl.float32)
    for column in range(start, end, TILE_INPUTS):
        columns = tl.multiple_of(column, TILE_INPUTS) + tl.arange(0, TILE_INPUTS)
        if RAGGED:
            x = tl.load(x_rows[None, :] + columns[:, None], token_mask[None, :] & (columns[:, None] < end), 0.0)
        else:
            x = tl.load(x_rows[None, :] + columns[:, None], token_mask[None, :], 0.0)
        weights = dequantize_tile(weight, rows, num_inputs, column, TILE_INPUTS)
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


@functools.lru_cache(maxsize=4096)
def _plan(gpu: Gpu, tokens: int, outputs: int, inputs: int, element_size: int) -> Launch:
    """Dequantising is bound by arithmetic, so a multiprocessor needs several programs with few outputs each."""
    splits = linear.count_splits(gpu, outputs, inputs, linear.MAX_SPLIT_PROGRAMS, _MIN_SPLIT_LENGTH)
    tile_tokens = min(max(16, triton.next_power_of_2(tokens)), 128)
    if gpu.is_amd or element_size == 4:
        options = {"num_stages": 2, **gpu.dot_options}
        return Launch(64, min(tile_tokens, 256 // element_size), 128 // element_size, splits, options)
    if gpu.capability == 90 and splits == 1 and tokens > 128:  # splits need the registers for a second accumulator
        return Launch(128, 256, 64, 1, {"num_warps": 8, "num_stages": 4})
    if gpu.capability != 90 and tokens > 32:  # without wgmma, the warps that share a row would each dequantise it
        return Launch(128, 64, 64, splits, {"num_warps": 8, "num_stages": 3})
    tile_inputs = 128 if tile_tokens <= 64 and inputs % (128 * splits) == 0 else 64
    return Launch(64, tile_tokens, tile_inputs, splits, {"num_stages": 4 if tile_tokens < 64 else 3})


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
    gpu, weight = current_gpu(), Weight.of(tensors, constants, outputs)
    plan = _plan(gpu, tokens, outputs, inputs, x.element_size())
    # Only wgmma takes the inputs in the same order whether the weights come from registers or from memory.
    if gpu.capability == 90 and tokens > _MAX_FUSED_TOKENS and outputs * inputs * x.itemsize <= _MAX_SCRATCH_BYTES:
        dequantize_into(dense := x.new_empty((outputs, inputs)), weight)
        linear.multiply_into(out, x, dense, bias, None, plan.splits)
    else:
        plan.run(weight_only_kernel, out, x, weight, bias, arrivals)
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
    out, weight = _empty_products(x, tensors, constants, outputs, bias, order), Weight.of(tensors, constants, outputs)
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
