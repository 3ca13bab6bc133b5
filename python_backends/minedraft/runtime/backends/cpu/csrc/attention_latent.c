// Packs the keys of latent attention. Its cache has only the layout of values, so they are transposed here.
#include "attention.h"

// Interleaves the first or the second halves of two vectors.
INLINE vf zip(vf a, vf b, int second) {
#if defined(__AVX512F__)
    const vi lanes = lane_indices();
    return _mm512_permutex2var_ps(a, (__m512i)((lanes >> 1) + (lanes & 1) * LANES + second * LANES / 2), b);
#elif LANES == 8
    const __m256 low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    return second ? _mm256_permute2f128_ps(low, high, 0x31) : _mm256_permute2f128_ps(low, high, 0x20);
#else
    vi out;
    for (int i = 0; i < LANES; i++) out[i] = ((vi)(i % 2 ? b : a))[i / 2 + second * LANES / 2];
    return (vf)out;
#endif
}

INLINE void transpose(vf rows[LANES]) {
    UNROLL_LONG for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vf zipped[LANES];
        UNROLL_LONG for (int i = 0; i < LANES; i++) zipped[i] = zip(rows[i / 2], rows[i / 2 + LANES / 2], i % 2);
        UNROLL_LONG for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}

INLINE void pack_latent_keys_of(const KvRange *range, int start, Row *panel, int dtype, int paired) {
    const Attention *a = range->attention;
    const int dim = a->head_dim, first = MAX(start, range->first), end = MIN(start + CHUNK, range->end);
    for (int position = first / LANES * LANES; position < end; position += LANES) {
        const char *keys[LANES], *ahead[LANES];
        for (int i = 0; i < LANES; i++) {
            const int own = MAX(first, MIN(end - 1, position + i));  // the other columns are masked later
            keys[i] = a->keys + slot_offset(range, own, dim, dtype);
            ahead[i] = a->keys + slot_offset(range, MIN(own + LANES, range->end - 1), dim, dtype);
        }
        for (int d = 0; d < dim; d += LANES << paired) {
            // Clears what is read past the end of a key, which pads the last tile of AMX with zeros.
            const vi left = dim - d - (lane_indices() << paired), kept = paired ? (left > 1) | ((left > 0) & 0xffff) : left > 0;
            const long offset = d * dtype_bytes(dtype);
            vf words[LANES];
            UNROLL_LONG for (int i = 0; i < LANES; i++) {
                __builtin_prefetch(ahead[i] + offset, 0, 2);
                words[i] = (vf)(kept & (vi)load_cached(keys[i] + offset, paired ? F32 : dtype));
            }
            transpose(words);
            UNROLL_LONG for (int i = 0; i < LANES; i++) *(vf *)&panel[(d >> paired) + i][position - start] = words[i];
        }
    }
}

void pack_latent_keys(const KvRange *range, int start, Row *panel) {
    if (HAS_BF16_DOT && range->paired) pack_latent_keys_of(range, start, panel, BF16, 1);
    else pack_latent_keys_of(range, start, panel, range->attention->dtype, 0);
}
