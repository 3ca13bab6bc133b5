// Prepares the inputs of a quantised linear layer: each group of each row is rotated, and then rounded to 8 bits.
// The rotation spreads an outlier over its group, so that the other inputs keep their precision.
#include "quant_linear.h"

#define GROUP_VECTORS (QUANT_GROUP / LANES)
#define STEP_VECTORS (STEP_INPUTS / LANES)
#define PREFETCH_GROUPS 2
#define MIN_TASK_GROUPS 16  // fewer are not worth waking a thread for

// The butterflies go from the nearest pair to the farthest, so the result does not depend on LANES.
INLINE void hadamard(vf *values, int vectors) {
    const vi lanes = lane_indices();
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
        vf signs = blend((lanes & distance) != 0, splat(-1), splat(1));
        UNROLL_LONG for (int i = 0; i < vectors; i++) values[i] = fmadd(values[i], signs, swap_lanes(values[i], lanes, distance));
    }
    UNROLL for (int stage = 0; stage < __builtin_ctz(vectors); stage++)
        UNROLL_LONG for (int i = 0; i < vectors; i++) {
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

// Gives each lane the sum of those that share its word (see WORD_LIMIT), so lanes 0 and 2 have the two sums.
INLINE vf word_sums(vf value) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2)
        if (distance != 2) value += swap_lanes(value, lane_indices(), distance);
    return value;
}

// The magnitude that is to be rounded to 127. That is the largest, unless WORD_LIMIT needs a larger one, as it may where an outlier
// has made all the rotated inputs alike. The sums go from the farthest pair to the nearest, so they do not depend on LANES.
INLINE float input_limit(const vf values[GROUP_VECTORS], int bits) {
    vf largest = splat(1e-30f);
    UNROLL for (int first = 0; first < GROUP_VECTORS; first += STEP_VECTORS) {
        vf sizes[STEP_VECTORS];
        UNROLL for (int i = 0; i < STEP_VECTORS; i++) largest = larger(sizes[i] = absolute(values[first + i]), largest);
        if (bits == 8) continue;
        UNROLL for (int count = STEP_VECTORS / 2; count; count /= 2) UNROLL for (int i = 0; i < count; i++) sizes[i] += sizes[i + count];
        // Rounding may add a half to each of a word's inputs. One more covers the errors of float32.
        largest = larger(word_sums(sizes[0]) * (127.f / (WORD_LIMIT - STEP_INPUTS / 4 - 1)), largest);
    }
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) largest = larger(swap_lanes(largest, lane_indices(), distance), largest);
    return largest[0];
}

INLINE void store_bytes(char *out, vi levels) {
#if LANES == 8
    const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)levels), _mm256_extracti128_si256((__m256i)levels, 1));
    _mm_storel_epi64((void *)out, _mm_packs_epi16(words, words));
#else
    typedef int8_t Bytes VECTOR(LANES);
    *(Bytes *)out = __builtin_convertvector(levels, Bytes);
#endif
}

INLINE void store_words(char *out, vi levels) {
    typedef int16_t Words VECTOR(2 * LANES);
    const vi lanes = lane_indices();
    levels = (vi)blend(((lanes ^ lanes >> 1) & 1) != 0, swap_lanes((vf)levels, lanes, 3), (vf)levels);
    *(Words *)out = __builtin_convertvector(levels, Words);
}

// Loads, scales and rotates one group of one row. A short group is padded with zeros.
INLINE void load_group(const QuantJob *job, long row, int group, vf values[GROUP_VECTORS]) {
    const QuantizedMatrix *matrix = job->matrix;
    const int first = group * QUANT_GROUP, present = matrix->inputs - first;
    const float *x = job->x + row * matrix->inputs + first, *scales = matrix->input_scales + first;
    if (present >= QUANT_GROUP) {
        UNROLL_LONG for (int i = 0; i < GROUP_VECTORS; i++) values[i] = load(x + i * LANES) * load(scales + i * LANES);
        return hadamard(values, GROUP_VECTORS);
    }
    _Alignas(LINE) float padded[QUANT_GROUP] = {0};
    for (int i = 0; i < present; i += LANES) *(vf *)(padded + i) = load_some(x + i, present - i, 0) * load(scales + i);
    rotate_group(padded, group_inputs(matrix, group));
    UNROLL_LONG for (int i = 0; i < GROUP_VECTORS; i++) values[i] = load(padded + i * LANES);
}

// Every loop has a constant count, so that with AVX-512 the group stays in registers.
static void stage_group(const QuantJob *job, long row, int group) {
    vf values[GROUP_VECTORS];
    load_group(job, row, group, values);
    const int bits = job->matrix->bits, row_bytes = staged_row_bytes(bits);
    const float limit = input_limit(values, bits), inverse = 127 / limit;
    const long index = group * job->rows + row;
    char *staged = job->staged + index * row_bytes;
    InputGroup *out = job->groups + index;
    vi total = {0};
    UNROLL for (int step = 0; step < QUANT_GROUP / STEP_INPUTS; step++) {
        vi step_total = {0};
        UNROLL for (int j = 0; j < STEP_VECTORS; j++) {
            const int i = step * STEP_INPUTS + j * LANES;
            const vi levels = round_to_int(values[i / LANES] * inverse);
            if (row_bytes == QUANT_GROUP) store_bytes(staged + i, levels);
            else store_words(staged + 2 * i, levels);
            step_total += levels;
        }
        total += step_total;
#if !HAS_VNNI
        if (bits == 8) continue;
        const vu starts = (vu)round_to_int(word_sums(__builtin_convertvector(step_total, vf)) * (-QUANT_ZERO / 4));
        out->word_starts[step] = (starts[0] & 0xffff) | starts[2] << 16;
#endif
    }
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) total += (vi)swap_lanes((vf)total, lane_indices(), distance);
    out->scale = limit / 127;
    // This cancels QUANT_ZERO, unless word_starts do. Then it adds the products of the weights' low 2 bits, which the words leave out.
    out->start = (HAS_VNNI || bits == 8 ? -QUANT_ZERO : bits == 6 ? 0 : 2) * (uint32_t)total[0];
}

static void stage_task(const void *argument, int task, int thread) {
    const QuantJob *job = argument;
    const long width = job->matrix->inputs;
    const int groups = group_count(job->matrix), first = task * job->stage_groups;
    // A thread takes the inputs that are in its own cache: whole rows after a norm, and columns after the MLP's wider first layer.
    const int by_columns = width > job->matrix->outputs;
    for (int i = first; i < MIN(first + job->stage_groups, job->rows * groups); i++) {
        const int row = by_columns ? i % job->rows : i / groups, group = by_columns ? i / job->rows : i % groups;
        const float *later = job->x + row * width + group * QUANT_GROUP + PREFETCH_GROUPS * (by_columns ? width : QUANT_GROUP);
        UNROLL_LONG for (int j = 0; j < QUANT_GROUP; j += LINE / sizeof(float)) __builtin_prefetch(later + j);
        stage_group(job, row, group);
    }
}

void stage_quantized_inputs(QuantJob *job) {
    const long count = (long)job->rows * group_count(job->matrix);
    const long staged_bytes = (count + 16) * staged_row_bytes(job->matrix->bits);  // AMX reads rows 16 at a time
    job->staged = get_scratch(job->pool, LINEAR_SCRATCH, staged_bytes + count * sizeof(InputGroup));
    job->groups = (InputGroup *)(job->staged + staged_bytes);
    job->stage_groups = MAX(MIN_TASK_GROUPS, CEIL_DIV(count, 4 * thread_count(job->pool)));
    parallel_for(job->pool, CEIL_DIV(count, job->stage_groups), stage_task, job);
}
