// Two more orders of work for bfloat16 dot products. Both give the same sums as linear.c's tiles.
//   Tall tiles, where memory and arithmetic are about in balance, use two panels' weights as they arrive.
//   Slabs, where arithmetic binds, keep a short run of a group's weights in the L1 cache for every row.
#include "linear.h"

#define TALL_ROWS 14
#define UNROLL_TALL _Pragma("GCC unroll 14")

// The outputs have left the cache, and a store that waits for one holds up the weights.
INLINE void prefetch_outputs(const Job *job, long row, int rows, long panel, int panels) {
    for (int i = 0; i < rows * panels; i++)
        __builtin_prefetch(job->y + (row + i / panels) * job->linear->outputs + (panel + i % panels) * LANES, 0, 2);
}

// Prefetches in one stream, which memory serves faster than two.
INLINE void tall_tile(const Job *job, int row, int panel, const char *ahead, long ahead_step, vf done[][2], int rows) {
    const long panel_bytes = job->pairs * sizeof(vi);
    const char *weight = job->linear->weight + panel * panel_bytes, *end = weight + panel_bytes;
    vf sums[TALL_ROWS][2];
    UNROLL_TALL for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = (vf){0};

    for (const char *line = job->slices + row * LINE; weight < end; line += job->rows * LINE) {
        const char *x = line, *stop = MIN(end, weight + LINE / 4 * sizeof(vi));
        _Pragma("GCC unroll 1") for (; weight < stop; weight += sizeof(vi), ahead += 2 * ahead_step, x += 4) {
            vi w[2];
            UNROLL for (int p = 0; p < 2; p++) {
                __builtin_prefetch(ahead + p * ahead_step, 0, 2);
                w[p] = load_pairs(weight + p * panel_bytes, BF16);
            }
            UNROLL_TALL for (int r = 0; r < rows; r++)
                UNROLL for (int p = 0; p < 2; p++) sums[r][p] = dot_pairs(w[p], x + r * LINE, sums[r][p], BF16);
        }
    }
    UNROLL_TALL for (int r = 0; r < rows; r++) done[r][0] = sums[r][0], done[r][1] = sums[r][1];
}

void run_tall(const void *argument, int group, int thread) {
    const Job *job = argument;
    const long panel_bytes = job->pairs * sizeof(vi);
    const int tiles = CEIL_DIV(job->rows, TALL_ROWS);
    for (int panel = group * GROUP; panel < (group + 1) * GROUP; panel += 2) {
        const char *next = job->linear->weight + (panel + 2) * panel_bytes;
        for (int i = 0; i < tiles; i++) {
            int row = i * job->rows / tiles, rows = (i + 1) * job->rows / tiles - row;
            const char *ahead = next + 2 * panel_bytes * i / tiles;
            prefetch_outputs(job, row, rows, panel, 2);
            vf done[TALL_ROWS][2];
#define TALL(n) case n: tall_tile(job, row, panel, ahead, CEIL_DIV(sizeof(vi), tiles), done, n); break
            switch (rows) { TALL(7); TALL(8); TALL(9); TALL(10); TALL(11); TALL(12); TALL(13); TALL(14); }
            for (int j = 0; j < 2 * rows; j++) finish(job, row + j / 2, panel + j % 2, done[j / 2][j % 2], BF16);
        }
    }
}

// Adds `pairs` more inputs to `partial`, and prefetches the next tile's inputs and some of the next slab.
INLINE void slab_tile(const char *weight, long panel_bytes, long pairs, const char *x, const char *ahead, long ahead_step,
                      vf partial[][GROUP], int rows) {
    const char *end = weight + pairs * sizeof(vi), *next_x = x + rows * SLAB_BYTES;
    vf sums[TILE_ROWS][GROUP];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < GROUP; p++) sums[r][p] = partial[r][p];
    _Pragma("GCC unroll 1") for (; weight < end; weight += sizeof(vi), ahead += ahead_step, x += 4, next_x += 4 * TILE_ROWS) {
        vi w[GROUP];
        __builtin_prefetch(next_x, 0, 3);
        __builtin_prefetch(ahead, 0, 2);
        UNROLL for (int p = 0; p < GROUP; p++) w[p] = load_pairs(weight + p * panel_bytes, BF16);
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int p = 0; p < GROUP; p++) sums[r][p] = dot_pairs(w[p], x + r * SLAB_BYTES, sums[r][p], BF16);
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < GROUP; p++) partial[r][p] = sums[r][p];
}

void run_slabs(const void *argument, int group, int thread) {
    _Static_assert(MOST_ROWS_IN_TALL_TILES >= TILE_ROWS * GROUP, "tiles have 5 or 6 rows, and one for each panel prefetches");
    const Job *job = argument;
    const long panel_bytes = job->pairs * sizeof(vi);
    const char *weights = job->linear->weight + group * GROUP * panel_bytes;
    const int tiles = CEIL_DIV(job->rows, TILE_ROWS), tiles_a_panel = tiles / GROUP;
    const int full_tiles = job->rows - tiles * (TILE_ROWS - 1);
    const long step = CEIL_DIV(sizeof(vi), tiles_a_panel);
    _Alignas(LINE) vf partial[BLOCK_ROWS][GROUP];
    memset(partial, 0, job->rows * sizeof *partial);

    for (long first = 0; first < job->pairs; first += SLAB_PAIRS) {
        const long pairs = MIN(SLAB_PAIRS, job->pairs - first);
        const int last = first + pairs == job->pairs;
        const char *slab = weights + first * sizeof(vi);
        const char *next = last ? weights + GROUP * panel_bytes : slab + SLAB_PAIRS * sizeof(vi);
        for (int i = 0, row = 0, rows; i < tiles; i++, row += rows) {
            rows = TILE_ROWS - (i >= full_tiles);
            const char *x = job->slices + 4 * first * job->rows + row * SLAB_BYTES;
            const char *ahead = i / GROUP < tiles_a_panel ? next + i % GROUP * panel_bytes + i / GROUP * step * SLAB_PAIRS : slab;
            if (last) prefetch_outputs(job, row, rows, group * GROUP, GROUP);
            if (rows == TILE_ROWS) slab_tile(slab, panel_bytes, pairs, x, ahead, step, partial + row, TILE_ROWS);
            else slab_tile(slab, panel_bytes, pairs, x, ahead, step, partial + row, TILE_ROWS - 1);
        }
    }
    for (int i = 0; i < job->rows * GROUP; i++)
        finish(job, i / GROUP, group * GROUP + i % GROUP, partial[i / GROUP][i % GROUP], BF16);
}
