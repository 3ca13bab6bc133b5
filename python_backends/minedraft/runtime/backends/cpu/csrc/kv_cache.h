// Addresses and element types of the paged KV cache.
#pragma once

#include "kernels.h"

// Where one KV head of a block starts, in elements. It is the same for keys and values.
INLINE long block_offset(const Attention *a, int block, int kv_head) {
    return ((long)block * a->kv_heads + kv_head) * a->head_dim * a->block_size;
}

// A latent cache is one tensor, in the layout of values. A row is a key, and its start is the value.
INLINE int is_latent(const Attention *a) { return a->keys == a->values; }

// The block table of the token's sequence. Entries before a sliding window are stale, and must not be read.
INLINE const int32_t *block_table(const Attention *a, const AttentionMetadata *metadata, int token) {
    long row = (long)metadata->request_indices[token] * metadata->table_width;
    return metadata->block_tables + (long)a->group * metadata->group_stride + row;
}

INLINE long kv_width(const Attention *a) { return (long)a->kv_heads * a->head_dim; }

// A token's key, if it is a sibling, or else NULL. Its value is kv_width further on.
INLINE float *sibling_kv(const Attention *a, const AttentionMetadata *metadata, int token, int kv_head) {
    const long sibling = token - (metadata->tokens - metadata->siblings);
    return sibling < 0 ? NULL : metadata->sibling_kv + sibling * 2 * kv_width(a) + kv_head * a->head_dim;
}

INLINE vf load_cached(const char *p, int dtype) {
    if (dtype == F32) return load(p);
    if (dtype == BF16) return load_bf16(p);
    return load_f16(p);
}
