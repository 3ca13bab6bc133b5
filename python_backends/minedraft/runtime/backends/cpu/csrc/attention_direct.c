// Multiplies tiles of queries by keys and values in the KV cache. See attention_direct.h.
#include "attention_direct.h"

#define ELEMENT_BYTES 2L

void start_chunk(DirectChunk *chunk, const KvRange *range, int start, int of_values, int tiles) {
    const Attention *a = range->attention;
    chunk->range = range, chunk->prefetched = 0, chunk->step = CEIL_DIV(LINE, tiles);
    // Keys are prefetched in memory order, like values. Each chunk reads from all over its block, so they must be a block ahead.
    const int lead = of_values ? 0 : MAX(0, a->block_size - CHUNK);
    for (int i = 0; i < STRIPS; i++) {
        // A strip outside the range may have no block. Its scores are masked later, so any other strip will do.
        const int position = MAX(range->first, MIN(start + i * STRIP, range->end - 1)) / STRIP * STRIP;
        chunk->strips[i] = (of_values ? a->values : a->keys) + slot_offset(range, position, of_values ? a->head_dim : 1, a->dtype);
        chunk->ahead[i] = address_ahead(range, start + lead + i * STRIP, of_values, a->head_dim, a->dtype);
    }
}

// A block's part is too short for the CPU's own prefetcher. A line of each strip in turn arrives faster than one strip at a time.
INLINE void prefetch_strips(DirectChunk *chunk, long step) {
    UNROLL for (int i = 0; i < STRIPS; i++) prefetch_from_memory(chunk->ahead[i] + chunk->prefetched);
    chunk->prefetched += step;
}

// Prefetches as fast as a tile reads, if it is called for each term of the tile's sums.
INLINE void prefetch_at_term(DirectChunk *chunk, long term, int vectors) {
    if (term % (STRIPS * LINE / (vectors * LANES * ELEMENT_BYTES)) == 0) prefetch_strips(chunk, chunk->step);
}

void finish_chunk(DirectChunk *chunk) {
    while (chunk->prefetched < STRIP * chunk->range->attention->head_dim * ELEMENT_BYTES) prefetch_strips(chunk, LINE);
}

// Loads a vector of the cache as floats, or with `paired` as pairs with the vector at `high`.
INLINE vf load_operand(const char *low, const char *high, int dtype, int paired) {
#if TUNED_FOR_ZEN && defined(__AVX512F__)
    // On Zen a permutation of words is one instruction. Widening and shifting take up to four, and more registers than are free.
    const __m512i indices = (__m512i)(lane_indices() * 0x10001 + (2 * LANES << 16));
    const __m512i words = _mm512_castsi256_si512(_mm256_loadu_si256((const void *)low));
    if (paired) return (vf)_mm512_permutex2var_epi16(words, indices, _mm512_castsi256_si512(_mm256_loadu_si256((const void *)high)));
    if (dtype == BF16) return (vf)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, indices, words);
#endif
    return paired ? pair_up(load_bf16(low), load_bf16(high)) : load_cached(low, dtype);
}

// `queries`, `dtype` and `paired` are constants after inlining.
INLINE void multiply_keys_of(DirectChunk *chunk, DirectTile tile, int queries, int dtype, int paired) {
    const long dim = chunk->range->attention->head_dim, stride = chunk->range->attention->block_size * ELEMENT_BYTES;
    const int vectors = tile_vectors(queries), width = vectors * LANES;
    for (int column = tile.first / width * width; column < tile.end; column += width) {
        const char *strips[STRIPS];
        UNROLL for (int i = 0; i < width / STRIP; i++) strips[i] = chunk->strips[column / STRIP + i];
        TileSums sums;
        start_tile(sums, queries, NULL);
        long d = 0, offset = 0;
        _Pragma("GCC unroll 1") do {
            prefetch_at_term(chunk, d, vectors);
            vf row[4];
            UNROLL for (int v = 0; v < vectors; v++) {
                const char *keys = strips[v * LANES / STRIP] + offset + v * LANES % STRIP * ELEMENT_BYTES;
                row[v] = load_operand(keys, keys + stride, dtype, paired);
            }
            add_to_tile(sums, queries, tile.x + (d >> paired), tile.x_stride, row, paired);
            offset += stride << paired;
        } while ((d += 1 + paired) < dim);
        store_tile(sums, queries, &tile.sums[0][column]);
    }
}

INLINE void multiply_values_of(DirectChunk *chunk, DirectTile tile, int queries, int dtype, int paired) {
    static const char zeros[CHUNK * ELEMENT_BYTES];
    const long dim = chunk->range->attention->head_dim, stride = dim * ELEMENT_BYTES;
    const int vectors = tile_vectors(queries);
    for (long d = 0; d < dim; d += vectors * LANES) {
        float *out = &tile.sums[d / CHUNK * tile.slice_rows][d % CHUNK];
        TileSums sums;
        start_tile(sums, queries, out);
        long i = tile.first >> paired << paired;
        do {
            const char *values = chunk->strips[i / STRIP] + i % STRIP * stride + d * ELEMENT_BYTES;
            const long strip_end = MIN(tile.end, ROUND_UP(i + 1, STRIP));
            _Pragma("GCC unroll 1") do {
                prefetch_at_term(chunk, i, vectors);
                // One position of a pair may be outside the range, and its slot may hold a NaN.
                const char *low = paired && i < tile.first ? zeros : values, *high = i + 1 < tile.end ? values + stride : zeros;
                vf row[4];
                UNROLL for (int v = 0; v < vectors; v++)
                    row[v] = load_operand(low + v * LANES * ELEMENT_BYTES, high + v * LANES * ELEMENT_BYTES, dtype, paired);
                add_to_tile(sums, queries, tile.x + (i >> paired), tile.x_stride, row, paired);
                values += stride << paired;
            } while ((i += 1 + paired) < strip_end);
        } while (i < tile.end);
        store_tile(sums, queries, out);
    }
}

#define CASE(name, n, dtype, paired) case n: return name##_of(chunk, *tile, n, dtype, paired)
#define SWITCH(...) switch (tile->queries) { FOR_EACH_COUNT(__VA_ARGS__) }
#define FOR_EACH_COUNT(name, ...) \
    CASE(name, 1, __VA_ARGS__); CASE(name, 2, __VA_ARGS__); CASE(name, 3, __VA_ARGS__); \
    CASE(name, 4, __VA_ARGS__); CASE(name, 5, __VA_ARGS__); CASE(name, 6, __VA_ARGS__);
#define DEFINE(name)                                                                \
    void name(DirectChunk *chunk, const DirectTile *tile) {                         \
        if (HAS_BF16_DOT && !HAS_AMX && chunk->range->paired) SWITCH(name, BF16, 1) \
        else if (chunk->range->attention->dtype == BF16) SWITCH(name, BF16, 0)      \
        else SWITCH(name, F16, 0)                                                   \
    }
DEFINE(multiply_keys)
DEFINE(multiply_values)
