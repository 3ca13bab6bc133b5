"""Batch-invariant paged attention over ragged batches, for prefill and decode alike.

A tile is some tokens of one sequence, with all the query heads of one KV head. Each chunk of its context gets an
online softmax of its own, in steps at fixed positions, and the chunks are merged in order. One program may do all of
that, or several may write their chunks to scratch memory for `merge_kernel`: the arithmetic is the same. A step or
chunk that a query cannot see leaves its state exactly as it was, so the tile's other tokens do not affect it.

With latent attention the one KV head has too many query heads for a tile. So they are divided into groups, each of
which is treated as a KV head of its own that reads the same rows. A row is a value, and then ROPE_DIM more of its key.

The grid depends only on tensor shapes, so that a CUDA graph can capture it.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from minedraft.runtime.backends.cuda.attention_work import UNIT, chunk_of, chunk_start, count_chunks, find_work
from minedraft.runtime.backends.cuda.properties import Gpu, current_gpu
from minedraft.runtime.backends.cuda.rowwise import aligned

PREFILL_TOKENS = 512  # a pass with more tokens is tuned for prefill
_MAX_SCRATCH_BYTES = 256 << 20
_MERGED_ELEMENTS = 512  # by one program: 16 bytes for each thread
_MAX_LATENT_GROUP = 16  # query heads in a tile of latent attention, whose sums fill the registers
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a fully masked row gives no NaN
# These change from pass to pass, and Triton would compile again for each new alignment or size of 1.
_METADATA = [
    *("positions", "bounds", "query_start_loc", "tables", "table_stride", "table_positions", "num_sequences"),
    *("num_chunks", "extra_programs", "scratch_tokens", "window"),
]


@triton.jit
def _visible(token, positions, bounds, window):
    """The first and last position that a token attends to."""
    if bounds is None:
        last = tl.load(positions + token)
        first = tl.where(window > 0, last + 1 - window, 0)
    else:
        first, last = tl.load(bounds + 2 * token), tl.load(bounds + 2 * token + 1)
    return tl.maximum(first, 0), last


@triton.jit
def _empty_state(ROWS: tl.constexpr, DIMS: tl.constexpr):
    """For each row: its highest score, the sum of its weights relative to that, and its weighted sum of values."""
    return tl.full([ROWS], _NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, DIMS], tl.float32)


@triton.jit
def _merge(row_max, total, acc, chunk_max, chunk_total, chunk_acc):
    new_max = tl.maximum(row_max, chunk_max)
    old, new = tl.exp2(row_max - new_max), tl.exp2(chunk_max - new_max)
    return new_max, tl.fma(total, old, chunk_total * new), tl.fma(acc, old[:, None], chunk_acc * new[:, None])


@triton.jit
def _normalize(row_max, total, acc, sinks, heads):
    """Divides each row's sum of values by that of its weights, to which its head's sink adds one."""
    if sinks is not None:
        total += tl.exp2(tl.fma(tl.load(sinks + heads).to(tl.float32), _LOG2_E, -row_max))
    return acc * (1 / total)[:, None]


@triton.jit
def _tile_cells(rows, dims, num_tokens, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr):
    """Offsets from a tile's first row in [tokens, heads] and in [tokens, heads, head_dim], each with its mask."""
    heads, row_mask = rows // GROUP * (KV_HEADS * GROUP) + rows % GROUP, rows < num_tokens * GROUP
    return heads, row_mask, heads[:, None] * HEAD_DIM + dims, row_mask[:, None] & (dims < HEAD_DIM)


@triton.jit
def _load_blocks(tables, table_start, kv_positions, low, high, BLOCK_SIZE: tl.constexpr):
    """The block of each position, or -1 outside low..high."""
    indices = (kv_positions.to(tl.uint32) // BLOCK_SIZE).to(tl.int32)  # unsigned division takes fewer instructions
    return tl.load(tables + (table_start + indices), (kv_positions >= low) & (kv_positions < high), -1)


@triton.jit(do_not_specialize=_METADATA)
def attend_kernel(
    queries, keys, values, out, chunk_accs, chunk_stats, merge_ranges, positions, bounds,
    query_start_loc, tables, table_stride, table_positions, num_sequences, num_chunks, extra_programs, scratch_tokens,
    window, scale, tanh_scale, sinks,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIMS: tl.constexpr, SEQUENCES: tl.constexpr, SKIP_MASKS: tl.constexpr,
    ROPE_DIM: tl.constexpr, ROPE_DIMS: tl.constexpr,
):  # fmt: skip
    """Computes one tile over one split of its context. `scale` includes log2(e), since the softmax is in base 2.

    For each token, `merge_ranges` gets its scratch row and its range of chunks, which is empty if it is not split.
    """
    kv_head = tl.program_id(0) % KV_HEADS
    sequence, tile, split, num_splits, scratch_row = find_work(
        tl.program_id(0) // KV_HEADS, positions, query_start_loc, num_sequences, window, extra_programs, num_chunks,
        scratch_tokens, ROWS // GROUP, SEQUENCES,
    )  # fmt: skip
    if sequence >= num_sequences:
        return
    start = tl.load(query_start_loc + sequence) + tile * (ROWS // GROUP)
    end = tl.minimum(tl.load(query_start_loc + sequence + 1), start + ROWS // GROUP)
    rows, dims, columns = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :], tl.arange(0, COLUMNS)
    token, first_head = tl.minimum(start + rows // GROUP, end - 1), kv_head * GROUP
    query_heads, query_rows, query_cells, query_mask = _tile_cells(rows, dims, end - start, KV_HEADS, GROUP, HEAD_DIM)
    first_cell = (start.to(tl.int64) * (KV_HEADS * GROUP) + first_head) * HEAD_DIM
    scratch_row += tile * (ROWS // GROUP)
    if ROPE_DIM:
        query_starts = queries + (first_cell // HEAD_DIM + query_heads[:, None]) * (HEAD_DIM + ROPE_DIM)
        rope_dims = tl.arange(0, ROPE_DIMS)[None, :]
        query = tl.load(query_starts + dims, query_mask, 0.0)
        rope_query = tl.load(query_starts + HEAD_DIM + rope_dims, query_rows[:, None] & (rope_dims < ROPE_DIM), 0.0)
    else:
        query = tl.load(queries + first_cell + query_cells, query_mask, 0.0)
    firsts, lasts = _visible(token, positions, bounds, window)
    # Some row sees each position of low..high, and every row sees common_first..common_last.
    low, common_last = _visible(start, positions, bounds, window)
    common_first, last = _visible(end - 1, positions, bounds, window)
    high = tl.minimum(last + 1, table_positions)

    first_unit, num_units = low // UNIT, (high - 1) // UNIT + 1 - low // UNIT
    first_chunk, end_chunk = chunk_of(first_unit), chunk_of((high - 1) // UNIT) + 1
    if (kv_head == 0) & (split == 0):
        tl.store(merge_ranges + 3 * token, scratch_row + token - start)
        tl.store(merge_ranges + 3 * token + 1, first_chunk)
        tl.store(merge_ranges + 3 * token + 2, tl.where(num_splits > 1, end_chunk, 0))
    own_first = chunk_of(first_unit + num_units * split // num_splits)
    own_end = tl.where(split + 1 < num_splits, chunk_of(first_unit + num_units * (split + 1) // num_splits), end_chunk)
    # The chunks in one pipelined loop, whose result is then written.
    step = tl.where(num_splits > 1, 1, tl.maximum(own_end - own_first, 1))
    table_start = sequence * table_stride  # a pointer would take one register more than there is

    for chunk in range(own_first, own_end, step):
        row_max, total, acc = _empty_state(ROWS, DIMS)
        chunk_max, chunk_total, chunk_acc = _empty_state(ROWS, DIMS)
        next_chunk = chunk + 1
        first_column = tl.maximum(chunk_start(chunk), low // COLUMNS * COLUMNS)
        # Read one step ahead. Triton would divide its stages between this load and the loads that depend on it.
        blocks = _load_blocks(tables, table_start, first_column + columns, low, high, BLOCK_SIZE)
        for column in range(first_column, tl.minimum(chunk_start(chunk + step), high), COLUMNS):
            in_block = (columns if COLUMNS % BLOCK_SIZE == 0 else column + columns) % BLOCK_SIZE
            kv_blocks = blocks if ROPE_DIM else blocks * KV_HEADS + kv_head
            if ROPE_DIM:  # in the form below, Triton 3.6 takes every row to be as well aligned as a block's first
                slots = blocks.to(tl.int64) * (BLOCK_SIZE * (HEAD_DIM + ROPE_DIM)) + in_block * (HEAD_DIM + ROPE_DIM)
            else:
                slots = (kv_blocks * BLOCK_SIZE + in_block).to(tl.int64) * HEAD_DIM
            kv_mask = (blocks >= 0)[:, None] & (dims < HEAD_DIM)
            blocks = _load_blocks(tables, table_start, column + COLUMNS + columns, low, high, BLOCK_SIZE)
            key = tl.load(keys + slots[:, None] + dims, kv_mask, 0.0)
            if ROPE_DIM:
                rope_mask = (kv_blocks >= 0)[:, None] & (rope_dims < ROPE_DIM)
                value, rope_key = key, tl.load(keys + slots[:, None] + HEAD_DIM + rope_dims, rope_mask, 0.0)
            else:
                value = tl.load(values + slots[:, None] + dims, kv_mask, 0.0)
            if column == chunk_start(next_chunk):
                row_max, total, acc = _merge(row_max, total, acc, chunk_max, chunk_total, chunk_acc)
                chunk_max, chunk_total, chunk_acc = _empty_state(ROWS, DIMS)
                next_chunk += 1
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if ROPE_DIM:
                scores = tl.dot(rope_query, tl.trans(rope_key), scores, input_precision="ieee")
            if tanh_scale is not None:
                scores = 2 * tl.sigmoid(2 * tanh_scale * scores) - 1  # tanh, which Triton lacks
            if not SKIP_MASKS or (column < common_first) | (column + COLUMNS - 1 > common_last):
                seen = (columns[None, :] >= (firsts - column)[:, None]) & (
                    columns[None, :] <= (lasts - column)[:, None]
                )
                scores = tl.where(seen, scores, float("-inf"))
            new_max = tl.maximum(chunk_max, tl.max(scores, 1) * scale)
            weights, rescale = tl.exp2(tl.fma(scores, scale, -new_max[:, None])), tl.exp2(chunk_max - new_max)
            chunk_max, chunk_total = new_max, tl.fma(chunk_total, rescale, tl.sum(weights, 1))
            chunk_acc = tl.dot(weights.to(value.dtype), value, chunk_acc * rescale[:, None], input_precision="ieee")

        # The minimum is always 0. It stops the compiler from keeping these offsets in registers during the loop above.
        heads, row_mask, cells, cell_mask = _tile_cells(
            rows + tl.minimum(next_chunk, 0), dims, end - start, KV_HEADS, GROUP, HEAD_DIM
        )
        if num_splits > 1:
            place = (chunk * scratch_tokens + scratch_row) * (KV_HEADS * GROUP) + first_head
            tl.store(chunk_stats + 2 * place + 2 * heads, chunk_max, row_mask)
            tl.store(chunk_stats + 2 * place + 1 + 2 * heads, chunk_total, row_mask)
            tl.store(chunk_accs + place * HEAD_DIM + cells, chunk_acc, cell_mask)
        else:
            row_max, total, acc = _merge(row_max, total, acc, chunk_max, chunk_total, chunk_acc)
            attended = _normalize(row_max, total, acc, sinks, first_head + heads % (KV_HEADS * GROUP))
            tl.store(out + first_cell + cells, attended, cell_mask)


@triton.jit(do_not_specialize=["scratch_tokens"])
def merge_kernel(
    chunk_accs, chunk_stats, merge_ranges, out, scratch_tokens, sinks,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """Merges the chunks of ROWS heads of one token, if `attend_kernel` split its context."""
    token = tl.program_id(0).to(tl.int64)
    own = merge_ranges + 3 * token
    scratch_row, first_chunk, end_chunk = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    if end_chunk == 0:
        return
    heads, dims = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), HEADS - 1), tl.arange(0, DIMS)[None, :]
    row_max, total, acc = _empty_state(ROWS, DIMS)
    for chunk in range(first_chunk, end_chunk, 8):
        for ahead in tl.static_range(8):  # unrolled, so that the loads overlap
            places, exists = ((chunk + ahead) * scratch_tokens + scratch_row) * HEADS + heads, chunk + ahead < end_chunk
            chunk_max = tl.load(chunk_stats + 2 * places, exists, _NO_SCORE)
            chunk_total = tl.load(chunk_stats + 2 * places + 1, exists, 0.0)
            chunk_acc = tl.load(chunk_accs + places[:, None] * HEAD_DIM + dims, exists & (dims < HEAD_DIM), 0.0)
            row_max, total, acc = _merge(row_max, total, acc, chunk_max, chunk_total, chunk_acc)
    attended = _normalize(row_max, total, acc, sinks, heads)
    tl.store(out + (token * HEADS + heads)[:, None] * HEAD_DIM + dims, attended, dims < HEAD_DIM)


class _Tuning(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    # Whether to branch around the mask where it hides nothing. Except with wgmma, the branch also makes Triton divide
    # the rows' columns between warps, which takes fewer registers and more shared memory traffic.
    skip_masks: bool


def _tune(gpu: Gpu, group: int, dims: int, element_size: int, prefill: bool) -> _Tuning:
    """Chooses a tile. It may depend on `prefill` only where the order of a row's sums stays the same."""
    min_rows, width, stages = triton.next_power_of_2(group), dims * element_size, 2 if gpu.is_amd else 3
    if dims > 128 or element_size == 4:
        side = 32 if width <= 512 else 16
        warps = 4 if dims > 256 else 8  # eight would spill registers on gfx942, and with Triton 3.6 on sm_90
        return _Tuning(max(min_rows, side), side, warps, stages if width <= 1024 else 1, True)
    if gpu.capability == 90:  # with wgmma each warp has 16 whole rows, so a taller tile only adds warps
        rows = max(min_rows, 128 if prefill else 64)
        return _Tuning(rows, 64, rows // 16, stages, True)
    if gpu.is_amd:
        return _Tuning(max(min_rows, 64), 32, 4, stages, False)
    return _Tuning(max(min_rows, 32), 64, 4, stages, True)


def _padded(dim: int) -> int:
    """The least size that a matrix instruction takes for this many dimensions."""
    return int(max(16, triton.next_power_of_2(dim)))


@torch.library.custom_op("minedraft::attend", mutates_args=())
def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    bounds: Tensor | None,
    query_start_loc: Tensor,
    tables: Tensor,
    window: int,
    scale: float,
    softcap: float,
    sinks: Tensor | None = None,
    rope_dim: int = 0,
) -> Tensor:
    """Computes attention. The result is [tokens, heads * head_dim].

    `queries` is [tokens, heads * (head_dim + rope_dim)], where `rope_dim` is 0 unless the cache is latent.
    """
    gpu, (_, kv_heads, block_size, head_dim) = current_gpu(), values.shape
    tokens, heads, dims = len(queries), queries.shape[1] // (head_dim + rope_dim), _padded(head_dim)
    if rope_dim:
        kv_heads = heads // max(size for size in range(1, _MAX_LATENT_GROUP + 1) if heads % size == 0)
    group, sequences, table_positions = heads // kv_heads, len(query_start_loc) - 1, tables.shape[1] * block_size
    tuning = _tune(gpu, group, dims, values.element_size(), tokens > PREFILL_TOKENS)
    max_tiles, chunks = min(tokens, sequences + tokens // (tuning.rows // group)), count_chunks(table_positions)
    wanted = triton.cdiv(4 * gpu.multiprocessors, kv_heads)  # splitting aims at two waves of programs
    scratch_tokens = min(tokens, _MAX_SCRATCH_BYTES // (heads * chunks * (head_dim + 2) * 4)) if chunks > 1 else 0

    out = queries.new_empty((tokens, heads * head_dim))
    chunk_accs = queries.new_empty((chunks, max(1, scratch_tokens), heads, head_dim), dtype=torch.float32)
    scratch = chunk_accs, chunk_accs.new_empty((*chunk_accs.shape[:3], 2)), positions.new_empty((tokens, 3))
    # Only the multiply-adds that the source names are fused, so that both kernels and all tiles round alike.
    attend_kernel[(min(max_tiles + wanted, max_tiles * chunks) * kv_heads,)](
        *(aligned(queries), keys, values, out, *scratch, positions, bounds, query_start_loc),
        *(tables, tables.stride(0), table_positions, sequences, chunks, wanted, scratch_tokens, window),
        *((softcap or scale) * math.log2(math.e), scale / softcap if softcap else None, sinks),
        *(kv_heads, group, head_dim, block_size, tuning.rows, tuning.columns, dims),
        *(max(128, triton.next_power_of_2(sequences)), tuning.skip_masks, rope_dim, _padded(rope_dim)),
        num_warps=tuning.warps,
        num_stages=tuning.stages,
        enable_fp_fusion=False,
        **gpu.dot_options,
    )
    if scratch_tokens:
        merged_heads = max(1, _MERGED_ELEMENTS // dims)
        merge_kernel[tokens, triton.cdiv(heads, merged_heads)](
            *scratch, out, scratch_tokens, sinks, heads, head_dim, merged_heads, dims, enable_fp_fusion=False
        )
    return out


@attend.register_fake
def _empty_output(queries: Tensor, keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return queries.new_empty((len(queries), queries.shape[1] // keys.shape[2] * values.shape[3]))
