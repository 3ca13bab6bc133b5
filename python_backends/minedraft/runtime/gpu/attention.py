"""Paged attention for ragged batches, and the KV write. Pages are [blocks, kv_heads, block_size, head_dim].

A tile is up to TILE_TOKENS tokens of one sequence, with all the query heads of one KV head. The grid
depends only on shapes, so that a graph can hold it: a program with no tile ends at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 512  # enough to fill a GPU; with fewer tiles, contexts are split
_MOST_SPLITS = 32
_SHORTEST_SPLIT = 256  # positions
_PREFILL_TOKENS = 512
# These change from pass to pass, and Triton would compile again for each new alignment or size of 1.
_LAYOUT = ["positions", "owners", "tables", "table_stride"]


@triton.jit(do_not_specialize=_LAYOUT)
def store_kernel(
    new_keys, key_stride, new_values, value_stride, keys, values, positions, owners, tables, table_stride,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(positions + token)
    block = tl.load(tables + tl.load(owners + token) * table_stride + position // BLOCK_SIZE).to(tl.int64)
    dims = tl.arange(0, DIMS)
    real = dims < HEAD_DIM
    source = kv_head * HEAD_DIM + dims
    slot = ((block * KV_HEADS + kv_head) * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM + dims
    tl.store(keys + slot, tl.load(new_keys + token * key_stride + source, real), real)
    tl.store(values + slot, tl.load(new_values + token * value_stride + source, real), real)


@triton.jit
def _find_tile(program, owners, starts, sequences, TILE_TOKENS: tl.constexpr):
    """Its sequence and its tokens, start..end.

    The first programs take each sequence's first tile. The others look at every TILE_TOKENS-th token
    of the batch, exactly one of which falls in the stretch that leads up to each later tile.
    """
    later = program >= sequences
    probe = tl.where(later, (program - sequences) * TILE_TOKENS, 0)
    sequence = tl.where(later, tl.load(owners + probe), program)
    begin, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    start = tl.where(later, begin + tl.cdiv(probe - begin, TILE_TOKENS) * TILE_TOKENS, begin)
    return sequence, start, tl.where(later & (probe == begin), start, tl.minimum(end, start + TILE_TOKENS))


@triton.jit(do_not_specialize=[*_LAYOUT, "starts", "sequences", "splits", "window"])
def attend_kernel(
    queries, query_stride, keys, values, out, log_totals, positions, bounds, owners, starts, tables, table_stride,
    sequences, splits, window, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIMS: tl.constexpr, SHORTEST_SPLIT: tl.constexpr,
    CAPPED: tl.constexpr, BOUNDED: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """`out` is [tokens, heads, splits, head_dim], and `log_totals` has each split's share of the softmax."""
    kv_head, split = tl.program_id(1), tl.program_id(2)
    sequence, start, end = _find_tile(tl.program_id(0), owners, starts, sequences, ROWS // GROUP)
    if start >= end:
        return
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIMS)
    live, real = start + rows // GROUP < end, dims[None, :] < HEAD_DIM
    token = tl.minimum(start + rows // GROUP, end - 1).to(tl.int64)
    head = kv_head * GROUP + rows % GROUP
    if BOUNDED:
        firsts, lasts = tl.load(bounds + 2 * token), tl.load(bounds + 2 * token + 1)
    else:
        lasts = tl.load(positions + token)
        firsts = tl.where(window > 0, lasts + 1 - window, 0)
    low, high = tl.maximum(tl.min(firsts), 0), tl.max(lasts) + 1
    if SPLIT:
        length = tl.maximum(tl.cdiv(tl.cdiv(high - low, splits), COLUMNS) * COLUMNS, SHORTEST_SPLIT)
        low += split * length
        high = tl.minimum(high, low + length)

    query = tl.load(queries + (token * query_stride + head * HEAD_DIM)[:, None] + dims[None, :], real, 0.0)
    most = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row which has seen nothing yet has no NaN
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, DIMS], tl.float32)
    for column in range(low, high, COLUMNS):
        seen = column + tl.arange(0, COLUMNS)
        inside = seen < high
        block = tl.load(tables + sequence * table_stride + seen // BLOCK_SIZE, inside, 0).to(tl.int64)
        slots = (((block * KV_HEADS + kv_head) * BLOCK_SIZE + seen % BLOCK_SIZE) * HEAD_DIM)[:, None] + dims[None, :]
        key = tl.load(keys + slots, inside[:, None] & real, 0.0)
        value = tl.load(values + slots, inside[:, None] & real, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAPPED:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh, which the language lacks
        visible = inside[None, :] & (seen[None, :] >= firsts[:, None]) & (seen[None, :] <= lasts[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(most, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(most - higher)
        total = total * fade + tl.sum(weights, 1)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        most = higher

    place = (token * (KV_HEADS * GROUP) + head) * splits + split
    found = total > 0
    total = tl.where(found, total, 1.0)
    if SPLIT:
        tl.store(log_totals + place, tl.where(found, most + tl.log(total), float("-inf")), live)
    tl.store(out + place[:, None] * HEAD_DIM + dims[None, :], mixed / total[:, None], (live & found)[:, None] & real)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(parts, log_totals, out, splits, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr, SPLITS: tl.constexpr):
    query = tl.program_id(0).to(tl.int64)
    each, dims = tl.arange(0, SPLITS), tl.arange(0, DIMS)
    logs = tl.load(log_totals + query * splits + each, each < splits, float("-inf"))
    weights = tl.exp(logs - tl.max(logs))
    written = (logs > float("-inf"))[:, None] & (dims < HEAD_DIM)[None, :]
    mixed = tl.load(parts + (query * splits + each)[:, None] * HEAD_DIM + dims[None, :], written, 0.0)
    tl.store(out + query * HEAD_DIM + dims, tl.sum(mixed * weights[:, None], 0) / tl.sum(weights), dims < HEAD_DIM)


def _dims(head_dim: int) -> int:
    return max(16, int(triton.next_power_of_2(head_dim)))


@torch.library.custom_op("minedraft::store", mutates_args=("keys", "values"))
def store(
    new_keys: Tensor,
    new_values: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    owners: Tensor,
    tables: Tensor,
) -> None:
    """The new ones are [tokens, kv_heads * head_dim]."""
    _, kv_heads, block_size, head_dim = values.shape
    store_kernel[len(positions), kv_heads](
        *(new_keys, new_keys.stride(0), new_values, new_values.stride(0), keys, values),
        *(positions, owners, tables, tables.stride(0), kv_heads, head_dim, block_size, _dims(head_dim)),
    )


@torch.library.custom_op("minedraft::attend", mutates_args=())
def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    bounds: Tensor | None,
    owners: Tensor,
    starts: Tensor,
    tables: Tensor,
    window: int,
    scale: float,
    softcap: float,
) -> Tensor:
    """`queries` and the result are [tokens, heads * head_dim]."""
    _, kv_heads, block_size, head_dim = values.shape
    tokens, heads, dims = len(queries), queries.shape[1] // head_dim, _dims(head_dim)
    group, sequences = heads // kv_heads, len(starts) - 1
    # A tile's operands must fit the 64 KB of shared memory that the smallest of these GPUs has.
    columns = max(16, min(64, 16384 // (dims * values.element_size())))
    rows = 64 if tokens > _PREFILL_TOKENS else max(16, min(64, triton.next_power_of_2(8 * group)))
    rows = max(min(rows, columns), triton.next_power_of_2(group))
    longest = tables.shape[1] * block_size
    splits = min(_PROGRAMS // (kv_heads * triton.cdiv(tokens, 4)), _MOST_SPLITS, triton.cdiv(longest, _SHORTEST_SPLIT))
    splits = max(1, splits)

    out = queries.new_empty(queries.shape)
    log_totals = queries.new_empty((tokens * heads, splits), dtype=torch.float32)
    parts = log_totals.new_empty((tokens * heads, splits, head_dim)) if splits > 1 else out
    attend_kernel[sequences + triton.cdiv(tokens, rows // group), kv_heads, splits](
        *(queries, queries.stride(0), keys, values, parts, log_totals),
        *(positions, log_totals if bounds is None else bounds, owners, starts, tables, tables.stride(0)),
        *(sequences, splits, window, scale, softcap, kv_heads, group, head_dim, block_size),
        *(rows, columns, dims, _SHORTEST_SPLIT, softcap > 0, bounds is not None, splits > 1),
        num_stages=2 if dims * values.element_size() <= 512 else 1,
    )
    if splits > 1:
        merge_kernel[(tokens * heads,)](parts, log_totals, out, splits, head_dim, dims, _MOST_SPLITS)
    return out


@attend.register_fake
def _attend_shape(queries: Tensor, *_: object) -> Tensor:
    return queries.new_empty(queries.shape)
