// The repetition, frequency and presence penalties. `penalize` in backends/base.py defines them, bit for bit.
#include "kernels.h"

typedef struct {
    float repetition, frequency, presence;
} Penalties;

typedef struct {
    float *logits;
    long stride;
    int count;
    const int32_t *token_counts, *slots;
    long counts_stride;
    const Penalties *penalties;
} Job;

static void penalize_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    const Penalties p = job->penalties[row];
    if (p.repetition == 1 && p.frequency == 0 && p.presence == 0) return;
    float *logits = job->logits + row * job->stride;
    const float *counts = (const float *)(job->token_counts + job->slots[row] * job->counts_stride);  // as bits
    for (int i = 0; i < job->count; i += LANES) {
        vi count = (vi)load_some(counts + i, job->count - i, 0);
        vf x = load_some(logits + i, job->count - i, 0);
        if (p.repetition != 1) x = blend(count > 0, blend(x > 0, x / p.repetition, x * p.repetition), x);
        vf in_output = __builtin_convertvector(count >> 1, vf);
        store_some(logits + i, job->count - i, blend(count > 1, x - (in_output * p.frequency + p.presence), x));
    }
}

// Row i of `logits` uses row slots[i] of `token_counts`.
EXPORT void md_penalize(ThreadPool *pool, float *logits, int rows, long stride, int count, const int32_t *token_counts,
                        long counts_stride, const int32_t *slots, const Penalties *penalties) {
    Job job = {logits, stride, count, token_counts, slots, counts_stride, penalties};
    parallel_for(pool, rows, penalize_row, &job);
}
