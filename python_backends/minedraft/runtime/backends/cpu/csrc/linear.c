// Linear layers over packed weights. A panel is LANES outputs; a task is GROUP panels; a tile
// keeps up to TILE_ROWS rows by several panels in registers along the whole input.
#include "slabs.h"
#include "weight_only.h"

#define BLOCK_ROWS 96  // the most rows for one read of the weights, whose inputs must stay in cache meanwhile
#define LONG_PANEL_BYTES 32768
#define NEAR_PREFETCH_BYTES 1024

INLINE long pair_bytes(int dtype) { return 2 * LANES * dtype_bytes(dtype); }

// Copies one row of inputs to `staged`, in the form that the tiles read.
static void stage_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    const long count = job->linear->inputs;
    float *out = (float *)(job->staged + row * job->stride);
    memcpy(out, job->x + row * count, 4 * count);
    out[count] = 0;  // completes the last pair of an odd row
}

// Loads a panel's weights for the first or second input of a pair, as floats.
INLINE vf load_half(const char *pair, int half, int dtype) {
    if (dtype == F32) return load(pair + half * sizeof(vf));
    if (dtype == F16) return load_f16(pair + half * sizeof(vf) / 2);
    // Volatile keeps the mask in memory: the widest AVX2 tile has no register to spare.
    static const volatile uint32_t high[LANES] = {[0 ... LANES - 1] = 0xffff0000};
    vu both = *(const vu *)pair;
    if (half) return (vf)(both & *(const volatile vu *)high);
    return (vf)(both << 16);
}

// Computes one tile. `rows`, `panels` and `dtype` are constants after inlining. Each step also
// prefetches at `ahead`, so that the next task's weights arrive evenly during this one's arithmetic.
INLINE void tile(const Job *job, int row, int panel, const char *ahead, long ahead_step, int rows, int panels, int dtype) {
    const long panel_bytes = job->pairs * pair_bytes(dtype), stride = job->stride;
    const char *weight = job->linear->weight + panel * panel_bytes, *end = weight + panel_bytes;
    const char *x = job->staged + row * stride;
    vf sums[TILE_ROWS][GROUP];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < panels; p++) sums[r][p] = (vf){0};

    for (; weight < end; weight += pair_bytes(dtype), ahead += ahead_step) {
        UNROLL for (int p = 0; p < panels; p++) __builtin_prefetch(ahead + p * panel_bytes, 0, 2);
        UNROLL for (int half = 0; half < 2; half++) {
            vf w[GROUP];
            UNROLL for (int p = 0; p < panels; p++) w[p] = load_half(weight + p * panel_bytes, half, dtype);
            UNROLL for (int r = 0; r < rows; r++) {
                vf input = splat(((const float *)(x + r * stride))[half]);
                // Left to itself, clang spills the sums of the other types. In bfloat16, GCC's own order is the faster.
                UNROLL for (int p = 0; p < panels; p++)
                    sums[r][p] = dtype == BF16 ? fmadd(w[p], input, sums[r][p]) : fmadd_in_place(w[p], input, sums[r][p]);
            }
            __asm__("" ::: "memory");  // reloading the pair is cheaper than a spilled sum
        }
        x += 8;
    }
    vf done[TILE_ROWS][GROUP];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < panels; p++) done[r][p] = sums[r][p];
    _Pragma("GCC unroll 1") for (int i = 0; i < rows * panels; i++)
        finish(job, row + i / panels, panel + i % panels, done[i / panels][i % panels]);
}

// How many panels fit in registers in a tile of `rows` rows.
INLINE int tile_panels(int rows) { return LANES == 16 || rows <= 2 ? GROUP : GROUP / 2; }

INLINE void run_group(const Job *job, int task, int dtype) {
    const long panel_bytes = job->pairs * pair_bytes(dtype);
    const Block block = block_of(job, task);
    const int group = block.group, first = block.first_row, count = block.rows, tiles = CEIL_DIV(count, TILE_ROWS);
    for (int panel = group * GROUP; panel < (group + 1) * GROUP; panel += tile_panels(count)) {
        const char *next = job->linear->weight + (panel + tile_panels(count)) * panel_bytes;
        for (int i = 0; i < tiles; i++) {
            int row = first + i * count / tiles, rows = first + (i + 1) * count / tiles - row;
            const char *ahead = next + panel_bytes * i / tiles;
            // Long panels prefetched a whole group ahead would be evicted before their only use, so prefetch nearby.
            if (tiles == 1 && tile_panels(rows) == GROUP && panel_bytes >= LONG_PANEL_BYTES)
                ahead = job->linear->weight + panel * panel_bytes + NEAR_PREFETCH_BYTES;
            long step = CEIL_DIV(pair_bytes(dtype), tiles);
#define CASE(n) case n: tile(job, row, panel, ahead, step, n, tile_panels(n), dtype); break
            switch (rows) { CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); }
        }
    }
}

static void run_f32(const void *job, int task, int thread) { run_group(job, task, F32); }
static void run_f16(const void *job, int task, int thread) { run_group(job, task, F16); }
#if HAS_SLABS
#define run_bf16 NULL
#else
static void run_bf16(const void *job, int task, int thread) { run_group(job, task, BF16); }
#endif

void md_linear(ThreadPool *pool, const Linear *linear, const float *x, int rows, float *y, int accumulate) {
    static Task *const runners[] = {[F32] = run_f32, [BF16] = run_bf16, [F16] = run_f16};
    if (linear->dtype == QUANTIZED) return md_quantized_linear(pool, linear, x, rows, y, accumulate);
    if (linear->dtype == WEIGHT_ONLY) return weight_only_linear(pool, linear, x, rows, y, accumulate);
    if (!rows) return;
    Job job = {.linear = linear, .x = x, .y = y, .rows = rows, .accumulate = accumulate};
    job.groups = CEIL_DIV(linear->outputs, GROUP_OUTPUTS);
    job.pairs = CEIL_DIV(linear->inputs, 2);
#if HAS_SLABS
    if (linear->dtype == BF16) return multiply_slabs(pool, &job);
#endif
    job.blocks = count_blocks(rows, TILE_ROWS, BLOCK_ROWS, job.groups, thread_count(pool));
    job.stride = ROUND_UP(8 * job.pairs, 2 * LINE) + LINE;  // an odd number of cache lines, so rows use different cache sets
    job.staged = get_scratch(pool, LINEAR_SCRATCH, rows * job.stride);
    parallel_for(pool, rows, stage_row, &job);
    parallel_for(pool, job.blocks * job.groups, runners[linear->dtype], &job);
}

int gated_linear(ThreadPool *pool, const Linear *linear, const float *x, int rows, int activation, float *y) {
    // Memory limits a single tile of rows, and reading both halves of the matrix in turn is the slower.
    if (linear->bias || rows <= TILE_ROWS) return 0;
    if (linear->dtype == QUANTIZED) return gated_quantized_linear(pool, linear, x, rows, activation, y);
#if TUNED_FOR_ZEN
    if (linear->dtype != BF16 || in_streams(linear->small_l1) || linear->outputs % (2 * GROUP_OUTPUTS)) return 0;
    Job job = {.linear = linear, .x = x, .y = y, .rows = rows, .gated = 1, .activation = activation};
    job.groups = linear->outputs / (2 * GROUP_OUTPUTS);
    job.pairs = CEIL_DIV(linear->inputs, 2);
    multiply_slabs(pool, &job);
#endif
    return TUNED_FOR_ZEN;
}
