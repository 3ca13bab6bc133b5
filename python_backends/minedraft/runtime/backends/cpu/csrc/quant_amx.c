// The AMX tile of quantised linear layers: 16 rows by a block of outputs, in four tiles of sums.
#include "amx.h"
#include "quant_linear.h"

#if HAS_AMX

INLINE void unpack_group(const QuantTile *tile, int bits) {
    for (int step = 0; step < tile->inputs / STEP_INPUTS; step++)
        UNROLL for (int quad = 0; quad < STEP_QUADS; quad++)
            UNROLL for (int column = 0; column < QUANT_OUTPUTS; column += LANES)
                *(vi *)(tile->unpacked + (step * STEP_QUADS + quad) * PLANE_BYTES + 4 * column) =
                    decode_quad(tile->steps + step * bits * PLANE_BYTES, column, quad, bits);
}

void quantized_amx_tile(const QuantTile *tile, int rows, int bits) {
    if (bits == 4) unpack_group(tile, 4);
    if (bits == 5) unpack_group(tile, 5);
    if (bits == 6) unpack_group(tile, 6);
    const char *weights = bits == 8 ? tile->steps : tile->unpacked;
    tile_zero(0);
    tile_zero(1);
    tile_zero(2);
    tile_zero(3);
    for (int i = 0; i < tile->inputs; i += AMX_ROW_BYTES, weights += AMX_ROWS * PLANE_BYTES) {
        tile_load(4, tile->staged + i, STAGED_ROW_BYTES);
#define MULTIPLY(sums, w)                                          \
    tile_load(w, weights + sums * AMX_ROW_BYTES, PLANE_BYTES);     \
    tile_dot_int8_uint8(sums, 4, w)
        MULTIPLY(0, 5);
        MULTIPLY(1, 6);
        MULTIPLY(2, 7);
        MULTIPLY(3, 5);
    }
    _Alignas(64) int32_t exact[AMX_ROWS][QUANT_OUTPUTS];
#define STORE(sums) tile_store(sums, &exact[0][sums * LANES], sizeof exact[0])
    STORE(0);
    STORE(1);
    STORE(2);
    STORE(3);

    const char *ahead = tile->ahead;
    const long row_ahead_bytes = CEIL_DIV(tile->inputs / STEP_INPUTS * bits * tile->ahead_stride, rows);
    for (int row = 0; row < rows; row++) {
        const InputGroup group = tile->groups[row];
        for (; ahead < tile->ahead + (row + 1) * row_ahead_bytes; ahead += 64) __builtin_prefetch(ahead, 0, 2);
        UNROLL for (int column = 0; column < QUANT_OUTPUTS; column += LANES)
            add_group(tile->sums + row * QUANT_OUTPUTS + column, *(vi *)&exact[row][column] + group.start,
                      load_bf16(tile->scales + 2 * column), group.scale);
    }
}

#endif
