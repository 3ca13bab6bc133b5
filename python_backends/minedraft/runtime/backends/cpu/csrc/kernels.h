// The types and functions that the kernels share. ../abi.py declares the same structures for Python.
//
// Every kernel sums each output in an order that does not depend on the other rows of a pass,
// so a token's logits are the same bits in any batch.
#pragma once

#include <stddef.h>

#include "simd.h"

#define EXPORT __attribute__((visibility("default")))

enum Dtype { F32, BF16, F16, QUANTIZED = 4 };

INLINE long dtype_bytes(int dtype) { return dtype == F32 ? 4 : 2; }

// The calling thread and its worker threads. Only one call at a time may use a pool.
typedef struct ThreadPool ThreadPool;
typedef void Task(const void *job, int task, int thread);
enum Scratch { LINEAR_SCRATCH, ATTENTION_SCRATCH, SPAN_SCRATCH, FORWARD_SCRATCH, SCRATCH_COUNT };

int thread_count(const ThreadPool *pool);
// Calls run(job, task, thread) for each task in 0..tasks, and returns when all are done.
void parallel_for(ThreadPool *pool, int tasks, Task *run, const void *job);
// Takes the task that `thread` would get next, or returns -1. The task that calls this must then run that one too.
// This tells a kernel which weights to prefetch.
int claim_task(ThreadPool *pool, int thread);
// Returns a reusable buffer of at least `bytes`. Its contents are lost when it grows.
void *get_scratch(ThreadPool *pool, enum Scratch which, size_t bytes);

typedef struct SlabGroup SlabGroup;
typedef struct Patch Patch;

typedef struct {
    const char *weight;  // [panels][inputs / 2][a pair of inputs for each of LANES outputs], or the units of slabs.h
    const float *bias;   // padded to whole panels, or NULL
    const SlabGroup *groups;  // this and `patches` are set only for the layout of slabs.h
    const Patch *patches;
    int32_t inputs, outputs, dtype;
    int32_t small_l1;  // the L1 data cache is at most 32 KB, which selects a variant of that layout
} Linear;

// y[rows][outputs] = x[rows][inputs] times the weights, added to y if `accumulate`.
EXPORT void md_linear(ThreadPool *pool, const Linear *linear, const float *x, int rows, float *y, int accumulate);
// The same for QUANTIZED weights, which quant.h describes. md_linear calls it.
EXPORT void md_quantized_linear(ThreadPool *pool, const Linear *linear, const float *x, int rows, float *y, int accumulate);
// Computes the gate and up projections of an MLP, and from them y[rows][outputs / 2] with `activate`. It gives the bits of the
// separate steps, without writing the projections to memory. For a layer that has no such kernel, it does nothing and returns 0.
int gated_linear(ThreadPool *pool, const Linear *linear, const float *x, int rows, int activation, float *y);
int gated_quantized_linear(ThreadPool *pool, const Linear *linear, const float *x, int rows, int activation, float *y);

// A packed batch. The tokens of a sequence are adjacent and in order. So are its siblings, which come after all sequences.
// A sibling is a second draft for a position. It sees the tokens before that position and itself, and no other token sees it.
typedef struct {
    const int32_t *positions;        // [tokens]
    const int32_t *request_indices;  // [tokens]: rows of `block_tables`
    const int32_t *block_tables;     // [cache groups][sequences][table_width]
    int32_t tokens, table_width, group_stride;
    int32_t siblings;   // how many of the last tokens are siblings
    float *sibling_kv;  // [siblings][keys, values][kv_heads][head_dim] of one layer, rounded to the cache's dtype
} AttentionMetadata;

// One layer's attention and KV cache. Loads go up to one vector past a block, so a cache must end with spare blocks.
typedef struct {
    char *keys;    // [blocks][kv_heads][head_dim][block_size], or `values` itself in a latent cache
    char *values;  // [blocks][kv_heads][block_size][head_dim]
    int32_t heads, kv_heads, head_dim, block_size, dtype;
    int32_t window;        // 0: none
    int32_t group;         // which of the block tables it uses
    // Queries and softmax weights may be rounded to bfloat16, for faster dot products. With AMX they always may.
    int32_t bf16_products;
    float scale, softcap;  // softcap 0: none
    const float *sinks;    // [heads]: one more logit in each softmax, or NULL
} Attention;

// A matrix with a row of [heads][head_dim] for each token.
typedef struct {
    const float *data;
    int64_t stride;
} Heads;

// Writes each token's keys and values to the slot of its position, and each sibling's to `sibling_kv`.
EXPORT void md_store(ThreadPool *pool, const Attention *attention, const AttentionMetadata *metadata, Heads keys, Heads values);

// Computes attention. `bounds` is NULL, or [tokens][the first and last position seen] in place of the causal window.
// `out` is [tokens][heads][head_dim].
EXPORT void md_attend(ThreadPool *pool, const Attention *attention, const AttentionMetadata *metadata, Heads queries, const int32_t *bounds,
                      float *out);
