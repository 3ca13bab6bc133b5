"""A batch-invariant matrix product: the sum for each output has an order that only the weight's shape determines.

The inputs are cut into equal splits. Each split is summed from zero by one chain of matrix instructions, in the order
of its inputs, and the splits are then added in order. A tile's size decides only which program computes an output.
The weight is the left operand, so that Hopper uses the same instruction, wgmma, for one token as for thousands.
There, linear_tma.py computes the 16-bit products that have no splits, which are most, with the same bits.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from minedraft.runtime.backends.cuda import linear_tma
from minedraft.runtime.backends.cuda.linear_tma import tile_origin
from minedraft.runtime.backends.cuda.properties import Gpu, current_gpu
from minedraft.runtime.backends.linear import DenseLinearMethod

# (outputs, tokens). wgmma needs 64 outputs. AMD has more multiprocessors to fill, and no splits.
_NVIDIA_TILES = ((64, 16), (64, 32), (64, 64), (128, 64), (128, 128), (128, 256))
_AMD_TILES = ((32, 16), (32, 32), (64, 64), (128, 128))
_TILE_INPUT_BYTES = 128
_MIN_SPLIT_LENGTH = 1024  # a shorter split saves less time than adding the splits takes
# For one token. Splitting stops at the first for dense weights, and at the second for any.
_MAX_DENSE_SPLIT_PROGRAMS, MAX_SPLIT_PROGRAMS = 160, 400
_MIN_TMA_OUTPUTS = 1024  # with this many, linear_tma.py is as fast without splits
_MAX_PARALLEL_TOKENS = 256  # more tokens fill the GPU even if one program computes all the splits of a tile
_MAX_PARALLEL_TILES = MAX_SPLIT_PROGRAMS // 2 * _MAX_PARALLEL_TOKENS // 16


@triton.jit
def _sum_split(weight_rows, x_rows, token_mask, start, end, TILE_INPUTS: tl.constexpr, RAGGED: tl.constexpr):
    """Multiplies inputs start..end of a tile's weights and tokens. Returns float32 [outputs, tokens]."""
    acc = tl.zeros([weight_rows.shape[0], x_rows.shape[0]], tl.float32)
    for column in range(start, end, TILE_INPUTS):
        columns = tl.multiple_of(column, TILE_INPUTS) + tl.arange(0, TILE_INPUTS)
        if RAGGED:
            weights = tl.load(weight_rows[:, None] + columns[None, :], columns[None, :] < end, 0.0)
            x = tl.load(x_rows[None, :] + columns[:, None], token_mask[None, :] & (columns[:, None] < end), 0.0)
        else:
            weights = tl.load(weight_rows[:, None] + columns[None, :])
            x = tl.load(x_rows[None, :] + columns[:, None], token_mask[None, :], 0.0)
        acc = tl.dot(weights, x, acc, input_precision="ieee")
    return acc


@triton.jit
def sum_dense(
    weight, rows, num_inputs, x_rows, token_mask, start, end, TILE_INPUTS: tl.constexpr, RAGGED: tl.constexpr
):
    return _sum_split(weight + rows.to(tl.int64) * num_inputs, x_rows, token_mask, start, end, TILE_INPUTS, RAGGED)


@triton.jit
def compute_tile(
    x, weight, bias, out, partials, arrivals, num_tokens, num_outputs, num_inputs,
    TILE_OUTPUTS: tl.constexpr, TILE_TOKENS: tl.constexpr, TILE_INPUTS: tl.constexpr, SPLITS: tl.constexpr,
    RAGGED: tl.constexpr, sum_split: tl.constexpr,
):  # fmt: skip
    """Computes one tile of `out`. With `partials`, it computes one split, and the tile's last program adds them all.

    `sum_split` is `sum_dense`, or its like for another format of `weight`.
    """
    tile = tl.program_id(0)
    first_token, first_output = tile_origin(tile, num_tokens, num_outputs, TILE_TOKENS, TILE_OUTPUTS)
    tokens, outputs = first_token + tl.arange(0, TILE_TOKENS), first_output + tl.arange(0, TILE_OUTPUTS)
    token_mask, output_mask = tokens < num_tokens, outputs < num_outputs
    rows = outputs % num_outputs  # unlike a minimum, this keeps runs of rows together
    x_rows = x + tokens.to(tl.int64) * num_inputs
    length = num_inputs // (SPLITS * TILE_INPUTS) * TILE_INPUTS  # in this form, Triton knows that splits are aligned

    total = tl.zeros([TILE_OUTPUTS, TILE_TOKENS], tl.float32)
    if SPLITS == 1:
        total = sum_split(weight, rows, num_inputs, x_rows, token_mask, 0, num_inputs, TILE_INPUTS, RAGGED)
    elif partials is None:
        for start in range(0, num_inputs, length):
            total += sum_split(weight, rows, num_inputs, x_rows, token_mask, start, start + length, TILE_INPUTS, RAGGED)
    else:
        split, size = tl.program_id(1), TILE_OUTPUTS * TILE_TOKENS
        own = sum_split(
            weight, rows, num_inputs, x_rows, token_mask, split * length, (split + 1) * length, TILE_INPUTS, RAGGED
        )
        cells = tl.arange(0, TILE_OUTPUTS)[:, None] + tl.arange(0, TILE_TOKENS)[None, :] * TILE_OUTPUTS
        tile_partials = partials + tile * SPLITS * size + cells
        tl.store(tile_partials + split * size, own, token_mask[None, :])
        # One thread does the atomic. The barrier puts the other threads' stores before its release.
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel", scope="gpu") < SPLITS - 1:
            return
        tl.store(arrivals + tile, 0)
        for each in tl.static_range(SPLITS):
            total += tl.load(tile_partials + each * size, token_mask[None, :], 0.0, cache_modifier=".cg")
    if bias is not None:
        total += tl.load(bias + outputs, output_mask, 0.0).to(tl.float32)[:, None]
    out_rows = out + tokens.to(tl.int64) * num_outputs
    tl.store(out_rows[None, :] + outputs[:, None], total, output_mask[:, None] & token_mask[None, :])


@triton.jit(do_not_specialize=["num_tokens"])
def linear_kernel(
    x, weight, bias, out, partials, arrivals, num_tokens, num_outputs, num_inputs,
    TILE_OUTPUTS: tl.constexpr, TILE_TOKENS: tl.constexpr, TILE_INPUTS: tl.constexpr, SPLITS: tl.constexpr,
    RAGGED: tl.constexpr,
):  # fmt: skip
    compute_tile(
        x, weight, bias, out, partials, arrivals, num_tokens, num_outputs, num_inputs,
        TILE_OUTPUTS, TILE_TOKENS, TILE_INPUTS, SPLITS, RAGGED, sum_dense,
    )  # fmt: skip


class Launch(NamedTuple):
    """How to launch a kernel that calls `compute_tile`."""

    tile_outputs: int
    tile_tokens: int
    tile_inputs: int
    splits: int
    options: dict[str, int]

    def run(
        self, kernel: Any, out: Tensor, x: Tensor, weight: Any, bias: Tensor | None, arrivals: Tensor | None
    ) -> None:
        outputs, inputs = out.shape[-1], x.shape[-1]
        tokens, tile = x.numel() // inputs, (self.tile_outputs, self.tile_tokens)
        num_tiles = triton.cdiv(outputs, self.tile_outputs) * triton.cdiv(tokens, self.tile_tokens)
        parallel = _is_parallel(tokens, self.splits, arrivals is not None)
        partials = x.new_empty((num_tiles, self.splits, *tile), dtype=torch.float32) if parallel else None
        kernel[num_tiles, self.splits if parallel else 1](
            *(x.contiguous(), weight, bias, out, partials, arrivals if parallel else None, tokens, outputs, inputs),
            *(*tile, self.tile_inputs, self.splits, inputs % self.tile_inputs > 0),
            **self.options,
        )


def _is_parallel(tokens: int, splits: int, has_arrivals: bool) -> bool:
    """Whether each split has a program of its own."""
    return splits > 1 and has_arrivals and tokens <= _MAX_PARALLEL_TOKENS


def count_splits(gpu: Gpu, outputs: int, inputs: int, max_programs: int, min_length: int) -> int:
    """Splits a weight that has too few outputs to fill the GPU. This must never depend on the number of tokens."""
    if gpu.is_amd:  # the dies of an MI300 do not share an L2 cache, so passing partial sums between programs is slow
        return 1
    most = min(max_programs // triton.cdiv(outputs, 64), inputs // min_length)
    return next((splits for splits in (8, 4, 2) if splits <= most and inputs % (64 * splits) == 0), 1)


@functools.lru_cache(maxsize=4096)
def _plan(gpu: Gpu, tokens: int, outputs: int, element_size: int, splits: int, parallel: bool) -> Launch:
    # The largest tile has no registers left for the splits' second accumulator, or for operands without wgmma.
    max_area = 64 * 64 if element_size == 4 else 128 * 256 if splits == 1 and gpu.capability == 90 else 128 * 128

    def cost(tile: tuple[int, int]) -> float:
        """The number of waves, with a partly filled one as cheaper, times a tile's arithmetic and loads."""
        waves = -(-outputs // tile[0]) * -(-tokens // tile[1]) * (splits if parallel else 1) / gpu.multiprocessors
        return (waves + math.ceil(waves)) * (tile[0] * tile[1] / 80 + sum(tile))

    tile = min(
        (each for each in (_AMD_TILES if gpu.is_amd else _NVIDIA_TILES) if each[0] * each[1] <= max_area), key=cost
    )
    area = tile[0] * tile[1]
    # A small tile is bound by memory, and needs about 32 KB of weights in flight.
    stages = min(6 if area <= 64 * 64 else 4, gpu.shared_memory // (sum(tile) * _TILE_INPUT_BYTES))
    options = {
        "num_warps": 8 if area >= 128 * 128 else 4,
        "num_stages": 2 if gpu.is_amd or element_size == 4 else stages,
        **gpu.dot_options,
    }
    return Launch(*tile, _TILE_INPUT_BYTES // element_size, splits, options)


def multiply_into(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, arrivals: Tensor | None, splits: int
) -> None:
    """Computes `linear` with a given number of splits. `weight` is contiguous, and `x` is not empty."""
    gpu, (outputs, inputs) = current_gpu(), weight.shape
    tokens = x.numel() // inputs
    if splits == 1 and linear_tma.supports(gpu, weight):
        linear_tma.launch(gpu, x.reshape(tokens, inputs), weight, bias, out.view(tokens, outputs))
    else:
        plan = _plan(gpu, tokens, outputs, x.element_size(), splits, _is_parallel(tokens, splits, arrivals is not None))
        plan.run(linear_kernel, out, x, weight, bias, arrivals)


def _empty_output(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], len(weight)))


@torch.library.custom_op("minedraft::linear", mutates_args=())
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, arrivals: Tensor | None) -> Tensor:
    """Computes `functional.linear`.

    `arrivals`, from `new_arrivals`, lets the splits run in parallel, which does not change the result. It is zero
    again afterwards, and must not be in use on two streams at once.
    """
    out, (outputs, inputs) = _empty_output(x, weight), weight.shape
    if x.numel():
        gpu, weight = current_gpu(), weight.contiguous()
        unsplit = outputs >= _MIN_TMA_OUTPUTS and linear_tma.supports(gpu, weight)
        splits = 1 if unsplit else count_splits(gpu, outputs, inputs, _MAX_DENSE_SPLIT_PROGRAMS, _MIN_SPLIT_LENGTH)
        multiply_into(out, x, weight, bias, arrivals, splits)
    return out


linear.register_fake(_empty_output)


def new_arrivals(device: torch.device) -> Tensor:
    """Returns a counter for each tile, of how many of its splits have finished."""
    return torch.zeros(_MAX_PARALLEL_TILES, dtype=torch.int32, device=device)


class BatchInvariantLinearMethod(DenseLinearMethod):
    """Unquantised weights, multiplied by `linear_kernel`."""

    def load(self, sources: Sequence[Any]) -> nn.Module:
        layer: Any = super().load(sources)
        layer.weight.data = layer.weight.contiguous()  # GPT-2's weights are stored transposed
        layer.register_buffer("arrivals", new_arrivals(layer.weight.device), persistent=False)
        loaded: nn.Module = layer
        return loaded

    def apply(self, layer: Any, x: Tensor) -> Tensor:
        output: Tensor = linear(x, layer.weight, layer.bias, layer.arrivals)
        return output

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        output: Tensor = linear(x, weight, bias, None)
        return output
