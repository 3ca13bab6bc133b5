// Stages the inputs of a linear layer over the weights of slabs.h, and runs the kernel for their layout.
#include "slabs.h"

#if HAS_SLABS && !HAS_AMX

// From this many rows, a long slab saves more loads and stores of sums than it costs in L1 misses.
#define LONG_SLAB_ROWS 25

// Copies one row of inputs to [slabs][rows][the inputs of a slab], the order in which the tiles read.
static void stage_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    const long inputs = job->linear->inputs, length = 2 * job->slab_pairs;
    char *out = job->staged + row * job->slab_pairs * PAIR_BYTES;
    for (long first = 0; first < inputs; first += length, out += job->stride) {
        const float *x = job->x + row * inputs + first;
        const long count = MIN(length, inputs - first);
#if HAS_BF16_DOT
        round_to_bf16(x, count, out);
#else
        for (long i = 0; i < count; i += LANES) *(vf *)(out + 4 * i) = load_some(x + i, count - i, 0);
#endif
    }
}

void multiply_slabs(ThreadPool *pool, Job *job) {
    const int streams = in_streams(job->linear->small_l1);
    job->blocks = count_blocks(job->rows, 2 * TILE_ROWS, streams ? STREAMS_BLOCK_ROWS : SLAB_BLOCK_ROWS, job->groups, thread_count(pool));
    job->slab_pairs = streams || job->rows / job->blocks >= LONG_SLAB_ROWS ? LONG_SLAB_PAIRS : SHORT_SLAB_PAIRS;
    job->stride = job->rows * job->slab_pairs * PAIR_BYTES;
    job->staged = get_scratch(pool, LINEAR_SCRATCH, CEIL_DIV(job->pairs, job->slab_pairs) * job->stride);
    parallel_for(pool, job->rows, stage_row, job);
#if HAS_BF16_DOT
    if (!streams) return parallel_for(pool, job->blocks * job->groups, run_interleaved, job);
#endif
    parallel_for(pool, job->blocks * job->groups, run_streams, job);
}

#endif
