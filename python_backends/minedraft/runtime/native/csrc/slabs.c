// A linear layer over the weights of slabs.h. Each slab is unpacked once, and then serves every tile of rows.
#include <unistd.h>

#include "slabs.h"

#if HAS_BF16_DOT

#define LINE 64
#define STAGED_BYTES (4 * SLAB_PAIRS)  // of one row, for one slab
#define SLAB_BYTES (SLAB_PAIRS * UNIT_BYTES)

// Zen 5's L1 cache holds the next slabs beside the unpacked one. Zen 4's does not, so there they wait in the L2.
static int prefetch_to_l1;
__attribute__((constructor)) static void choose_prefetch(void) { prefetch_to_l1 = sysconf(_SC_LEVEL1_DCACHE_SIZE) > 32768; }

// To [slabs][rows][STAGED_BYTES], the order in which the tiles read.
void stage_for_slabs(const void *argument, int row, int thread) {
    const Job *job = argument;
    const long inputs = job->linear->inputs;
    for (long first = 0; first < inputs; first += 2 * SLAB_PAIRS) {
        const float *x = job->x + row * inputs + first;
        uint16_t *out = (uint16_t *)(job->staged + 2 * first * job->rows + row * STAGED_BYTES);
        const long count = MIN(2 * SLAB_PAIRS, inputs - first);
        for (long i = 0; i < count; i++) out[i] = float_to_bf16(x[i]);
        if (count % 2) out[count] = 0;
    }
}

INLINE void unpack(const char *unit, vi table, vi out[GROUP]) {
    const vi *parts = (const vi *)unit, indices = parts[2];
    UNROLL for (int half = 0; half < 2; half++) {
        vi low = parts[half], high = look_up(table, (vi)((vu)indices >> 4 * half) & 0x0f0f0f0f);
        UNROLL for (int i = 0; i < 2; i++) out[2 * half + i] = join_bytes(low, high, i);
    }
}

typedef struct {
    vi (*weights)[GROUP];  // the unpacked slab
    long pairs;
    const char *x;
    vf (*sums)[GROUP];
    const char *ahead, *next_slab;
    long ahead_step;
    vi table;
} Tile;

// The integers are constants after inlining. Each step prefetches `lines` lines of a later slab.
// With `refill`, the next slab replaces the weights as they are used, on units that the dot products leave idle.
INLINE void add_slab(Tile tile, int rows, int lines, int to_l1, int refill) {
    const char *next_x = tile.x + rows * STAGED_BYTES;
    vf sums[TILE_ROWS][GROUP];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < GROUP; p++) sums[r][p] = tile.sums[r][p];

    _Pragma("GCC unroll 1") for (long i = 0; i < tile.pairs; i++, tile.ahead += tile.ahead_step) {
        __builtin_prefetch(next_x + i * 4 * TILE_ROWS, 0, 3);
        if (to_l1) UNROLL for (int line = 0; line < lines; line++) __builtin_prefetch(tile.ahead + line * LINE, 0, 3);
        else UNROLL for (int line = 0; line < lines; line++) __builtin_prefetch(tile.ahead + line * LINE, 0, 2);
        vi w[GROUP];
        UNROLL for (int p = 0; p < GROUP; p++) w[p] = in_register(tile.weights[i][p]);
        UNROLL for (int r = 0; r < rows; r++) {
            vi inputs = splat_pair(tile.x + r * STAGED_BYTES + 4 * i);
            UNROLL for (int p = 0; p < GROUP; p++) sums[r][p] = dot_bf16(w[p], inputs, sums[r][p]);
        }
        if (refill) unpack(tile.next_slab + i * UNIT_BYTES, tile.table, tile.weights[i]);
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < GROUP; p++) tile.sums[r][p] = sums[r][p];
}

// The tiles share the prefetching of a slab, so that memory works evenly.
INLINE void add_slab_among(Tile tile, int rows, int tiles, int refill) {
#define ADD(lines) (prefetch_to_l1 ? add_slab(tile, rows, lines, 1, refill) : add_slab(tile, rows, lines, 0, refill))
    if (tiles == 1) ADD(3);
    else if (tiles == 2) ADD(2);
    else ADD(1);
}

// The outputs have left the cache, and a store that waits for one holds up the weights.
INLINE void prefetch_outputs(const Job *job, long row, int rows, long panel) {
    for (int i = 0; i < rows * GROUP; i++)
        __builtin_prefetch(job->y + (row + i / GROUP) * job->linear->outputs + (panel + i % GROUP) * LANES, 0, 2);
}

void run_slabs(const void *argument, int group, int thread) {
    const Job *job = argument;
    const SlabGroup *header = &job->linear->groups[group];
    const Patch *patch = job->linear->patches + header->first_patch;
    const char *slab = job->linear->weight + group * job->pairs * UNIT_BYTES;
    const int tiles = CEIL_DIV(job->rows, TILE_ROWS), least_rows = job->rows / tiles, larger_tiles = job->rows % tiles;
    _Alignas(LINE) vi weights[SLAB_PAIRS][GROUP];
    _Alignas(LINE) vf sums[BLOCK_ROWS][GROUP];
    Tile tile = {.weights = weights, .ahead_step = CEIL_DIV(UNIT_BYTES, tiles), .table = load_table(header->table)};
    __builtin_prefetch(header + 2, 0, 3);
    memset(sums, 0, job->rows * sizeof *sums);
    for (long i = 0; i < MIN(SLAB_PAIRS, job->pairs); i++) unpack(slab + i * UNIT_BYTES, tile.table, weights[i]);

    for (long first = 0; first < job->pairs; first += SLAB_PAIRS, slab = tile.next_slab) {
        tile.pairs = MIN(SLAB_PAIRS, job->pairs - first);
        tile.next_slab = slab + SLAB_BYTES;
        tile.ahead = slab + (prefetch_to_l1 ? SLAB_BYTES * 5 / 4 : SLAB_BYTES * 4);
        const int last = first + tile.pairs == job->pairs;
        for (; patch->place < (first + tile.pairs) * UNIT_WEIGHTS; patch++)
            ((uint8_t *)weights)[2 * (patch->place - first * UNIT_WEIGHTS) + 1] = patch->high;
        __builtin_prefetch((const char *)patch + 2 * LINE, 0, 3);

        for (int i = 0, row = 0, rows; i < tiles; i++, row += rows, tile.ahead += tile.ahead_step * tile.pairs) {
            rows = least_rows + (i < larger_tiles);
            tile.x = job->staged + 4 * first * job->rows + row * STAGED_BYTES;
            tile.sums = sums + row;
            if (last) prefetch_outputs(job, row, rows, group * GROUP);
            const int refill = i == tiles - 1 && !last;
#define CASE(n) case n: refill ? add_slab_among(tile, n, tiles, 1) : add_slab_among(tile, n, tiles, 0); break
            switch (rows) { CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); }
        }
    }
    for (int i = 0; i < job->rows * GROUP; i++)
        finish(job, i / GROUP, group * GROUP + i % GROUP, sums[i / GROUP][i % GROUP], BF16);
}

#endif
