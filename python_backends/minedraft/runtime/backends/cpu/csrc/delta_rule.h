// The recurrence of a gated delta net. ../delta_rule.py declares the same structure for Python.
#pragma once

#include "kernels.h"

// One layer's weights and states. `DeltaWeights` and `RecurrentCache` in Python describe the fields.
typedef struct {
    const float *conv, *decay_rates, *dt_bias, *norm;
    float *matrices;  // [states][value_heads][strips of columns][key_dim][columns of the strip]
    int32_t *lengths;
    char *log;
    int32_t key_heads, value_heads, key_dim, value_dim, conv_size;
    int32_t max_drafts, num_running, block_size, held_back, dtype, group;
    float epsilon;
} DeltaNet;

// The outputs of the layer's input projections.
typedef struct {
    Heads qkv, z, b, a;
} DeltaInputs;

// Implements `DeltaRule.run`. `committed_ends` may be NULL. `out` is [tokens][value_heads][value_dim].
EXPORT void md_delta_rule(ThreadPool *pool, const DeltaNet *net, const AttentionMetadata *metadata, const int32_t *committed_ends,
                          const DeltaInputs *inputs, float *out);
