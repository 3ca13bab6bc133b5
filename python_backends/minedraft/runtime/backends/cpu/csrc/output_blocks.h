// The tasks and outputs of a linear layer that is computed in blocks of outputs, as quantised and weight-only layers are.
#pragma once

#include "kernels.h"

#define BLOCK_OUTPUTS 64

// One task: a block of outputs, for some of a pass's rows.
typedef struct {
    int block, first_row, rows;
} BlockTask;

// `row_parts` tasks share each block, and divide its `rows`.
INLINE BlockTask task_at(int task, int rows, int row_parts) {
    const int part = task % row_parts, first_row = part * rows / row_parts;
    return (BlockTask){task / row_parts, first_row, (part + 1) * rows / row_parts - first_row};
}

// Where a matrix's results go. It may have only some of its layer's outputs.
typedef struct {
    float *y;           // [rows][stride], from the matrix's first output on
    const float *bias;  // [count], or NULL
    long stride, count;
    int accumulate;
} Outputs;

// Prefetches the outputs that finish_row is about to write.
INLINE void prefetch_block_outputs(const Outputs *out, long first_row, int rows, long block) {
    for (int r = 0; r < rows; r++) {
        const float *y = out->y + (first_row + r) * out->stride + block * BLOCK_OUTPUTS;
        for (int i = 0; i < BLOCK_OUTPUTS; i += LINE / sizeof(float)) __builtin_prefetch(y + i, 1);
    }
}

// Adds the bias to one row's sums for a block, and stores them.
INLINE void finish_row(const Outputs *out, long row, long block, const float *sums) {
    if (!out->bias && (block + 1) * BLOCK_OUTPUTS <= out->count) {
        vf *y = (vf *)(out->y + row * out->stride + block * BLOCK_OUTPUTS);
        if (out->accumulate) UNROLL for (int i = 0; i < BLOCK_OUTPUTS / LANES; i++) y[i] += load(sums + i * LANES);
        else UNROLL for (int i = 0; i < BLOCK_OUTPUTS / LANES; i++) y[i] = load(sums + i * LANES);
        return;
    }
    for (int i = 0; i < BLOCK_OUTPUTS; i += LANES) {
        const long column = block * BLOCK_OUTPUTS + i, count = out->count - column;
        if (count <= 0) break;
        float *y = out->y + row * out->stride + column;
        vf sum = load(sums + i);
        if (out->bias) sum += load_some(out->bias + column, count, 0);
        if (out->accumulate) sum += load_some(y, count, 0);
        store_some(y, count, sum);
    }
}
