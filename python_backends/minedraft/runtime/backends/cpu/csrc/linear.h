// The definitions that the kernels of 16- and 32-bit linear layers share.
#pragma once

#include "kernels.h"

#define GROUP 4  // panels in one task
#define TILE_ROWS 6
#define GROUP_OUTPUTS (GROUP * LANES)

typedef struct {
    const Linear *linear;
    const float *x;
    float *y;
    int rows, accumulate;
    int gated, activation;  // for gated_linear, whose `groups` are those of `y`
    int groups, blocks;  // a task computes one group of outputs for one block of rows
    long pairs;
    char *staged;      // x in the form that the kernel takes
    long stride;       // in bytes, of the outer dimension of `staged`
    long slab_pairs;   // for the layouts of slabs.h
} Job;

// The number of blocks for a job of `columns` tasks a block. Each block reads all the weights, so there are only as
// many as the limit on a block's rows needs, or as keep every thread busy.
INLINE int count_blocks(int rows, int min_rows, int max_rows, int columns, int threads) {
    const int for_threads = columns >= 4 * threads || columns % threads == 0 ? 1 : CEIL_DIV(4 * threads, columns);
    return MAX(CEIL_DIV(rows, max_rows), MIN(for_threads, rows / min_rows));
}

INLINE int block_start(int rows, int blocks, int block) { return (long)rows * block / blocks; }

// The work of one task.
typedef struct {
    int group, first_row, rows;
} Block;

INLINE Block block_of(const Job *job, int task) {
    const int first = block_start(job->rows, job->blocks, task / job->groups);
    return (Block){task % job->groups, first, block_start(job->rows, job->blocks, task / job->groups + 1) - first};
}

// Adds the bias to one panel of one row, and stores it.
INLINE void finish(const Job *job, int row, int panel, vf sum) {
    const Linear *linear = job->linear;
    long column = (long)panel * LANES, count = linear->outputs - column;
    if (count <= 0) return;
    float *y = job->y + (long)row * linear->outputs + column;
    if (linear->bias) sum += load(linear->bias + column);
    if (job->accumulate) sum += load_some(y, count, 0);
    store_some(y, count, sum);
}

// Calls `finish` for some rows of a group.
INLINE void finish_group(const Job *job, int first_row, int rows, int group, vf (*sums)[GROUP]) {
    const long outputs = job->linear->outputs;
    if (job->linear->bias || (group + 1L) * GROUP_OUTPUTS > outputs) {
        for (int i = 0; i < rows * GROUP; i++) finish(job, first_row + i / GROUP, group * GROUP + i % GROUP, sums[i / GROUP][i % GROUP]);
        return;
    }
    float *y = job->y + first_row * outputs + group * GROUP_OUTPUTS;
    for (int row = 0, accumulate = job->accumulate; row < rows; row++, y += outputs)
        UNROLL for (int p = 0; p < GROUP; p++) {
            if (accumulate) ((vf *)y)[p] += sums[row][p];
            else ((vf *)y)[p] = sums[row][p];
        }
}

// Prefetches what finish_group will write. A store that misses would stall the reading of weights.
INLINE void prefetch_outputs(const Job *job, long first_row, int rows, long group) {
    const long width = job->linear->outputs >> job->gated;
    const float *y = job->y + first_row * width + group * GROUP_OUTPUTS;
    for (int row = 0; row < rows; row++, y += width)
        UNROLL for (int p = 0; p < GROUP; p++) __builtin_prefetch(y + p * LANES, 0, 2);
}
