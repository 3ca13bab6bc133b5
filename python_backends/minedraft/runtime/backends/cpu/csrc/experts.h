// Mixtures of experts (MoE) over the weights of md_linear. ../experts.py declares the same structures for Python, and
// ../../experts.py defines their arithmetic.
#pragma once

#include "activation.h"
#include "lora.h"

// Pools of one thread: one for each thread of the caller's pool, on which that thread multiplies a whole matrix by
// itself, and a last one that only holds a call's buffers.
typedef ThreadPool *const *SerialPools;

typedef struct {
    float slope, cubic, limit, offset;
} ExpertActivation;

typedef struct {
    const float *bias;  // [experts], or NULL
    int32_t experts, top_k, sigmoid, normalize;
    float scale;
    int32_t groups, top_groups;
} Routing;

// The adapters of `count` experts. Adapter a of expert e is their adapter (a - 1) * count + e + 1.
typedef struct {
    const Lora *gate_up, *down;  // or NULL
    int32_t count;
} ExpertLora;

typedef struct {
    SerialPools serial;
    const Linear *gate_up, *down;  // [count]
    int32_t count;
    ExpertActivation activation;
    ExpertLora routed_lora, shared_lora;  // the second is for the expert after those of the first
} Experts;

// A whole MoE layer. If `experts` has one more than `routing`, the last is a shared expert, which every token takes.
typedef struct Moe {
    Linear router;
    Linear shared_gate;  // the sigmoid of its one output is the shared expert's weight. With no outputs, that is 1.
    Routing routing;
    Experts experts;
    const Lora *router_lora, *shared_gate_lora;  // or NULL
} Moe;

// Turns logits[rows][experts] into weights[rows][top_k] and indices[rows][top_k]. A tie goes to the lower index.
EXPORT void md_route(ThreadPool *pool, const Routing *routing, const float *logits, int rows, float *weights, int32_t *indices);

// y[rows][hidden] = each row's weighted sum of its experts' outputs, added to y if `accumulate`. `adapters` may be NULL.
EXPORT void md_experts(ThreadPool *pool, const Experts *experts, const AdapterRows *adapters, const float *x, int rows, int top_k,
                       const float *weights, const int32_t *indices, float *y, int accumulate);

// Runs the router and then the experts. It does not use the FORWARD_SCRATCH of `pool`.
EXPORT void md_moe(ThreadPool *pool, const Moe *moe, const AdapterRows *adapters, const float *x, int rows, float *y, int accumulate);

// y[groups][rows][outputs] = x[groups][rows][inputs] times each group's matrix.
EXPORT void md_grouped_linear(ThreadPool *pool, SerialPools serial, const Linear *matrices, int groups, const float *x, int rows, float *y);
