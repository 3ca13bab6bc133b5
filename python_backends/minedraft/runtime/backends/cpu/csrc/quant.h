// The layout of quantised weights, and their decoding to bytes. It is the same for every instruction set.
//
// A matrix is [blocks of QUANT_OUTPUTS outputs][groups of QUANT_GROUP inputs]; the last group may be shorter. A group has a
// bfloat16 scale for each output, then steps of STEP_QUADS quads. A quad is 4 adjacent inputs, which VNNI and AMX sum in
// one lane. A step is `bits` planes of [QUANT_OUTPUTS][4] bytes, and a weight decodes to a byte, QUANT_ZERO + its level:
//   8 bits  plane q holds quad q.
//   6 bits  three planes hold four quads: one in the top 6 bits of each, and the fourth in their low 2 bits.
//   5 bits  plane q / 2 holds a nibble of quad q, which indexes LEVELS_5. Plane 4 holds the signs, [quads][a bit for each byte].
//   4 bits  plane q / 2 holds a nibble of quad q: a sign, and an index of LEVELS_4.
#pragma once

#include "kernels.h"

// Specialising the emulated kernels would only make them slow to compile.
#ifdef ISA_AVX512_EMULATED
#undef INLINE
#define INLINE static __attribute__((noinline, unused))
#endif

#define QUANT_OUTPUTS 64
#define QUANT_GROUP 256
#define QUANT_ALIGNMENT 64  // inputs are padded to a multiple of this
#define QUANT_ZERO 128
#define STEP_QUADS 8
#define STEP_INPUTS (4 * STEP_QUADS)
#define PLANE_BYTES (4 * QUANT_OUTPUTS)
#define SCALE_BYTES (2 * QUANT_OUTPUTS)

// The magnitudes that minimise the squared error of a Gaussian of the given deviation (Lloyd-Max), among those that are 2 more than
// a multiple of 4. The low 2 bits of a decoded byte are then constant, as with 6 bits, and quant_madd.c can leave them out.
#define LEVELS_4(f) f(6), f(18), f(30), f(42), f(54), f(70), f(90), f(118)
#define LEVELS_5(f) f(2), f(6), f(10), f(14), f(18), f(22), f(26), f(30), f(34), f(38), f(42), f(46), f(54), f(62), f(74), f(90)
#define DEVIATION_4 43.5f
#define DEVIATION_5 27.4f

// What `weight` of a quantised Linear points to. ../quant_matrix.py declares the same structure for Python.
typedef struct {
    char *blocks;
    const float *input_scales;  // [padded inputs]: inputs are multiplied by these, and weights divided, before the rotation
    int32_t inputs, outputs, bits;
} QuantizedMatrix;

INLINE long padded_inputs(const QuantizedMatrix *matrix) { return ROUND_UP(matrix->inputs, QUANT_ALIGNMENT); }
INLINE int group_count(const QuantizedMatrix *matrix) { return CEIL_DIV(matrix->inputs, QUANT_GROUP); }
INLINE int group_inputs(const QuantizedMatrix *matrix, int group) { return MIN(QUANT_GROUP, padded_inputs(matrix) - group * QUANT_GROUP); }
INLINE long group_bytes(int inputs, int bits) { return SCALE_BYTES + inputs / STEP_INPUTS * bits * PLANE_BYTES; }

INLINE char *group_address(const QuantizedMatrix *matrix, long block, int group) {
    long block_bytes = group_count(matrix) * SCALE_BYTES + padded_inputs(matrix) / STEP_INPUTS * matrix->bits * PLANE_BYTES;
    return matrix->blocks + block * block_bytes + group * group_bytes(QUANT_GROUP, matrix->bits);
}

// The size of the Hadamard transforms in a group: the largest power of two that divides its inputs.
INLINE int rotation_size(int inputs) { return inputs & -inputs; }

// Applies unnormalised Hadamard transforms, in place, to one group of one row.
void rotate_group(float *values, int inputs);

// byte_table takes a byte of `table` for each index. negate_bytes negates the bytes whose bit is set in `bits`.
// swap_lanes exchanges each lane i with lane i ^ distance. larger compares magnitudes as integers, so that a NaN wins.
#if LANES == 8

INLINE vi byte_table(const uint8_t *table, vi indices) {
    return (vi)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)indices);
}
// Gives each byte its bit of `bits`, in the place that it has in its own byte.
INLINE vb spread_bits(const char *bits) {
    const __m256i source = _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
    return (vb)(_mm256_shuffle_epi8(_mm256_set1_epi32(*(const int32_t *)bits), source) & _mm256_set1_epi64x(0x8040201008040201));
}
INLINE vi negate_bytes(vi bytes, const char *bits) {
    return (vi)_mm256_sign_epi8((__m256i)bytes, (__m256i)(spread_bits(bits) + INT8_MAX));  // a set bit makes the sum negative
}
INLINE vf swap_lanes(vf value, vi lanes, int distance) { return _mm256_permutevar8x32_ps(value, (__m256i)(lanes ^ distance)); }
INLINE vf larger(vf a, vf b) { return (vf)_mm256_max_epi32((__m256i)a, (__m256i)b); }

#elif defined(__AVX512F__)

INLINE vi byte_table(const uint8_t *table, vi indices) {
    return (vi)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)indices);
}
INLINE vi negate_bytes(vi bytes, const char *bits) {
    return (vi)_mm512_mask_sub_epi8((__m512i)bytes, *(const __mmask64 *)bits, _mm512_setzero_si512(), (__m512i)bytes);
}
INLINE vf swap_lanes(vf value, vi lanes, int distance) { return _mm512_permutexvar_ps((__m512i)(lanes ^ distance), value); }
INLINE vf larger(vf a, vf b) { return (vf)_mm512_max_epi32((__m512i)a, (__m512i)b); }

#else

INLINE vi byte_table(const uint8_t *table, vi indices) {
    vb out;
    for (int i = 0; i < 4 * LANES; i++) out[i] = table[((vb)indices)[i]];
    return (vi)out;
}
INLINE vi negate_bytes(vi bytes, const char *bits) {
    vb out = (vb)bytes;
    for (int i = 0; i < 4 * LANES; i++) if (bits[i / 8] >> i % 8 & 1) out[i] = -out[i];
    return (vi)out;
}
INLINE vf swap_lanes(vf value, vi lanes, int distance) {
    vf out;
    for (int i = 0; i < LANES; i++) out[i] = value[i ^ distance];
    return out;
}
INLINE vf larger(vf a, vf b) { return blend((vi)a > (vi)b, a, b); }

#endif

// The bytes of LANES outputs in one plane, for the `step` and `column` that are in scope.
#define PLANE(index) (*(vu *)(step + (index) * PLANE_BYTES + 4 * column))

INLINE vi quad_nibbles(const char *step, int column, int quad) { return (vi)(PLANE(quad / 2) >> 4 * (quad % 2) & 0x0f0f0f0f); }
INLINE char *quad_signs(const char *step, int column, int quad) { return (char *)step + 4 * PLANE_BYTES + (quad * PLANE_BYTES + 4 * column) / 8; }

// Decodes one quad of a step for LANES outputs from `column` on. `quad` and `bits` are constants after inlining.
INLINE vi decode_quad(const char *step, int column, int quad, int bits) {
#define ABOVE(level) QUANT_ZERO + level
#define BELOW(level) QUANT_ZERO - level
    static const uint8_t table_4[] = {LEVELS_4(ABOVE), LEVELS_4(BELOW)}, table_5[] = {LEVELS_5(ABOVE)};
    if (bits == 8) return (vi)PLANE(quad);
    if (bits == 6) {
        int first = quad / 4 * 3;
        if (quad % 4 < 3) return (vi)(PLANE(first + quad % 4) & 0xfcfcfcfc);
        return (vi)((PLANE(first) << 6 & 0xc0c0c0c0) | (PLANE(first + 1) << 4 & 0x30303030) | (PLANE(first + 2) << 2 & 0x0c0c0c0c));
    }
    if (bits == 4) return byte_table(table_4, quad_nibbles(step, column, quad));
    return negate_bytes(byte_table(table_5, quad_nibbles(step, column, quad)), quad_signs(step, column, quad));
}

INLINE vf absolute(vf value) { return (vf)((vi)value & 0x7fffffff); }

// Rounds floats below 2^22 in magnitude to the nearest integer.
INLINE vi round_to_int(vf value) { return (vi)(value + 0x1.8p23f) - 0x4b400000; }
