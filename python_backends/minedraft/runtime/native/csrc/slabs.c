// A linear layer over the weights of slabs.h. Each slab is unpacked once, and then serves every tile of rows.
#include "slabs.h"

#if HAS_BF16_DOT

INLINE long staged_bytes(int small_l1) { return 4 * slab_pairs(small_l1); }  // of one row, for one slab

// To [slabs][rows][staged_bytes], the order in which the tiles read.
void stage_for_slabs(const void *argument, int row, int thread) {
    const Job *job = argument;
    const long inputs = job->linear->inputs, length = 2 * slab_pairs(job->linear->small_l1);
    for (long first = 0; first < inputs; first += length) {
        const float *x = job->x + row * inputs + first;
        uint16_t *out = (uint16_t *)(job->staged + 2 * (first * job->rows + row * length));
        const long count = MIN(length, inputs - first);
        for (long i = 0; i < count; i++) out[i] = float_to_bf16(x[i]);
        if (count % 2) out[count] = 0;
    }
}

INLINE void unpack(const char *unit, long part, vi table, vi out[GROUP]) {
    const vi indices = *(const vi *)(unit + 2 * part);
    UNROLL for (int half = 0; half < 2; half++) {
        vi low = *(const vi *)(unit + half * part), high = look_up(table, (vi)((vu)indices >> 4 * half) & 0x0f0f0f0f);
        UNROLL for (int i = 0; i < 2; i++) out[2 * half + i] = join_bytes(low, high, i);
    }
}

typedef struct {
    vi (*weights)[GROUP];  // the unpacked slab
    long pairs;
    const char *x;
    vf (*sums)[GROUP];
    const char *ahead, *next_slab;
    long ahead_step, part_step;
    vi table;
} Tile;

// The integers are constants after inlining. Each step prefetches `lines` lines of a later slab.
// With `refill`, the next slab replaces the weights as they are used, on units that the dot products leave idle.
INLINE void add_slab(Tile tile, int rows, int lines, int small_l1, int refill) {
    const long part = small_l1 ? tile.part_step : sizeof(vi);
    const char *next_x = tile.x + rows * staged_bytes(small_l1);
    vf sums[TILE_ROWS][GROUP];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < GROUP; p++) sums[r][p] = tile.sums[r][p];

    _Pragma("GCC unroll 1") for (long i = 0; i < tile.pairs; i++, tile.ahead += tile.ahead_step) {
        __builtin_prefetch(next_x + i * 4 * TILE_ROWS, 0, 3);
        UNROLL for (int line = 0; line < lines; line++) {
            if (small_l1) __builtin_prefetch(tile.ahead + line * part, 0, 2);
            else __builtin_prefetch(tile.ahead + line * LINE, 0, 3);
        }
        vi w[GROUP];
        UNROLL for (int p = 0; p < GROUP; p++) w[p] = in_register(tile.weights[i][p]);
        UNROLL for (int r = 0; r < rows; r++) {
            vi inputs = splat_pair(tile.x + r * staged_bytes(small_l1) + 4 * i);
            UNROLL for (int p = 0; p < GROUP; p++) sums[r][p] = dot_bf16(w[p], inputs, sums[r][p]);
        }
        if (refill) unpack(tile.next_slab + i * unit_step(small_l1), part, tile.table, tile.weights[i]);
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < GROUP; p++) tile.sums[r][p] = sums[r][p];
}

// The tiles share the prefetching of a slab, so that memory works evenly.
INLINE void add_slab_among(Tile tile, int rows, int tiles, int small_l1, int refill) {
    if (small_l1 || tiles == 1) add_slab(tile, rows, 3, small_l1, refill);
    else if (tiles == 2) add_slab(tile, rows, 2, small_l1, refill);
    else add_slab(tile, rows, 1, small_l1, refill);
}

// The outputs have left the cache, and a store that waits for one holds up the weights.
INLINE void prefetch_outputs(const Job *job, long row, int rows, long panel) {
    for (int i = 0; i < rows * GROUP; i++)
        __builtin_prefetch(job->y + (row + i / GROUP) * job->linear->outputs + (panel + i % GROUP) * LANES, 0, 2);
}

INLINE void run_group(const Job *job, int group, int small_l1) {
    const long length = slab_pairs(small_l1), step = unit_step(small_l1);
    const SlabGroup *header = &job->linear->groups[group];
    const Patch *patch = job->linear->patches + header->first_patch;
    const char *slab = job->linear->weight + group * job->pairs * step;
    const int tiles = CEIL_DIV(job->rows, TILE_ROWS), least_rows = job->rows / tiles, larger_tiles = job->rows % tiles;
    _Alignas(LINE) vi weights[LONG_SLAB_PAIRS][GROUP];
    _Alignas(LINE) vf sums[BLOCK_ROWS][GROUP];
    Tile tile = {.weights = weights, .ahead_step = CEIL_DIV(step, tiles), .table = load_table(header->table)};
    tile.part_step = part_step(small_l1, CEIL_DIV(job->linear->outputs, GROUP * LANES) * job->pairs);
    __builtin_prefetch(header + 2, 0, 3);
    memset(sums, 0, job->rows * sizeof *sums);
    for (long i = 0; i < MIN(length, job->pairs); i++) unpack(slab + i * step, tile.part_step, tile.table, weights[i]);

    for (long first = 0; first < job->pairs; first += length, slab = tile.next_slab) {
        tile.pairs = MIN(length, job->pairs - first);
        tile.next_slab = slab + length * step;
        tile.ahead = slab + (small_l1 ? 2 * length : length * 5 / 4) * step;
        const int last = first + tile.pairs == job->pairs;
        for (; patch->place < (first + tile.pairs) * UNIT_WEIGHTS; patch++)
            ((uint8_t *)weights)[2 * (patch->place - first * UNIT_WEIGHTS) + 1] = patch->high;
        __builtin_prefetch((const char *)patch + 2 * LINE, 0, 3);

        for (int i = 0, row = 0, rows; i < tiles; i++, row += rows, tile.ahead += tile.ahead_step * tile.pairs) {
            rows = least_rows + (i < larger_tiles);
            tile.x = job->staged + 4 * first * job->rows + row * staged_bytes(small_l1);
            tile.sums = sums + row;
            if (last) prefetch_outputs(job, row, rows, group * GROUP);
            const int refill = i == tiles - 1 && !last;
#define CASE(n) case n: refill ? add_slab_among(tile, n, tiles, small_l1, 1) : add_slab_among(tile, n, tiles, small_l1, 0); break
            switch (rows) { CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); }
        }
    }
    for (int i = 0; i < job->rows * GROUP; i++)
        finish(job, i / GROUP, group * GROUP + i % GROUP, sums[i / GROUP][i % GROUP], BF16);
}

void run_slabs(const void *argument, int group, int thread) {
    const Job *job = argument;
    if (job->linear->small_l1) run_group(job, group, 1);
    else run_group(job, group, 0);
}

#endif
