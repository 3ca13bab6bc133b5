"""Triton kernels for a gated delta net. backends/delta_rule.py defines the result.

There are three launches: the convolution of every token, the recurrence of every sequence, and the gated norm of
every token. The recurrence takes one token at a time, new or replayed, so its bits do not depend on where passes end.
Only the last launch overwrites log entries or lengths that the first two read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minedraft.runtime.attention_metadata import AttentionMetadata
from minedraft.runtime.backends.cuda.rowwise import aligned
from minedraft.runtime.backends.delta_rule import QK_EPSILON, DeltaRule, DeltaWeights
from minedraft.runtime.kv_cache import LayerCache

_HEADS_PER_PROGRAM = 8
_COLUMNS_PER_PROGRAM = 16  # of a head's matrix; few, so that one sequence's prefill has many programs
# These change from pass to pass, and Triton would compile again for each new alignment or size of 1.
_METADATA = ["positions", "request_indices", "starts", "tables", "table_stride", "committed_ends", "num_tokens"]


@triton.jit
def _saved_state(table, position, wanted, num_running, ODD: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    """The saved state that is written at `position`, or with ODD restored there; else -1. See state_table.py."""
    entry = tl.load(table + position // BLOCK_SIZE - 1, wanted & (position > 0) & (position % BLOCK_SIZE == 0), 0)
    return tl.where((entry < -1) & ((entry & 1) == ODD), num_running + (-2 - entry) // 2, -1).to(tl.int64)


@triton.jit
def _sequence(
    index, positions, starts, table, committed_ends, lengths, num_running,
    MAX_DRAFTS: tl.constexpr, HELD_BACK: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Describes a sequence as `Sequence` in csrc/delta_rule.c does. `real` is false for padding and empty rows."""
    token, own = tl.load(starts + index), tl.load(table).to(tl.int64)
    count = tl.load(starts + index + 1) - token
    real = (count > 0) & (own < num_running)
    start = tl.load(positions + token, real, 0)
    restored = _saved_state(table, start, real, num_running, 1, BLOCK_SIZE)
    length = tl.where(restored < 0, tl.minimum(start, tl.load(lengths + own, real, 0)), start)
    new_length = length
    if committed_ends is not None:
        new_length = tl.maximum(length, tl.minimum(start + count, tl.load(committed_ends + index)) - HELD_BACK)
    first, source = tl.maximum(length, start - MAX_DRAFTS), tl.where(restored < 0, own, restored)
    return real, token, start, start + count, first, own, source, length, new_length


@triton.jit
def _input(new, logged, is_new, mask):
    """Loads from this pass's inputs or from the log, rounded to the log's dtype."""
    fresh = tl.load(new, mask & is_new, 0.0).to(logged.dtype.element_ty)
    return tl.where(is_new, fresh, tl.load(logged, mask & ~is_new, 0.0)).to(tl.float32)


@triton.jit(do_not_specialize=_METADATA)
def convolve_kernel(
    qkv, qkv_stride, b, b_stride, a, a_stride, conv, decay_rates, dt_bias, rows, log, lengths, num_running,
    positions, request_indices, starts, tables, table_stride, committed_ends, num_tokens,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    CONV_SIZE: tl.constexpr, MAX_DRAFTS: tl.constexpr, HELD_BACK: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr, DIMS: tl.constexpr, EPSILON: tl.constexpr,
):  # fmt: skip
    """Fills HEADS heads of one of `rows`: queries, keys, values, betas and decays.

    The pass's tokens come first, and then MAX_DRAFTS rows for each sequence's replayed tokens.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    WIDTH: tl.constexpr = CHANNELS + 2 * VALUE_HEADS
    LOG_SIZE: tl.constexpr = CONV_SIZE - 1 + MAX_DRAFTS
    row = tl.program_id(0)
    is_new, replayed = row < num_tokens, tl.maximum(row - num_tokens, 0)
    index = tl.load(request_indices + row, is_new, 0) + replayed // MAX_DRAFTS
    table = tables + index * table_stride
    real, token, start, _end, first, own, source, _length, _new_length = _sequence(
        index, positions, starts, table, committed_ends, lengths, num_running, MAX_DRAFTS, HELD_BACK, BLOCK_SIZE
    )
    position = tl.where(is_new, start + row - token, first + replayed % MAX_DRAFTS)
    if ~(real & (is_new | (position < start))):
        return
    saved = _saved_state(table, position + 1, is_new, num_running, 0, BLOCK_SIZE)

    heads, dims = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, DIMS)[None, :]
    value_heads = heads - 2 * KEY_HEADS
    is_value = (value_heads >= 0)[:, None]
    columns = dims + heads[:, None] * KEY_DIM + tl.maximum(value_heads, 0)[:, None] * (VALUE_DIM - KEY_DIM)
    mask = (value_heads < VALUE_HEADS)[:, None] & tl.where(is_value, dims < VALUE_DIM, dims < KEY_DIM)
    total = tl.zeros((HEADS, DIMS), tl.float32)
    for tap in tl.static_range(CONV_SIZE):
        read = position + 1 - CONV_SIZE + tap
        exists, entry = mask & (read >= 0), (read + LOG_SIZE) % LOG_SIZE * WIDTH + columns
        new = qkv + (token + read - start).to(tl.int64) * qkv_stride + columns
        x = _input(new, log + source * (LOG_SIZE * WIDTH) + entry, read >= start, exists)
        total += x * tl.load(conv + tap * CHANNELS + columns, mask, 0.0)
        # A saved state takes the convolution's history with it, and a restored one gives it back.
        if tap > 0:
            tl.store(log + saved * (LOG_SIZE * WIDTH) + entry, x, exists & (saved >= 0))
        if tap < CONV_SIZE - 1:
            tl.store(log + own * (LOG_SIZE * WIDTH) + entry, x, exists & (source != own) & (position == start))
    total *= tl.sigmoid(total)
    scale = tl.rsqrt(tl.sum(total * total, 1) + EPSILON) * tl.where(heads < KEY_HEADS, KEY_DIM**-0.5, 1.0)
    out = rows + row.to(tl.int64) * WIDTH
    tl.store(out + columns, tl.where(is_value, total, total * scale[:, None]), mask)

    gated = (value_heads >= 0) & (value_heads < VALUE_HEADS)
    logged = log + (source * LOG_SIZE + position % LOG_SIZE) * WIDTH + CHANNELS + value_heads
    beta = tl.sigmoid(_input(b + row.to(tl.int64) * b_stride + value_heads, logged, is_new, gated))
    step = _input(a + row.to(tl.int64) * a_stride + value_heads, logged + VALUE_HEADS, is_new, gated)
    step += tl.load(dt_bias + value_heads, gated, 0.0)
    # This is softplus. Far below 0, adding 1 would round the exponential away, so a series takes over.
    small = tl.exp(-tl.abs(step))
    step = tl.maximum(step, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    tl.store(out + CHANNELS + value_heads, beta, gated)
    decay = tl.exp(tl.load(decay_rates + value_heads, gated, 0.0) * step)
    tl.store(out + CHANNELS + VALUE_HEADS + value_heads, decay, gated)


@triton.jit
def _token(
    row, wanted, head, dims, columns,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
):  # fmt: skip
    """Loads one value head's query, key, value, beta and decay from a row of `convolve_kernel`."""
    keys, values = row + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + dims, row + 2 * KEY_HEADS * KEY_DIM
    gates, in_key = values + VALUE_HEADS * VALUE_DIM + head, wanted & (dims < KEY_DIM)
    query, key = tl.load(keys, in_key, 0.0), tl.load(keys + KEY_HEADS * KEY_DIM, in_key, 0.0)
    value = tl.load(values + head * VALUE_DIM + columns, wanted & (columns < VALUE_DIM), 0.0)
    return query, key, value, tl.load(gates, wanted, 0.0), tl.load(gates + VALUE_HEADS, wanted, 0.0)


@triton.jit(do_not_specialize=_METADATA)
def recurrence_kernel(
    rows, outputs, matrices, lengths, num_running,
    positions, request_indices, starts, tables, table_stride, committed_ends, num_tokens,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    CONV_SIZE: tl.constexpr, MAX_DRAFTS: tl.constexpr, HELD_BACK: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """Runs one sequence over COLUMNS columns of one head's matrix, which is stored as [value_dim, key_dim]."""
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * (VALUE_DIM + 2)
    STATE: tl.constexpr = VALUE_HEADS * VALUE_DIM * KEY_DIM
    index, head = tl.program_id(0), tl.program_id(1)
    table = tables + index * table_stride
    real, token, start, end, first, own, source, length, new_length = _sequence(
        index, positions, starts, table, committed_ends, lengths, num_running, MAX_DRAFTS, HELD_BACK, BLOCK_SIZE
    )
    if ~real:
        return
    columns, dims = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[:, None], tl.arange(0, DIMS)[None, :]
    cells, mask = matrices + (head * VALUE_DIM + columns) * KEY_DIM + dims, (columns < VALUE_DIM) & (dims < KEY_DIM)
    matrix = tl.load(cells + source * STATE, mask & (start > 0), 0.0)
    if (new_length == length) & ((start == 0) | (source != own)):
        tl.store(cells + own * STATE, matrix, mask)

    # What to add to a position to get its row.
    to_new, to_replayed = (token - start).to(tl.int64), (num_tokens + index * MAX_DRAFTS - first).to(tl.int64)
    row = rows + (first + tl.where(first < start, to_replayed, to_new)) * WIDTH
    query, key, value, beta, decay = _token(row, real, head, dims, columns, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM)
    for done in range(first + 1, end + 1):
        # The next token's loads are issued first, so that they overlap with this token's arithmetic.
        row = rows + (done + tl.where(done < start, to_replayed, to_new)) * WIDTH
        following = _token(row, done < end, head, dims, columns, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM)
        saved = _saved_state(table, done, done > start, num_running, 0, BLOCK_SIZE)
        matrix *= decay
        matrix += beta * (value - tl.sum(matrix * key, 1, keep_dims=True)) * key
        out = outputs + ((done - 1 + to_new) * VALUE_HEADS + head) * VALUE_DIM + columns
        tl.store(out, tl.sum(matrix * query, 1, keep_dims=True), (columns < VALUE_DIM) & (done > start))
        if done == new_length:
            tl.store(cells + own * STATE, matrix, mask)
        if saved >= 0:
            tl.store(cells + saved * STATE, matrix, mask)
        query, key, value, beta, decay = following


@triton.jit(do_not_specialize=_METADATA)
def gate_and_log_kernel(
    qkv, qkv_stride, b, b_stride, a, a_stride, z, z_stride, outputs, norm, epsilon, out, log, lengths, num_running,
    positions, request_indices, starts, tables, table_stride, committed_ends, num_tokens,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    CONV_SIZE: tl.constexpr, MAX_DRAFTS: tl.constexpr, HELD_BACK: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr, DIMS: tl.constexpr, SHARE: tl.constexpr,
):  # fmt: skip
    """Computes the gated norm of HEADS heads of one token, and logs SHARE of its channels if a later pass needs them.

    Other programs may read the length after this one has advanced it. They find the same new length either way.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    LOG_SIZE: tl.constexpr = CONV_SIZE - 1 + MAX_DRAFTS
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    index = tl.load(request_indices + row)
    table = tables + index * table_stride
    real, token, start, _end, _first, own, _source, _length, new_length = _sequence(
        index, positions, starts, table, committed_ends, lengths, num_running, MAX_DRAFTS, HELD_BACK, BLOCK_SIZE
    )
    heads, dims = part * HEADS + tl.arange(0, HEADS), tl.arange(0, DIMS)[None, :]
    cells = (row * VALUE_HEADS + heads[:, None]) * VALUE_DIM + dims
    mask = (heads < VALUE_HEADS)[:, None] & (dims < VALUE_DIM)
    x = tl.load(outputs + cells, mask & real, 0.0)
    gate = tl.load(z + row * z_stride + heads[:, None] * VALUE_DIM + dims, mask & real, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / VALUE_DIM + epsilon) * tl.load(norm + dims, dims < VALUE_DIM, 0.0)
    tl.store(out + cells, x * gate * tl.sigmoid(gate), mask)

    position = start + row - token
    if real & (position > new_length - CONV_SIZE) & (position < new_length + MAX_DRAFTS):
        entry = log + (own * LOG_SIZE + position % LOG_SIZE) * (CHANNELS + 2 * VALUE_HEADS)
        channels, gated = part * SHARE + tl.arange(0, SHARE), heads < VALUE_HEADS
        tl.store(entry + channels, tl.load(qkv + row * qkv_stride + channels, channels < CHANNELS), channels < CHANNELS)
        tl.store(entry + CHANNELS + heads, tl.load(b + row * b_stride + heads, gated), gated)
        tl.store(entry + CHANNELS + VALUE_HEADS + heads, tl.load(a + row * a_stride + heads, gated), gated)
    tl.store(lengths + own, new_length, real & (row == token) & (part == 0))


def _with_stride(x: Tensor) -> tuple[Tensor, int]:
    """Returns `x` and its rows' stride. Columns of a merged projection are not copied, unless they are misaligned."""
    if x.stride(1) != 1 or x.data_ptr() % 16:
        x = aligned(x)
    return x, x.stride(0)


@torch.library.custom_op("minedraft::delta_rule", mutates_args=("matrices", "lengths", "log"))
def delta_rule(
    z: Tensor,
    inputs: list[Tensor],
    weights: list[Tensor],
    epsilon: float,
    matrices: Tensor,
    lengths: Tensor,
    log: Tensor,
    num_running: int,
    indices: list[Tensor],
    committed_ends: Tensor | None,
    sizes: list[int],
) -> Tensor:
    """`inputs` are qkv, b and a. `indices` and `sizes` are as `TritonDeltaRule.run` lists them."""
    strided, tables = [each for x in inputs for each in _with_stride(x)], indices[-1]
    key_heads, value_heads, key_dim, value_dim, _, max_drafts, *_ = sizes
    shared = (lengths, num_running, *indices, tables.stride(0), committed_ends, len(z), *sizes)
    rows = matrices.new_empty(len(z) + len(tables) * max_drafts, log.shape[2])
    outputs, out = matrices.new_empty(z.shape), z.new_empty(z.shape)
    power_of_2, heads = triton.next_power_of_2, _HEADS_PER_PROGRAM
    dims = power_of_2(max(key_dim, value_dim))
    # With the default of four warps, Triton 3.6 spills registers on sm_90.
    convolve_kernel[len(rows), triton.cdiv(2 * key_heads + value_heads, heads)](
        *strided, *weights[:3], rows, log, *shared, heads, dims, QK_EPSILON, num_warps=8
    )
    recurrence_kernel[len(tables), value_heads, triton.cdiv(value_dim, _COLUMNS_PER_PROGRAM)](
        rows, outputs, matrices, *shared, _COLUMNS_PER_PROGRAM, power_of_2(key_dim), num_warps=2
    )
    parts = triton.cdiv(value_heads, heads)
    share = power_of_2(triton.cdiv(inputs[0].shape[1], parts))
    gate_and_log_kernel[len(z), parts](
        *strided, *_with_stride(z), outputs, weights[3], epsilon, out, log, *shared, heads, power_of_2(value_dim), share
    )
    return out


delta_rule.register_fake(lambda z, *_: z.new_empty(z.shape))


class TritonDeltaRule(DeltaRule):
    def run(
        self,
        cache: LayerCache,
        metadata: AttentionMetadata,
        weights: DeltaWeights,
        qkv: Tensor,
        z: Tensor,
        b: Tensor,
        a: Tensor,
    ) -> Tensor:
        states, tables = cache.recurrent, metadata.block_tables[cache.group]
        assert states is not None
        out: Tensor = delta_rule(
            *(z, [qkv, b, a], list(weights[:4]), weights.epsilon),
            *(states.matrices, states.lengths, states.log, states.num_running),
            [metadata.positions, metadata.request_indices, metadata.query_start_loc, tables],
            metadata.committed_ends,
            [*states.spec, states.max_drafts, states.held_back, states.block_size],
        )
        return out
