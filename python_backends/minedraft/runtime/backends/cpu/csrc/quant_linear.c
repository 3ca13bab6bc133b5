// Linear layers over quantised weights. A task is a block of outputs. For each group of inputs, its rows are computed
// in tiles that keep their integer sums in registers. The first tile decodes the weights, and saves them for the others.
#include "activation.h"
#include "amx.h"
#include "quant_tile.h"

// How far ahead to prefetch: when one tile reads the weights straight through, and otherwise beyond one group.
#define PREFETCH_BYTES (TUNED_FOR_ZEN ? 8192 : 256 * LANES)
#define EXTRA_PREFETCH_BYTES (TUNED_FOR_ZEN ? 4096 : 0)

typedef float BlockSums[QUANT_BLOCK_ROWS][QUANT_OUTPUTS];

// Stores some of a task's rows. With `gates`, the sums are the up projection.
INLINE void finish_rows(const QuantJob *job, BlockTask task, int first, int count, BlockSums sums, BlockSums gates) {
    for (int row = first; row < first + count; row++) {
        if (gates) UNROLL for (int i = 0; i < QUANT_OUTPUTS; i += LANES)
            *(vf *)&sums[row][i] = activate(load(&gates[row][i]), load(&sums[row][i]), job->activation);
        finish_row(&job->out, task.first_row + row, task.block, sums[row]);
    }
}

// Multiplies a task's rows by one block of the weights. If it `stores`, it calls finish_rows as each tile is complete.
static void multiply_block(const QuantJob *job, BlockTask task, long block, BlockSums sums, int stores, BlockSums gates) {
    const QuantizedMatrix *matrix = job->matrix;
    const int rows = task.rows, bits = matrix->bits, groups = group_count(matrix), tiles = CEIL_DIV(rows, tile_rows(bits));
    const int short_rows = rows / tiles, long_tiles = rows % tiles;
    _Alignas(64) char unpacked[QUANT_GROUP * QUANT_OUTPUTS];
    memset(sums, 0, rows * QUANT_OUTPUTS * sizeof(float));

    // The tiles share the prefetching of the next group, so that it arrives evenly during this one's arithmetic.
    const long distance = tiles == 1 && tile_panels(rows) == BLOCK_PANELS ? PREFETCH_BYTES : group_bytes(QUANT_GROUP, bits) + EXTRA_PREFETCH_BYTES;
    const long stride = CEIL_DIV(bits * PLANE_BYTES, bits + STEP_QUADS * (tiles - 1));
    for (int group = 0; group < groups; group++) {
        const char *address = group_address(matrix, block, group);
        QuantTile tile = {.scales = address, .steps = address + SCALE_BYTES, .inputs = group_inputs(matrix, group), .ahead_stride = stride};
        tile.ahead = tile.steps + distance;
        tile.unpacked = bits < 8 && tiles > 1 ? unpacked : NULL;
        for (int i = 0; i < SCALE_BYTES; i += LINE) prefetch_from_memory(address + distance + i);

        const int last = stores && group == groups - 1;
        for (int i = 0, row = 0, layout = bits, count; i < tiles; i += count) {
            // One call takes all the tiles of a size. The tile that decodes is alone, and so is one whose outputs are then stored.
            const int size = short_rows + (i < long_tiles);
            count = last || (i == 0 && tile.unpacked) ? 1 : (i < long_tiles ? long_tiles : tiles) - i;
            const long index = group * job->rows + task.first_row + row;
            tile.staged = job->staged + index * staged_row_bytes(bits);
            tile.groups = job->groups + index;
            tile.sums = sums[row];
            if (last) prefetch_block_outputs(&job->out, task.first_row + row, size, task.block);
            tile_kernels[layout](&tile, size, count);
            if (last) finish_rows(job, task, row, size, sums, gates);
            row += count * size;
            tile.ahead += count * tile.inputs / STEP_INPUTS * step_planes(layout) * stride;
            if (tile.unpacked) tile.steps = tile.unpacked, layout = UNPACKED;
        }
    }
}

static void compute_block(const void *argument, int task_index, int thread) {
    const QuantJob *job = argument;
    const BlockTask task = task_at(task_index, job->rows, job->row_parts);
    _Alignas(LINE) BlockSums sums;
    multiply_block(job, task, task.block, sums, 1, NULL);
}

// The gate projection is the first half of the matrix, and the up projection the second.
static void compute_gated_block(const void *argument, int task_index, int thread) {
    const QuantJob *job = argument;
    const BlockTask task = task_at(task_index, job->rows, job->row_parts);
    _Alignas(LINE) BlockSums gates, ups;
    multiply_block(job, task, task.block, gates, 0, NULL);
    multiply_block(job, task, task.block + job->out.count / QUANT_OUTPUTS, ups, 1, gates);
}

// A matrix may have fewer outputs than its layer, as a drafter's smaller vocabulary does. The others are -infinity.
static void fill_absent_outputs(const void *argument, int row, int thread) {
    const QuantJob *job = argument;
    const long outputs = job->out.stride;
    for (long i = job->matrix->outputs; i < outputs; i += LANES) store_some(job->out.y + row * outputs + i, outputs - i, splat(-__builtin_inff()));
}

// Runs a job in passes of at most QUANT_BLOCK_ROWS rows.
static void run_passes(const QuantJob *whole, Task *compute) {
    QuantJob job = *whole;
    const int blocks = CEIL_DIV(job.out.count, QUANT_OUTPUTS);
    for (long i = 0, passes = CEIL_DIV(whole->rows, QUANT_BLOCK_ROWS); i < passes; i++) {
        const long first = i * whole->rows / passes;
        job.rows = (i + 1) * whole->rows / passes - first;
        job.x = whole->x + first * job.matrix->inputs;
        job.out.y = whole->out.y + first * job.out.stride;
        // With many threads, a narrow layer has too few blocks, so its rows are divided too.
        job.row_parts = MAX(1, MIN(CEIL_DIV(2 * thread_count(job.pool), blocks), job.rows / AMX_ROWS));
        stage_quantized_inputs(&job);
        parallel_for(job.pool, blocks * job.row_parts, compute, &job);
    }
}

EXPORT void md_quantized_linear(ThreadPool *pool, const Linear *linear, const float *x, int rows, float *y, int accumulate) {
    const QuantizedMatrix *matrix = (const QuantizedMatrix *)linear->weight;
    QuantJob job = {.pool = pool, .matrix = matrix, .x = x, .rows = rows};
    job.out = (Outputs){y, linear->bias, linear->outputs, matrix->outputs, accumulate};
    Task *compute = compute_block;
#if HAS_AMX
    // Integer sums are exact, so the choice of AMX changes no bits. Its tiles would be mostly empty for a few rows.
    if (rows > MAX_TILE_ROWS) compute = compute_blocks_on_amx;
#endif
    run_passes(&job, compute);
    if (matrix->outputs < linear->outputs) parallel_for(pool, rows, fill_absent_outputs, &job);
}

int gated_quantized_linear(ThreadPool *pool, const Linear *linear, const float *x, int rows, int activation, float *y) {
    const long width = linear->outputs / 2;
    if (HAS_AMX || width % QUANT_OUTPUTS) return 0;
    QuantJob job = {.pool = pool, .matrix = (const QuantizedMatrix *)linear->weight, .x = x, .rows = rows, .activation = activation};
    job.out = (Outputs){.y = y, .stride = width, .count = width};
    run_passes(&job, compute_gated_block);
    return 1;
}
