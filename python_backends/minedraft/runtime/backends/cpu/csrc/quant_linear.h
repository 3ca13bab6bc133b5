// The definitions that quant_linear.c, quant_inputs.c and quant_amx.c share.
#pragma once

#include "output_blocks.h"
#include "quant.h"

_Static_assert(QUANT_OUTPUTS == BLOCK_OUTPUTS, "a task is one block of the layout");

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
    const QuantizedMatrix *matrix;
    const float *x;
    Outputs out;
    int rows;
    int row_parts;       // how many tasks share a block of outputs
    int stage_groups;    // how many groups one task stages
    char *staged;        // [groups][rows][STAGED_ROW_BYTES]
    InputGroup *groups;  // [groups][rows]
} QuantJob;

// Rotates and quantises the job's inputs, and sets `staged` and `groups`.
void stage_quantized_inputs(QuantJob *job);

// Adds a group's exact integer sums to the running sums. Every kernel does so in this way, so all give the same bits.
INLINE void add_group(float *sums, vi exact, vf weight_scales, float input_scale) {
    *(vf *)sums = fmadd(__builtin_convertvector(exact, vf), weight_scales * input_scale, load(sums));
}

// Runs a task of a QuantJob on AMX, and the tasks that it claims.
void compute_blocks_on_amx(const void *job, int task, int thread);
