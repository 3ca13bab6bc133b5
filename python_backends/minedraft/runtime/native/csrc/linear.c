// Linear layers over packed weights. A panel is LANES outputs; a task is GROUP panels; a tile
// keeps up to TILE_ROWS rows by several panels in registers along the whole input.
#include <math.h>

#include "slabs.h"

#define LONG_PANEL_BYTES 32768
#define NEAR_PREFETCH_BYTES 1024

INLINE long pair_bytes(int kind) { return 2 * LANES * kind_bytes(kind); }

// int8 weights meet 16-bit inputs, which keep the outliers that 8 bits would lose. The scale
// also bounds the row's absolute sum, so that no 32-bit accumulator can overflow.
static float stage_int16(const float *x, int count, int16_t *out) {
    vf most = {0}, total = {0};
    for (int i = 0; i < count; i += LANES) {
        vf size = (vf)((vu)load_some(x + i, count - i, 0) & 0x7fffffff);
        most = maximum(most, size);
        total += size;
    }
    float scale = MAX(MAX(max_lanes(most) / 32000, sum_lanes(total) / 1.6e7f), 1e-30f), inverse = 1 / scale;
    for (int i = 0; i < count; i++) out[i] = (int32_t)rintf(x[i] * inverse);
    return scale;
}

static void stage_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    int count = job->linear->inputs, kind = job->linear->kind;
    const float *x = job->x + (long)row * count;
    char *out = job->staged + row * job->stride;
    if (kind == INT8) job->row_scale[row] = stage_int16(x, count, (int16_t *)out);
    else memcpy(out, x, 4L * count);
    memset(out + (kind == INT8 ? 2L : 4L) * count, 0, 4);  // completes the last pair of an odd row
}

// The weights of one input of a pair, as floats.
INLINE vf load_half(const char *pair, int half, int kind) {
    if (kind == F32) return load(pair + half * sizeof(vf));
    if (kind == F16) return load_f16(pair + half * sizeof(vf) / 2);
    // Volatile keeps the mask in memory: the widest AVX2 tile has no register to spare.
    static const volatile uint32_t high[LANES] = {[0 ... LANES - 1] = 0xffff0000};
    vu both = *(const vu *)pair;
    if (half) return (vf)(both & *(const volatile vu *)high);
    return (vf)(both << 16);
}

// `rows`, `panels` and `kind` are constants after inlining. Each step also prefetches at
// `ahead`, so that the next task's weights arrive evenly during this one's arithmetic.
INLINE void tile(const Job *job, int row, int panel, const char *ahead, long ahead_step, int rows, int panels, int kind) {
    const long panel_bytes = job->pairs * pair_bytes(kind), stride = job->stride;
    const char *weight = job->linear->weight + panel * panel_bytes, *end = weight + panel_bytes;
    const char *x = job->staged + row * stride;
    vf sums[TILE_ROWS][GROUP];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < panels; p++) sums[r][p] = (vf){0};

    for (; weight < end; weight += pair_bytes(kind), ahead += ahead_step) {
        UNROLL for (int p = 0; p < panels; p++) __builtin_prefetch(ahead + p * panel_bytes, 0, 2);
        if (kind == INT8) {
            vi w[GROUP];
            UNROLL for (int p = 0; p < panels; p++) w[p] = load_int8_pairs(weight + p * panel_bytes);
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int p = 0; p < panels; p++)
                    sums[r][p] = (vf)dot_int16(w[p], splat_pair(x + r * stride), (vi)sums[r][p]);
            x += 4;
        } else {
            UNROLL for (int half = 0; half < 2; half++) {
                vf w[GROUP];
                UNROLL for (int p = 0; p < panels; p++) w[p] = load_half(weight + p * panel_bytes, half, kind);
                UNROLL for (int r = 0; r < rows; r++) {
                    vf input = splat(((const float *)(x + r * stride))[half]);
                    UNROLL for (int p = 0; p < panels; p++) sums[r][p] = fmadd(w[p], input, sums[r][p]);
                }
                __asm__("" ::: "memory");  // reloading the pair is cheaper than a spilled sum
            }
            x += 8;
        }
    }
    vf done[TILE_ROWS][GROUP];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < panels; p++) done[r][p] = sums[r][p];
    _Pragma("GCC unroll 1") for (int i = 0; i < rows * panels; i++)
        finish(job, row + i / panels, panel + i % panels, done[i / panels][i % panels], kind);
}

// As many panels as the registers hold beside `rows` rows.
INLINE int tile_panels(int rows) { return LANES == 16 || rows <= 2 ? GROUP : GROUP / 2; }

INLINE void run_group(const Job *job, int group, int kind) {
    const long panel_bytes = job->pairs * pair_bytes(kind);
    const int tiles = CEIL_DIV(job->rows, TILE_ROWS);
    for (int panel = group * GROUP; panel < (group + 1) * GROUP; panel += tile_panels(job->rows)) {
        const char *next = job->linear->weight + (panel + tile_panels(job->rows)) * panel_bytes;
        for (int i = 0; i < tiles; i++) {
            int row = i * job->rows / tiles, rows = (i + 1) * job->rows / tiles - row;
            const char *ahead = next + panel_bytes * i / tiles;
            // A group of long panels that is read only once would leave the cache before its turn came.
            if (tiles == 1 && tile_panels(rows) == GROUP && panel_bytes >= LONG_PANEL_BYTES)
                ahead = job->linear->weight + panel * panel_bytes + NEAR_PREFETCH_BYTES;
            long step = CEIL_DIV(pair_bytes(kind), tiles);
#define CASE(n) case n: tile(job, row, panel, ahead, step, n, tile_panels(n), kind); break
            switch (rows) { CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); }
        }
    }
}

static void run_f32(const void *job, int group, int thread) { run_group(job, group, F32); }
static void run_f16(const void *job, int group, int thread) { run_group(job, group, F16); }
static void run_int8(const void *job, int group, int thread) { run_group(job, group, INT8); }

#if HAS_SLABS
#define stage_bf16 stage_for_slabs
#define run_bf16 run_slabs
#else
#define stage_bf16 stage_row
static void run_bf16(const void *job, int group, int thread) { run_group(job, group, BF16); }
#endif

void md_linear(Team *team, const Linear *linear, const float *x, int rows, float *y, int accumulate) {
    static Task *const runners[] = {[F32] = run_f32, [BF16] = run_bf16, [F16] = run_f16, [INT8] = run_int8};
    float row_scale[BLOCK_ROWS];
    Job job = {.linear = linear, .accumulate = accumulate, .pairs = CEIL_DIV(linear->inputs, 2), .row_scale = row_scale};
    job.stride = ROUND_UP(8 * job.pairs, 128) + 64;  // an odd number of lines, so rows use different cache sets
    job.staged = team_scratch(team, LINEAR_SCRATCH, BLOCK_ROWS * MAX(job.stride, 4 * PAIR_WORDS * ROUND_UP(job.pairs, LONG_SLAB_PAIRS)));
    for (long i = 0, blocks = CEIL_DIV(rows, BLOCK_ROWS); i < blocks; i++) {
        long first = i * rows / blocks;
        job.rows = (i + 1) * rows / blocks - first;
        job.x = x + first * linear->inputs;
        job.y = y + first * linear->outputs;
        team_run(team, job.rows, linear->kind == BF16 ? stage_bf16 : stage_row, &job);
        team_run(team, CEIL_DIV(linear->outputs, GROUP * LANES), runners[linear->kind], &job);
    }
}
