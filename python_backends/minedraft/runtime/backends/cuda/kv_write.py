"""Triton kernels that write the KV cache, whose keys and values are both [blocks, kv_heads, block_size, head_dim]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minedraft.runtime.backends.cuda.rowwise import aligned

_HEADS_PER_PROGRAM = 8
# These change from pass to pass, and Triton would compile again for each new alignment or size of 1.
_METADATA = ["positions", "request_indices", "tables", "table_stride"]


@triton.jit
def _cache_offsets(
    token, kv_heads, positions, request_indices, tables, table_stride,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Where each of the token's `kv_heads` starts in the cache."""
    position = tl.load(positions + token)
    block = tl.load(tables + tl.load(request_indices + token) * table_stride + position // BLOCK_SIZE).to(tl.int64)
    return ((block * KV_HEADS + kv_heads) * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM


@triton.jit
def _write(keys, values, cells, key, value, mask):
    """Stores [heads, dims] of one token. A value that is not finite is stored as 0, and makes its key NaN."""
    value = value.to(values.dtype.element_ty).to(tl.float32)
    poison = tl.sum(value * 0, 1)[:, None]
    tl.store(keys + cells, key.to(tl.float32) + poison, mask)
    tl.store(values + cells, tl.where(tl.abs(value) < float("inf"), value, 0.0), mask)


@triton.jit(do_not_specialize=_METADATA)
def store_kernel(
    new_keys, key_stride, new_values, value_stride, keys, values, positions, request_indices, tables, table_stride,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads, dims = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, DIMS)[None, :]
    source, mask = heads * HEAD_DIM + dims, (heads < KV_HEADS) & (dims < HEAD_DIM)
    slots = _cache_offsets(
        token, heads, positions, request_indices, tables, table_stride, KV_HEADS, HEAD_DIM, BLOCK_SIZE
    )
    key = tl.load(new_keys + token * key_stride + source, mask, 0.0)
    _write(keys, values, slots + dims, key, tl.load(new_values + token * value_stride + source, mask, 0.0), mask)


@triton.jit(do_not_specialize=_METADATA)
def store_latent_kernel(
    new_keys, key_stride, keys, positions, request_indices, tables, table_stride,
    HEAD_DIM: tl.constexpr, LATENT_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """Stores one token's row. A latent that is not finite is stored as 0, and makes the rest of the row NaN."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, DIMS)
    slot = _cache_offsets(token, 0, positions, request_indices, tables, table_stride, 1, HEAD_DIM, BLOCK_SIZE)
    key = tl.load(new_keys + token * key_stride + dims, dims < HEAD_DIM, 0.0).to(keys.dtype.element_ty).to(tl.float32)
    row = tl.where(dims < LATENT_DIM, tl.where(tl.abs(key) < float("inf"), key, 0.0), key + tl.sum(key * 0))
    tl.store(keys + slot + dims, row, dims < HEAD_DIM)


@triton.jit
def _norm_weights(query_norm, key_norm, dims, is_query, HEAD_DIM: tl.constexpr):
    mask = dims < HEAD_DIM
    return tl.where(is_query, tl.load(query_norm + dims, mask, 0.0), tl.load(key_norm + dims, mask, 0.0)).to(tl.float32)


@triton.jit(do_not_specialize=_METADATA)
def rotate_and_store_kernel(
    qkv, cosines, sines, query_norm, key_norm, epsilon, queries, keys, values, positions, request_indices, tables,
    table_stride, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr, DIMS: tl.constexpr, ROTARY_DIM: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    """Handles ROWS of one token's heads, which are its queries and then its keys. A key's row also takes its value."""
    token = tl.program_id(0).to(tl.int64)
    heads, dims = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, DIMS)[None, :]
    slots = _cache_offsets(
        token, heads - HEADS, positions, request_indices, tables, table_stride, KV_HEADS, HEAD_DIM, BLOCK_SIZE
    )
    is_query, dim_mask = heads < HEADS, dims < HEAD_DIM
    mask = (heads < HEADS + KV_HEADS) & dim_mask
    key_mask = mask & (heads >= HEADS)
    # RoPE mixes each dimension with its partner in the other half of the rotated part.
    partners = (dims + ROTARY_DIM // 2) % ROTARY_DIM
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM
    if GATED:
        source += (token * HEADS + tl.minimum(heads, HEADS)) * HEAD_DIM
    own, other = tl.load(source + dims, mask, 0.0).to(tl.float32), tl.load(source + partners, mask, 0.0).to(tl.float32)
    value = tl.load(source + KV_HEADS * HEAD_DIM + dims, key_mask, 0.0)
    cosine = tl.load(cosines + token * ROTARY_DIM + dims, dims < ROTARY_DIM, 1.0).to(tl.float32)
    sine = tl.load(sines + token * ROTARY_DIM + dims, dims < ROTARY_DIM, 0.0).to(tl.float32)
    if query_norm is not None:
        inverse = tl.rsqrt(tl.sum(own * own, 1) / HEAD_DIM + epsilon)[:, None]
        own *= inverse * _norm_weights(query_norm, key_norm, dims, is_query, HEAD_DIM)
        other *= inverse * _norm_weights(query_norm, key_norm, partners, is_query, HEAD_DIM)
    rotated = own * cosine + other * sine
    tl.store(queries + (token * HEADS + heads) * HEAD_DIM + dims, rotated, mask & is_query)
    _write(keys, values, slots + dims, rotated, value, key_mask)


@torch.library.custom_op("minedraft::store", mutates_args=("keys", "values"))
def store(
    new_keys: Tensor,
    new_values: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    request_indices: Tensor,
    tables: Tensor,
) -> None:
    """Writes `new_keys` and `new_values`, both [tokens, kv_heads * head_dim], to the cache."""
    _, kv_heads, block_size, head_dim = values.shape
    store_kernel[len(positions), triton.cdiv(kv_heads, _HEADS_PER_PROGRAM)](
        *(new_keys, new_keys.stride(0), new_values, new_values.stride(0), keys, values),
        *(positions, request_indices, tables, tables.stride(0), kv_heads, head_dim, block_size),
        *(_HEADS_PER_PROGRAM, triton.next_power_of_2(head_dim)),
    )


@torch.library.custom_op("minedraft::store_latent", mutates_args=("keys",))
def store_latent(
    new_keys: Tensor, latent_dim: int, keys: Tensor, positions: Tensor, request_indices: Tensor, tables: Tensor
) -> None:
    """Writes `new_keys`, [tokens, head_dim], to a latent cache. The first `latent_dim` of each are also its value."""
    _, _, head_dim, block_size = keys.shape
    store_latent_kernel[(len(positions),)](
        *(new_keys, new_keys.stride(0), keys, positions, request_indices, tables, tables.stride(0)),
        *(head_dim, latent_dim, block_size, triton.next_power_of_2(head_dim)),
    )


def _empty_queries(qkv: Tensor, values: Tensor, gated: bool) -> Tensor:
    return qkv.new_empty((len(qkv), (qkv.shape[1] - 2 * values.shape[1]) // (1 + gated), qkv.shape[2]))


@torch.library.custom_op("minedraft::rotate_and_store", mutates_args=("keys", "values"))
def rotate_and_store(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    request_indices: Tensor,
    tables: Tensor,
    cosines: Tensor,
    sines: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    epsilon: float,
    gated: bool,
) -> Tensor:
    """Implements `FusedOps.rotate_and_store`. `cosines` and `sines` are those of a `Rotation`."""
    _, kv_heads, block_size, head_dim = values.shape
    queries = _empty_queries(qkv, values, gated)
    rotate_and_store_kernel[len(qkv), triton.cdiv(queries.shape[1] + kv_heads, _HEADS_PER_PROGRAM)](
        *(aligned(qkv), aligned(cosines), aligned(sines), query_norm, key_norm, epsilon, queries, keys, values),
        *(positions, request_indices, tables, tables.stride(0), queries.shape[1], kv_heads, head_dim, block_size),
        *(_HEADS_PER_PROGRAM, triton.next_power_of_2(head_dim), cosines.shape[-1], gated),
    )
    return queries


rotate_and_store.register_fake(lambda qkv, _keys, values, *others: _empty_queries(qkv, values, others[-1]))
