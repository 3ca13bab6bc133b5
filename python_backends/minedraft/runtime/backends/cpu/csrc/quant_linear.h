// The definitions that the files of the quantised linear layer share.
#pragma once

#include "output_blocks.h"
#include "quant.h"

_Static_assert(QUANT_OUTPUTS == BLOCK_OUTPUTS, "a task is one block of the layout");

// The most rows for one read of the weights.
#define QUANT_BLOCK_ROWS 144

// Inputs are staged as bytes. For 8-bit weights without VNNI they are 16-bit words, with each quad in the order 0, 2, 1, 3.
INLINE int staged_row_bytes(int bits) { return HAS_VNNI || bits < 8 ? QUANT_GROUP : 2 * QUANT_GROUP; }

// Without VNNI, the products of weights of fewer than 8 bits are summed over a step in two 16-bit words: one for the first two
// inputs of each quad, and one for the last two. A weight counts there as at most 32, so a word holds its sum if the magnitudes
// of its inputs add up to at most this. Every CPU rounds inputs to this limit, so that all give the same bits.
#define WORD_LIMIT (INT16_MAX / 32)

// One group of one row of inputs.
typedef struct {
    float scale;
    int32_t start;  // added to its sums, to correct for a constant in every weight
#if !HAS_VNNI
    int32_t word_starts[QUANT_GROUP / STEP_INPUTS];  // the first values of the two words of each step
#endif
} InputGroup;

typedef struct {
    ThreadPool *pool;
    const QuantizedMatrix *matrix;
    const float *x;
    Outputs out;
    int rows;
    int activation;      // of gated_quantized_linear
    int row_parts;       // how many tasks share a block of outputs
    int stage_groups;    // how many groups one task stages
    char *staged;        // [groups][rows][staged_row_bytes]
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
