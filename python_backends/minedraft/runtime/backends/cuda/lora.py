"""LoRA in two Triton kernels: shrink multiplies by A, and expand by B. backends/lora.py describes their arrays.

A program has one tile of rows with the same adapter, and ends at once if the tile is empty. So one CUDA graph serves
any mix of adapters. Tiles have one shape, and the splits depend only on the layer, so a row's sums have a fixed order.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from minedraft.runtime.backends.cuda.experts import activate, weighted_sum
from minedraft.runtime.backends.cuda.properties import current_gpu
from minedraft.runtime.backends.cuda.routing import sort_by_expert
from minedraft.runtime.backends.lora import TILE, AdapterRows, ExpertLora, LoraKernels, LoraWeights

_TILE_RANKS, _TILE_INPUTS, _TILE_OUTPUTS = 16, 64, 256
# A has so few rows that one tile of tokens fills the GPU only if its inputs are split between programs.
_MIN_SPLIT_LENGTH, _MAX_SPLITS = 512, 8


@triton.jit
def _read_tile(adapters, tiles, spans, part, num_rows, num_parts, TILE: tl.constexpr):
    """Returns this program's rows, their mask, and the first row and the rank of their matrices. No rows is rank 0."""
    own = tiles + tl.program_id(0) * TILE
    rows, leader = tl.load(own + tl.arange(0, TILE)), tl.load(own)
    span = spans + 2 * (tl.load(adapters + leader, leader >= 0, 0) * num_parts + part)
    return rows.to(tl.int64), (rows >= 0) & (rows < num_rows), tl.load(span).to(tl.int64), tl.load(span + 1)


@triton.jit(do_not_specialize=["num_rows", "num_parts", "max_rank"])
def lora_shrink_kernel(
    x, a, shrunk, adapters, tiles, spans, num_rows, num_parts, max_rank, num_inputs, a_stride, split_length,
    TILE: tl.constexpr, TILE_RANKS: tl.constexpr, TILE_INPUTS: tl.constexpr,
):  # fmt: skip
    """Computes one split of some ranks of one part, into float32 `shrunk` [splits, rows, parts, max_rank]."""
    part, rank_start, split = tl.program_id(1) % num_parts, tl.program_id(1) // num_parts * TILE_RANKS, tl.program_id(2)
    rows, row_mask, first, rank = _read_tile(adapters, tiles, spans, part, num_rows, num_parts, TILE)
    if rank_start >= rank:
        return
    ranks = rank_start + tl.arange(0, TILE_RANKS)
    x_rows, a_rows = x + rows * num_inputs, a + (first + tl.minimum(ranks, rank - 1)) * a_stride
    total = tl.zeros([TILE, TILE_RANKS], tl.float32)
    for start in range(split * split_length, tl.minimum((split + 1) * split_length, num_inputs), TILE_INPUTS):
        columns = tl.multiple_of(start, TILE_INPUTS) + tl.arange(0, TILE_INPUTS)
        inputs = tl.load(x_rows[:, None] + columns[None, :], row_mask[:, None] & (columns[None, :] < num_inputs), 0.0)
        weights = tl.load(a_rows[None, :] + columns[:, None])
        total = tl.dot(inputs.to(weights.dtype), weights, total, input_precision="ieee")
    out_rows = shrunk + ((split * num_rows + rows) * num_parts + part) * max_rank
    tl.store(out_rows[:, None] + ranks[None, :], total, row_mask[:, None] & (ranks[None, :] < rank))


@triton.jit(do_not_specialize=["num_rows", "num_parts", "max_rank", "num_splits"])
def lora_expand_kernel(
    shrunk, b, scales, y, adapters, tiles, spans, bounds, num_rows, num_parts, max_rank, num_splits, num_outputs,
    b_stride, TILE: tl.constexpr, TILE_RANKS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, ALIGNMENT: tl.constexpr,
):  # fmt: skip
    """Adds the splits in order, multiplies by B, and adds to some outputs of one part. ALIGNMENT divides `bounds`."""
    part, column = tl.program_id(1), tl.program_id(2) * TILE_OUTPUTS
    rows, row_mask, first, rank = _read_tile(adapters, tiles, spans, part, num_rows, num_parts, TILE)
    start = tl.multiple_of(tl.load(bounds + part), ALIGNMENT)
    width = tl.multiple_of(tl.load(bounds + part + 1), ALIGNMENT) - start
    if (rank == 0) | (column >= width):
        return
    columns = column + tl.arange(0, TILE_OUTPUTS)
    total = tl.zeros([TILE, TILE_OUTPUTS], tl.float32)
    for rank_start in range(0, rank, TILE_RANKS):
        ranks = rank_start + tl.arange(0, TILE_RANKS)
        factors = tl.zeros([TILE, TILE_RANKS], tl.float32)
        for split in range(num_splits):
            own = shrunk + ((split * num_rows + rows) * num_parts + part) * max_rank
            factors += tl.load(own[:, None] + ranks[None, :], row_mask[:, None] & (ranks[None, :] < rank), 0.0)
        b_rows = b + (first + ranks) * b_stride
        weights = tl.load(b_rows[:, None] + columns[None, :], (ranks[:, None] < rank) & (columns[None, :] < width), 0.0)
        total = tl.dot(factors.to(weights.dtype), weights, total, input_precision="ieee")
    cells, mask = (y + rows * num_outputs + start)[:, None] + columns[None, :], row_mask[:, None] & (columns < width)
    tl.store(cells, tl.load(cells, mask, 0.0).to(tl.float32) + total * tl.load(scales + first), mask)


def _empty_shrunk(x: Tensor, _a: Tensor, _adapters: Tensor, _tiles: Tensor, spans: Tensor, max_rank: int) -> Tensor:
    splits = max(1, min(_MAX_SPLITS, x.shape[1] // _MIN_SPLIT_LENGTH))
    return x.new_empty((splits, len(x), spans.shape[1], max_rank), dtype=torch.float32)


@torch.library.custom_op("minedraft::lora_shrink", mutates_args=())
def shrink(x: Tensor, a: Tensor, adapters: Tensor, tiles: Tensor, spans: Tensor, max_rank: int) -> Tensor:
    """Returns A * x for each split of the inputs. Only the ranks of each row's own adapter are written."""
    shrunk, (num_rows, inputs) = _empty_shrunk(x, a, adapters, tiles, spans, max_rank), x.shape
    splits, _, parts, _ = shrunk.shape
    split_length = triton.cdiv(inputs, splits * _TILE_INPUTS) * _TILE_INPUTS
    lora_shrink_kernel[len(tiles), parts * triton.cdiv(max_rank, _TILE_RANKS), splits](
        *(x, a, shrunk, adapters, tiles, spans, num_rows, parts, max_rank, inputs, a.stride(0), split_length),
        *(TILE, _TILE_RANKS, _TILE_INPUTS),
        num_warps=2,
        **current_gpu().dot_options,
    )
    return shrunk


shrink.register_fake(_empty_shrunk)


@torch.library.custom_op("minedraft::lora_expand", mutates_args=("y",))
def expand(
    shrunk: Tensor,
    b: Tensor,
    scales: Tensor,
    y: Tensor,
    adapters: Tensor,
    tiles: Tensor,
    spans: Tensor,
    bounds: Tensor,
    alignment: int,
) -> None:
    splits, num_rows, parts, max_rank = shrunk.shape
    lora_expand_kernel[len(tiles), parts, triton.cdiv(b.shape[1], _TILE_OUTPUTS)](
        *(shrunk, b, scales, y, adapters, tiles, spans, bounds, num_rows, parts, max_rank, splits, y.shape[1]),
        *(b.stride(0), TILE, _TILE_RANKS, _TILE_OUTPUTS, alignment),
        num_stages=1,
        **current_gpu().dot_options,
    )


def tile_pairs(adapters: Tensor, num_adapters: int) -> Tensor:
    """Builds `AdapterRows.tiles` on the device, for rows whose adapters the host does not know."""
    count = min(len(adapters), len(adapters) // TILE + num_adapters)
    ordered, rows = adapters.sort(stable=True)
    places = (torch.arange(len(rows), device=rows.device) - torch.searchsorted(ordered, ordered)) % TILE
    cells = (((places == 0) & (ordered > 0)).cumsum(0) - 1) * TILE + places
    tiles = adapters.new_full((count + 1, TILE), -1)  # the last takes the rows with no adapter
    tiles.view(-1).scatter_(0, cells.where(ordered > 0, count * TILE), rows.int())
    return tiles[:count]


def _add(weights: LoraWeights, adapters: Tensor, tiles: Tensor, x: Tensor, y: Tensor) -> None:
    _add_shrunk(weights, adapters, tiles, shrink(x, weights.a, adapters, tiles, weights.spans, weights.max_rank), y)


def _add_shrunk(weights: LoraWeights, adapters: Tensor, tiles: Tensor, splits: Tensor, y: Tensor) -> None:
    expand(splits, weights.b, weights.scales, y, adapters, tiles, weights.spans, weights.bounds, weights.alignment)


class TritonLora(LoraKernels):
    def add(self, weights: LoraWeights, rows: AdapterRows, x: Tensor, y: Tensor) -> None:
        _add(weights, rows.adapters, rows.tiles[: rows.max_tiles(len(y))], x, y)

    def expand(self, weights: LoraWeights, rows: AdapterRows, shrunk: Tensor, y: Tensor) -> None:
        _add_shrunk(weights, rows.adapters, rows.tiles[: rows.max_tiles(len(y))], shrunk[None], y)

    def run_experts(
        self, experts: Any, lora: ExpertLora, rows: AdapterRows, x: Tensor, indices: Tensor, weights: Tensor
    ) -> Tensor:
        adapters, order = lora.pair_adapters(rows.adapters, indices), sort_by_expert(indices, lora.num_experts)
        tiles = tile_pairs(adapters, rows.num_adapters * lora.num_experts)
        gate_up = experts.gate_up_proj(x, *order)
        if lora.gate_up:
            by_pair = x[:, None].expand(-1, indices.shape[1], -1).flatten(0, 1).contiguous()
            _add(lora.gate_up, adapters, tiles, by_pair, gate_up)
        activated = activate(gate_up, *experts.activation)
        outputs = experts.down_proj(activated, *order)
        if lora.down:
            _add(lora.down, adapters, tiles, activated, outputs)
        total: Tensor = weighted_sum(outputs, weights)
        return total
