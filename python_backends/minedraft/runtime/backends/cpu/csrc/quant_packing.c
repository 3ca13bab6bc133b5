// Quantises weights into the layout of quant.h, and reads rows back. When quantising, each lane is an output,
// so no sum crosses lanes and every instruction set writes the same bytes.
#include <math.h>

#include "quant.h"

#define SCALE_CANDIDATES 12

typedef struct {
    const QuantizedMatrix *matrix;
    float *rows;  // [count][inputs]
    long first, count;
    const int64_t *indices;
} Job;

#define ITSELF(level) level
static const uint8_t levels_4[16] = {LEVELS_4(ITSELF)}, levels_5[16] = {LEVELS_5(ITSELF)};

// Rounds the magnitudes of a quad, times `inverse`, to levels. Returns a byte for each: its level, or with 4 or 5 bits its index.
INLINE vi nearest_levels(const vf *quad, vf inverse, int bits) {
    // With 4 or 5 bits, twice the magnitude is compared with the sum of two neighbouring levels.
    const float factor = bits == 8 ? 1 : bits == 6 ? 0.25f : 2, limit = bits == 8 ? 127 : bits == 6 ? 31 : 255;
    vu bytes = {0};
    UNROLL for (int i = 0; i < 4; i++) {
        vf scaled = absolute(quad[i]) * (inverse * factor);
        scaled = blend(scaled < limit, scaled, splat(limit));
        bytes |= (vu)(bits >= 6 ? round_to_int(scaled) : __builtin_convertvector(scaled, vi)) << 8 * i;
    }
    if (bits >= 6) return (vi)(bytes << (8 - bits));
    const uint8_t *levels = bits == 4 ? levels_4 : levels_5;
    vb indices = {0};
    UNROLL_LONG for (int i = 1; i < 1 << (bits - 1); i++) indices -= (vb)((vb)bytes >= (uint8_t)(levels[i - 1] + levels[i]));
    return (vi)indices;
}

// Tries scales around the one that suits a Gaussian, and returns the one with the least squared error.
INLINE vf search_scale(const vf *weights, int inputs, int bits) {
    vf squares = {0}, largest = {0}, best = {0};
    for (int i = 0; i < inputs; i++) {
        squares = fmadd(weights[i], weights[i], squares);
        largest = maximum(largest, absolute(weights[i]));
    }
    vf deviation;
    for (int i = 0; i < LANES; i++) deviation[i] = sqrtf(squares[i] / inputs);
    const vf base = bits == 8 ? largest / 127 : bits == 6 ? largest / 124 : deviation / (bits == 5 ? DEVIATION_5 : DEVIATION_4);
    const float low = bits == 8 ? 0.99f : bits == 6 ? 0.8f : 0.85f, high = bits >= 6 ? 1.02f : 1.2f;
    vf least_error = splat(INFINITY);
    for (int candidate = 0; candidate < (bits == 8 ? SCALE_CANDIDATES / 2 : SCALE_CANDIDATES); candidate++) {
        vf scale = base * (low + (high - low) * candidate / (bits == 8 ? SCALE_CANDIDATES / 2 - 1 : SCALE_CANDIDATES - 1));
        scale = (vf)(((vu)scale + 0x8000) & 0xffff0000);  // to bfloat16
        vf inverse = 1 / scale, error = {0};
        for (int i = 0; i < inputs; i += 4) {
            vi levels = nearest_levels(weights + i, inverse, bits);
            if (bits < 6) levels = byte_table(bits == 4 ? levels_4 : levels_5, levels);
            vf errors[4];
            UNROLL for (int j = 0; j < 4; j++) errors[j] = fmadd(__builtin_convertvector(levels >> 8 * j & 0xff, vf), -scale, absolute(weights[i + j]));
            error += fmadd(errors[0], errors[0], errors[1] * errors[1]) + fmadd(errors[2], errors[2], errors[3] * errors[3]);
        }
        best = blend(error < least_error, scale, best);
        least_error = blend(error < least_error, error, least_error);
    }
    return blend(squares < INFINITY, best, splat(NAN));  // a weight that is not finite must show in the outputs
}

// The inverse of decode_quad. The step must start zeroed.
INLINE void encode_quad(char *step, int column, int quad, int bits, const vf *weights, vf inverse) {
    vu levels = (vu)nearest_levels(weights, inverse, bits), negative = {0};
    UNROLL for (int i = 0; i < 4; i++) negative |= (vu)(weights[i] < 0) & 0xffu << 8 * i;
    const vu bytes = (vu)(((vb)levels ^ (vb)negative) - (vb)negative + QUANT_ZERO);
    if (bits == 8) PLANE(quad) = bytes;
    else if (bits == 6 && quad % 4 < 3) PLANE(quad / 4 * 3 + quad % 4) |= bytes;
    else if (bits == 6) for (int i = 0; i < 3; i++) PLANE(quad / 4 * 3 + i) |= bytes >> (6 - 2 * i) & 0x03030303;
    else PLANE(quad / 2) |= (levels | (negative & (bits == 4 ? 0x08080808 : 0))) << 4 * (quad % 2);
    if (bits != 5) return;
    vu signs = (negative & 0x08040201) * 0x01010101 >> 24;  // a lane's 4 signs as adjacent bits
    char *out = quad_signs(step, column, quad);
    for (int i = 0; i < LANES; i += 2) out[i / 2] = signs[i] | signs[i + 1] << 4;
}

INLINE void encode_group(char *address, int column, const vf *weights, int inputs, int bits) {
    const vf scale = search_scale(weights, inputs, bits), inverse = blend(scale > 0, 1 / scale, splat(0));
    for (int i = 0; i < LANES; i++) ((uint16_t *)address)[column + i] = ((vu)scale)[i] >> 16;
    for (int quad = 0; quad < inputs / 4; quad++)
        encode_quad(address + SCALE_BYTES + quad / STEP_QUADS * bits * PLANE_BYTES, column, quad % STEP_QUADS, bits, weights + 4 * quad, inverse);
}

static void quantize_task(const void *argument, int task, int thread) {
    const Job *job = argument;
    const QuantizedMatrix *matrix = job->matrix;
    const int block = task / group_count(matrix), group = task % group_count(matrix);
    const int first = group * QUANT_GROUP, inputs = group_inputs(matrix, group), present = MIN(inputs, matrix->inputs - first);
    char *address = group_address(matrix, job->first / QUANT_OUTPUTS + block, group);
    memset(address, 0, group_bytes(inputs, matrix->bits));
    _Alignas(64) float factors[QUANT_GROUP], row[QUANT_GROUP];
    for (int i = 0; i < present; i++) factors[i] = 1 / (matrix->input_scales[first + i] * rotation_size(inputs));

    for (int column = 0; column < QUANT_OUTPUTS; column += LANES) {
        _Alignas(64) float weights[QUANT_GROUP][LANES];
        for (int lane = 0; lane < LANES; lane++) {
            const long output = (long)block * QUANT_OUTPUTS + column + lane, count = output < job->count ? present : 0;
            for (int i = 0; i < count; i++) row[i] = job->rows[output * matrix->inputs + first + i] * factors[i];
            memset(row + count, 0, (inputs - count) * sizeof(float));
            rotate_group(row, inputs);
            for (int i = 0; i < inputs; i++) weights[i][lane] = row[i];
        }
#define CASE(bits) case bits: encode_group(address, column, (const vf *)weights, inputs, bits); break
        switch (matrix->bits) { CASE(4); CASE(5); CASE(6); CASE(8); }
    }
}

// Quantises `count` rows as the outputs from `first` on, which must start a block.
EXPORT void md_quantize(ThreadPool *pool, const QuantizedMatrix *matrix, float *rows, long first, long count) {
    Job job = {.matrix = matrix, .rows = rows, .first = first, .count = count};
    parallel_for(pool, CEIL_DIV(count, QUANT_OUTPUTS) * group_count(matrix), quantize_task, &job);
}

static void dequantize_task(const void *argument, int task, int thread) {
    const Job *job = argument;
    const QuantizedMatrix *matrix = job->matrix;
    const int output = job->indices[task] % QUANT_OUTPUTS, lane = output % LANES;
    for (int group = 0; group < group_count(matrix); group++) {
        const int first = group * QUANT_GROUP, inputs = group_inputs(matrix, group);
        const char *address = group_address(matrix, job->indices[task] / QUANT_OUTPUTS, group);
        const float scale = bf16_to_float(((const uint16_t *)address)[output]);
        _Alignas(64) float row[QUANT_GROUP];
        for (int quad = 0; quad < inputs / 4; quad++) {
            const char *step = address + SCALE_BYTES + quad / STEP_QUADS * matrix->bits * PLANE_BYTES;
            const uint32_t bytes = decode_quad(step, output - lane, quad % STEP_QUADS, matrix->bits)[lane];
            for (int i = 0; i < 4; i++) row[4 * quad + i] = ((int)(bytes >> 8 * i & 0xff) - QUANT_ZERO) * scale;
        }
        rotate_group(row, inputs);
        for (int i = 0; i < MIN(inputs, matrix->inputs - first); i++)
            job->rows[(long)task * matrix->inputs + first + i] = row[i] * matrix->input_scales[first + i];
    }
}

// Writes the weights of the listed outputs to rows[count][inputs]. This is the lookup of a quantised embedding table.
EXPORT void md_dequantize(ThreadPool *pool, const QuantizedMatrix *matrix, const int64_t *indices, long count, float *rows) {
    Job job = {.matrix = matrix, .rows = rows, .count = count, .indices = indices};
    parallel_for(pool, count, dequantize_task, &job);
}
