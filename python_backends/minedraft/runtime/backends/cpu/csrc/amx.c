// The emulation of AMX's dot products, and the start-up check of the hardware against it.
#define _GNU_SOURCE
#include "amx.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "kernels.h"

#if HAS_AMX

#ifdef ISA_AMX_EMULATED
_Thread_local AmxTile emulated_tiles[8];
_Thread_local int emulated_rows;
#endif

// The emulation uses AVX2, which every build has.
typedef float f8 VECTOR(32);
typedef int32_t i8 VECTOR(32);
typedef uint32_t u8 VECTOR(32);

INLINE f8 flush_subnormal(f8 x) { return (f8)((i8)x & ((((i8)x & 0x7f800000) != 0) | INT32_MIN)); }
INLINE f8 half_of_pair(u8 pairs, int half) { return flush_subnormal((f8)(pairs >> 16 * half << 16)); }

// The hardware sums the even and the odd products apart by FMA, adds the two, and adds that to the total.
void emulate_dot_bf16(AmxTile *sums, const AmxTile *x, const AmxTile *w) {
    for (int row = 0; row < AMX_ROWS; row++) {
        f8 partial[2][2] = {0};
        for (int pair = 0; pair < AMX_ROWS; pair++)
            UNROLL for (int half = 0; half < 2; half++) {
                const f8 input = half_of_pair((u8){0} + (uint32_t)x->integers[row][pair], half);
                UNROLL for (int v = 0; v < 2; v++) {
                    const f8 weight = half_of_pair(((const u8 *)w->bytes[pair])[v], half);
                    partial[v][half] = flush_subnormal(_mm256_fmadd_ps(input, weight, partial[v][half]));
                }
            }
        for (int v = 0; v < 2; v++) {
            f8 *sum = (f8 *)sums->floats[row] + v;
            *sum = flush_subnormal(flush_subnormal(*sum) + flush_subnormal(partial[v][0] + partial[v][1]));
        }
    }
}

void emulate_dot_int8(AmxTile *sums, const AmxTile *x, const AmxTile *w, int x_signed, int w_signed) {
    for (int row = 0; row < AMX_ROWS; row++)
        for (int input = 0; input < AMX_ROW_BYTES; input++) {
            const int value = x_signed ? (int8_t)x->bytes[row][input] : x->bytes[row][input];
            UNROLL for (int v = 0; v < 2; v++) {
                const u8 top = ((const u8 *)w->bytes[input / 4])[v] << (24 - input % 4 * 8);
                ((u8 *)sums->integers[row])[v] += (u8)((w_signed ? (i8)top >> 24 : (i8)(top >> 24)) * value);
            }
        }
}

// Fills a tile with random bfloat16 values, whose biased exponents are from `lowest` to `lowest` + 15.
static void fill_randomly(AmxTile *tile, int lowest, uint32_t *state) {
    for (int i = 0; i < AMX_BYTES / 2; i++) {
        *state = *state * 1664525 + 1013904223;
        tile->halves[i / 32][i % 32] = (*state >> 16 & 0x807f) | (lowest + (*state >> 24 & 15)) << 7;
    }
}

static int tiles_match_emulation(void) {
    static const int lowest_exponents[] = {115, 115, 120, 56};  // the last makes subnormal sums
    uint32_t state = 1;
    for (int trial = 0; trial < 4; trial++) {
        AmxTile x, w, got[4], expected[4] = {0};
        tile_zero(0); tile_zero(1); tile_zero(2); tile_zero(3);
        for (int step = 0; step < 4; step++) {
            fill_randomly(&x, lowest_exponents[trial], &state);
            fill_randomly(&w, lowest_exponents[trial], &state);
            tile_load(4, &x, AMX_ROW_BYTES);
            tile_stream(6, &w, AMX_ROW_BYTES);
            tile_dot_bf16(0, 4, 6); tile_dot_int8(1, 4, 6); tile_dot_int8_uint8(2, 4, 6); tile_dot_uint8_int8(3, 4, 6);
            emulate_dot_bf16(&expected[0], &x, &w);
            for (int i = 1; i < 4; i++) emulate_dot_int8(&expected[i], &x, &w, i != 3, i != 2);
        }
        tile_store(0, &got[0], AMX_ROW_BYTES); tile_store(1, &got[1], AMX_ROW_BYTES);
        tile_store(2, &got[2], AMX_ROW_BYTES); tile_store(3, &got[3], AMX_ROW_BYTES);
        if (memcmp(got, expected, sizeof got)) return 0;
    }
    return 1;
}

// Must succeed before a process creates a thread pool. Returns 0, 1 if Linux refuses AMX, or 2 if its sums are wrong.
EXPORT int md_start_amx(void) {
#ifdef ISA_AMX
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    if (syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)) return 1;
#endif
    configure_tiles(AMX_ROWS);
    return tiles_match_emulation() ? 0 : 2;
}

#endif
