// Prepares the inputs of a quantised linear layer: each group of each row is rotated, and then rounded to 8 bits.
// The rotation spreads an outlier over its group, so that the other inputs keep their precision.
#include "quant_linear.h"

#define GROUP_VECTORS (QUANT_GROUP / LANES)
#define MIN_TASK_GROUPS 16  // fewer are not worth waking a thread for
#define UNROLL_GROUP _Pragma("GCC unroll 32")

// The butterflies go from the nearest pair to the farthest, so the result does not depend on LANES.
INLINE void hadamard(vf *values, int vectors) {
    const vi lanes = lane_indices();
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
        vf signs = blend((lanes & distance) != 0, splat(-1), splat(1));
        UNROLL_GROUP for (int i = 0; i < vectors; i++) values[i] = fmadd(values[i], signs, swap_lanes(values[i], lanes, distance));
    }
    UNROLL for (int stage = 0; stage < __builtin_ctz(vectors); stage++)
        UNROLL_GROUP for (int i = 0; i < vectors; i++) {
            if (i >> stage & 1) continue;
            vf low = values[i], high = values[i + (1 << stage)];
            values[i] = low + high;
            values[i + (1 << stage)] = low - high;
        }
}

void rotate_group(float *values, int inputs) {
    if (inputs == QUANT_GROUP) hadamard((vf *)values, GROUP_VECTORS);
    else if (rotation_size(inputs) == 128) hadamard((vf *)values, 128 / LANES);
    else for (int i = 0; i < inputs; i += 64) hadamard((vf *)(values + i), 64 / LANES);
}

INLINE void store_staged(char *out, vi levels) {
#if STAGED_BYTES == 1
    typedef int8_t Narrow VECTOR(LANES);
#else
    typedef int16_t Narrow VECTOR(2 * LANES);
    const vi lanes = lane_indices();
    levels = (vi)blend(((lanes ^ lanes >> 1) & 1) != 0, swap_lanes((vf)levels, lanes, 3), (vf)levels);
#endif
    *(Narrow *)out = __builtin_convertvector(levels, Narrow);
}

static void stage_group(const QuantJob *job, long row, int group) {
    const QuantizedMatrix *matrix = job->matrix;
    const int first = group * QUANT_GROUP, inputs = group_inputs(matrix, group), present = matrix->inputs - first;
    const float *x = job->x + row * matrix->inputs + first;
    _Alignas(64) float values[QUANT_GROUP];
    for (int i = 0; i < inputs; i += LANES)
        *(vf *)(values + i) = load_some(x + i, MAX(present - i, 0), 0) * load(matrix->input_scales + first + i);
    rotate_group(values, inputs);

    // Compared as integers, so that a NaN wins and reaches the outputs.
    const vi lanes = lane_indices();
    vi largest = (vi)splat(1e-30f), total = {0};
    for (int i = 0; i < inputs; i += LANES) {
        vi magnitude = *(vi *)(values + i) & 0x7fffffff;
        largest = (vi)blend(magnitude > largest, (vf)magnitude, (vf)largest);
    }
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
        vi other = (vi)swap_lanes((vf)largest, lanes, distance);
        largest = (vi)blend(other > largest, (vf)other, (vf)largest);
    }
    const float limit = ((vf)largest)[0], inverse = 127 / limit;
    const long index = group * job->rows + row;
    for (int i = 0; i < inputs; i += LANES) {
        vi levels = round_to_int(load(values + i) * inverse);
        store_staged(job->staged + index * STAGED_ROW_BYTES + i * STAGED_BYTES, levels);
        total += levels;
    }
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) total += (vi)swap_lanes((vf)total, lanes, distance);
    job->groups[index] = (InputGroup){limit / 127, -QUANT_ZERO * (uint32_t)total[0]};
}

static void stage_task(const void *argument, int task, int thread) {
    const QuantJob *job = argument;
    const int groups = group_count(job->matrix), first = task * job->stage_groups;
    for (int i = first; i < MIN(first + job->stage_groups, job->rows * groups); i++) stage_group(job, i / groups, i % groups);
}

void stage_quantized_inputs(QuantJob *job) {
    const long count = (long)job->rows * group_count(job->matrix);
    const long staged_bytes = (count + 16) * STAGED_ROW_BYTES;  // AMX reads rows 16 at a time
    job->staged = get_scratch(job->pool, LINEAR_SCRATCH, staged_bytes + count * sizeof(InputGroup));
    job->groups = (InputGroup *)(job->staged + staged_bytes);
    job->stage_groups = MAX(MIN_TASK_GROUPS, CEIL_DIV(count, 4 * thread_count(job->pool)));
    parallel_for(job->pool, CEIL_DIV(count, job->stage_groups), stage_task, job);
}
