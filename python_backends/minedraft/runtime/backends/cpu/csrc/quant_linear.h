// The definitions that quant_linear.c, quant_inputs.c and quant_amx.c share.
#pragma once

#include "quant.h"

// The most rows for one read of the weights.
#define QUANT_BLOCK_ROWS 144

// VNNI multiplies bytes. Other CPUs' byte multiply saturates, so there the inputs are staged as 16-bit words, and each
// quad in the order 0, 2, 1, 3.
#if HAS_VNNI
#define STAGED_BYTES 1
#else
#define STAGED_BYTES 2
#endif
#define STAGED_ROW_BYTES (STAGED_BYTES * QUANT_GROUP)

// One group of one row of inputs.
typedef struct {
    float scale;
    int32_t start;  // the first value of its sums, which cancels the weights' QUANT_ZERO
} InputGroup;

typedef struct {
    ThreadPool *pool;
    const Linear *linear;
    const QuantizedMatrix *matrix;
    const float *x;
    float *y;
    int rows, accumulate;
    int row_parts;       // how many tasks share a block of outputs
    int stage_groups;    // how many groups one task stages
    char *staged;        // [groups][rows][STAGED_ROW_BYTES]
    InputGroup *groups;  // [groups][rows]
} QuantJob;

// One task: a block of outputs, for some of the job's rows.
typedef struct {
    int block, first_row, rows;
} QuantTask;

INLINE QuantTask task_at(const QuantJob *job, int task) {
    const int part = task % job->row_parts, first_row = part * job->rows / job->row_parts;
    return (QuantTask){task / job->row_parts, first_row, (part + 1) * job->rows / job->row_parts - first_row};
}

// Rotates and quantises the job's inputs, and sets `staged` and `groups`.
void stage_quantized_inputs(QuantJob *job);

// Adds a group's exact integer sums to the running sums. Every kernel does so in this way, so all give the same bits.
INLINE void add_group(float *sums, vi exact, vf weight_scales, float input_scale) {
    *(vf *)sums = fmadd(__builtin_convertvector(exact, vf), weight_scales * input_scale, load(sums));
}

// Prefetches the outputs that finish_row is about to write.
INLINE void prefetch_outputs(const QuantJob *job, long first_row, int rows, long block) {
    for (int r = 0; r < rows; r++) {
        const float *y = job->y + (first_row + r) * job->linear->outputs + block * QUANT_OUTPUTS;
        for (int i = 0; i < QUANT_OUTPUTS; i += LINE / sizeof(float)) __builtin_prefetch(y + i, 1);
    }
}

// Adds the bias to one row's sums for a block, and stores them.
INLINE void finish_row(const QuantJob *job, long row, long block, const float *sums) {
    const float *bias = job->linear->bias;
    for (int i = 0; i < QUANT_OUTPUTS; i += LANES) {
        const long column = block * QUANT_OUTPUTS + i, count = job->matrix->outputs - column;
        if (count <= 0) break;
        float *y = job->y + row * job->linear->outputs + column;
        vf sum = load(sums + i);
        if (bias) sum += load_some(bias + column, count, 0);
        if (job->accumulate) sum += load_some(y, count, 0);
        store_some(y, count, sum);
    }
}

// Runs a task of a QuantJob on AMX, and the tasks that it claims.
void compute_blocks_on_amx(const void *job, int task, int thread);
