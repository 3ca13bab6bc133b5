// LoRA in two steps: shrink multiplies by A, and expand by B. A task covers one tile of rows with the same adapter.
#include "lora.h"

#define ROWS 4                          // in registers at once
#define VECTORS (LANES == 16 ? 4 : 2)  // for each of them: ranks in shrink, and vectors of outputs in expand
#define TASK_OUTPUTS 512

typedef struct {
    const Lora *lora;
    const AdapterRows *adapter_rows;
    const float *x;
    float *shrunk, *y;
    int rows, pieces;  // a tile's part is cut into `pieces` tasks
} Job;

typedef struct {
    const int32_t *rows;
    int count, part, piece, first, rank;
} Work;

static Work work_of(const Job *job, int task) {
    const int parts = job->lora->parts;
    Work work = {job->adapter_rows->tiles + task / job->pieces / parts * LORA_TILE, 0, task / job->pieces % parts, task % job->pieces};
    while (work.count < LORA_TILE && work.rows[work.count] >= 0 && work.rows[work.count] < job->rows) work.count++;
    const int32_t *span = job->lora->spans + 2 * (job->adapter_rows->adapters[work.rows[0]] * parts + work.part);
    work.first = span[0], work.rank = span[1];
    return work;
}

INLINE vf load_weights(const char *matrix, long index, int dtype) {
    const char *p = matrix + index * dtype_bytes(dtype);
    return dtype == F32 ? load(p) : dtype == BF16 ? load_bf16(p) : load_f16(p);
}

INLINE float *shrunk_row(const Job *job, const Work *work, int row) {
    return job->shrunk + ((long)work->rows[row] * job->lora->parts + work->part) * job->lora->max_rank;
}

// Computes VECTORS ranks for `rows` rows. Ranks past the adapter's repeat its last one, and are not stored.
INLINE void shrink_rows(const Job *job, const Work *work, int row, int rows, int dtype) {
    const Lora *lora = job->lora;
    const long inputs = lora->inputs, rank = work->piece * VECTORS;
    const float *x[ROWS];
    long a[VECTORS];
    vf sums[ROWS][VECTORS] = {0};
    UNROLL for (int r = 0; r < rows; r++) x[r] = job->x + work->rows[row + r] * inputs;
    UNROLL for (int v = 0; v < VECTORS; v++) a[v] = (work->first + MIN(rank + v, work->rank - 1)) * lora->a_stride;
#define STEP(load_input)                                                                                      \
    vf w[VECTORS];                                                                                            \
    UNROLL for (int v = 0; v < VECTORS; v++) w[v] = load_weights(lora->a, a[v] + i, dtype);                   \
    UNROLL for (int r = 0; r < rows; r++) {                                                                   \
        const vf input = load_input;                                                                          \
        UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = fmadd(w[v], input, sums[r][v]);                 \
    }
    long i = 0;
    for (; i + LANES <= inputs; i += LANES) { STEP(load(x[r] + i)) }
    if (i < inputs) { STEP(load_some(x[r] + i, inputs - i, 0)) }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++)
        if (rank + v < work->rank) shrunk_row(job, work, row + r)[rank + v] = sum_lanes(sums[r][v]);
}

// Computes one task's outputs for `rows` rows. Each output is summed over the ranks in order, and then added.
INLINE void expand_rows(const Job *job, const Work *work, int row, int rows, int dtype) {
    const Lora *lora = job->lora;
    const long start = lora->bounds[work->part], width = lora->bounds[work->part + 1] - start;
    const float *shrunk[ROWS], *scales = lora->scales + work->first;
    UNROLL for (int r = 0; r < rows; r++) shrunk[r] = shrunk_row(job, work, row + r);
    for (long column = work->piece * TASK_OUTPUTS; column < MIN(width, (work->piece + 1L) * TASK_OUTPUTS); column += VECTORS * LANES) {
        vf sums[ROWS][VECTORS] = {0};
        for (long rank = 0; rank < work->rank; rank++) {
            vf w[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++) w[v] = load_weights(lora->b, (work->first + rank) * lora->b_stride + column + v * LANES, dtype);
            UNROLL for (int r = 0; r < rows; r++) {
                const vf factor = splat(shrunk[r][rank]);
                UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = fmadd(w[v], factor, sums[r][v]);
            }
        }
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++) {
            const long left = width - column - v * LANES;
            float *y = job->y + (long)work->rows[row + r] * lora->outputs + start + column + v * LANES;
            if (left > 0) store_some(y, left, fmadd(sums[r][v], splat(*scales), load_some(y, left, 0)));
        }
    }
}

// Calls `step` over the tile's rows, with a constant number of rows and a constant dtype.
#define FOR_DTYPE(step, rows)                                            \
    if (job->lora->dtype == F32) step(job, &work, row, rows, F32);       \
    else if (job->lora->dtype == BF16) step(job, &work, row, rows, BF16); \
    else step(job, &work, row, rows, F16)
#define FOR_ROWS(step)                                                   \
    int row = 0;                                                         \
    for (; row + ROWS <= work.count; row += ROWS) { FOR_DTYPE(step, ROWS); } \
    for (; row < work.count; row++) { FOR_DTYPE(step, 1); }

static void shrink(const void *argument, int task, int thread) {
    const Job *job = argument;
    const Work work = work_of(job, task);
    if (work.piece * VECTORS >= work.rank) return;
    FOR_ROWS(shrink_rows)
}

static void expand(const void *argument, int task, int thread) {
    const Job *job = argument;
    const Work work = work_of(job, task);
    if (!work.rank) return;
    FOR_ROWS(expand_rows)
}

static void run(ThreadPool *pool, Job job, int pieces, Task *step) {
    int tiles = 0;
    while (tiles < job.adapter_rows->max_tiles && job.adapter_rows->tiles[tiles * LORA_TILE] >= 0) tiles++;
    job.pieces = pieces;
    parallel_for(pool, tiles * job.lora->parts * pieces, step, &job);
}

void md_lora_expand(ThreadPool *pool, const Lora *lora, const AdapterRows *adapter_rows, const float *shrunk, int rows, float *y) {
    run(pool, (Job){lora, adapter_rows, NULL, (float *)shrunk, y, rows}, CEIL_DIV(lora->b_stride, TASK_OUTPUTS), expand);
}

void md_lora(ThreadPool *pool, const Lora *lora, const AdapterRows *adapter_rows, const float *x, int rows, float *y) {
    if (!lora || !adapter_rows) return;
    float *shrunk = get_scratch(pool, LINEAR_SCRATCH, 4L * rows * lora->parts * lora->max_rank);
    run(pool, (Job){lora, adapter_rows, x, shrunk, y, rows}, CEIL_DIV(lora->max_rank, VECTORS), shrink);
    md_lora_expand(pool, lora, adapter_rows, shrunk, rows, y);
}
