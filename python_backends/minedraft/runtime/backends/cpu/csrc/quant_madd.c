// The tiles of quantised linear layers on CPUs without VNNI.
//
// Their byte multiply (vpmaddubsw) adds two products in 16 bits, and would saturate on 8-bit weights. So those are widened,
// and multiplied as 16-bit words (vpmaddwd). Smaller weights use the byte multiply, which does twice as many products.
#include "quant_tile.h"

#if !HAS_VNNI

// In each lane, adds the products of the even or `odd` weights of a quad and of its inputs, which are words at `x`.
INLINE vi add_word_products(vi sums, vi weights, const char *x, int odd) {
    typedef uint16_t Words VECTOR(4 * LANES);
    if (odd) weights = (vi)((Words)weights >> 8);
    else weights &= 0x00ff00ff;
    return in_register(dot_int16(weights, splat_pair(x + 4 * odd), sums));  // or GCC reorders the additions, and spills
}

// Computes tile_panels(rows) vectors of outputs from `column` on, for 8-bit weights.
INLINE void multiply_words(const QuantTile *tile, int column, int rows, int bits) {
    const int panels = tile_panels(rows);
    TileSums sums;
    start_tile(sums, rows);
    TilePrefetcher ahead = prefetcher_of(tile, column, rows, bits);
    const char *step = tile->steps, *x = tile->staged, *end = x + 2 * tile->inputs;
    for (; x < end; x += 2 * STEP_INPUTS, step += bits * PLANE_BYTES)
        UNROLL for (int quad = 0; quad < STEP_QUADS; quad++) {
            prefetch_plane(&ahead, rows);
            // AVX2's registers hold only two vectors of weights beside the sums.
            UNROLL for (int first = 0; first < panels; first += 2) {
                vi weights[2];
                UNROLL for (int p = 0; p < 2; p++) weights[p] = decode_quad(step, column + (first + p) * LANES, quad, bits);
                UNROLL for (int odd = 0; odd < 2; odd++) {
                    UNROLL for (int r = 0; r < rows; r++)
                        UNROLL for (int p = 0; p < 2; p++)
                            sums[r][first + p] = add_word_products(sums[r][first + p], weights[p], x + r * staged_row_bytes(bits) + 8 * quad, odd);
                    if (rows > 1) __asm__("" ::: "memory");  // reloading a plane is cheaper than a spilled sum
                }
            }
            __asm__("" ::: "memory");
        }
    finish_tile(tile, sums, column, rows);
}

// Takes each byte from 63 if its bit is set in `bits`. The bytes must be below 64.
#if LANES == 8
INLINE vi mirror_bytes(vi bytes, const char *bits) {
    // The last bit of each 8 makes its byte negative, so that byte's constant is -63.
    return bytes ^ (vi)_mm256_sign_epi8(_mm256_set1_epi64x(0xc13f3f3f3f3f3f3f), (__m256i)spread_bits(bits));
}
#else
INLINE vi mirror_bytes(vi bytes, const char *bits) {
    return (vi)_mm512_mask_sub_epi8((__m512i)bytes, *(const __mmask64 *)bits, _mm512_set1_epi8(63), (__m512i)bytes);
}
#endif

// Returns the top 6 bits of each byte of decode_quad. The low 2 bits are constant, and InputGroup.start has their products.
INLINE vi decode_top_bits(const char *step, int column, int quad, int bits) {
#define TOP_ABOVE(level) (QUANT_ZERO + level) / 4
#define TOP_BELOW(level) (QUANT_ZERO - level) / 4
    static const uint8_t table_4[] = {LEVELS_4(TOP_ABOVE), LEVELS_4(TOP_BELOW)}, table_5[] = {LEVELS_5(TOP_ABOVE)};
    if (bits == UNPACKED) return (vi)PLANE(quad);
    if (bits == 6) return (vi)((vu)decode_quad(step, column, quad, bits) >> 2);
    if (bits == 4) return byte_table(table_4, quad_nibbles(step, column, quad));
    return mirror_bytes(byte_table(table_5, quad_nibbles(step, column, quad)), quad_signs(step, column, quad));
}

// In each 16-bit word of two vectors of sums, adds two products of unsigned weights and the quad of signed inputs at `x`.
// Assembly, because Zen 3 is a tenth faster with the two multiplies side by side.
INLINE void add_byte_products(vi sums[2], const vi weights[2], const char *x) {
    vi inputs = splat_pair(x), products;
    __asm__("vpmaddubsw %2, %4, %3\n\tvpmaddubsw %2, %5, %2\n\tvpaddw %3, %0, %0\n\tvpaddw %2, %1, %1"
            : "+v"(sums[0]), "+v"(sums[1]), "+&v"(inputs), "=&v"(products)
            : "v"(weights[0]), "v"(weights[1]));
}

// Computes tile_panels(rows) vectors of outputs from `column` on, for weights of fewer than 8 bits. It saves the decoded weights
// if other tiles need them. A 16-bit sum may wrap around within a step. At the step's end it is exact, because of WORD_LIMIT.
INLINE void multiply_bytes(const QuantTile *tile, int column, int rows, int bits) {
    const int panels = tile_panels(rows), steps = tile->inputs / STEP_INPUTS;
    TileSums sums, words;
    start_tile(sums, rows);
    TilePrefetcher ahead = prefetcher_of(tile, column, rows, bits);
    const char *step = tile->steps, *x = tile->staged;
    const InputGroup *groups = tile->groups;
    char *unpacked = may_unpack(rows, bits) ? tile->unpacked : NULL;
    for (int index = 0; index < steps; index++, step += step_planes(bits) * PLANE_BYTES, x += STEP_INPUTS) {
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < panels; p++) words[r][p] = splat_int(groups[r].word_starts[index]);
        UNROLL for (int quad = 0; quad < STEP_QUADS; quad++) {
            if (prefetches_at(quad, bits)) prefetch_plane(&ahead, rows);
            UNROLL for (int first = 0; first < panels; first += 2) {
                vi weights[2];
                UNROLL for (int p = 0; p < 2; p++) {
                    const int output = column + (first + p) * LANES;
                    weights[p] = decode_top_bits(step, output, quad, bits);
                    if (unpacked) *(vi *)(unpacked + quad * PLANE_BYTES + 4 * output) = weights[p];
                }
                UNROLL for (int r = 0; r < rows; r++) add_byte_products(words[r] + first, weights, x + r * QUANT_GROUP + 4 * quad);
            }
            __asm__("" ::: "memory");
        }
        if (unpacked) unpacked += STEP_QUADS * PLANE_BYTES;
        // The factor of 4 moves the top 6 bits back to their place.
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int p = 0; p < panels; p++) sums[r][p] = dot_int16(words[r][p], splat_int(0x00040004), sums[r][p]);
        __asm__("" : "+m"(sums));  // they stay in memory, to leave the registers to `words`
    }
    finish_tile(tile, sums, column, rows);
}

TILE_KERNEL(tile_unpacked, multiply_bytes, UNPACKED)
TILE_KERNEL(tile_4, multiply_bytes, 4)
TILE_KERNEL(tile_5, multiply_bytes, 5)
TILE_KERNEL(tile_6, multiply_bytes, 6)
TILE_KERNEL(tile_8, multiply_words, 8)

TileKernel *const tile_kernels[] = {[UNPACKED] = tile_unpacked, [4] = tile_4, [5] = tile_5, [6] = tile_6, [8] = tile_8};

#endif
