// What the kernels offer each other and Python. ../abi.py mirrors the structures.
//
// Every kernel sums each output in an order that does not depend on the other rows of a pass,
// so a token's logits are the same bits in any batch.
#pragma once

#include <stddef.h>

#include "simd.h"

#define EXPORT __attribute__((visibility("default")))

enum Kind { F32, BF16, F16, INT8 };

INLINE long kind_bytes(int kind) { return kind == F32 ? 4 : kind == INT8 ? 1 : 2; }

// A calling thread and its helpers. One call at a time may use a team.
typedef struct Team Team;
typedef void Task(const void *job, int task, int thread);
enum Scratch { LINEAR_SCRATCH, ATTENTION_SCRATCH, FORWARD_SCRATCH, SCRATCH_COUNT };

int team_size(const Team *team);
void team_run(Team *team, int tasks, Task *run, const void *job);
void *team_scratch(Team *team, enum Scratch which, size_t bytes);

typedef struct SlabGroup SlabGroup;
typedef struct Patch Patch;

typedef struct {
    const char *weight;  // [panels][inputs / 2][a pair of inputs for each of LANES outputs], or the units of slabs.h
    const float *scale;  // INT8 only: one for each output; padded to whole panels, like bias
    const float *bias;   // or NULL
    const SlabGroup *groups;  // only with slabs, like patches
    const Patch *patches;
    int32_t inputs, outputs, kind;
    int32_t small_l1;  // chooses the slabs' layout
} Linear;

// y[rows][outputs] = x[rows][inputs] times the weights, added to y if `accumulate`.
EXPORT void md_linear(Team *team, const Linear *linear, const float *x, int rows, float *y, int accumulate);

// A packed batch. The tokens of a sequence are adjacent and in order.
typedef struct {
    const int32_t *positions;  // [tokens]
    const int32_t *owners;     // [tokens]: rows of `tables`
    const int32_t *tables;     // [sequences][table_width]
    int32_t tokens, table_width;
} Pass;

// Reads run up to one vector past a page, so each pool ends with a spare block.
typedef struct {
    char *keys;    // [blocks][kv_heads][head_dim][block_size]
    char *values;  // [blocks][kv_heads][block_size][head_dim]
    int32_t heads, kv_heads, head_dim, block_size, kind;
    int32_t window;        // 0: none
    float scale, softcap;  // softcap 0: none
} Attention;

// A matrix with a row of [heads][head_dim] for each token.
typedef struct {
    const float *data;
    int64_t stride;
} Heads;

EXPORT void md_store(Team *team, const Attention *attention, const Pass *pass, Heads keys, Heads values);

// `bounds` is NULL, or [tokens][the first and last position seen] in place of the causal window.
// `out` is [tokens][heads][head_dim].
EXPORT void md_attend(Team *team, const Attention *attention, const Pass *pass, Heads queries, const int32_t *bounds,
                      float *out);
