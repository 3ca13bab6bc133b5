// Intel AMX's tile operations, real (ISA_AMX) or emulated bit for bit (ISA_AMX_EMULATED).
//
// A thread has eight tiles, numbered by literals, of AMX_ROWS rows by AMX_ROW_BYTES. They have that shape whenever a task
// of parallel_for starts, and keep nothing between tasks. A task that calls configure_tiles must restore AMX_ROWS.
//   tile_zero(t), tile_load(t, address, stride), tile_store(t, address, stride)    strides are in bytes
//   tile_stream(t, address, stride)    tile_load of data that is not read again soon
//   tile_dot_bf16(sums, x, w)    float sums[row][output] += x[row][32 inputs] . w[16 pairs][output][2]
//   tile_dot_int8(sums, x, w)    int32 sums[row][output] += x[row][64 inputs] . w[16 quads][output][4], all signed
//   tile_dot_int8_uint8          the same with unsigned w
//   tile_dot_uint8_int8          the same with unsigned x
#pragma once

#include "simd.h"

#define AMX_ROWS 16
#define AMX_ROW_BYTES 64
#define AMX_BYTES (AMX_ROWS * AMX_ROW_BYTES)

#if HAS_AMX

typedef union {
    _Alignas(AMX_ROW_BYTES) uint8_t bytes[AMX_ROWS][AMX_ROW_BYTES];
    uint16_t halves[AMX_ROWS][AMX_ROW_BYTES / 2];
    int32_t integers[AMX_ROWS][AMX_ROW_BYTES / 4];
    float floats[AMX_ROWS][AMX_ROW_BYTES / 4];
} AmxTile;

void emulate_dot_bf16(AmxTile *sums, const AmxTile *x, const AmxTile *w);
void emulate_dot_int8(AmxTile *sums, const AmxTile *x, const AmxTile *w, int x_signed, int w_signed);

#endif

#if defined(ISA_AMX)

// Assembly in place of the intrinsics, because GCC 12's tile loads do not tell the compiler that they read memory.
#define tile_zero(t) __asm__ volatile("tilezero %%tmm%c0" : : "i"(t))
#define TILE_READ(name, t, address, stride) \
    __asm__ volatile(name " (%0,%1,1), %%tmm%c2" : : "r"(address), "r"((long)(stride)), "i"(t) : "memory")
#define tile_load(t, address, stride) TILE_READ("tileloadd", t, address, stride)
#define tile_stream(t, address, stride) TILE_READ("tileloaddt1", t, address, stride)
#define tile_store(t, address, stride) \
    __asm__ volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(address), "r"((long)(stride)), "i"(t) : "memory")
#define TILE_DOT(name, sums, x, w) __asm__ volatile(name " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(x), "i"(w))
#define tile_dot_bf16(sums, x, w) TILE_DOT("tdpbf16ps", sums, x, w)
#define tile_dot_int8(sums, x, w) TILE_DOT("tdpbssd", sums, x, w)
#define tile_dot_int8_uint8(sums, x, w) TILE_DOT("tdpbsud", sums, x, w)
#define tile_dot_uint8_int8(sums, x, w) TILE_DOT("tdpbusd", sums, x, w)

#elif defined(ISA_AMX_EMULATED)

extern _Thread_local AmxTile emulated_tiles[8];
extern _Thread_local int emulated_rows;

INLINE void tile_zero(int t) { memset(&emulated_tiles[t], 0, AMX_BYTES); }
INLINE void tile_load(int t, const void *address, long stride) {
    for (int row = 0; row < (t < 6 ? emulated_rows : AMX_ROWS); row++)
        memcpy(emulated_tiles[t].bytes[row], (const char *)address + row * stride, AMX_ROW_BYTES);
}
INLINE void tile_store(int t, void *address, long stride) {
    for (int row = 0; row < emulated_rows; row++) memcpy((char *)address + row * stride, emulated_tiles[t].bytes[row], AMX_ROW_BYTES);
}
#define tile_stream tile_load
#define EMULATED_TILES(sums, x, w) &emulated_tiles[sums], &emulated_tiles[x], &emulated_tiles[w]
#define tile_dot_bf16(sums, x, w) emulate_dot_bf16(EMULATED_TILES(sums, x, w))
#define tile_dot_int8(sums, x, w) emulate_dot_int8(EMULATED_TILES(sums, x, w), 1, 1)
#define tile_dot_int8_uint8(sums, x, w) emulate_dot_int8(EMULATED_TILES(sums, x, w), 1, 0)
#define tile_dot_uint8_int8(sums, x, w) emulate_dot_int8(EMULATED_TILES(sums, x, w), 0, 1)

#endif

// Sets the rows of the calling thread's tiles 0 to 5, which hold sums and inputs. With fewer, loads and products are faster.
// Tiles 6 and 7 hold weights, and always have AMX_ROWS.
INLINE void configure_tiles(int rows) {
#if defined(ISA_AMX)
    _Alignas(64) const struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {.palette = 1, .row_bytes = {[0 ... 7] = AMX_ROW_BYTES}, .rows = {[0 ... 5] = rows, [6 ... 7] = AMX_ROWS}};
    __asm__ volatile("ldtilecfg %0" : : "m"(config));
#elif defined(ISA_AMX_EMULATED)
    emulated_rows = rows;
#endif
}
