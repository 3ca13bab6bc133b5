// What the linear kernels share.
#pragma once

#include "kernels.h"

#define GROUP 4
#define TILE_ROWS 6
// Rows whose staged inputs stay in cache while the weights stream past once.
#define BLOCK_ROWS 96
#define MOST_ROWS_IN_TALL_TILES 28
#define LINE 64
#define SLAB_PAIRS 64
#define SLAB_BYTES (4 * SLAB_PAIRS)  // of one staged row

typedef struct {
    const Linear *linear;
    const float *x;
    float *y;
    int rows, accumulate;
    long pairs;
    char *staged;  // [rows][stride]: x in the form that the dot product takes
    long stride;
    char *slices;      // `staged` again, as [slices of a row][rows][slice_bytes]
    long slice_bytes;  // 0: no slices
    float *row_scale;  // INT8 only
} Job;

Task run_tall, run_slabs;  // a group of BF16 panels, over slices of LINE and of SLAB_BYTES

INLINE long pair_bytes(int kind) { return 2 * LANES * kind_bytes(kind); }
INLINE vi load_pairs(const char *pair, int kind) { return kind == INT8 ? load_int8_pairs(pair) : *(const vi *)pair; }

// `x` points to a staged pair of inputs. For INT8, `sum` holds integers.
INLINE vf dot_pairs(vi weights, const char *x, vf sum, int kind) {
    int32_t both;
    memcpy(&both, x, 4);
#if HAS_BF16_DOT
    if (kind == BF16) return dot_bf16(weights, splat_int(both), sum);
#endif
    return (vf)dot_int16(weights, splat_int(both), (vi)sum);
}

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
