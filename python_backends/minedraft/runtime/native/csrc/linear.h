// What the linear kernels share.
#pragma once

#include "kernels.h"

#define GROUP 4
#define TILE_ROWS 6
// Rows whose staged inputs stay in cache while the weights stream past once.
#define BLOCK_ROWS 96

typedef struct {
    const Linear *linear;
    const float *x;
    float *y;
    int rows, accumulate;
    long pairs;
    char *staged;      // x in the form that the kernel takes
    long stride;       // of a staged row, outside slabs
    float *row_scale;  // INT8 only
} Job;

INLINE vi splat_pair(const char *x) {
    int32_t both;
    memcpy(&both, x, 4);
    return splat_int(both);
}

// For INT8, `sum` holds integers.
INLINE void finish(const Job *job, int row, int panel, vf sum, int kind) {
    const Linear *linear = job->linear;
    long column = (long)panel * LANES, count = linear->outputs - column;
    if (count <= 0) return;
    float *y = job->y + (long)row * linear->outputs + column;
    if (kind == INT8) sum = __builtin_convertvector((vi)sum, vf) * load(linear->scale + column) * job->row_scale[row];
    if (linear->bias) sum += load(linear->bias + column);
    if (job->accumulate) sum += load_some(y, count, 0);
    store_some(y, count, sum);
}
