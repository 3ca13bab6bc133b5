// A linear layer over the `streams` layout of slabs.h. Each slab is unpacked once, and then used for every tile of rows.
#include "slabs.h"

#if HAS_SLABS && !HAS_AMX

#define ROW_BYTES (LONG_SLAB_PAIRS * PAIR_BYTES)  // of staged inputs

typedef vi Unit[PAIR_WORDS][GROUP];  // unpacked

// `high_byte` returns the offset in the unpacked slab of the byte that a patch replaces.
#if HAS_BF16_DOT
INLINE void put_pairs(vi pairs, Unit out, int panel) { out[0][panel] = pairs; }
INLINE long high_byte(long place) { return 2 * place + 1; }
INLINE vf multiply_add(vi a, vi b, vf sum) { return dot_bf16(a, b, sum); }
#else
INLINE void put_pairs(vi pairs, Unit out, int panel) {
    out[0][panel] = (vi)((vu)pairs << 16);
    out[1][panel] = (vi)((vu)pairs & 0xffff0000);
}
INLINE long high_byte(size_t place) {
    const size_t in_unit = place % UNIT_WEIGHTS;
    return 4 * (place - in_unit + in_unit % 2 * GROUP * LANES + in_unit / 2) + 3;
}
INLINE vf multiply_add(vi a, vi b, vf sum) { return fmadd_in_place((vf)a, (vf)b, sum); }
#endif

INLINE void unpack(const char *unit, long part, vi table, Unit out) {
    vi pairs[GROUP];
    unpack_unit(unit, part, table, pairs);
    UNROLL for (int p = 0; p < GROUP; p++) put_pairs(pairs[p], out, p);
}

typedef struct {
    Unit *weights;  // the unpacked slab
    long pairs;
    const char *x, *next_x;  // this tile's staged inputs, and the next one's
    vf (*sums)[GROUP];
    const char *ahead, *next_slab;
    long ahead_step, part_step;
    vi table;
} Tile;

// Adds one slab's products to a tile's sums. The integer arguments are constants after inlining.
// Each step prefetches a cache line of each stream. With `refill`, the next slab is unpacked over
// the weights as they are used, so that memory reads continue during the unpacking.
INLINE void add_slab(Tile tile, int rows, int refill) {
    vf sums[TILE_ROWS][GROUP];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < GROUP; p++) sums[r][p] = tile.sums[r][p];

    _Pragma("GCC unroll 1") for (long i = 0; i < tile.pairs; i++, tile.ahead += tile.ahead_step) {
        __builtin_prefetch(tile.next_x + i * PAIR_BYTES * TILE_ROWS, 0, 3);
        UNROLL for (int part = 0; part < 3; part++) __builtin_prefetch(tile.ahead + part * tile.part_step, 0, 2);
        UNROLL for (int word = 0; word < PAIR_WORDS; word++) {
            vi w[GROUP];
            UNROLL for (int p = 0; p < GROUP; p++) w[p] = in_register(tile.weights[i][word][p]);
            UNROLL for (int r = 0; r < rows; r++) {
                vi inputs = splat_pair(tile.x + r * ROW_BYTES + i * PAIR_BYTES + 4 * word);
                UNROLL for (int p = 0; p < GROUP; p++) sums[r][p] = multiply_add(w[p], inputs, sums[r][p]);
            }
        }
        if (refill) unpack(tile.next_slab + i * sizeof(vi), tile.part_step, tile.table, tile.weights[i]);
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < GROUP; p++) tile.sums[r][p] = sums[r][p];
}

void run_streams(const void *argument, int task, int thread) {
    const Job *job = argument;
    const Block block = block_of(job, task);
    const long length = LONG_SLAB_PAIRS, step = unit_step(1);
    const int tiles = CEIL_DIV(block.rows, TILE_ROWS), min_rows = block.rows / tiles, larger_tiles = block.rows % tiles;
    const SlabGroup *header = &job->linear->groups[block.group];
    const Patch *patch = job->linear->patches + header->first_patch;
    const char *slab = job->linear->weight + block.group * job->pairs * step;
    const char *const first_x = job->staged + block.first_row * ROW_BYTES, *x = first_x;
    _Alignas(LINE) Unit weights[LONG_SLAB_PAIRS];
    _Alignas(LINE) vf sums[STREAMS_BLOCK_ROWS][GROUP];
    Tile tile = {.weights = weights, .ahead_step = CEIL_DIV(step, tiles), .table = load_table(header->table)};
    tile.part_step = part_step(1, job->groups * job->pairs);
    __builtin_prefetch(header + 2, 0, 3);
    memset(sums, 0, block.rows * sizeof *sums);
    for (long i = 0; i < MIN(length, job->pairs); i++) unpack(slab + i * step, tile.part_step, tile.table, weights[i]);

    for (long first = 0; first < job->pairs; first += length, slab = tile.next_slab, x += job->stride) {
        tile.pairs = MIN(length, job->pairs - first);
        tile.next_slab = slab + length * step;
        tile.ahead = tile.next_slab + length * step;
        const int last = first + tile.pairs == job->pairs;
        for (; patch->place < (first + tile.pairs) * UNIT_WEIGHTS; patch++)
            ((uint8_t *)tile.weights)[high_byte(patch->place - first * UNIT_WEIGHTS)] = patch->high;
        __builtin_prefetch((const char *)patch + 2 * LINE, 0, 3);

        for (int i = 0, row = 0, rows; i < tiles; i++, row += rows, tile.ahead += tile.ahead_step * tile.pairs) {
            rows = min_rows + (i < larger_tiles);
            tile.x = x + row * ROW_BYTES;
            tile.next_x = i < tiles - 1 ? tile.x + rows * ROW_BYTES : last ? first_x : x + job->stride;
            tile.sums = sums + row;
            if (last) prefetch_outputs(job, block.first_row + row, rows, block.group);
#define CASE(n) case n: i == tiles - 1 && !last ? add_slab(tile, n, 1) : add_slab(tile, n, 0); break
            switch (rows) { CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); }
            if (last) finish_group(job, block.first_row + row, rows, block.group, tile.sums);
        }
    }
}

#endif
