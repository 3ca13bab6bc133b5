// A linear layer over the weights of slabs.h. Each slab is unpacked once, and then serves every tile of rows.
#include "slabs.h"

#if HAS_SLABS

typedef vi Unit[PAIR_WORDS][GROUP];  // unpacked

// `high_byte` finds a patch's place in the unpacked slab.
#if HAS_BF16_DOT
typedef uint16_t Input;
INLINE Input to_input(float value) { return float_to_bf16(value); }
INLINE void put_pairs(vi pairs, Unit out, int panel) { out[0][panel] = pairs; }
INLINE long high_byte(long place) { return 2 * place + 1; }
INLINE vf multiply_add(vi a, vi b, vf sum) { return dot_bf16(a, b, sum); }
#else
typedef float Input;
INLINE Input to_input(float value) { return value; }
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

#define PAIR_BYTES (4 * PAIR_WORDS)

INLINE long staged_bytes(int streams) { return PAIR_BYTES * slab_pairs(streams); }  // of one row, for one slab

// To [slabs][rows][staged_bytes], the order in which the tiles read.
void stage_for_slabs(const void *argument, int row, int thread) {
    const Job *job = argument;
    const long inputs = job->linear->inputs, length = 2 * slab_pairs(in_streams(job->linear->small_l1));
    for (long first = 0; first < inputs; first += length) {
        const float *x = job->x + row * inputs + first;
        Input *out = (Input *)job->staged + first * job->rows + row * length;
        const long count = MIN(length, inputs - first);
        for (long i = 0; i < count; i++) out[i] = to_input(x[i]);
        if (count % 2) out[count] = 0;
    }
}

INLINE void unpack(const char *unit, long part, vi table, Unit out) {
    const vi indices = *(const vi *)(unit + 2 * part);
    UNROLL for (int half = 0; half < 2; half++) {
        vi low = *(const vi *)(unit + half * part), high = look_up(table, (vi)((vu)indices >> 4 * half) & 0x0f0f0f0f);
        UNROLL for (int i = 0; i < 2; i++) put_pairs(join_bytes(low, high, i), out, 2 * half + i);
    }
}

typedef struct {
    Unit *weights;  // the unpacked slab
    long pairs;
    const char *x;
    vf (*sums)[GROUP];
    const char *ahead, *next_slab;
    long ahead_step, part_step;
    vi table;
} Tile;

// The integers are constants after inlining. Each step prefetches `lines` lines of a later slab.
// With `refill`, the next slab replaces the weights as they are used, so that memory never waits for the unpacking.
INLINE void add_slab(Tile tile, int rows, int lines, int streams, int refill) {
    const long part = streams ? tile.part_step : sizeof(vi);
    const char *next_x = tile.x + rows * staged_bytes(streams);
    vf sums[TILE_ROWS][GROUP];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < GROUP; p++) sums[r][p] = tile.sums[r][p];

    _Pragma("GCC unroll 1") for (long i = 0; i < tile.pairs; i++, tile.ahead += tile.ahead_step) {
        __builtin_prefetch(next_x + i * PAIR_BYTES * TILE_ROWS, 0, 3);
        UNROLL for (int line = 0; line < lines; line++) {
            if (streams) __builtin_prefetch(tile.ahead + line * part, 0, 2);
            else __builtin_prefetch(tile.ahead + line * LINE, 0, 3);
        }
        UNROLL for (int word = 0; word < PAIR_WORDS; word++) {
            vi w[GROUP];
            UNROLL for (int p = 0; p < GROUP; p++) w[p] = in_register(tile.weights[i][word][p]);
            UNROLL for (int r = 0; r < rows; r++) {
                vi inputs = splat_pair(tile.x + r * staged_bytes(streams) + PAIR_BYTES * i + 4 * word);
                UNROLL for (int p = 0; p < GROUP; p++) sums[r][p] = multiply_add(w[p], inputs, sums[r][p]);
            }
        }
        if (refill) unpack(tile.next_slab + i * unit_step(streams), part, tile.table, tile.weights[i]);
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < GROUP; p++) tile.sums[r][p] = sums[r][p];
}

// The tiles share the prefetching of a slab, so that memory works evenly.
INLINE void add_slab_among(Tile tile, int rows, int tiles, int streams, int refill) {
    if (streams || tiles == 1) add_slab(tile, rows, 3, streams, refill);
    else if (tiles == 2) add_slab(tile, rows, 2, streams, refill);
    else add_slab(tile, rows, 1, streams, refill);
}

// The outputs have left the cache, and a store that waits for one holds up the weights.
INLINE void prefetch_outputs(const Job *job, long row, int rows, long panel) {
    for (int i = 0; i < rows * GROUP; i++)
        __builtin_prefetch(job->y + (row + i / GROUP) * job->linear->outputs + (panel + i % GROUP) * LANES, 0, 2);
}

INLINE void run_group(const Job *job, int group, int streams) {
    const long length = slab_pairs(streams), step = unit_step(streams);
    const SlabGroup *header = &job->linear->groups[group];
    const Patch *patch = job->linear->patches + header->first_patch;
    const char *slab = job->linear->weight + group * job->pairs * step;
    const int tiles = CEIL_DIV(job->rows, TILE_ROWS), least_rows = job->rows / tiles, larger_tiles = job->rows % tiles;
    _Alignas(LINE) Unit weights[LONG_SLAB_PAIRS];
    _Alignas(LINE) vf sums[BLOCK_ROWS][GROUP];
    Tile tile = {.weights = weights, .ahead_step = CEIL_DIV(step, tiles), .table = load_table(header->table)};
    tile.part_step = part_step(streams, CEIL_DIV(job->linear->outputs, GROUP * LANES) * job->pairs);
    __builtin_prefetch(header + 2, 0, 3);
    memset(sums, 0, job->rows * sizeof *sums);
    for (long i = 0; i < MIN(length, job->pairs); i++) unpack(slab + i * step, tile.part_step, tile.table, weights[i]);

    for (long first = 0; first < job->pairs; first += length, slab = tile.next_slab) {
        tile.pairs = MIN(length, job->pairs - first);
        tile.next_slab = slab + length * step;
        tile.ahead = slab + (streams ? 2 * length : length * 5 / 4) * step;
        const int last = first + tile.pairs == job->pairs;
        for (; patch->place < (first + tile.pairs) * UNIT_WEIGHTS; patch++)
            ((uint8_t *)weights)[high_byte(patch->place - first * UNIT_WEIGHTS)] = patch->high;
        __builtin_prefetch((const char *)patch + 2 * LINE, 0, 3);

        for (int i = 0, row = 0, rows; i < tiles; i++, row += rows, tile.ahead += tile.ahead_step * tile.pairs) {
            rows = least_rows + (i < larger_tiles);
            tile.x = job->staged + PAIR_BYTES * first * job->rows + row * staged_bytes(streams);
            tile.sums = sums + row;
            if (last) prefetch_outputs(job, row, rows, group * GROUP);
            const int refill = i == tiles - 1 && !last;
#define CASE(n) case n: refill ? add_slab_among(tile, n, tiles, streams, 1) : add_slab_among(tile, n, tiles, streams, 0); break
            switch (rows) { CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); }
        }
    }
    for (int i = 0; i < job->rows * GROUP; i++)
        finish(job, i / GROUP, group * GROUP + i % GROUP, sums[i / GROUP][i % GROUP], BF16);
}

void run_slabs(const void *argument, int group, int thread) {
    const Job *job = argument;
    if (in_streams(job->linear->small_l1)) run_group(job, group, 1);
    else run_group(job, group, 0);
}

#endif
