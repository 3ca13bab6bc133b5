// The two matrix products of attention, over one chunk of positions.
//
// A chunk's keys or values are first copied from their blocks into a panel, which all the queries of a task then read
// from the L1 cache. attention_direct.h does without the copy, where it can.
// Operands are 32-bit words: a float, or with `paired` two consecutive bfloat16 terms of a sum.
// Chunks and pairs are aligned to absolute positions, so a query's sums have the same order in any batch.
#pragma once

#include "amx.h"
#include "kv_cache.h"

#define CHUNK 64  // positions in a chunk, and words in a row of a panel
#define VECTOR_TILE_QUERIES 6

typedef float Row[CHUNK];

INLINE int uses_amx(int paired) { return HAS_AMX && paired; }
INLINE int tile_queries(int paired) { return uses_amx(paired) ? AMX_ROWS : VECTOR_TILE_QUERIES; }
// A sum's range of terms is padded with zeros to a multiple of this.
INLINE int term_alignment(int paired) { return uses_amx(paired) ? 2 * AMX_ROWS : 1 + paired; }

// One KV head of one sequence.
typedef struct {
    const Attention *attention;
    const int32_t *table;
    int kv_head, paired;
    int first, end;  // the positions that may be read
} KvRange;

// Fills panel[words of a key][position - start]. Columns outside the range are left as they are.
void pack_keys(const KvRange *range, int start, Row *panel);
void pack_latent_keys(const KvRange *range, int start, Row *panel);
// Fills panel[slices of CHUNK dimensions][CHUNK rows, for the words from `start` on][dimension]. It pads the range.
void pack_values(const KvRange *range, int start, Row *panel);

// sums[queries][columns] = x[queries][words] times panel[words][columns], added to the sums if `accumulate`.
// `queries` is at most tile_queries. AMX always reads and writes a whole tile of rows.
void multiply_panel(const float *x, long x_stride, int queries, const Row *panel, int words, int columns, Row *sums, int accumulate,
                    int paired);

INLINE vf pair_up(vf low, vf high) { return (vf)((vu)low >> 16 | (vu)high); }

// The offset in bytes of a position's slot, where a slot is `slot_elements` from the next.
INLINE long slot_offset(const KvRange *range, int position, long slot_elements, int dtype) {
    const Attention *a = range->attention;
    const unsigned block = (unsigned)position / a->block_size, slot = (unsigned)position % a->block_size;
    return (block_offset(a, range->table[block], range->kv_head) + slot * slot_elements) * dtype_bytes(dtype);
}

// Returns the address to prefetch while `position` is read: the same place in the next chunk. After a task's keys come
// its values, and after those the next task's keys, which are usually the next head's.
INLINE const char *address_ahead(const KvRange *range, int position, int of_values, long slot_elements, int dtype) {
    const Attention *a = range->attention;
    if (position + CHUNK < range->end) return (of_values ? a->values : a->keys) + slot_offset(range, position + CHUNK, slot_elements, dtype);
    const int wrapped = range->first / CHUNK * CHUNK + position % CHUNK;
    const char *next = of_values ? a->keys + block_offset(a, 0, 1) * dtype_bytes(dtype) : a->values;
    return next + slot_offset(range, MAX(range->first, MIN(wrapped, range->end - 1)), slot_elements, dtype);
}

// Sums in vector registers, for some queries by as many vectors as fit.
typedef vf TileSums[VECTOR_TILE_QUERIES][4];

INLINE int tile_vectors(int queries) { return LANES == 16 || queries <= 2 ? 4 : 2; }

// Loads the sums from rows of CHUNK floats, or zeroes them if `sums` is NULL.
INLINE void start_tile(TileSums tile, int queries, const float *sums) {
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < tile_vectors(queries); v++) {
            if (sums) tile[q][v] = load(sums + q * CHUNK + v * LANES);
            else tile[q][v] = (vf){0};
        }
}

INLINE void store_tile(TileSums tile, int queries, float *sums) {
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < tile_vectors(queries); v++) *(vf *)(sums + q * CHUNK + v * LANES) = tile[q][v];
}

// Adds the products of one word of each query and one row of words.
INLINE void add_to_tile(TileSums tile, int queries, const float *x, long x_stride, const vf *row, int paired) {
    UNROLL for (int q = 0; q < queries; q++) {
        const vi factor = splat_pair((const char *)(x + q * x_stride));
        UNROLL for (int v = 0; v < tile_vectors(queries); v++) {
#if HAS_BF16_DOT
            if (paired) tile[q][v] = dot_bf16((vi)row[v], factor, tile[q][v]);
#endif
            if (!paired) tile[q][v] = fmadd_in_place(row[v], (vf)factor, tile[q][v]);
        }
    }
}
