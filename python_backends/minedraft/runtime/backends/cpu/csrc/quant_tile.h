// A tile of a quantised linear layer: a few rows times one group of one block, with the integer sums in registers.
// quant_vnni.c and quant_madd.c compute it, for CPUs with and without VNNI.
#pragma once

#include "quant_linear.h"

#define BLOCK_PANELS (QUANT_OUTPUTS / LANES)  // vectors of outputs
#define MAX_TILE_ROWS 6
#define UNPACKED 0  // in place of `bits`: the weights that an earlier tile has decoded and saved

typedef struct {
    const char *scales, *steps;
    char *unpacked;  // where to save the decoded weights, a plane for each quad, or NULL
    const char *staged;
    const InputGroup *groups;
    float *sums;  // [rows][QUANT_OUTPUTS]
    int inputs;
    const char *ahead;  // what to prefetch
    long ahead_stride;
} QuantTile;

// The most rows in a tile of a matrix of `bits` bits. Without VNNI, these are the fastest on Zen 3.
INLINE int tile_rows(int bits) { return HAS_VNNI ? MAX_TILE_ROWS : bits == 8 ? 4 : 5; }
// How many vectors of outputs fit in registers in a tile of `rows` rows.
INLINE int tile_panels(int rows) { return LANES == 16 || rows == 1 ? BLOCK_PANELS : 2; }
// Whether such a tile can be the first of several, which saves the decoded weights. Rows are divided evenly between tiles.
INLINE int may_unpack(int rows, int bits) { return bits != UNPACKED && bits < 8 && 2 * rows > tile_rows(bits); }

INLINE int step_planes(int bits) { return bits == UNPACKED ? STEP_QUADS : bits; }
// True for step_planes(bits) of a step's quads, evenly spread. A tile prefetches a plane at each.
INLINE int prefetches_at(int quad, int bits) { return quad * step_planes(bits) / STEP_QUADS != (quad + 1) * step_planes(bits) / STEP_QUADS; }

// A narrow tile reads a part of each plane, but prefetches consecutive lines. On Zen 3 those arrive a quarter faster.
typedef struct {
    const char *next;
    long stride;
} TilePrefetcher;

INLINE TilePrefetcher prefetcher_of(const QuantTile *tile, int column, int rows, int bits) {
    const long skipped = tile->inputs / STEP_INPUTS * step_planes(bits) * tile->ahead_stride * column / QUANT_OUTPUTS;
    return (TilePrefetcher){tile->ahead + skipped, CEIL_DIV(tile->ahead_stride, BLOCK_PANELS / tile_panels(rows))};
}

INLINE void prefetch_plane(TilePrefetcher *ahead, int rows) {
    UNROLL for (int i = 0; i < tile_panels(rows) * (int)sizeof(vi); i += LINE) prefetch_from_memory(ahead->next + i);
    ahead->next += ahead->stride;
}

typedef vi TileSums[MAX_TILE_ROWS][BLOCK_PANELS];

// InputGroup.start is added at the end, because on Zen 5 a tile that starts from zero overlaps better with the one before.
INLINE void start_tile(TileSums sums, int rows) {
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < tile_panels(rows); p++) sums[r][p] = (vi){0};
}

// Adds the exact sums of tile_panels(rows) vectors of outputs, from `column` on, to the tile's float sums.
INLINE void finish_tile(const QuantTile *tile, TileSums sums, int column, int rows) {
    const int panels = tile_panels(rows);
    float *out = tile->sums + column;
    const InputGroup *groups = tile->groups;
    vf scales[BLOCK_PANELS];
    UNROLL for (int p = 0; p < panels; p++) scales[p] = load_bf16(tile->scales + 2 * (column + p * LANES));
    UNROLL for (int r = 0; r < rows; r++) {
        const float input_scale = groups[r].scale;
        const vi start = splat_int(groups[r].start);
        UNROLL for (int p = 0; p < panels; p++) add_group(out + r * QUANT_OUTPUTS + p * LANES, sums[r][p] + start, scales[p], input_scale);
    }
}

// Moves on to the following rows.
INLINE void advance_tile(QuantTile *tile, int rows, int bits) {
    tile->staged += rows * staged_row_bytes(bits), tile->groups += rows, tile->sums += rows * QUANT_OUTPUTS;
    tile->ahead += tile->inputs / STEP_INPUTS * step_planes(bits) * tile->ahead_stride;
}

// Computes `count` consecutive tiles of `rows` rows each.
typedef void TileKernel(const QuantTile *first, int rows, int count);

// The kernels, by the bits of the weights at `steps`.
extern TileKernel *const tile_kernels[9];

// Defines the TileKernel `name`, which calls compute(tile, column, rows, bits) with constants for `rows` and `bits`.
#define TILE_KERNEL(name, compute, bits)                                                           \
    static void name(const QuantTile *first, int rows, int count) {                                \
        QuantTile tile = *first;                                                                   \
        switch (rows) {                                                                            \
            TILE_CASE(1, compute, bits); TILE_CASE(2, compute, bits); TILE_CASE(3, compute, bits); \
            TILE_CASE(4, compute, bits); TILE_CASE(5, compute, bits); TILE_CASE(6, compute, bits); \
        }                                                                                          \
    }
#define TILE_CASE(rows, compute, bits)                                                                                 \
    case rows:                                                                                                         \
        for (; rows <= tile_rows(bits) && count; count--, advance_tile(&tile, rows, bits))                             \
            _Pragma("GCC unroll 1") for (int column = 0; column < QUANT_OUTPUTS; column += tile_panels(rows) * LANES)  \
                compute(&tile, column, rows, bits);                                                                    \
        break
