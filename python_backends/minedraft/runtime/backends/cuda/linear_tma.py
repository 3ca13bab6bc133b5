"""The batch-invariant matrix product on Hopper: a persistent kernel whose tiles are copied by the TMA unit.

Each output is one chain of wgmma instructions in the order of its inputs, whichever tile it is in. There are no
splits: the TMA unit keeps so many weights in flight that a third of the multiprocessors use the memory's bandwidth.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from minedraft.runtime.backends.cuda.properties import Gpu
from minedraft.runtime.backends.cuda.rowwise import aligned


class Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int  # as many as shared memory holds
    cost: float  # microseconds for 4,096 inputs on an H100, if the weights arrive in time


_TILES = (
    Tile(16, 64, 256, 4, 5, 9),
    Tile(32, 64, 256, 4, 4, 10),
    Tile(64, 64, 128, 4, 6, 12),
    Tile(64, 128, 64, 4, 8, 18.5),
    Tile(128, 128, 64, 4, 5, 23),
    Tile(128, 256, 64, 8, 3, 43),
)


@triton.jit
def tile_origin(tile, num_tokens, num_outputs, TILE_TOKENS: tl.constexpr, TILE_OUTPUTS: tl.constexpr):
    """Returns a tile's first token and first output.

    Consecutive tiles cover 8 tiles of tokens for each tile of outputs, so that both stay in the L2 cache.
    """
    group_tiles = 8 * tl.cdiv(num_outputs, TILE_OUTPUTS)
    first, index = tile // group_tiles * 8, tile % group_tiles
    group_size = tl.minimum(tl.cdiv(num_tokens, TILE_TOKENS) - first, 8)
    return (first + index % group_size) * TILE_TOKENS, index // group_size * TILE_OUTPUTS


@triton.jit
def _full_tile_origin(tile, num_tokens, num_outputs, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr):
    """Moves the last tile of tokens back to end at the last token, because rows past the edge are slow to copy.

    Two tiles then write some of the same outputs, with the same bits.
    """
    token, output = tile_origin(tile, num_tokens, num_outputs, TOKENS, OUTPUTS)
    return tl.maximum(tl.minimum(token, num_tokens - TOKENS), 0), output


@triton.jit(do_not_specialize=["num_tokens"])
def linear_tma_kernel(x, weight, bias, out, num_tokens, num_outputs, num_inputs):
    """`x`, `weight` and `out` are tensor descriptors. Past a tensor's edge they read zeros and write nothing."""
    TOKENS: tl.constexpr = x.block_shape[0]
    OUTPUTS: tl.constexpr = weight.block_shape[0]
    INPUTS: tl.constexpr = x.block_shape[1]
    TRANSPOSED: tl.constexpr = TOKENS < 64  # wgmma's left operand has at least 64 rows
    num_tiles = tl.cdiv(num_tokens, TOKENS) * tl.cdiv(num_outputs, OUTPUTS)
    # Flattening lets the next tile's loads start during this tile's last steps. So the store counts tiles by itself.
    stored_tile = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=True):
        token, output = _full_tile_origin(tile, num_tokens, num_outputs, TOKENS, OUTPUTS)
        acc = tl.zeros([OUTPUTS, TOKENS] if TRANSPOSED else [TOKENS, OUTPUTS], tl.float32)
        for step in range(tl.cdiv(num_inputs, INPUTS)):
            rows, weights = x.load([token, step * INPUTS]), weight.load([output, step * INPUTS])
            acc = tl.dot(weights, rows.T, acc) if TRANSPOSED else tl.dot(rows, weights.T, acc)
        total = acc.T if TRANSPOSED else acc
        stored_tile += tl.num_programs(0)
        token, output = _full_tile_origin(stored_tile, num_tokens, num_outputs, TOKENS, OUTPUTS)
        if bias is not None:
            outputs = output + tl.arange(0, OUTPUTS)
            total += tl.load(bias + outputs, outputs < num_outputs, 0.0).to(tl.float32)[None, :]
        out.store([token, output], total.to(out.dtype))


def supports(gpu: Gpu, weight: Tensor) -> bool:
    """Whether the kernel can multiply by `weight`. The TMA unit needs every row to start at a multiple of 16 bytes."""
    rows_align = not any(size % 8 for size in weight.shape) and weight.data_ptr() % 16 == 0
    return gpu.capability == 90 and weight.element_size() == 2 and rows_align


@functools.lru_cache(maxsize=4096)
def _plan(gpu: Gpu, tokens: int, outputs: int) -> tuple[Tile, int]:
    """Returns the tile whose waves take the least time, and the number of programs."""

    def count(tile: Tile) -> int:
        return -(-tokens // tile.tokens) * -(-outputs // tile.outputs)

    # A tile that is mostly past the last token is slower than a full one.
    tallest = min((each.tokens for each in _TILES if each.tokens >= tokens), default=tokens)
    tile = min(
        (each for each in _TILES if each.tokens <= tallest),
        key=lambda each: -(-count(each) // gpu.multiprocessors) * each.cost,
    )
    return tile, min(count(tile), gpu.multiprocessors)


def launch(gpu: Gpu, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Writes the product to `out`. `x` is [tokens, inputs] and `out` is [tokens, outputs]."""
    tile, programs = _plan(gpu, *out.shape)
    linear_tma_kernel[(programs,)](
        TensorDescriptor.from_tensor(aligned(x), [tile.tokens, tile.inputs]),
        TensorDescriptor.from_tensor(weight, [tile.outputs, tile.inputs]),
        bias,
        TensorDescriptor.from_tensor(out, [tile.tokens, tile.outputs]),
        *(*out.shape, x.shape[1]),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
