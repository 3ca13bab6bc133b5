// A linear layer over the weights of slabs.h, on AMX. Every row count runs on tiles, so a row's sums have one order.
//
// Half a slab, which is two of its panels, is unpacked into the L1. Each pair of tiles of rows is multiplied by it, and
// during the last pair the next half is unpacked over it. Meanwhile the slab after the next is prefetched.
#include "amx.h"
#include "prefetch.h"
#include "slabs.h"

#if HAS_AMX

#define SLAB_PAIRS LONG_SLAB_PAIRS
#define SLAB_STEPS (SLAB_PAIRS / AMX_ROWS)  // a step is one tile of inputs
#define UNIT_BYTES (3 * sizeof(vi))
#define BLOCK_ROWS 256
#define CHUNK_BYTES (1 << 20)  // the most inputs that stay in the L2 beside the weights

typedef vi Step[2][AMX_ROWS];  // unpacked: a tile for each of two panels
typedef vf Sums[GROUP];        // of one row
#define SUMS_STRIDE sizeof(Sums)

// The job for a chunk of the inputs. A task is one group of outputs for one block of rows.
typedef struct {
    const Job *job;
    ThreadPool *pool;
    long first, end;  // pairs
    Sums *carried;    // [groups][padded rows]: the sums between chunks, or NULL if there is one chunk
} Chunk;

// One slab of a task. After a thread's last, `task` is -1 and `pairs` is 0.
typedef struct {
    int task, group;
    long first, pairs;
    const char *units;
} Slab;

INLINE Slab slab_at(const Chunk *chunk, int task, long first) {
    const Job *job = chunk->job;
    if (task < 0) return (Slab){-1, .units = job->staged};
    const int group = task % job->groups;
    return (Slab){task, group, first, MIN(SLAB_PAIRS, chunk->end - first), job->linear->weight + (group * job->pairs + first) * UNIT_BYTES};
}

INLINE Slab next_slab(const Chunk *chunk, Slab slab, int thread) {
    if (slab.task < 0) return slab;
    if (slab.first + slab.pairs < chunk->end) return slab_at(chunk, slab.task, slab.first + slab.pairs);
    return slab_at(chunk, claim_task(chunk->pool, thread), chunk->first);
}

INLINE Prefetcher prefetcher_of(Slab slab) { return start_prefetching(slab.units, slab.pairs * UNIT_BYTES); }

// Half of a slab, to be unpacked.
typedef struct {
    const char *units;
    int half, steps;
    vi table;
} Source;

INLINE Source source_of(const Job *job, Slab slab, int half) {
    return (Source){slab.units, half, CEIL_DIV(slab.pairs, AMX_ROWS), load_table(job->linear->groups[slab.group].table)};
}

// A last, partial step reads past its slab. complete_half then zeroes those weights.
INLINE void unpack_step(const Source *source, int step, Step out) {
    const vi *unit = (const vi *)(source->units + step * AMX_ROWS * UNIT_BYTES), *low = unit + source->half;
    const vu shift = (vu)splat_int(4 * source->half);
    UNROLL for (int i = 0; i < AMX_ROWS; i++) {
        const vi bytes = in_register(low[3 * i]), high = look_up(source->table, (vi)((vu)unit[3 * i + 2] >> shift) & 0x0f0f0f0f);
        UNROLL for (int p = 0; p < 2; p++) out[p][i] = join_bytes(bytes, high, p);
    }
}

// Applies the patches of an unpacked half, and fills its last step with zeros. Returns the next slab's first patch.
INLINE const Patch *complete_half(Step *w, Slab slab, int half, const Patch *patch) {
    for (; patch->place < (slab.first + slab.pairs) * UNIT_WEIGHTS; patch++) {
        const long pair = patch->place / UNIT_WEIGHTS - slab.first, panel = patch->place % UNIT_WEIGHTS / (2 * LANES);
        if (pair >= 0 && panel / 2 == half) ((uint8_t *)&w[pair / AMX_ROWS][panel % 2][pair % AMX_ROWS])[patch->place % (2 * LANES) * 2 + 1] = patch->high;
    }
    for (long pair = slab.pairs; pair % AMX_ROWS; pair++) UNROLL for (int p = 0; p < 2; p++) w[pair / AMX_ROWS][p][pair % AMX_ROWS] = (vi){0};
    return patch;
}

// Copies one row of inputs to [slabs][tiles of rows][steps][one tile].
static void stage_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    const long inputs = job->linear->inputs, length = 2 * AMX_ROWS;
    char *out = job->staged + row / AMX_ROWS * SLAB_STEPS * AMX_BYTES + row % AMX_ROWS * AMX_ROW_BYTES;
    for (long step = 0; step * length < inputs; step++)
        round_to_bf16(job->x + row * inputs + step * length, MIN(length, inputs - step * length),
                      out + step / SLAB_STEPS * job->stride + step % SLAB_STEPS * AMX_BYTES);
}

// Adds the products of a half to the sums of one or `two` tiles of rows. Each step prefetches `lines`, and with a
// `refill` unpacks that over the weights which it has used.
INLINE void add_half(Step *w, int steps, const char *x, int two, vf *sums, int first_slab, Prefetcher *ahead, int lines, const Source *refill) {
    vf *lower = sums + AMX_ROWS * GROUP;
    if (first_slab) {
        tile_zero(0); tile_zero(1); tile_zero(2); tile_zero(3);
    } else {
        tile_load(0, sums, SUMS_STRIDE); tile_load(1, sums + 1, SUMS_STRIDE);
        if (two) { tile_load(2, lower, SUMS_STRIDE); tile_load(3, lower + 1, SUMS_STRIDE); }
    }
    for (int step = 0; step < steps; step++, x += AMX_BYTES) {
        tile_stream(4, x, AMX_ROW_BYTES);
        tile_load(6, w[step][0], AMX_ROW_BYTES); tile_dot_bf16(0, 4, 6);
        tile_load(7, w[step][1], AMX_ROW_BYTES); tile_dot_bf16(1, 4, 7);
        prefetch_lines(ahead, lines / 2);
        if (two) { tile_stream(5, x + SLAB_STEPS * AMX_BYTES, AMX_ROW_BYTES); tile_dot_bf16(2, 5, 6); tile_dot_bf16(3, 5, 7); }
        if (refill && step < refill->steps) unpack_step(refill, step, w[step]);
        prefetch_lines(ahead, lines - lines / 2);
    }
    tile_store(0, sums, SUMS_STRIDE); tile_store(1, sums + 1, SUMS_STRIDE);
    if (two) { tile_store(2, lower, SUMS_STRIDE); tile_store(3, lower + 1, SUMS_STRIDE); }
    for (int step = steps; refill && step < refill->steps; step++) unpack_step(refill, step, w[step]);
}

// Runs `task`, and those that it claims.
static void run_tasks(const void *argument, int task, int thread) {
    const Chunk *chunk = argument;
    const Job *job = chunk->job;
    const int all_tiles = CEIL_DIV(job->rows, AMX_ROWS);
    _Alignas(LINE) Step w[SLAB_STEPS];
    _Alignas(LINE) Sums own_sums[BLOCK_ROWS];
    Slab slab = slab_at(chunk, task, chunk->first), next = next_slab(chunk, slab, thread);
    Prefetcher ahead = prefetcher_of(slab);
    prefetch_lines(&ahead, ahead.bytes / LINE);
    Source source = source_of(job, slab, 0);
    ahead = prefetcher_of(next);
    for (int step = 0; step < source.steps; step++) prefetch_lines(&ahead, CEIL_DIV(ahead.bytes / LINE, source.steps)), unpack_step(&source, step, w[step]);
    if (job->rows < AMX_ROWS) configure_tiles(job->rows);

    for (const Patch *patch = NULL; slab.task >= 0;) {
        const Slab later = next_slab(chunk, next, thread);
        const int block = slab.task / job->groups, first_tile = block_start(all_tiles, job->blocks, block);
        const int tiles = block_start(all_tiles, job->blocks, block + 1) - first_tile, steps = CEIL_DIV(slab.pairs, AMX_ROWS);
        const int last = slab.first + slab.pairs == job->pairs;
        const char *x = job->staged + slab.first / SLAB_PAIRS * job->stride + first_tile * SLAB_STEPS * AMX_BYTES;
        Sums *sums = chunk->carried ? chunk->carried + ((long)slab.group * all_tiles + first_tile) * AMX_ROWS : own_sums;
        if (slab.first == chunk->first) patch = job->linear->patches + job->linear->groups[slab.group].first_patch;
        __builtin_prefetch(&job->linear->groups[later.group], 0, 3);
        __builtin_prefetch(job->linear->patches + job->linear->groups[next.group].first_patch, 0, 3);
        ahead = prefetcher_of(later);
        const int lines = CEIL_DIV(ahead.bytes / LINE, 2 * CEIL_DIV(tiles, 2) * steps);

        for (int half = 0; half < 2; half++) {
            const Patch *after = complete_half(w, slab, half, patch);
            if (half) __builtin_prefetch((const char *)(patch = after) + LINE, 0, 3);
            source = source_of(job, half ? next : slab, !half);
            for (int tile = 0; tile < tiles; tile += 2) {
                const char *inputs = x + tile * SLAB_STEPS * AMX_BYTES;
                const int row = (first_tile + tile) * AMX_ROWS, rows = MIN(MIN(2, tiles - tile) * AMX_ROWS, job->rows - row);
                vf *out = &sums[tile * AMX_ROWS][2 * half];
                if (tile + 2 < tiles) add_half(w, steps, inputs, 1, out, !slab.first, &ahead, lines, NULL);
                else add_half(w, steps, inputs, tile + 1 < tiles, out, !slab.first, &ahead, lines, &source);
                if (last && half) finish_group(job, row, rows, slab.group, sums + tile * AMX_ROWS);
            }
        }
        slab = next, next = later;
    }
    if (job->rows < AMX_ROWS) configure_tiles(AMX_ROWS);
}

// The rows that fill the last tile hold stale inputs. They affect only their own sums, which are never read.
void multiply_slabs(ThreadPool *pool, Job *job) {
    const long tiles = CEIL_DIV(job->rows, AMX_ROWS), slabs = CEIL_DIV(job->pairs, SLAB_PAIRS);
    job->blocks = count_blocks(tiles, 2, BLOCK_ROWS / AMX_ROWS, job->groups, thread_count(pool));
    job->stride = tiles * SLAB_STEPS * AMX_BYTES;
    const long chunks = CEIL_DIV(slabs * job->stride / job->blocks, CHUNK_BYTES), chunk_pairs = CEIL_DIV(slabs, chunks) * SLAB_PAIRS;
    job->staged = get_scratch(pool, LINEAR_SCRATCH, slabs * job->stride + (chunks > 1) * job->groups * tiles * AMX_ROWS * sizeof(Sums));
    parallel_for(pool, job->rows, stage_row, job);
    Chunk chunk = {job, pool, .carried = chunks > 1 ? (Sums *)(job->staged + slabs * job->stride) : NULL};
    for (; chunk.first < job->pairs; chunk.first = chunk.end) {
        chunk.end = MIN(job->pairs, chunk.first + chunk_pairs);
        parallel_for(pool, job->blocks * job->groups, run_tasks, &chunk);
    }
}

#endif
