// The inner loop of weight_only.c. With few rows, a tile decodes the weights in registers, beside its dot products.
#include "weight_only.h"

// Specialising the emulated kernels would only make them slow to compile.
#ifdef ISA_AVX512_EMULATED
#undef INLINE
#define INLINE static __attribute__((noinline, unused))
#endif

#define WORD_ROW_BYTES (4 * BLOCK_OUTPUTS)

enum { DECODED_INTEGERS = CODES_FP8 + 1, DECODED_FP8 };  // further kinds of codes, from weight_only_decode

INLINE int is_fp8(int kind) { return kind == CODES_FP8 || kind == DECODED_FP8; }

typedef uint16_t Halves VECTOR(4 * LANES);
typedef int16_t SignedHalves VECTOR(4 * LANES);

// Takes the byte of a 16-byte table for the low 4 bits of each index, or 0 if the index is 128 or more.
INLINE vb take_bytes(const uint8_t *table, vb indices) {
#if LANES == 8
    return (vb)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)indices);
#elif defined(__AVX512F__)
    return (vb)look_up(load_table(table), (vi)indices);
#else
    vb out;
    for (int i = 0; i < 4 * LANES; i++) out[i] = indices[i] < 128 ? table[indices[i] % 16] : 0;
    return out;
#endif
}

// Turns the low or the high byte of each half from E4M3 into bfloat16, scaled as weight_only.h says.
INLINE Halves decode_fp8(Halves codes, int high) {
#ifdef FAST_SUBNORMALS
    return (Halves)((SignedHalves)(high ? codes : codes << 8) >> 4) & 0x87f0;
#else
    // Adding 24 to a magnitude adds 3 to its exponent. The table normalises the subnormal ones, and keeps zero.
    static const uint8_t subnormal[16] = {24, 17, 10, 7, 4, 3, 2, 1};
    const vb magnitudes = (vb)codes & 127;
    const Halves normal = (Halves)(magnitudes + 24 - take_bytes(subnormal, magnitudes + 112));
    return ((high ? normal >> 4 : normal << 4) & 0x0ff0) | ((high ? codes : codes << 8) & 0x8000);
#endif
}

// Decodes one of a step's 8 pairs of inputs, for LANES outputs. `pair` and `kind` are constants after inlining.
INLINE vi decode_pair(const char *codes, const char *high, int odd_step, const uint8_t *table, int pair, int kind) {
    if (kind >= DECODED_INTEGERS) return *(const vi *)(codes + pair * WORD_ROW_BYTES);
    if (low_bits(kind) == 8) {
        const Halves both = *(const Halves *)(codes + pair / 2 * WORD_ROW_BYTES);
        if (kind == CODES_FP8) return (vi)decode_fp8(both, pair % 2);
        return (vi)((SignedHalves)(pair % 2 ? both : both << 8) >> 8);
    }
    const Halves nibbles = *(const Halves *)(codes + pair / 4 * WORD_ROW_BYTES);
    if (kind == CODES_TABLE) {
        const Halves both = (Halves)take_bytes(table, (vb)(nibbles >> 4 * (pair % 2) & 0x0f0f));
        return pair % 4 < 2 ? (vi)(both & 255) : (vi)(both >> 8);
    }
    const Halves low = nibbles >> 4 * (pair % 4) & 15;
    if (kind == CODES_4) return (vi)low;
    const Halves rest = *(const Halves *)high >> (kind == CODES_5 ? 8 * odd_step : 0);
    const int place = pair * high_bits(kind);
    const uint16_t mask = kind == CODES_5 ? 0x10 : 0x30;
    return (vi)(low | ((place < 4 ? rest << (4 - place) : rest >> (place - 4)) & mask));
}

// In each lane, adds the products of a pair of weights and a pair of staged inputs. FP8's sums are floats.
INLINE vi add_products(vi sums, vi weights, const char *x, int kind) {
    if (is_fp8(kind)) {
#if HAS_BF16_DOT
        return (vi)dot_bf16(weights, splat_pair(x), (vf)sums);
#else
        const vf first = fmadd_in_place((vf)((vu)weights << 16), (vf)splat_pair(x), (vf)sums);
        return (vi)fmadd_in_place((vf)((vu)weights & 0xffff0000), (vf)splat_pair(x + 4), first);
#endif
    }
#ifdef VNNI_IN_PLACE
    VNNI_IN_PLACE("vpdpwssd", sums, weights, splat_pair(x));
    return sums;
#else
    return in_register(dot_int16(weights, splat_pair(x), sums));  // or GCC reorders the additions, and spills
#endif
}

// Computes a tile's vectors of outputs from `column` on. `rows` and `kind` are constants after inlining.
INLINE void compute_tile(const WeightOnlyTile *tile, int column, int rows, int kind) {
    const int panels = weight_only_panels(rows, is_fp8(kind));
    const int decoded = kind >= DECODED_INTEGERS, pair_bytes = is_fp8(kind) && !HAS_BF16_DOT ? 8 : 4;
    const int step_words = STEP_INPUTS * (decoded ? 16 : low_bits(kind)) / 32;
    const int steps = tile->inputs / STEP_INPUTS, group_steps = tile->matrix->group / STEP_INPUTS;
    const char *codes = (decoded ? tile->decoded : tile->codes) + 4 * column, *x = tile->x->values;
    // A narrow tile reads a part of each row of words, but prefetches consecutive lines, as in quant_tile.h.
    const char *ahead = tile->ahead + steps * step_words * tile->ahead_step * column / BLOCK_OUTPUTS;
    const long ahead_step = CEIL_DIV(tile->ahead_step, BLOCK_PANELS / panels);
    const uint8_t *table = tile->matrix->table;

    for (int step = 0, group = 0; step < steps; group++) {
        vi sums[WEIGHT_ONLY_TILE_ROWS][BLOCK_PANELS];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int p = 0; p < panels; p++) sums[r][p] = splat_int(is_fp8(kind) || kind == CODES_INT8 ? 0 : tile->x[r].starts[group]);
        const int end = MIN(steps, step + group_steps);
        do {
            const char *high = tile->high_bits + step * high_bits(kind) / 2 * WORD_ROW_BYTES + 4 * column;
            UNROLL for (int pair = 0; pair < STEP_INPUTS / 2; pair++) {
                if (!decoded && pair * step_words % 8 == 0) {
                    UNROLL for (int i = 0; i < panels * LANES * 4; i += LINE) __builtin_prefetch(ahead + i, 0, 2);
                    ahead += ahead_step;
                }
                vi weights[BLOCK_PANELS];
                UNROLL for (int p = 0; p < panels; p++)
                    weights[p] = decode_pair(codes + p * sizeof(vi), high + p * sizeof(vi), step % 2, table, pair, kind);
                UNROLL for (int r = 0; r < rows; r++)
                    UNROLL for (int p = 0; p < panels; p++)
                        sums[r][p] = add_products(sums[r][p], weights[p], x + r * sizeof(StagedSlab) + pair * pair_bytes, kind);
                // Decoding again is cheaper than a spilled sum. A small tile has the registers to keep shared parts.
                if (rows > (LANES == 16 ? 4 : 3) || pair % 2) __asm__("" ::: "memory");
            }
            codes += step_words * WORD_ROW_BYTES, x += STEP_INPUTS / 2 * pair_bytes;
        } while (++step < end);

        const long first = group * BLOCK_OUTPUTS + column;
        const float *scales = tile->scales + first, *shifts = tile->shifts;
        UNROLL for (int r = 0; r < rows; r++) {
            vf *totals = (vf *)(tile->totals + r * BLOCK_OUTPUTS + column);
            const float input_scale = tile->x[r].scale;
            UNROLL for (int p = 0; p < panels; p++) {
                const vf sum = is_fp8(kind) ? (vf)sums[r][p] : __builtin_convertvector(sums[r][p], vf);
                totals[p] = fmadd(sum * input_scale, load(scales + p * LANES), totals[p]);
            }
        }
        if (shifts) _Pragma("GCC unroll 1") for (int r = 0; r < rows; r++) {
            vf *totals = (vf *)(tile->totals + r * BLOCK_OUTPUTS + column);
            const vf input_sum = splat(tile->x[r].sums[group]);
            UNROLL for (int p = 0; p < panels; p++) totals[p] = fmadd(input_sum, load(shifts + first + p * LANES), totals[p]);
        }
    }
}

#define CASE(n, kind) case n: if (n <= weight_only_rows(is_fp8(kind))) compute_tile(tile, column, n, kind); break
#define TILE_KERNEL(name, kind)                                                                                          \
    static void name(const WeightOnlyTile *tile, int rows) {                                                             \
        const int width = weight_only_panels(rows, is_fp8(kind)) * LANES;                                                \
        _Pragma("GCC unroll 1") for (int column = 0; column < BLOCK_OUTPUTS; column += width)                            \
            switch (rows) { CASE(1, kind); CASE(2, kind); CASE(3, kind); CASE(4, kind); CASE(5, kind); CASE(6, kind); }  \
    }
TILE_KERNEL(tile_4, CODES_4)
TILE_KERNEL(tile_table, CODES_TABLE)
TILE_KERNEL(tile_5, CODES_5)
TILE_KERNEL(tile_6, CODES_6)
TILE_KERNEL(tile_int8, CODES_INT8)
TILE_KERNEL(tile_fp8, CODES_FP8)
TILE_KERNEL(tile_decoded_integers, DECODED_INTEGERS)
TILE_KERNEL(tile_decoded_fp8, DECODED_FP8)

void weight_only_tile(const WeightOnlyTile *tile, int rows) {
    static void (*const kernels[])(const WeightOnlyTile *, int) = {tile_4, tile_table, tile_5, tile_6, tile_int8, tile_fp8};
    const int kind = tile->matrix->kind;
    (!tile->decoded ? kernels[kind] : kind == CODES_FP8 ? tile_decoded_fp8 : tile_decoded_integers)(tile, rows);
}

INLINE void decode_slab(const WeightOnlyTile *tile, char *restrict out, int kind) {
    const long step_bytes = plane_bytes(STEP_INPUTS, low_bits(kind));
    for (int step = 0; step < tile->inputs / STEP_INPUTS; step++, out += STEP_INPUTS / 2 * WORD_ROW_BYTES) {
        const char *codes = tile->codes + step * step_bytes, *high = tile->high_bits + step * high_bits(kind) / 2 * WORD_ROW_BYTES;
        for (long i = 0; i < step_bytes; i += LINE) __builtin_prefetch(tile->ahead + step * step_bytes + i, 0, 2);
        _Pragma("GCC unroll 1") for (int i = 0; i < WORD_ROW_BYTES; i += sizeof(vi))
            UNROLL for (int pair = 0; pair < STEP_INPUTS / 2; pair++)
                *(vi *)(out + pair * WORD_ROW_BYTES + i) = decode_pair(codes + i, high + i, step % 2, tile->matrix->table, pair, kind);
    }
}

void weight_only_decode(const WeightOnlyTile *tile, char *out) {
#define DECODE(kind) case kind: return decode_slab(tile, out, kind)
    switch (tile->matrix->kind) { DECODE(CODES_4); DECODE(CODES_TABLE); DECODE(CODES_5); DECODE(CODES_6); DECODE(CODES_INT8); DECODE(CODES_FP8); }
}
