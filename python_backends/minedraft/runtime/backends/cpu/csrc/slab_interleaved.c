// A linear layer over the interleaved layout of slabs.h. Every tile of rows unpacks the weights again, in registers.
// Zen 5 does that beside its dot products at no cost, whereas storing unpacked weights would slow them by a third.
#include "activation.h"
#include "slabs.h"

#if HAS_BF16_DOT && !HAS_AMX

#define UNIT_BYTES (3 * sizeof(vi))
#define PREFETCH_UNITS 24  // beyond one slab; the first tile reads a whole slab in a fraction of the time

typedef struct {
    const char *slab;
    long pairs;
    const uint8_t *has_patch;  // for each unit; such a unit is read from `patched`
    const vi (*patched)[GROUP];
    const char *x, *next_x;  // this tile's staged inputs, and the next one's
    vf (*sums)[GROUP];
    const char *ahead;
    long ahead_step;
    vi table;
} Tile;

// Adds one slab's products to a tile's sums. The integer arguments are constants after inlining.
// Each step prefetches `lines` cache lines of later weights.
INLINE void add_slab(const Tile *tile, int rows, int lines, int length) {
    const char *unit = tile->slab, *x = tile->x, *next_x = tile->next_x, *ahead = tile->ahead;
    const uint8_t *has_patch = tile->has_patch;
    const long pairs = tile->pairs, ahead_step = tile->ahead_step;
    const vi table = tile->table;
    vf sums[TILE_ROWS][GROUP];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < GROUP; p++) sums[r][p] = tile->sums[r][p];

    _Pragma("GCC unroll 1") for (long i = 0; i < pairs; i++) {
        __builtin_prefetch(next_x, 0, 3);
        UNROLL for (int line = 0; line < lines; line++) __builtin_prefetch(ahead + line * LINE, 0, 3);
        vi w[GROUP];
        if (__builtin_expect(!has_patch[i], 1)) unpack_unit(unit, sizeof(vi), table, w);
        else UNROLL for (int p = 0; p < GROUP; p++) w[p] = tile->patched[i][p];
        UNROLL for (int r = 0; r < rows; r++) {
            const vi inputs = splat_pair(x + r * length * PAIR_BYTES);
            UNROLL for (int p = 0; p < GROUP; p++) sums[r][p] = dot_bf16(w[p], inputs, sums[r][p]);
        }
        unit += UNIT_BYTES, ahead += ahead_step, x += PAIR_BYTES, next_x += PAIR_BYTES * TILE_ROWS;
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < GROUP; p++) tile->sums[r][p] = sums[r][p];
}

// Calls add_slab, with no more prefetches than the tile's share needs. Rows are divided evenly, so three tiles are never small.
static __attribute__((noinline)) void run_tile(const Tile *tile, int rows, int tiles, long length) {
#define CASE(n, lines, length) case n: return add_slab(tile, n, lines, length)
#define LARGE_CASES(lines, length) CASE(4, lines, length); CASE(5, lines, length); CASE(6, lines, length)
    if (length == LONG_SLAB_PAIRS) switch (rows) { LARGE_CASES(1, LONG_SLAB_PAIRS); }
    else if (tiles >= 3) switch (rows) { LARGE_CASES(1, SHORT_SLAB_PAIRS); }
    else switch (rows) { CASE(1, 3, SHORT_SLAB_PAIRS); CASE(2, 3, SHORT_SLAB_PAIRS); CASE(3, 3, SHORT_SLAB_PAIRS); LARGE_CASES(3, SHORT_SLAB_PAIRS); }
}

// Like finish_group, for the gate and up projections of gated_linear.
INLINE void finish_gated(const Job *job, long first_row, int rows, int group, vf (*gates)[GROUP], vf (*ups)[GROUP]) {
    for (int row = 0; row < rows; row++) {
        vf *y = (vf *)job->y + ((first_row + row) * job->groups + group) * GROUP;
        UNROLL for (int p = 0; p < GROUP; p++) y[p] = activate(gates[row][p], ups[row][p], job->activation);
    }
}

// Multiplies a block's rows by one group of the weights. If it `stores`, it finishes each tile as that is complete.
static void multiply_group(const Job *job, Block block, int group, vf (*sums)[GROUP], int stores, vf (*gates)[GROUP]) {
    const long length = job->slab_pairs, row_bytes = length * PAIR_BYTES;
    const int tiles = CEIL_DIV(block.rows, TILE_ROWS), min_rows = block.rows / tiles, larger_tiles = block.rows % tiles;
    const SlabGroup *header = &job->linear->groups[group];
    const Patch *patch = job->linear->patches + header->first_patch;
    const char *const first_x = job->staged + block.first_row * row_bytes, *x = first_x;
    _Alignas(LINE) uint8_t has_patch[LONG_SLAB_PAIRS];
    _Alignas(LINE) vi patched[LONG_SLAB_PAIRS][GROUP];
    Tile tile = {.has_patch = has_patch, .patched = patched, .ahead_step = CEIL_DIV(UNIT_BYTES, tiles), .table = load_table(header->table)};
    tile.slab = job->linear->weight + group * job->pairs * UNIT_BYTES;
    __builtin_prefetch(header + 2, 0, 3);
    memset(sums, 0, block.rows * sizeof *sums);

    for (long first = 0; first < job->pairs; first += length, tile.slab += length * UNIT_BYTES, x += job->stride) {
        tile.pairs = MIN(length, job->pairs - first);
        tile.ahead = tile.slab + (length + PREFETCH_UNITS) * UNIT_BYTES;
        const int last = first + tile.pairs == job->pairs;
        memset(has_patch, 0, sizeof has_patch);
        for (; patch->place < (first + tile.pairs) * UNIT_WEIGHTS; patch++) {
            const long place = patch->place - first * UNIT_WEIGHTS, pair = place / UNIT_WEIGHTS;
            if (!has_patch[pair]) unpack_unit(tile.slab + pair * UNIT_BYTES, sizeof(vi), tile.table, patched[pair]);
            has_patch[pair] = 1;
            ((uint8_t *)patched)[2 * place + 1] = patch->high;
        }
        __builtin_prefetch((const char *)patch + 2 * LINE, 0, 3);

        for (int i = 0, row = 0, rows; i < tiles; i++, row += rows, tile.ahead += tile.ahead_step * tile.pairs) {
            rows = min_rows + (i < larger_tiles);
            tile.x = x + row * row_bytes;
            tile.next_x = i < tiles - 1 ? tile.x + rows * row_bytes : last ? first_x : x + job->stride;
            tile.sums = sums + row;
            if (last && stores) prefetch_outputs(job, block.first_row + row, rows, block.group);
            run_tile(&tile, rows, tiles, length);
            if (last && gates) finish_gated(job, block.first_row + row, rows, block.group, gates + row, tile.sums);
            else if (last && stores) finish_group(job, block.first_row + row, rows, block.group, tile.sums);
        }
    }
}

void run_interleaved(const void *argument, int task, int thread) {
    const Job *job = argument;
    const Block block = block_of(job, task);
    _Alignas(LINE) vf sums[SLAB_BLOCK_ROWS][GROUP], ups[SLAB_BLOCK_ROWS][GROUP];
    multiply_group(job, block, block.group, sums, !job->gated, NULL);
    if (job->gated) multiply_group(job, block, block.group + job->groups, ups, 1, sums);
}

#endif
