// The tiles of quantised linear layers on CPUs with VNNI, which adds the products of a quad to a 32-bit sum.
#include "quant_tile.h"

#if HAS_VNNI

// In each lane, adds the products of unsigned weights and the quad of signed inputs at `x`.
#ifdef VNNI_IN_PLACE
INLINE vi add_products(vi sums, vi weights, const char *x) {
    VNNI_IN_PLACE("vpdpbusd", sums, weights, splat_int(*(const int32_t *)x));
    return sums;
}
#else
static __attribute__((noinline)) vi add_products(vi sums, vi weights, const char *x) {
    for (int i = 0; i < 4 * LANES; i++) sums[i / 4] += ((vb)weights)[i] * (int8_t)x[i % 4];
    return sums;
}
#endif

// How many vectors of weights the registers hold beside the sums.
#define WEIGHT_VECTORS (LANES == 16 ? BLOCK_PANELS : 2)

// Adds the products of one quad of each row's inputs, to the vectors of sums from `first` on.
INLINE void add_quad(TileSums sums, int first, const vi weights[WEIGHT_VECTORS], const char *x, int rows) {
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int p = 0; p < WEIGHT_VECTORS; p++) sums[r][first + p] = add_products(sums[r][first + p], weights[p], x + r * QUANT_GROUP);
    __asm__("" ::: "memory");  // reloading a plane is cheaper than a spilled sum
}

// Adds a group's products for the outputs from `column` on, one step of the layout at a time. It saves the decoded weights if
// other tiles need them.
INLINE void add_steps(TileSums sums, const QuantTile *tile, int column, int rows, int bits) {
    const char *step = tile->steps, *x = tile->staged, *end = x + tile->inputs;
    TilePrefetcher ahead = prefetcher_of(tile, column, rows, bits);
    char *unpacked = tile->unpacked;
    for (; x < end; x += STEP_INPUTS, step += bits * PLANE_BYTES) {
        UNROLL for (int quad = 0; quad < STEP_QUADS; quad++) {
            if (prefetches_at(quad, bits)) prefetch_plane(&ahead, rows);
            UNROLL for (int first = 0; first < tile_panels(rows); first += WEIGHT_VECTORS) {
                const int output = column + first * LANES;
                vi weights[WEIGHT_VECTORS];
                UNROLL for (int p = 0; p < WEIGHT_VECTORS; p++) weights[p] = decode_quad(step, output + p * LANES, quad, bits);
                if (may_unpack(rows, bits) && unpacked) {
                    UNROLL for (int p = 0; p < WEIGHT_VECTORS; p++) *(vi *)(unpacked + 4 * (output + p * LANES)) = weights[p];
                    unpacked += PLANE_BYTES;  // such a tile has several rows, so this runs once for each quad
                }
                add_quad(sums, first, weights, x + 4 * quad, rows);
            }
        }
    }
}

// Like add_steps, for 8-bit weights on AVX-512. It is not unrolled, which on Zen 5 reads memory a tenth faster. With many rows,
// the staged inputs and the float sums do not stay in the L1, so it prefetches this tile's sums and the next tile's inputs.
INLINE void add_planes(TileSums sums, const QuantTile *tile, int rows) {
    const char *plane = tile->steps, *x = tile->staged, *end = x + tile->inputs;
    TilePrefetcher ahead = prefetcher_of(tile, 0, rows, 8);
    const char *next_x = x + rows * QUANT_GROUP, *float_sums = (const char *)tile->sums;
    _Pragma("GCC unroll 1") for (; x < end; x += 4, plane += PLANE_BYTES) {
        __builtin_prefetch(next_x, 0, 3);
        __builtin_prefetch(float_sums, 0, 3);
        next_x += 4 * MAX_TILE_ROWS, float_sums += 4 * MAX_TILE_ROWS;
        prefetch_plane(&ahead, rows);
        vi weights[BLOCK_PANELS];
        UNROLL for (int p = 0; p < BLOCK_PANELS; p++) weights[p] = decode_quad(plane, p * LANES, 0, 8);
        add_quad(sums, 0, weights, x, rows);
    }
}

INLINE void compute_tile(const QuantTile *tile, int column, int rows, int bits) {
    TileSums sums;
    start_tile(sums, rows);
    if (bits == 8 && LANES == 16) add_planes(sums, tile, rows);
    else add_steps(sums, tile, column, rows, bits);
    finish_tile(tile, sums, column, rows);
}

TILE_KERNEL(tile_4, compute_tile, 4)
TILE_KERNEL(tile_5, compute_tile, 5)
TILE_KERNEL(tile_6, compute_tile, 6)
TILE_KERNEL(tile_8, compute_tile, 8)

TileKernel *const tile_kernels[] = {[UNPACKED] = tile_8, [4] = tile_4, [5] = tile_5, [6] = tile_6, [8] = tile_8};

#endif
