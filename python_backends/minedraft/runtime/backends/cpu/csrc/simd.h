// Vector types and operations for each instruction set. The build defines one of:
//   ISA_AVX2               8 lanes
//   ISA_AVX_VNNI           ISA_AVX2, with VNNI dot products
//   ISA_AVX_VNNI_EMULATED  ISA_AVX_VNNI with those emulated, for tests on other CPUs
//   ISA_AVX512F            16 lanes
//   ISA_AVX512_VNNI        ISA_AVX512F, with VNNI dot products
//   ISA_AVX512             16 lanes, with BF16 and VNNI dot products
//   ISA_AVX512_EMULATED    the AVX-512 layouts and tiles over scalar code, for tests on other CPUs
//   ISA_AMX                ISA_AVX512, with the tiles of amx.h
//   ISA_AMX_EMULATED       ISA_AVX512_EMULATED, with emulated tiles
#pragma once

#if defined(ISA_AVX_VNNI) || defined(ISA_AVX_VNNI_EMULATED)
#define ISA_AVX2
#elif defined(ISA_AVX512_VNNI)
#define ISA_AVX512F
#elif defined(ISA_AMX)
#define ISA_AVX512
#elif defined(ISA_AMX_EMULATED)
#define ISA_AVX512_EMULATED
#endif

#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
// UNROLL is for loops whose count is a constant of at most 8 after inlining, so that arrays of vectors become registers. UNROLL_LONG
// allows 32.
#ifdef ISA_AVX512_EMULATED
// Unrolling the emulated kernels would only make them slow to compile.
#define UNROLL
#define UNROLL_LONG
#elif defined(__clang__)
// Given a count, clang unrolls before it inlines, and then leaves those arrays in memory.
#define UNROLL _Pragma("clang loop unroll(full)")
#define UNROLL_LONG UNROLL
#else
#define UNROLL _Pragma("GCC unroll 8")
#define UNROLL_LONG _Pragma("GCC unroll 32")
#endif
#define LINE 64  // bytes in a cache line
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

#ifdef ISA_AVX2
#define LANES 8
#else
#define LANES 16
#endif

#if defined(ISA_AVX2) || defined(ISA_AVX512F)
#define HAS_BF16_DOT 0
#else
#define HAS_BF16_DOT 1
#endif

#if HAS_BF16_DOT || defined(ISA_AVX512_VNNI) || defined(ISA_AVX_VNNI) || defined(ISA_AVX_VNNI_EMULATED)
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif

// Adds VNNI's dot products of `a` and `b` to `sums`, unless VNNI is emulated. It is assembly, because with the intrinsics GCC
// moves and spills the sums of a full tile. Without the prefix, the assembler would choose AVX-512's encoding.
#if defined(__AVX512VNNI__)
#define VNNI_IN_PLACE(name, sums, a, b) __asm__(name " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#elif defined(ISA_AVX_VNNI)
#define VNNI_IN_PLACE(name, sums, a, b) __asm__("%{vex%} " name " %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b))
#endif

#if defined(ISA_AMX) || defined(ISA_AMX_EMULATED)
#define HAS_AMX 1
#else
#define HAS_AMX 0
#endif

#define HAS_SLABS (LANES == 16)
// Only AMD's CPUs take ISA_AVX512 by default, so where it makes a difference that set is tuned for Zen and the others for Xeons.
#define TUNED_FOR_ZEN (HAS_BF16_DOT && !HAS_AMX)

#define VECTOR(bytes) __attribute__((vector_size(bytes), aligned(1), may_alias))
typedef float vf VECTOR(4 * LANES);
typedef int32_t vi VECTOR(4 * LANES);
typedef uint32_t vu VECTOR(4 * LANES);
typedef uint8_t vb VECTOR(4 * LANES);

INLINE float bf16_to_float(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

// Rounds to nearest, ties to even, as torch does.
INLINE uint16_t float_to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// dot_int16 and dot_bf16 treat each lane as a pair: sum + a.low * b.low + a.high * b.high.
// pack_bf16 rounds two vectors to one of bfloat16. maximum returns `b` if either is NaN.
// look_up and join_bytes work within each run of 16 bytes. The first takes a byte of the table for each index;
// the second makes words of the first or the last 8 bytes of `low` and `high`.
#if defined(ISA_AVX2)

INLINE vf fmadd(vf a, vf b, vf sum) { return _mm256_fmadd_ps(a, b, sum); }
INLINE vf load_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
// A load can broadcast, so this takes one vector instruction, where widening and shifting take two.
INLINE vf load_bf16(const void *p) {
    const __m256i high_halves = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,
                                                 -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
    return (vf)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(p)), high_halves);
}
INLINE vi dot_int16(vi a, vi b, vi sum) { return sum + (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE vf maximum(vf a, vf b) { return _mm256_max_ps(a, b); }

#elif defined(ISA_AVX512F) || defined(ISA_AVX512)

INLINE vf fmadd(vf a, vf b, vf sum) { return _mm512_fmadd_ps(a, b, sum); }
INLINE vf load_f16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE vf load_bf16(const void *p) { return (vf)((vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)) << 16); }
#if HAS_VNNI
INLINE vi dot_int16(vi a, vi b, vi sum) { return (vi)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b); }
#else
INLINE vi dot_int16(vi a, vi b, vi sum) { return sum + (vi)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#endif
#ifdef ISA_AVX512
INLINE vf dot_bf16(vi a, vi b, vf sum) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // assembly for the reason given at fmadd_in_place
    return sum;
}
INLINE vi pack_bf16(vf first, vf second) { return (vi)_mm512_cvtne2ps_pbh(second, first); }
#endif
INLINE vf maximum(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vi load_table(const void *p) { return (vi)_mm512_broadcast_i32x4(_mm_loadu_si128(p)); }
INLINE vi look_up(vi table, vi indices) { return (vi)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices); }
INLINE vi join_bytes(vi low, vi high, int last) {
    return (vi)(last ? _mm512_unpackhi_epi8((__m512i)low, (__m512i)high) : _mm512_unpacklo_epi8((__m512i)low, (__m512i)high));
}

#else

#define LANEWISE(type, value)                                \
    type out;                                                \
    for (int i = 0; i < LANES; i++) out[i] = (value);        \
    return out
#define EMULATED static __attribute__((noinline, unused))

EMULATED vf fmadd(vf a, vf b, vf sum) { LANEWISE(vf, __builtin_fmaf(a[i], b[i], sum[i])); }
EMULATED vf load_f16(const void *p) { LANEWISE(vf, _cvtsh_ss(((const uint16_t *)p)[i])); }
EMULATED vf load_bf16(const void *p) { LANEWISE(vf, bf16_to_float(((const uint16_t *)p)[i])); }
EMULATED vi dot_int16(vi a, vi b, vi sum) {
    LANEWISE(vi, sum[i] + (int16_t)a[i] * (int16_t)b[i] + (a[i] >> 16) * (b[i] >> 16));
}
EMULATED vf dot_bf16(vi a, vi b, vf sum) {
    LANEWISE(vf, sum[i] + bf16_to_float(a[i] >> 16) * bf16_to_float(b[i] >> 16) +
                     bf16_to_float(a[i]) * bf16_to_float(b[i]));
}
EMULATED vi load_table(const void *p) { LANEWISE(vi, ((const int32_t *)p)[i % 4]); }
EMULATED vi look_up(vi table, vi indices) {
    vb out;
    for (int i = 0; i < 4 * LANES; i++) out[i] = ((vb)table)[i / 16 * 16 + ((vb)indices)[i]];
    return (vi)out;
}
EMULATED vi join_bytes(vi low, vi high, int last) {
    vb out;
    for (int i = 0; i < 4 * LANES; i++) out[i] = ((vb)(i % 2 ? high : low))[i / 16 * 16 + 8 * last + i % 16 / 2];
    return (vi)out;
}
EMULATED vi pack_bf16(vf first, vf second) {
    const float *halves[] = {(const float *)&first, (const float *)&second};
    LANEWISE(vi, float_to_bf16(halves[i / 8][i % 8 * 2]) | (uint32_t)float_to_bf16(halves[i / 8][i % 8 * 2 + 1]) << 16);
}
EMULATED vf maximum(vf a, vf b) { LANEWISE(vf, a[i] > b[i] ? a[i] : b[i]); }

#endif

#ifdef ISA_AVX512_EMULATED
INLINE vi in_register(vi value) { return value; }
#define fmadd_in_place fmadd
#else
// Keeps the compiler from loading `value` again for each use.
INLINE vi in_register(vi value) {
    __asm__("" : "+v"(value));
    return value;
}
// Left to choose which operand is overwritten, GCC moves and spills the sums of a full tile.
INLINE vf fmadd_in_place(vf a, vf b, vf sum) {
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#endif

// Prefetches weights or the KV cache. Zen 5 is up to a tenth faster with them in its L1. A Xeon has few buffers for L1 misses, so
// it takes them into the L2.
INLINE void prefetch_from_memory(const char *line) { __builtin_prefetch(line, 0, TUNED_FOR_ZEN ? 3 : 2); }

INLINE vf splat(float value) { return value - (vf){0}; }
INLINE vi splat_int(int32_t value) { return value + (vi){0}; }
INLINE vi splat_pair(const char *p) {
    int32_t both;
    memcpy(&both, p, 4);
    return splat_int(both);
}
INLINE vf load(const void *p) { return *(const vf *)p; }
INLINE vf blend(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vi lane_indices(void) {
    static const int32_t indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const vi *)indices;
}

// The first `count` floats at p, then `fill`.
INLINE vf load_some(const float *p, long count, float fill) {
    if (count >= LANES) return load(p);
#ifdef __AVX512F__
    return _mm512_mask_loadu_ps(splat(fill), (1 << count) - 1, p);
#else
    vf out = splat(fill);
    memcpy(&out, p, 4 * count);
    return out;
#endif
}

INLINE void store_some(float *p, long count, vf value) {
    if (count >= LANES) *(vf *)p = value;
#ifdef __AVX512F__
    else _mm512_mask_storeu_ps(p, (1 << count) - 1, value);
#else
    else memcpy(p, &value, 4 * count);
#endif
}

#if HAS_BF16_DOT
// Writes `count` floats as bfloat16, and then zeros to the end of the last vector.
INLINE void round_to_bf16(const float *x, long count, void *out) {
    for (long i = 0; i < count; i += 2 * LANES)
        ((vi *)out)[i / (2 * LANES)] = pack_bf16(load_some(x + i, count - i, 0), load_some(x + i + LANES, MAX(0, count - i - LANES), 0));
}
#endif

INLINE float sum_lanes(vf value) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += value[i];
    return sum;
}

INLINE float max_lanes(vf value) {
    float largest = value[0];
    for (int i = 1; i < LANES; i++) largest = MAX(largest, value[i]);
    return largest;
}

INLINE float max_of(const float *values, long count) {
    vf largest = splat(-__builtin_inff());
    for (long i = 0; i < count; i += LANES) largest = maximum(largest, load_some(values + i, count - i, -__builtin_inff()));
    return max_lanes(largest);
}

// e^x for x <= 0, to about one unit in the last place; exactly 0 below -80, so never subnormal.
INLINE vf exp_negative(vf x) {
    const vf rounder = splat(0x1.8p23f);
    vi in_range = x > splat(-80);
    x = blend(in_range, x, splat(0));
    vf shifted = fmadd(x, splat(1.44269504f), rounder), twos = shifted - rounder;
    vf rest = fmadd(twos, splat(2.12194440e-4f), fmadd(twos, splat(-0.693359375f), x));
    const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vf series = splat(1.f / 5040);
    UNROLL for (int i = 0; i < 7; i++) series = fmadd(series, rest, splat(taylor[i]));
    return (vf)(in_range & (vi)((vu)series + ((vu)shifted << 23)));
}

INLINE vf hyperbolic_tangent(vf x) {
    const vi sign = (vi)x & INT32_MIN;
    const vf size = (vf)((vi)x ^ sign), square = x * x, decay = exp_negative(size * -2);
    // Near 0 the quotient loses precision, and the Taylor series has it. A NaN takes the series, which keeps it.
    const vf series = fmadd(fmadd(fmadd(splat(-17.f / 315), square, splat(2.f / 15)), square, splat(-1.f / 3)), square * size, size);
    return (vf)((vi)blend(size > splat(0.15f), (1 - decay) / (1 + decay), series) | sign);
}
