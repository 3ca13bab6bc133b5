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

// The work of some rows on one group of one block.
typedef struct {
    const char *scales, *steps;
    char *unpacked;  // where to save the decoded weights in the 8-bit layout, or NULL
    const char *staged;
    const InputGroup *groups;
    float *sums;  // [rows][QUANT_OUTPUTS]
    int inputs;
    const char *ahead;  // what to prefetch
    long ahead_stride;
} QuantTile;

// Rotates and quantises the job's inputs, and sets `staged` and `groups`.
void stage_quantized_inputs(ThreadPool *pool, QuantJob *job);

// Adds a group's exact integer sums to the running sums. Every kernel does so in this way, so all give the same bits.
INLINE void add_group(float *sums, vi exact, vf weight_scales, float input_scale) {
    *(vf *)sums = fmadd(__builtin_convertvector(exact, vf), weight_scales * input_scale, load(sums));
}

// Computes up to AMX_ROWS rows. Weights of fewer than 8 bits are first decoded to `unpacked`.
void quantized_amx_tile(const QuantTile *tile, int rows, int bits);
