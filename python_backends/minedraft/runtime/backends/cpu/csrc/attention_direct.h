// The products of attention.h, read straight from a 16-bit KV cache. They sum in the same order as through a panel.
//
// Packing a panel waits for memory and does no arithmetic. Here the next chunk is prefetched during the products instead.
#pragma once

#include "attention.h"

#define STRIP 16  // consecutive positions that are always in one block
#define STRIPS (CHUNK / STRIP)

// Each tile converts the chunk again. That is cheaper than a panel for any number of tiles on AVX2, where it is one shuffle for
// each vector, and on Zen, which has four vector units. A Xeon has two for AVX-512, and the products need both.
#define MAX_DIRECT_TILES (LANES == 8 || TUNED_FOR_ZEN ? INT32_MAX : 3)

INLINE int reads_directly(const Attention *a, int tiles, int paired) {
    if (uses_amx(paired) || is_latent(a) || a->dtype == F32) return 0;
    return tiles <= MAX_DIRECT_TILES && a->block_size % STRIP == 0 && a->head_dim % (4 * LANES) == 0;
}

// The keys or the values of one chunk.
typedef struct {
    const KvRange *range;
    const char *strips[STRIPS];
    const char *ahead[STRIPS];  // what to prefetch
    long prefetched, step;      // bytes of each of those: so far, and at a time
} DirectChunk;

// One tile of queries.
typedef struct {
    int queries;
    int first, end;  // the positions in the chunk that they see
    const float *x;  // the queries, or their softmax weights
    long x_stride;
    Row *sums;
    long slice_rows;  // from one slice of the values' sums to the next
} DirectTile;

// Locates the chunk from `start` on. Its `tiles` share the prefetching of the next one, and finish_chunk does what they leave.
void start_chunk(DirectChunk *chunk, const KvRange *range, int start, int of_values, int tiles);
void finish_chunk(DirectChunk *chunk);

// Like pack_keys or pack_values followed by multiply_panel. Scores replace the sums, and values are added to them.
void multiply_keys(DirectChunk *chunk, const DirectTile *tile);
void multiply_values(DirectChunk *chunk, const DirectTile *tile);
