// Chooses each token's experts, and runs a whole MoE layer.
#include "experts.h"

#include <math.h>

typedef struct {
    const Routing *routing;
    const float *logits;
    float *weights;
    int32_t *indices;
    long stride;  // of `weights` and `indices`
} Job;

// `scores` has room for whole vectors.
static void compute_scores(const Routing *routing, const float *logits, float *scores) {
    const long count = routing->experts;
    const float largest = max_of(logits, count);
    vf totals = {0};
    for (long i = 0; i < count; i += LANES) {
        const vf x = load_some(logits + i, count - i, -INFINITY);
        totals += *(vf *)(scores + i) = routing->sigmoid ? sigmoid(x) : exp_negative(x - largest);
    }
    const float total = routing->sigmoid ? 1 : sum_lanes(totals);
    for (long i = 0; i < count; i += LANES) *(vf *)(scores + i) /= total;
}

// Returns the index of the largest value, which it sets to -infinity. The index is valid even if the values are NaN.
static int take_largest(float *values, int count) {
    const float largest = max_of(values, count);
    int index = 0;
    while (index < count - 1 && values[index] != largest) index++;
    values[index] = -INFINITY;
    return index;
}

// Sets `ranked` to -infinity outside the best groups.
static void keep_best_groups(const Routing *routing, float *ranked) {
    const int size = routing->experts / routing->groups;
    float sums[routing->groups];
    for (int group = 0; group < routing->groups; group++) {
        float *own = ranked + group * size;
        const float best = max_of(own, size);
        const int index = take_largest(own, size);
        sums[group] = best + max_of(own, size);
        own[index] = best;
    }
    for (int i = 0; i < routing->top_groups; i++) take_largest(sums, routing->groups);
    for (int i = 0; i < routing->experts; i++) if (sums[i / size] != -INFINITY) ranked[i] = -INFINITY;
}

static void route_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    const Routing *routing = job->routing;
    const int count = routing->experts;
    float scores[ROUND_UP(count, LANES)], ranked[count], *weights = job->weights + row * job->stride, total = 0;
    int32_t *indices = job->indices + row * job->stride;
    compute_scores(routing, job->logits + (long)row * count, scores);
    for (int i = 0; i < count; i++) ranked[i] = routing->bias ? scores[i] + routing->bias[i] : scores[i];
    if (routing->top_groups < routing->groups) keep_best_groups(routing, ranked);
    for (int k = 0; k < routing->top_k; k++) total += scores[indices[k] = take_largest(ranked, count)];
    for (int k = 0; k < routing->top_k; k++) weights[k] = scores[indices[k]] / (routing->normalize ? total + 1e-20f : 1) * routing->scale;
}

void md_route(ThreadPool *pool, const Routing *routing, const float *logits, int rows, float *weights, int32_t *indices) {
    parallel_for(pool, rows, route_row, &(Job){routing, logits, weights, indices, routing->top_k});
}

void md_moe(ThreadPool *pool, const Moe *moe, const AdapterRows *adapters, const float *x, int rows, float *y, int accumulate) {
    const long count = moe->routing.experts, shared = moe->experts.count > count, choices = moe->routing.top_k + shared;
    float *logits = get_scratch(moe->experts.serial[thread_count(pool)], FORWARD_SCRATCH, 4 * rows * (count + 2 * choices));
    float *weights = logits + rows * count;
    int32_t *indices = (int32_t *)(weights + rows * choices);
    md_linear(pool, &moe->router, x, rows, logits, 0);
    md_lora(pool, moe->router_lora, adapters, x, rows, logits);
    parallel_for(pool, rows, route_row, &(Job){&moe->routing, logits, weights, indices, choices});
    if (moe->shared_gate.outputs) md_linear(pool, &moe->shared_gate, x, rows, logits, 0);
    md_lora(pool, moe->shared_gate_lora, adapters, x, rows, logits);
    for (long row = 0; shared && row < rows; row++) {
        weights[(row + 1) * choices - 1] = moe->shared_gate.outputs ? sigmoid(splat(logits[row]))[0] : 1;
        indices[(row + 1) * choices - 1] = count;
    }
    md_experts(pool, &moe->experts, adapters, x, rows, choices, weights, indices, y, accumulate);
}
