// The products of attention.h for a single tile of queries, read straight from the KV cache. They sum in the same
// order as through a panel, which would be used only once.
#include "attention.h"

// `queries`, `dtype` and `paired` are constants after inlining.
INLINE void multiply_keys_of(const KvRange *range, int start, const float *x, long x_stride, Row *sums, int queries, int dtype, int paired) {
    const Attention *a = range->attention;
    const int vectors = tile_vectors(queries), first = MAX(start, range->first) / LANES * LANES, end = MIN(start + CHUNK, range->end);
    const long stride = a->block_size * dtype_bytes(dtype), length = a->head_dim * stride;
    for (int column = 0; start + column < end; column += vectors * LANES) {
        const char *keys[4], *ahead[4];
        UNROLL for (int v = 0; v < vectors; v++) {
            int position = start + column + v * LANES;
            if (position < first || position >= end) position = first;  // masked later
            keys[v] = a->keys + slot_offset(range, position, 1, dtype);
            ahead[v] = address_ahead(range, position, 0, dtype);
        }
        TileSums tile;
        start_tile(tile, queries, NULL);
        const float *word = x;
        _Pragma("GCC unroll 1") for (long offset = 0; offset < length; offset += stride << paired, word++) {
            vf row[4];
            UNROLL for (int v = 0; v < vectors; v++) {
                __builtin_prefetch(ahead[v] + offset, 0, 2);
                row[v] = load_cached(keys[v] + offset, dtype);
                if (paired) row[v] = pair_up(row[v], load_cached(keys[v] + offset + stride, dtype));
            }
            add_to_tile(tile, queries, word, x_stride, row, paired);
        }
        store_tile(tile, queries, &sums[0][column]);
    }
}

INLINE void multiply_values_of(const KvRange *range, int start, const float *x, long x_stride, Row *sums, int queries, int dtype, int paired) {
    const long dim = range->attention->head_dim, bytes = dtype_bytes(dtype);
    const int vectors = tile_vectors(queries);
    _Alignas(LINE) char zeros[(dim + LANES) * bytes];
    const ValueRows values = find_value_rows(range, start, zeros, dtype, paired);
    for (long d = 0; d < dim; d += vectors * LANES) {
        float *out = &sums[d / CHUNK * queries][d % CHUNK];
        TileSums tile;
        start_tile(tile, queries, out);
        _Pragma("GCC unroll 1") for (int i = values.low; i < values.high; i += 1 + paired) {
            vf row[4];
            UNROLL for (int v = 0; v < vectors; v++) {
                const long offset = (d + v * LANES) * bytes;
                UNROLL for (int j = 0; j < 1 + paired; j++) if (v * LANES * bytes % LINE == 0) __builtin_prefetch(values.ahead[i + j] + offset, 0, 2);
                row[v] = load_cached(values.rows[i] + offset, dtype);
                if (paired) row[v] = pair_up(row[v], load_cached(values.rows[i + 1] + offset, dtype));
            }
            add_to_tile(tile, queries, x + (i >> paired), x_stride, row, paired);
        }
        store_tile(tile, queries, out);
    }
}

#define CASE(name, n, dtype, paired) case n: return name##_of(range, start, x, x_stride, sums, n, dtype, paired)
#define SWITCH(...) switch (queries) { FOR_EACH_COUNT(__VA_ARGS__) }
#define FOR_EACH_COUNT(name, ...) \
    CASE(name, 1, __VA_ARGS__); CASE(name, 2, __VA_ARGS__); CASE(name, 3, __VA_ARGS__); \
    CASE(name, 4, __VA_ARGS__); CASE(name, 5, __VA_ARGS__); CASE(name, 6, __VA_ARGS__);
#define DEFINE(name)                                                                                    \
    void name(const KvRange *range, int start, const float *x, long x_stride, int queries, Row *sums) { \
        if (HAS_BF16_DOT && !HAS_AMX && range->paired) SWITCH(name, BF16, 1)                            \
        else if (range->attention->dtype == BF16) SWITCH(name, BF16, 0)                                 \
        else SWITCH(name, F16, 0)                                                                       \
    }
DEFINE(multiply_keys)
DEFINE(multiply_values)
